"""Which actor takes which unit: the next one goes to whoever has room, and less is handed out as the end nears."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from draftline.pipelines.input.source import Unit

# An actor may queue one unit for every so many that are left for each other actor. It then ends with them even if it
# is several times slower.
_LEFT_PER_QUEUED = 8
_LOOK_INTERVAL_S = 0.02


class Claims:
    """One actor's side. Ray deals out tickets far ahead, and only here does a ticket become a unit."""

    def __init__(
        self,
        units: Sequence[Unit],
        actors: int,
        claim: Callable[[int, int | None], int | None],
        backlog: Callable[[Collection[Unit]], int],
    ) -> None:
        """`claim` is the ledger's, and `backlog` the worker's."""
        self._units, self._claim, self._backlog = units, claim, backlog
        self._margin = _LEFT_PER_QUEUED * (actors - 1)
        self._in_hand: set[Unit] = set()
        self._turn = threading.Lock()

    @contextlib.contextmanager
    def redeemed(self, ticket: int) -> Iterator[Unit | None]:
        """Waits until this actor may take a unit, which it holds until the block ends. None if all are taken."""
        with self._turn:
            position = self._await_position(ticket)
            taken = set(self._units[position : position + 1])
            self._in_hand |= taken
        try:
            yield next(iter(taken), None)
        finally:
            self._in_hand -= taken

    def _await_position(self, ticket: int) -> int:
        while True:
            queued = self._queued()
            limit = len(self._units) - queued * self._margin if queued and self._margin else None
            if (position := self._claim(ticket, limit)) is not None:
                return position
            while self._queued() >= queued:  # the units that are left only get fewer, so asking sooner is no use
                time.sleep(_LOOK_INTERVAL_S)

    def _queued(self) -> int:
        return self._backlog(self._in_hand.copy())
