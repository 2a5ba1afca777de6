"""The job's actor: it reads a unit, runs its rows and commits its part, for each step that uses its model."""

import hashlib
import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from draftline.actors.worker import Loader, Worker
from draftline.configs import JobConfig
from draftline.configs.recipe import Step
from draftline.decoding.types import Result
from draftline.engine.table import CHAT_COLUMNS
from draftline.errors import DraftlineError, RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.draws import Draws
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.input.source import UnitReader
from draftline.pipelines.recipe.rows import StepRows, UnitRows, parent_columns
from draftline.pipelines.reuse import OldJob, Stock
from draftline.pipelines.steps.columns import StepColumns, carried_columns
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.parts import Footer, Totals
from draftline.prompts.rows import Row, RowEncoder


@dataclass(frozen=True)
class Task:
    """One step, as its actors need it."""

    step: Step
    folder: OutputFolder
    reader: UnitReader
    parent: OutputFolder | None = None
    old: OldJob | None = None


class Outcome(BaseModel):
    """What an actor says of a unit. A failure travels as data, which spares the user Ray's tracebacks."""

    unit: Unit
    footers: list[Footer] = []
    """One for each task."""
    failure: str | None = None
    refused: bool = False


class PartWriter:
    """The actor. Its tasks share one engine, so a model that serves several steps is loaded once."""

    def __init__(self, config: JobConfig, tasks: Sequence[Task], retry: bool, loader: Loader, ledger: Any) -> None:
        self._load_failure: Exception | None = None
        try:
            tasks[0].folder.check_still_ours()
            worker, checkpoint = Worker(config, loader, ledger), loader.checkpoint(config)
            self._writers = [StepWriter(task, worker, checkpoint, retry=retry) for task in tasks]
        except DraftlineError as error:
            self._load_failure = error
        except Exception as error:
            self._load_failure = DraftlineError(f"the model did not load: {type(error).__name__}: {error}")

    def __call__(self, block: pa.Table) -> pa.Table:
        outcomes = []
        for fields in block.to_pylist():
            outcomes.append(self._outcome(Unit(**fields)))
            if outcomes[-1].failure:
                break
        pa.default_memory_pool().release_unused()  # each of Ray's many threads would keep what its last part took
        return pa.table({"outcome": [outcome.model_dump_json(exclude_defaults=True) for outcome in outcomes]})

    def _outcome(self, unit: Unit) -> Outcome:
        outcome = Outcome(unit=unit)
        try:
            if self._load_failure:
                raise self._load_failure
            share = unit.rows / len(self._writers)
            for number, writer in enumerate(self._writers):
                outcome.footers.append(writer.write(unit, (number * share, (number + 1) * share)))
        except DraftlineError as error:
            return Outcome(unit=unit, failure=str(error), refused=isinstance(error, RefusedError))
        return outcome


class StepWriter:
    """Turns each unit into one step's part. Several threads call it at once."""

    def __init__(self, task: Task, worker: Worker, checkpoint: Checkpoint, *, retry: bool) -> None:
        self.task, self.checkpoint, self._worker, self._retry = task, checkpoint, worker, retry
        step, schema = task.step, task.folder.manifest.plan.columns()
        self._rows = StepRows(step, schema)
        self.columns = StepColumns(step.rules, step.path, schema) if step.rules else None

    @cached_property
    def encoder(self) -> RowEncoder:
        """Steps that share a worker have their own system prompts and tools, and copying compares prompts."""
        return RowEncoder(self.checkpoint, self.task.step.config.input)

    def write(self, unit: Unit, span: tuple[float, float]) -> Footer:
        """`span` is the stretch of the unit's progress, in input rows, that this step stands for."""
        folder, parent = self.task.folder, self.task.parent
        stored = folder.footer_of(unit)
        source = parent.footer_of(unit) if parent and stored else None
        up_to_date = stored and stored.parent_digest == (source.digest if source else "")
        if stored and up_to_date and not (self._retry and stored.totals.failed):
            return stored  # written by an earlier run, another driver, or this actor before it died
        try:
            return self._generate(_Part(self, unit, stored), span)
        except DraftlineError:
            # Another driver may have finished the job and tidied the staged input away.
            if stored is None and (theirs := folder.footer_of(unit)):
                return theirs
            raise

    def read(self, unit: Unit) -> tuple[UnitRows, str]:
        """The unit's rows, and the digest of the part that they came from."""
        task = self.task
        source = task.folder.manifest.plan.files[unit.file].source
        if not (task.parent and task.parent.manifest.step):
            return self._rows.from_input(task.reader.read(unit)), ""
        part, footer = task.parent.read_with_footer(unit, parent_columns(task.parent.manifest.step))
        return self._rows.from_parent(source, part), footer.digest

    def _generate(self, part: "_Part", span: tuple[float, float]) -> Footer:
        for draw in itertools.count():
            batch = f"{self.task.folder.manifest.name}:{part.unit.number}:{draw}"
            with self._worker.generating(batch, part.next_rows, span) as results:
                part.add(results)
                if part.draws.finished:
                    footer = part.commit()
                    break
            span = (span[1], span[1])
        return footer


class _Part:
    """One part on its way. With `stored`, it replaces that part, and copies every candidate that still holds."""

    draws: Draws

    def __init__(self, writer: StepWriter, unit: Unit, stored: Footer | None) -> None:
        self.unit, self._writer, self._task, self._stored = unit, writer, writer.task, stored
        self._started = self._paused = self._waited = 0.0
        self._reused: Stock | None = None

    def next_rows(self) -> list[Row]:
        """The worker calls this only when the engine is about to need rows, so waiting parts hold none."""
        if not self._started:
            self._started = time.time()
            self._begin()
        else:
            self._waited += time.time() - self._paused
        return self.draws.next_rows()

    def add(self, results: Sequence[Result]) -> None:
        log_notes(results)
        self.draws.add(results)
        self._paused = time.time()

    def commit(self) -> Footer:
        table, folder, rules = self.draws.table(), self._task.folder, self._task.step.rules
        before = self._stored.totals if self._stored else Totals()
        drafts = {name: count + getattr(before, name) for name, count in self.draws.drafts.items()}
        reused = min(before.reused + (self.draws.copied[self._reused] if self._reused else 0), len(table))
        footer = Footer(
            job_id=folder.manifest.job_id,
            unit=self.unit.number,
            totals=Totals.of(table).model_copy(update=drafts | {"reused": reused}),
            started=self._started,
            ended=time.time(),
            waited=self._waited,
            digest=_digest(table.select([*carried_columns(rules), "kept"]), self._parent_digest) if rules else "",
            parent_digest=self._parent_digest,
        )
        if folder.manifest.format_version == 1:
            table = table.drop_columns(list(CHAT_COLUMNS))
        return folder.commit(self.unit, table, footer, replace=self._stored is not None)

    def _begin(self) -> None:
        writer, task = self._writer, self._task
        rows, self._parent_digest = writer.read(self.unit)
        ids = [row.id for row in rows.rows]
        stocks = [Stock(task.folder, [self.unit], ids)] if self._stored else []
        if task.old:
            self._reused = Stock(task.old.folder, task.old.units_of(rows.root_ids.unique().to_pylist()), ids)
            stocks.append(self._reused)
        self.draws = Draws(
            rows,
            encoder=writer.encoder if stocks or task.step.rules else None,
            context=writer.checkpoint.max_length,
            stocks=stocks,
            columns=writer.columns,
            until=task.step.rules.until if task.step.rules else None,
        )
        if task.old and stocks[-1].unreadable:
            logging.getLogger(__name__).warning("a worker cannot read some parts of %s", task.old.folder.location)


def log_notes(results: Sequence[Result]) -> None:
    """An actor's log reaches the user, each warning once."""
    for note in {note for result in results for note in result.notes}:
        logging.getLogger(__name__).warning(note)


def _digest(table: pa.Table, parent_digest: str) -> str:
    digest = hashlib.sha256(parent_digest.encode())
    for batch in table.to_batches():
        digest.update(batch.serialize())
    return digest.hexdigest()[:32]
