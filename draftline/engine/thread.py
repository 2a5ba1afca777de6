"""One engine on a thread of its own, shared by any number of concurrent callers."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from draftline.decoding.types import Request, Result, Update
from draftline.engine.protocol import Engine
from draftline.errors import DraftlineError, RowError


class EngineDeadError(DraftlineError):
    """The engine failed or was closed, so the request has no result."""


Listener = Callable[[Update | EngineDeadError], None]
_GRAMMAR_THREADS = 4  # so that a quick grammar need not wait for a slow one


class EngineThread:
    """Steps an engine for as long as it has requests. The constructor blocks until `build` returns or raises.

    The engine is built on the thread that runs it, since PyTorch keeps its current GPU for each thread.
    """

    def __init__(self, build: Callable[[], Engine]) -> None:
        self._engine: Engine
        self.failure: EngineDeadError | None = None
        self._stats: dict[str, float] = {}
        self._listeners: dict[Request, Listener] = {}
        # What the engine's thread must do between steps. None closes.
        self._inbox: queue.SimpleQueue[Callable[[Engine], None] | None] = queue.SimpleQueue()
        self._prepare: Callable[[Request], None] | None = None
        self._preparers = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammar")
        self._closing = threading.Lock()
        started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(build, started), name="engine", daemon=True)
        self._thread.start()
        started.result()

    @property
    def kernel_path(self) -> str:
        return self._engine.kernel_path

    @property
    def context_length(self) -> int:
        return self._engine.context_length

    @property
    def reproducible(self) -> bool:
        return self._engine.reproducible

    def submit(self, request: Request, listener: Listener) -> None:
        """Add a request. `listener` is called on the engine's thread, so it must be quick and must not raise."""
        with self._closing:
            if self.failure:
                raise self.failure
            self._listeners[request] = listener
            if self._prepare and request.decoding.constrained:
                self._preparers.submit(self._prepare_and_queue, self._prepare, request)
            else:
                self._inbox.put(partial(self._add, request))

    def cancel(self, request: Request) -> None:
        self._inbox.put(partial(self._cancel, request))

    async def updates(self, request: Request) -> AsyncGenerator[Update, None]:
        """The request's updates, ending with its result. Closing the generator early cancels the request."""
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[Update | EngineDeadError] = asyncio.Queue()

        def deliver(update: Update | EngineDeadError) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(arrived.put_nowait, update)

        self.submit(request, deliver)
        finished = False
        try:
            while not finished:
                update = await arrived.get()
                if isinstance(update, EngineDeadError):
                    raise update
                finished = update.result is not None
                yield update
        finally:
            if not finished:
                self.cancel(request)

    async def generate(self, request: Request) -> Result:
        async with contextlib.aclosing(self.updates(request)) as updates:
            results = [update.result async for update in updates if update.result]
        return results[0]

    def stats(self) -> dict[str, float]:
        """The engine's figures as of its last step."""
        return self._stats

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self, build: Callable[[], Engine], started: Future[None]) -> None:
        try:
            engine = self._engine = build()
            self._stats = engine.stats()
            self._prepare = getattr(engine, "prepare", None)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(None)
        failure = EngineDeadError("the engine was closed")
        try:
            while self._read_inbox(engine):
                updates = engine.step() if engine.busy else []
                self._stats = engine.stats()
                for update in updates:
                    listener = self._listeners.pop(update.request) if update.result else self._listeners[update.request]
                    listener(update)
        except BaseException as error:
            failure = EngineDeadError(f"the engine failed: {type(error).__name__}: {error}")
            failure.__cause__ = error
        self._fail_all(failure)
        engine.close()

    def _read_inbox(self, engine: Engine) -> bool:
        """Apply what callers sent, waiting if there is nothing else to do. False once closed."""
        wait = not engine.busy
        while wait or not self._inbox.empty():
            wait = False
            message = self._inbox.get()
            if message is None:
                return False
            message(engine)
        return True

    def _prepare_and_queue(self, prepare: Callable[[Request], None], request: Request) -> None:
        try:
            if request in self._listeners:  # or else it was cancelled
                prepare(request)
                self._inbox.put(partial(self._add, request))
        except Exception as error:
            self._inbox.put(partial(self._refuse, request, RowError.of(error)))

    def _add(self, request: Request, engine: Engine) -> None:
        try:
            if request in self._listeners:
                engine.add(request)
        except RowError as error:
            self._refuse(request, error, engine)

    def _refuse(self, request: Request, error: RowError, engine: Engine) -> None:
        if listener := self._listeners.pop(request, None):
            listener(Update(request, result=Result.failed(request.id, error)))

    def _cancel(self, request: Request, engine: Engine) -> None:
        self._listeners.pop(request, None)
        engine.cancel(request)

    def _fail_all(self, failure: EngineDeadError) -> None:
        with self._closing:
            self.failure = failure
        self._preparers.shutdown(wait=False, cancel_futures=True)
        for listener in self._listeners.values():
            listener(failure)
        self._listeners.clear()
