"""Running units on a pool of actors through Ray Data. One block is one unit, and its actor reads and writes it."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import pyarrow as pa
import ray
import ray.data
from pydantic import BaseModel
from ray.data._internal.execution import streaming_executor_state

from draftline.actors.cluster import Pool, muted_stderr
from draftline.actors.worker import Loader, Worker
from draftline.actors.worker_rows import Row
from draftline.configs import JobConfig
from draftline.console import last_line
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.input.chunks import read_staged
from draftline.pipelines.input.rows import RowReader
from draftline.pipelines.output.folder import OutputFolder
from draftline.pipelines.output.manifest import Unit
from draftline.pipelines.output.parts import Totals, results_table

# A part waits for its slowest row. With this many rows in reach for each slot of the batch, the engine stays
# full even if only one row in so many is long.
_ROWS_IN_REACH_PER_SEQUENCE = 32
_FEWEST_CALLS, _MOST_CALLS = 4, 256
# Units are queued well ahead, and Ray Data's ten passes a second cost a small machine a few percent of its speed.
_SCHEDULING_INTERVAL_S = 0.4


class Outcome(BaseModel):
    """What an actor says of a unit. A failure travels as data, which spares the user Ray's tracebacks."""

    unit: Unit
    totals: Totals = Totals()
    started: float = math.inf
    ended: float = 0.0
    failure: str | None = None
    refused: bool = False


class PartWriter:
    """The actor: turns each unit into its part."""

    def __init__(self, config: JobConfig, folder: OutputFolder, retry: bool, loader: Loader, ledger: Any) -> None:
        self._folder, self._retry = folder, retry
        self._schema = folder.manifest.plan.columns()
        self._rows = RowReader(config)
        self._load_failure: Exception | None = None
        try:
            folder.check_still_ours()
            self._worker = Worker(config, loader, ledger)
        except DraftlineError as error:
            self._load_failure = error
        except Exception as error:
            self._load_failure = DraftlineError(f"the model did not load: {type(error).__name__}: {error}")

    def __call__(self, block: pa.Table) -> pa.Table:
        outcomes = [
            self._outcome(Unit(**fields)).model_dump_json(exclude_defaults=True) for fields in block.to_pylist()
        ]
        return pa.table({"outcome": outcomes})

    def _outcome(self, unit: Unit) -> Outcome:
        started = time.time()
        try:
            if self._load_failure:
                raise self._load_failure
            return Outcome(unit=unit, totals=self._write(unit), started=started, ended=time.time())
        except DraftlineError as error:
            return Outcome(unit=unit, failure=str(error), refused=isinstance(error, RefusedError))

    def _write(self, unit: Unit) -> Totals:
        stored = self._folder.totals_of(unit)
        if stored and not (self._retry and stored.failed):  # by another driver, or by this actor before it died
            return stored
        try:
            return self._generate(unit, stored)
        except DraftlineError:
            # Another driver may have finished the job and tidied the staged input away.
            if stored is None and (theirs := self._folder.totals_of(unit)):
                return theirs
            raise

    def _generate(self, unit: Unit, stored: Totals | None) -> Totals:
        work = _UnitWork(self._folder, unit, self._rows, self._schema, redo=stored is not None)
        with self._worker.generating(str(unit.number), work.read_rows) as results:
            totals = Totals.of(results) + (stored.without_errors() if stored else Totals())
            table = work.merge(results_table(results, work.inputs))
            self._folder.commit(unit, table, totals, replace=stored is not None)
        return totals


class _UnitWork:
    """A unit's rows. With `redo`, only those that its part has as errors."""

    def __init__(self, folder: OutputFolder, unit: Unit, reader: RowReader, schema: pa.Schema, *, redo: bool) -> None:
        self._folder, self._unit, self._reader, self._schema, self._redo = folder, unit, reader, schema, redo
        self._kept: pa.Table | None = None

    def read_rows(self) -> list[Row]:
        unit = self._unit
        chunk = read_staged(self._folder.staging, unit.file, unit.start, unit.rows)
        source = self._folder.manifest.plan.files[unit.file].source
        rows, self.inputs = self._reader.read(source, unit.start, chunk, self._schema)
        if not self._redo:
            return rows
        part = self._folder.read_part(unit)
        self._kept = part.filter(part["error_code"].is_null())
        self._positions = {row.id: position for position, row in enumerate(rows)}
        good = set(self._kept["id"].to_pylist())
        self.inputs = self.inputs.filter(pa.array([row.id not in good for row in rows]))
        return [row for row in rows if row.id not in good]

    def merge(self, fresh: pa.Table) -> pa.Table:
        if self._kept is None:
            return fresh
        table = pa.concat_tables([self._kept.cast(fresh.schema), fresh])
        places = [self._positions[row_id] for row_id in table["id"].to_pylist()]
        return table.take(sorted(range(len(places)), key=places.__getitem__))


def actor_pool(pool: Pool, config: JobConfig, rows_per_block: int, blocks: int | None = None) -> dict[str, Any]:
    """The `map_batches` keywords that keep each actor's engine full, and leave blocks for every actor."""
    wanted = math.ceil(_ROWS_IN_REACH_PER_SEQUENCE * config.engine.max_sequences / rows_per_block)
    calls = min(max(wanted, _FEWEST_CALLS), _MOST_CALLS)
    if blocks is not None:
        calls = min(calls, math.ceil(blocks / pool.actors))
    compute = ray.data.ActorPoolStrategy(
        size=pool.actors,
        max_concurrent_calls_per_actor=calls,
        max_tasks_in_flight_per_actor=calls,
        enable_true_multi_threading=True,
    )
    return {"compute": compute, "batch_size": None, "batch_format": "pyarrow", **pool.actor_options()}


@contextlib.contextmanager
def running(
    units: Sequence[Unit],
    config: JobConfig,
    folder: OutputFolder,
    pool: Pool,
    *,
    retry: bool,
    loader: Loader,
    ledger: Any,
) -> Iterator[Iterator[Outcome]]:
    """The units' outcomes as they finish. Leaving the block stops the actors."""
    with (
        _silenced("ray.data"),
        mock.patch.object(streaming_executor_state, "WAIT_FOR_TASK_COMPLETION_TIMEOUT_S", _SCHEDULING_INTERVAL_S),
    ):
        dataset = ray.data.from_blocks([pa.Table.from_pylist([unit._asdict()]) for unit in units])
        context = dataset.context
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.preserve_order = False
        context.execution_no_progress_timeout_s = -1  # a slow job is not a stuck one
        context.memory_usage_poll_interval_s = None
        context.issue_detectors_config.detectors = []
        dataset = dataset.map_batches(
            PartWriter,
            fn_constructor_args=(config, folder, retry, loader, ledger),
            **actor_pool(pool, config, math.ceil(sum(unit.rows for unit in units) / len(units)), len(units)),
        )
        # Ray Data's public iterators leave the actors working when the reader gives up.
        executor = dataset._create_executor()
        try:
            with muted_stderr():  # a false alarm about the actors' constructor arguments
                bundles = dataset._build_bundle_iterator(executor)
            yield _outcomes(bundles)
        finally:
            executor.shutdown(force=True)


def _outcomes(bundles: Iterator[Any]) -> Iterator[Outcome]:
    try:
        for bundle in bundles:
            for block in ray.get(list(bundle.block_refs)):
                for outcome in map(Outcome.model_validate_json, block["outcome"].to_pylist()):
                    if outcome.failure:
                        raise (RefusedError if outcome.refused else DraftlineError)(outcome.failure)
                    yield outcome
    except ray.exceptions.RayError as error:
        raise DraftlineError(f"Ray stopped the job ({last_line(error)}); run the same command to resume") from error


@contextlib.contextmanager
def _silenced(name: str) -> Iterator[None]:
    console = [handler for handler in logging.getLogger(name).handlers if handler.name == "console"]
    levels = [handler.level for handler in console]
    for handler in console:
        handler.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for handler, level in zip(console, levels, strict=True):
            handler.setLevel(level)
