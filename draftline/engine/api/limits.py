"""How much is asked of a server: requests at once, requests a minute, and tokens in all."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Literal, NamedTuple, Protocol

from draftline.configs.api import ApiConfig

_GAIN_NEAR_LIMIT = 0.25
_CALM_AFTER_S = 1
_SILENT_AFTER_S = 30


class Window:
    """How many requests one process has in flight. It finds a rate limit that nobody has stated.

    A 429 takes one slot away, and a reply gives a quarter of one back, so the window settles where about one request
    in five is turned away and the server is never idle. A small window gains a slot for each round of replies, so
    several processes drift towards equal shares. Once there has been no 429 for a while, each reply adds a slot.
    """

    def __init__(self, most: int) -> None:
        self._most, self._size, self._used = most, float(most), 0
        self._throttled_at = -math.inf
        self._waiting: deque[asyncio.Future[None]] = deque()

    @contextlib.asynccontextmanager
    async def slot(self, *, first: bool = False) -> AsyncIterator[None]:
        """Waits for a free slot, and holds it for a block. `first` goes ahead of those who wait."""
        turn = asyncio.get_running_loop().create_future()
        (self._waiting.appendleft if first else self._waiting.append)(turn)
        self._admit()
        try:
            await turn
            yield
        finally:
            self._used -= not turn.cancelled()
            # On the next turn of the loop, so that a request which is tried again has rejoined the queue.
            asyncio.get_running_loop().call_soon(self._admit)

    def throttled(self) -> None:
        self._size, self._throttled_at = max(min(self._size, self._used) - 1, 1), time.monotonic()

    def answered(self) -> None:
        is_calm = time.monotonic() - self._throttled_at > _CALM_AFTER_S
        self._size = min(self._size + (1 if is_calm else max(_GAIN_NEAR_LIMIT, 1 / self._size)), self._most)

    def _admit(self) -> None:
        while self._waiting and self._used + 1 <= self._size:
            if not (turn := self._waiting.popleft()).cancelled():
                self._used += 1
                turn.set_result(None)


class Spending(NamedTuple):
    """One client's tokens so far."""

    client: str
    paid: int
    reserved: int
    """What its requests in flight may cost."""


Admission = float | Literal["wait", "spent"]
"""The seconds until a request may go, or that those in flight must end first, or that the budget is used up."""


class Metering(Protocol):
    """A `Meter`, or a handle to one in another process."""

    def admit(self, spending: Spending, tokens: int, api: ApiConfig) -> Admission: ...

    def spend(self, spending: Spending) -> None: ...


class Meter:
    """Holds all of a run's clients to `requests_per_minute` and `max_total_tokens`. `paid` is by earlier runs."""

    def __init__(self, paid: int = 0) -> None:
        self._paid_before = paid
        self._clients: dict[str, tuple[float, Spending]] = {}
        self._next_request = 0.0

    def admit(self, spending: Spending, tokens: int, api: ApiConfig) -> Admission:
        """Decides when a request that may cost `tokens` can go. Near the budget's end, they go one at a time."""
        self.spend(spending)
        now = time.monotonic()
        if budget := api.max_total_tokens:
            paid = self._paid_before + sum(each.paid for _, each in self._clients.values())
            # A client that has gone silent has died, and its requests with it.
            reserved = sum(each.reserved for heard, each in self._clients.values() if now - heard < _SILENT_AFTER_S)
            if reserved and paid + reserved + tokens > budget:
                return "wait"
            if paid >= budget:
                return "spent"
            self.spend(spending._replace(reserved=spending.reserved + tokens))
        if not api.requests_per_minute:
            return 0.0
        start = max(now, self._next_request)
        self._next_request = start + 60 / api.requests_per_minute
        return start - now

    def spend(self, spending: Spending) -> None:
        self._clients[spending.client] = time.monotonic(), spending
