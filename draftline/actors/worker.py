"""The engine inside a Ray Data actor: many batches share it, and a row that keeps killing it is set aside."""

import contextlib
import gc
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import ray

from draftline.actors.notices import forward_notices
from draftline.actors.worker_ledger import Effort, History
from draftline.configs import JobConfig
from draftline.decoding.types import Request, Result, Update
from draftline.engine.admission import admission_order
from draftline.engine.backends import create_engine, require_device
from draftline.engine.protocol import Engine
from draftline.engine.thread import EngineDeadError, EngineThread
from draftline.errors import DraftlineError
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.rows import Row, RowEncoder

# One death is usually a lost machine, so only the second starts a search for the culprit.
_DEATHS_BEFORE_TRIAL = 2
_SOLO_DEATHS_TO_SET_ASIDE = 2
_TRIAL_GROUP_ROWS = 32
_REPORT_INTERVAL_S = 2
_MOST_INPUT_BYTES = 64 * 2**20  # no further batch enters while those under way hold this much
_OBJECTS_PER_COLLECTION = 50_000  # more than a part's rows make, so most are gone before the collector looks


class Loader:
    """Where a worker's model comes from. Tests and benchmarks put a trivial one in its place."""

    def checkpoint(self, config: JobConfig) -> Checkpoint:
        return Checkpoint.open(config.model)

    def engine(self, config: JobConfig) -> Engine:
        return create_engine(config.engine_settings())


class _Pending:
    """A batch's rows, and their results so far by position."""

    def __init__(self, rows: Sequence[Row], span: tuple[float, float] | None) -> None:
        self.rows = rows
        self.nbytes = sum(row.nbytes for row in rows)
        self.requests: dict[int, Request] = {}
        self.results: dict[int, Result] = {}
        self.waiting = 0
        self.settled = threading.Event()
        self.settled.set()
        self._span = span or (0, len(rows))

    @property
    def input_rows_done(self) -> float:
        start, end = self._span
        return start + (end - start) * len(self.results) / len(self.rows) if self.rows else end


class Worker:
    """Each batch calls `generating` on a thread of its own."""

    def __init__(self, config: JobConfig, loader: Loader, ledger: Any) -> None:
        self._ledger = ledger
        forward_notices(ledger.notify.remote)
        if reason := ray.get(ledger.loading.remote(ray.get_runtime_context().get_actor_id())):
            raise DraftlineError(reason)
        require_device(config.engine.device)
        self._engine = EngineThread(lambda: loader.engine(config))
        self._encoder = RowEncoder(loader.checkpoint(config), config.input)
        ray.get(ledger.loaded.remote())
        _calm_the_collector()
        self._full_backlog = 2 * config.engine.max_sequences
        self._door = threading.Lock()  # batches enter one at a time
        self._changed = threading.Condition()
        self._backlog = 0
        self._batches: dict[str, _Pending] = {}
        self._finished = self._finished_tokens = 0
        threading.Thread(target=self._report, name="report", daemon=True).start()

    @contextlib.contextmanager
    def generating(
        self, batch: str, read_rows: Callable[[], Sequence[Row]], span: tuple[float, float] | None = None
    ) -> Iterator[list[Result]]:
        """One result for each row, in order. `batch` names these rows across restarts.

        Rows are read only when the engine is about to need them, so a death costs and implicates few batches.
        The batch counts as under way until the caller has stored its results and left the block.
        For progress, it takes the count of finished input rows across `span`, by default from 0 to its length.
        """
        with contextlib.ExitStack() as stack:
            with self._door:
                self._wait_until(self._has_room)
                history: History = ray.get(self._ledger.begin.remote(batch))
                stack.callback(self._end, batch)
                on_trial = history.deaths >= _DEATHS_BEFORE_TRIAL
                self._wait_until(lambda: not (on_trial and self._batches))
                pending = self._batches[batch] = _Pending(read_rows(), span)
                if on_trial:
                    self._run_trials(batch, pending, history)
                else:
                    self._submit(pending, range(len(pending.rows)))
            pending.settled.wait()
            positions = range(len(pending.rows))
            yield [self._encoder.finish(pending.requests.get(at), pending.results[at]) for at in positions]

    def _has_room(self) -> bool:
        held = sum(pending.nbytes for pending in self._batches.values())
        return self._backlog < self._full_backlog and held < _MOST_INPUT_BYTES

    def _run_trials(self, batch: str, pending: _Pending, history: History) -> None:
        """With the engine to itself, run unproven rows in small groups, and those of a fatal group one by one."""
        cause = history.cause or "the process was killed"
        guilty = {position for position, deaths in history.solo_deaths.items() if deaths >= _SOLO_DEATHS_TO_SET_ASIDE}
        for position in guilty:
            message = f"the worker died each time it ran this row, also alone ({cause})"
            pending.results[position] = pending.rows[position].failed("engine_crash", message)
        groups = [[position] for position in sorted(history.suspects - history.cleared - guilty)]
        unproven = sorted(set(range(len(pending.rows))) - history.suspects - history.cleared)
        groups += [unproven[start : start + _TRIAL_GROUP_ROWS] for start in range(0, len(unproven), _TRIAL_GROUP_ROWS)]
        for group in [*groups, []]:
            ray.get(self._ledger.put_on_trial.remote(batch, group))
            self._submit(pending, group or sorted(history.cleared - guilty))
            pending.settled.wait()

    def _submit(self, pending: _Pending, positions: Sequence[int]) -> None:
        requests: dict[Request, int] = {}
        for position in positions:
            encoded = self._encoder.encode(pending.rows[position])
            if isinstance(encoded, Result):
                pending.results[position] = encoded
            else:
                requests[encoded] = position
                pending.requests[position] = encoded
        if not requests:
            return
        pending.waiting = len(requests)
        pending.settled.clear()
        with self._changed:
            self._backlog += len(requests)

        def receive(update: Update | EngineDeadError) -> None:
            if isinstance(update, EngineDeadError):
                self._die(update)
            if update.result:
                self._collect(pending, requests[update.request], update.result)

        try:
            for request in admission_order(list(requests)):
                self._engine.submit(request, receive)
        except EngineDeadError as error:
            self._die(error)

    def _collect(self, pending: _Pending, position: int, result: Result) -> None:
        if result.error_code:
            result = pending.rows[position].failed(result.error_code, result.error_message or "")
        else:
            self._finished += 1
            self._finished_tokens += sum(len(candidate.token_ids) for candidate in result.candidates)
        pending.results[position] = result
        pending.waiting -= 1
        if not pending.waiting:
            pending.settled.set()
        with self._changed:
            self._backlog -= 1
            if self._backlog == self._full_backlog - 1:
                self._changed.notify_all()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(condition)

    def _end(self, batch: str) -> None:
        ray.get(self._ledger.end.remote(batch))
        with self._changed:
            self._batches.pop(batch, None)
            self._changed.notify_all()

    def _die(self, error: EngineDeadError) -> NoReturn:
        """Have Ray start a new process: a failed engine may have left the device unusable."""
        try:
            ray.get(self._ledger.dying.remote(str(error), list(self._batches)))
        finally:
            os._exit(1)

    def _report(self) -> None:
        process = uuid.uuid4().hex
        while True:
            stats = self._engine.stats()
            effort = Effort(
                rows_in_hand=sum(pending.input_rows_done for pending in list(self._batches.values())),
                tokens=int(stats.get("generated_tokens") or stats.get("prompt_tokens", 0)),  # scoring generates none
                running=int(stats.get("running_requests", 0)),
                finished=self._finished,
                finished_tokens=self._finished_tokens,
            )
            self._ledger.report.remote(process, effort)
            time.sleep(_REPORT_INTERVAL_S)


def _calm_the_collector() -> None:
    """Left alone, it keeps walking the libraries' objects and the rows under way, with the engine's thread stopped."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
