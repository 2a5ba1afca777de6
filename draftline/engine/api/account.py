"""One client's side of the stated limits."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from draftline.configs.api import ApiConfig
from draftline.engine.api.faults import StoppedError
from draftline.engine.api.limits import Metering, Spending

_T = TypeVar("_T")
_REPORT_INTERVAL_S = 0.25
_UNKNOWN_COST = 32_768


class Account:
    """Asks the run's meter before each request, and tells it what has been paid."""

    def __init__(self, api: ApiConfig, meter: Metering) -> None:
        self._api, self._meter, self._name = api, meter, uuid.uuid4().hex
        self._paid = self._reserved = self._highest_cost = 0
        self._admission_lock = asyncio.Lock()  # requests are admitted in the order in which they came
        self._meter_lock = asyncio.Lock()  # so that the meter never gets an older total after a newer one
        self._settled = asyncio.Event()  # set when a request ends and frees what it had reserved

    @contextlib.asynccontextmanager
    async def admitted(self, prompt_tokens: int, max_tokens: int | None) -> AsyncIterator[None]:
        """Waits until a request may go, and reserves its cost meanwhile. Raises `StoppedError` at the budget's end."""
        if not (self._api.requests_per_minute or self._api.max_total_tokens):
            yield
            return
        reserved = 0
        try:
            async with self._admission_lock:
                while not reserved:
                    self._settled.clear()
                    cost = self._estimate(prompt_tokens, max_tokens)
                    async with self._meter_lock:
                        admission = await self._call(self._meter.admit, cost, self._api)
                        if isinstance(admission, float):
                            reserved, self._reserved = cost, self._reserved + cost
                    await self._obey(admission)
            yield
        finally:
            self._reserved -= reserved
            self._settled.set()

    def pay(self, tokens: int) -> None:
        self._paid, self._highest_cost = self._paid + tokens, max(self._highest_cost, tokens)

    async def keep_reporting(self) -> None:
        while self._api.max_total_tokens:
            await asyncio.sleep(_REPORT_INTERVAL_S)
            async with self._meter_lock:
                await self._call(self._meter.spend)

    def _estimate(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """Estimates a request's tokens on the high side, since one that costs more can overrun the budget."""
        if not self._highest_cost:
            return prompt_tokens + max(max_tokens or 0, _UNKNOWN_COST)
        return max(prompt_tokens + (max_tokens or 2 * self._highest_cost), self._highest_cost)

    async def _call(self, method: Callable[..., _T], *arguments: object) -> _T:
        """Calls the meter on another thread. The meter may be in another process, so a call blocks."""
        return await asyncio.to_thread(method, Spending(self._name, self._paid, self._reserved), *arguments)

    async def _obey(self, admission: float | str) -> None:
        if admission == "spent":
            raise StoppedError(
                f"model.api.max_total_tokens ({self._api.max_total_tokens:,}) is used up. To go on, raise it; "
                "a job keeps every reply that was paid for, and the same command resumes it"
            )
        if isinstance(admission, float):
            await asyncio.sleep(admission)
            return
        with contextlib.suppress(TimeoutError):  # another client's requests end unannounced
            await asyncio.wait_for(self._settled.wait(), _REPORT_INTERVAL_S)
