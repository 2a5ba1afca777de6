"""The `Engine` whose model is behind a URL."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from draftline.configs import EngineSettings
from draftline.decoding.types import Candidate, Delta, Request, Result, Update
from draftline.engine.api.client import Client
from draftline.engine.api.faults import StoppedError
from draftline.engine.api.limits import Meter, Metering
from draftline.engine.api.requests import ApiRequest
from draftline.errors import DraftlineError, RefusedError, RowError

_STEP_S = 0.01
_DRAIN_S = 30
_JOURNAL_THREADS = 32


class ApiEngine:
    """Requests run on an event loop in a thread of their own, and `step` collects those that have ended.

    `step` raises `StoppedError` when no more can be sent, once those in flight have had time to arrive.
    """

    context_length = 0
    """Unknown: the server rejects a prompt that is too long."""
    reproducible = False

    def __init__(self, settings: EngineSettings, meter: Metering | None = None) -> None:
        """Engines that are given the same `meter` keep to one rate and one budget."""
        assert settings.model.api
        self.kernel_path = f"api {settings.model.api.url}"
        self._client = Client(settings.model.api, settings.engine.max_sequences, meter or Meter())
        self._pending: dict[Request, Future[Result]] = {}
        self._ended: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._stopped_at: float | None = None
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_JOURNAL_THREADS, "journal"))
        self._thread = threading.Thread(target=self._loop.run_forever, name="api", daemon=True)
        self._thread.start()
        self._start(self._client.open()).result()
        self._start(self._client.account.keep_reporting())

    def add(self, request: Request) -> None:
        assert isinstance(request, ApiRequest)
        if request.logits_processor or request.stop_condition:
            raise RefusedError("a model behind a URL cannot run a logits_processor or a stop_condition; remove it")
        self._pending[request] = self._start(self._generate(request))
        self._pending[request].add_done_callback(lambda _: self._ended.put(request))

    def cancel(self, request: Request) -> None:
        if future := self._pending.pop(request, None):
            future.cancel()

    def step(self) -> list[Update]:
        updates: list[Update] = []
        with contextlib.suppress(queue.Empty):
            while True:
                request = self._ended.get(timeout=0 if updates else _STEP_S)
                if (future := self._pending.get(request)) and not future.exception():
                    updates.append(_update(request, self._pending.pop(request).result()))
        if not updates and (stopped := self._client.stopped):
            self._stopped_at = self._stopped_at or time.monotonic()
            if self._has_drained() or time.monotonic() - self._stopped_at > _DRAIN_S:
                self._reset()
                raise stopped
        return updates

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def stats(self) -> dict[str, float]:
        """Besides the usual: `requests` that were sent, and how many of them were throttled or failed."""
        names = ("prompt_tokens", "generated_tokens", "running_requests", "requests")
        return {name: self._client.counts[name] for name in (*names, "throttled_requests", "failed_requests")}

    def close(self) -> None:
        if not self._loop.is_closed():
            self._start(self._shut_down()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _generate(self, request: ApiRequest) -> Result:
        samples = await asyncio.gather(*(self._sample(request, index) for index in request.sample_indices))
        if self._client.stopped and any(each is None for each in samples):
            raise self._client.stopped
        if error := next((each for each in samples if isinstance(each, RowError)), None):
            return Result.failed(request.id, error)
        candidates = [each for each in samples if isinstance(each, Candidate)]
        return Result(request.id, candidates, prompt_token_ids=candidates[0].prompt_token_ids or [])

    async def _sample(self, request: ApiRequest, index: int) -> Candidate | RowError | None:
        """Returns a sample or its error, or None if the client has stopped.

        It never raises, so that a row's other samples are awaited and stored.
        """
        try:
            return await self._client.sample(request, index)
        except RowError as error:
            return error
        except StoppedError as error:
            self._client.stopped = self._client.stopped or error
        except Exception as error:  # such as a full disk; going on would pay for replies that cannot be kept
            cause = error if isinstance(error, DraftlineError) else f"{type(error).__name__}: {error}"
            self._client.stopped = self._client.stopped or StoppedError(f"row {request.id!r} failed: {cause}")
        return None

    def _has_drained(self) -> bool:
        """Whether every reply that was in flight has been handed out."""
        if self._client.counts["running_requests"]:
            return False
        self._start(asyncio.sleep(_STEP_S)).result()  # the last of them may be on its way to `_ended`
        return self._ended.empty()

    def _reset(self) -> None:
        """Drops every request, so that an `LLM` can be used again."""
        for request in list(self._pending):
            self.cancel(request)
        self._start(asyncio.sleep(_STEP_S)).result()  # they must be gone before anything may be sent
        self._client.stopped = self._stopped_at = None

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()
        await self._loop.shutdown_default_executor()


def _update(request: Request, result: Result) -> Update:
    """A streamed reply comes as one piece, so that a fault halfway can be waited out like any other."""
    deltas = [
        Delta(each.index, each.text, each.token_ids or [], each.token_logprobs or [], finish_reason=each.finish_reason)
        for each in result.candidates
        if request.stream
    ]
    return Update(request, deltas, result)
