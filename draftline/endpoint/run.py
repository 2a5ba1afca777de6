"""One call's prompts on their way through the engine."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from draftline.decoding.types import Delta, Request, Result, Update
from draftline.endpoint.intake import row_failure
from draftline.engine.thread import EngineDeadError, EngineThread
from draftline.errors import RowError
from draftline.openai_format import Call


@dataclass
class Arrivals:
    """What has arrived since the last look. A row is a prompt's position in the call."""

    deltas: dict[tuple[int, int], list[Delta]] = field(default_factory=dict)
    """By row and candidate."""
    whole: list[int] = field(default_factory=list)
    """The rows that finished without giving any delta."""


class Run:
    """One call in the engine. Entering submits its prompts, and leaving cancels the unfinished ones.

    After the first token, the engine's thread wakes the reader only every `pause()` seconds and for a result.
    """

    def __init__(
        self, engine: EngineThread, call: Call, rows: list[Request | Result], pause: Callable[[], float]
    ) -> None:
        self._engine = engine
        self._call = call
        self._pause = pause
        self._unfinished = {request: row for row, request in enumerate(rows) if isinstance(request, Request)}
        self.results = {row: result for row, result in enumerate(rows) if isinstance(result, Result)}
        self.prompt_token_ids = [row.prompt_token_ids for row in rows]
        self._arrivals = Arrivals(whole=list(self.results))
        self._streamed: set[int] = set()
        self._arrived: deque[Update | EngineDeadError] = deque()
        self._loop = asyncio.get_running_loop()
        self._wakeup = asyncio.Event()
        self._quiet_until = 0.0

    def __enter__(self) -> Self:
        for request in self._unfinished:
            self._engine.submit(request, self._deliver)
        return self

    def __exit__(self, *exception: object) -> None:
        for request in self._unfinished:
            self._engine.cancel(request)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def ordered_results(self) -> list[Result]:
        return [self.results[row] for row in sorted(self.results)]

    async def advance(self) -> Arrivals:
        """Wait for the next updates. Raises `ApiError` for a failed row, and `EngineDeadError`."""
        while self._unfinished and not self._arrived:
            await self._wakeup.wait()
            self._wakeup.clear()
        while self._arrived:
            self._record(self._arrived.popleft())
        arrivals, self._arrivals = self._arrivals, Arrivals()
        return arrivals

    def _record(self, update: Update | EngineDeadError) -> None:
        if isinstance(update, EngineDeadError):
            raise update
        row = self._unfinished[update.request]
        for delta in update.deltas:
            self._arrivals.deltas.setdefault((row, delta.index), []).append(delta)
            self._streamed.add(row)
        if (result := update.result) is None:
            return
        del self._unfinished[update.request]
        if result.error_code:
            raise row_failure(
                self._call, row, RowError(result.error_code, result.error_message or "", result.error_field)
            )
        self.results[row] = result
        if row not in self._streamed:
            self._arrivals.whole.append(row)

    def _deliver(self, update: Update | EngineDeadError) -> None:
        self._arrived.append(update)
        now = time.monotonic()
        if isinstance(update, EngineDeadError) or update.result or now >= self._quiet_until:
            self._quiet_until = now + self._pause()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wakeup.set)
