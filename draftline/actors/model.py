"""A worker's model: many parts share its one engine, and a row that keeps killing the process is set aside."""

import threading
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from draftline.actors.ledger import Attempts, Effort, Ledger, Tally
from draftline.actors.loop_thread import LoopThread
from draftline.configs import Settings
from draftline.decoding.types import Request, Result, Update
from draftline.engine.admission import admission_order
from draftline.engine.api.faults import StoppedError
from draftline.engine.backends import create_engine, require_device
from draftline.engine.protocol import Engine
from draftline.engine.source import LocalSource, ModelSource, RemoteSource
from draftline.engine.thread import EngineDeadError, EngineThread
from draftline.errors import DraftlineError, RowError
from draftline.models.checkpoint import Checkpoint

# One death is usually a lost machine, so only the second starts a search for the row at fault.
_DEATHS_BEFORE_SEARCH = 2
_SOLO_DEATHS_TO_SET_ASIDE = 2
_SEARCH_GROUP_ROWS = 32
_MOST_INPUT_BYTES = 64 * 2**20  # no further batch enters while those under way hold this much

Ask = Callable[[Request], Awaitable[Result]]
FollowUp = Callable[[Request, Result, Ask], Awaitable[Result]]


class Loader:
    """Where a worker's model comes from. Tests and benchmarks give their executor one with a trivial local model."""

    def checkpoint(self, settings: Settings) -> Checkpoint:
        return Checkpoint.open(settings.model)

    def source(self, settings: Settings) -> ModelSource:
        return RemoteSource(settings.model) if settings.model.api else LocalSource(self.checkpoint(settings))

    def engine(self, settings: Settings) -> Engine:
        return create_engine(settings.engine_settings())


@dataclass(eq=False)
class Batch:
    """Requests that enter the engine together, and their results so far by position."""

    requests: Sequence[Request]
    nbytes: int = 0
    """The size of the rows that the caller holds while it waits."""
    tally: Tally = field(default_factory=Tally)
    """Its `rows_done` goes up with each result."""
    follow_up: FollowUp | None = None
    """Makes a request's final result from its first, and may ask for more on the way. It must not block."""
    results: dict[int, Result] = field(default_factory=dict)
    waiting: int = 0
    settled: threading.Event = field(default_factory=threading.Event)


class Model:
    """Each part calls `generate` on a thread of its own. The engine loads when the first request needs it."""

    def __init__(self, settings: Settings, loader: Loader, ledger: Ledger) -> None:
        self._settings, self._loader, self._ledger = settings, loader, ledger
        self.engine: EngineThread | None = None
        self._failure: DraftlineError | None = None
        self._most_in_engine = 2 * settings.engine.max_sequences
        self._admission = threading.Lock()  # batches enter one at a time
        self._changed = threading.Condition()
        self._entering = self._in_engine = self._finished = self._finished_tokens = 0
        self._batches: dict[str, Batch] = {}
        self._follow_ups: LoopThread | None = None

    @cached_property
    def source(self) -> ModelSource:
        return self._loader.source(self._settings)

    def generate(self, name: str, make_batch: Callable[[], Batch]) -> list[Result]:
        """One result for each request, in order. `name` identifies these requests across restarts.

        `make_batch` is called only when the engine is about to need it, so a death costs and implicates few batches.
        """
        with self._admission:
            self._wait_until(self._has_room)
            batch = make_batch()
            if not batch.requests:
                return []
            self._entering = len(batch.requests)
            engine = self.engine or self._load()
            attempts = self._ledger.begin(name)
            # A row that runs on a server cannot be what kills this process.
            is_suspect = attempts.deaths >= _DEATHS_BEFORE_SEARCH and not self._settings.model.api
            self._wait_until(lambda: not (is_suspect and self._batches))
            self._batches[name] = batch
            if is_suspect:
                self._search(engine, name, batch, attempts)
            else:
                self._submit(engine, batch, range(len(batch.requests)))
            self._entering = 0
        self._await(batch)
        self._ledger.end(name)
        with self._changed:
            del self._batches[name]
            self._changed.notify_all()
        return [batch.results[position] for position in range(len(batch.requests))]

    @property
    def unfinished(self) -> int:
        """How many requests it has, with those that wait for the engine to load."""
        return self._entering + self._in_engine

    @property
    def waiting(self) -> int:
        """How many of the unfinished requests have no place in the engine's batch."""
        stats = self.engine.stats() if self.engine else {}
        return max(int(stats.get("waiting_requests", 0)), self.unfinished - self._settings.engine.max_sequences)

    def effort(self) -> Effort:
        stats = self.engine.stats() if self.engine else {}
        tokens = stats.get("generated_tokens") or stats.get("prompt_tokens", 0)  # scoring generates none
        return Effort(int(tokens), int(stats.get("running_requests", 0)), self._finished, self._finished_tokens)

    def close(self) -> None:
        """Frees the engine. Callers that are still waiting get an error."""
        self._fail(DraftlineError("the model was closed"))
        if self.engine:
            self.engine.close()
        if follow_ups := self._follow_ups:
            self._follow_ups = None
            follow_ups.close()

    def _load(self) -> EngineThread:
        """Starts the engine. A backend may cut the context to fit its GPU, so all are held to the first one's."""
        try:
            require_device(self._settings.engine.device)
            engine = self._start(self._ledger.loading())
            if (agreed := self._ledger.loaded(engine.context_length)) != engine.context_length:
                engine.close()
                engine = self._start(agreed)
        except Exception as error:
            described = DraftlineError(f"the model did not load: {type(error).__name__}: {error}")
            self._fail(error if isinstance(error, DraftlineError) else described)
            raise self._failure or described from None
        self.engine = engine
        return engine

    def _start(self, context_length: int | None) -> EngineThread:
        settings = self._settings
        if context_length:
            model = settings.model.model_copy(update={"max_length": context_length})
            settings = settings.model_copy(update={"model": model})
        if settings.model.api:  # the workers share one rate and one budget
            from draftline.engine.api.engine import ApiEngine

            return EngineThread(lambda: ApiEngine(settings.engine_settings(), self._ledger))
        return EngineThread(lambda: self._loader.engine(settings))

    def _has_room(self) -> bool:
        held = sum(batch.nbytes for batch in self._batches.values())
        return self._in_engine < self._most_in_engine and held < _MOST_INPUT_BYTES

    def _search(self, engine: EngineThread, name: str, batch: Batch, attempts: Attempts) -> None:
        """With the engine to itself, runs unproven rows in small groups, and those of a fatal group one by one."""
        cause = attempts.cause or "the process was killed"
        fatal = {position for position, deaths in attempts.solo_deaths.items() if deaths >= _SOLO_DEATHS_TO_SET_ASIDE}
        crash = RowError("engine_crash", f"the worker died each time it ran this row, also alone ({cause})")
        batch.results |= {position: Result.failed(batch.requests[position].id, crash) for position in fatal}
        groups = [[position] for position in sorted(attempts.suspects - attempts.survived - fatal)]
        unproven = sorted(set(range(len(batch.requests))) - attempts.suspects - attempts.survived)
        groups += [unproven[at : at + _SEARCH_GROUP_ROWS] for at in range(0, len(unproven), _SEARCH_GROUP_ROWS)]
        for group in [*groups, []]:
            self._ledger.isolate(name, group)
            self._submit(engine, batch, group or sorted(attempts.survived - fatal))
            self._await(batch)

    def _submit(self, engine: EngineThread, batch: Batch, positions: Sequence[int]) -> None:
        requests = {batch.requests[position]: position for position in positions}
        batch.waiting = len(requests)
        if batch.follow_up and not self._follow_ups:
            self._follow_ups = LoopThread("follow-ups")
        with self._changed:
            self._in_engine += len(requests)
            if requests and not self._failure:
                batch.settled.clear()
            else:
                batch.settled.set()

        def receive(update: Update | EngineDeadError) -> None:
            if isinstance(update, EngineDeadError):
                self._die(update)
            elif update.result:
                self._count_in_engine(-1)
                if batch.follow_up and not update.result.error_code:
                    assert self._follow_ups
                    self._follow_ups.start(self._follow(engine, batch, requests[update.request], update.result))
                else:
                    self._collect(batch, requests[update.request], update.result)

        try:
            for request in admission_order(list(requests)):
                engine.submit(request, receive)
        except EngineDeadError as error:
            self._die(error)

    async def _follow(self, engine: EngineThread, batch: Batch, position: int, first: Result) -> None:
        """Runs a row's follow-up. While it waits for a tool it is not with the engine, so others take its place."""
        assert batch.follow_up
        try:
            result = await batch.follow_up(batch.requests[position], first, partial(self._ask, engine))
            self._collect(batch, position, result)
        except EngineDeadError as error:
            self._die(error)
        except Exception as error:
            described = DraftlineError(f"row {first.id!r} failed after its first turn: {type(error).__name__}: {error}")
            self._fail(error if isinstance(error, DraftlineError) else described)

    async def _ask(self, engine: EngineThread, request: Request) -> Result:
        self._count_in_engine(1)
        try:
            return await engine.generate(request)
        finally:
            self._count_in_engine(-1)

    def _collect(self, batch: Batch, position: int, result: Result) -> None:
        with self._changed:  # the engine's thread and that of the follow-ups both come here
            if not result.error_code:
                self._finished += 1
                self._finished_tokens += sum(candidate.completion_tokens or 0 for candidate in result.candidates)
            batch.results[position] = result
            batch.tally.rows_done += 1
            batch.waiting -= 1
            if not batch.waiting:
                batch.settled.set()

    def _count_in_engine(self, change: int) -> None:
        with self._changed:
            self._in_engine += change
            if self._in_engine == self._most_in_engine - 1:
                self._changed.notify_all()

    def _await(self, batch: Batch) -> None:
        batch.settled.wait()
        if self._failure:
            raise self._failure

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or condition())
        if self._failure:
            raise self._failure

    def _die(self, error: EngineDeadError) -> None:
        """Reports a dead engine. In an actor that ends the process, and otherwise every caller gets the error."""
        if isinstance(error.__cause__, StoppedError):
            self._fail(error.__cause__)
        elif not self._failure:
            self._ledger.dying(str(error), list(self._batches))
            self._fail(error)

    def _fail(self, error: DraftlineError) -> None:
        with self._changed:
            self._failure = self._failure or error
            for batch in self._batches.values():
                batch.settled.set()
            self._changed.notify_all()
