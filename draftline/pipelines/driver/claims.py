"""Which actor takes which unit: the next one goes to whoever has room, and less is handed out as the end nears."""

import bisect
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from draftline.actors.ledger import Claim
from draftline.pipelines.driver.worker import Backlog
from draftline.pipelines.input.source import Unit

# For each other actor, so many rows must be left for every row that an actor has queued, or that it will be late with.
# They are this many because nothing shows a row's cost beforehand.
_LEFT_PER_QUEUED, _LEFT_PER_LATE = 16, 8
_CHANCE_SLOWDOWN = 1.5  # up to here, an actor may only have had harder rows
_LOOK_INTERVAL_S = 0.02


class Claims:
    """One actor's side. Ray deals out tickets far ahead, and only here does a ticket become a unit."""

    def __init__(
        self,
        units: Sequence[Unit],
        actors: int,
        claim: Callable[[int, int], Claim],
        backlog: Callable[[Collection[Unit]], Backlog],
    ) -> None:
        """`claim` is the ledger's, and `backlog` the worker's."""
        self._units, self._other_actors, self._claim, self._backlog = units, actors - 1, claim, backlog
        self._rows_before = list(itertools.accumulate((unit.rows for unit in units), initial=0))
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
        while (claim := self._claim(ticket, self._limit())).position is None:
            if claim.taken == len(self._units):
                return claim.taken
            while self._limit() <= claim.taken:  # the units that are left only get fewer, so asking sooner is no use
                time.sleep(_LOOK_INTERVAL_S)
        return claim.position

    def _limit(self) -> int:
        """The position from which the units must be left to the others, for this actor to end when they do."""
        backlog = self._backlog(in_hand := self._in_hand.copy())
        # Behind rows that wait, all those of the next unit would wait too.
        queued = backlog.queued and backlog.queued + max((unit.rows for unit in in_hand), default=0)
        late = backlog.unfinished * max(backlog.slowdown - _CHANCE_SLOWDOWN, 0)
        to_leave = self._other_actors * max(_LEFT_PER_QUEUED * queued, _LEFT_PER_LATE * late)
        return bisect.bisect_right(self._rows_before, self._rows_before[-1] - to_leave, hi=len(self._units))
