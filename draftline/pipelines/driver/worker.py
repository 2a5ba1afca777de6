"""A worker: it takes each unit through the steps of one stage, and commits a part for each."""

import hashlib
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import BaseModel

from draftline.actors.ledger import Effort, Ledger, Tallies, Tally
from draftline.actors.model import Loader, Model
from draftline.configs import Sections, Settings
from draftline.errors import DraftlineError, RefusedError, shortened
from draftline.pipelines.generation.reuse import OldJob
from draftline.pipelines.input.source import Unit, UnitReader
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.part import Part
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.journal import PartJournal
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.parts import FORMAT_VERSION, Footer, Totals, joined_digest
from draftline.pipelines.store.rows import CARRIED_COLUMNS

_REPORT_INTERVAL_S = 1
_KEPT_ON_RETRY = ("drafted_tokens", "accepted_tokens", "verified_steps", "reused", "reused_tokens", "paid_tokens")


@dataclass(frozen=True)
class Task:
    """One step, as its workers need it."""

    step: Step[Any]
    scratch: Location
    parent_digest: str | None = None
    """For a step over the whole set: that of all the parts which it has decided on."""
    old: OldJob | None = None


@dataclass(frozen=True)
class Stage:
    """Consecutive steps that share their workers, and so at most one model."""

    tasks: Sequence[Task]
    settings: Sections
    """Those that the workers are placed by. If a step generates, they are its `Settings`."""
    device: str
    output: JobOutput
    reader: UnitReader
    loader: Loader
    retry: bool
    context_length: int | None
    paid_tokens: int = 0
    """What counts against `model.api.max_total_tokens` already."""


class Outcome(BaseModel):
    """What a worker says of a unit. A failure travels as data, which spares the user Ray's tracebacks."""

    unit: Unit
    footers: list[Footer] = []
    """One for each task."""
    failure: str | None = None
    refused: bool = False

    def check(self) -> None:
        if self.failure:
            raise (RefusedError if self.refused else DraftlineError)(self.failure)


class Backlog(NamedTuple):
    """The rows that a worker has taken on."""

    unfinished: int
    queued: int
    """Those of them that have yet to get a place in the engine's batch."""
    slowdown: float = 1
    """How many times slower than the average worker it is."""


class Worker:
    """Several threads call `write` at once."""

    def __init__(self, stage: Stage, join: Callable[[], Ledger]) -> None:
        """`join` gives the run's ledger. Whatever fails here is reported with the first unit."""
        self._stage, self._tallies, self._closed = stage, Tallies(), threading.Event()
        self._model: Model | None = None
        self._failure: Exception | None = None
        self._slowdown = 1.0
        try:
            self._ledger = join()
            self._start()
        except Exception as error:
            self._failure = error

    def write(self, unit: Unit) -> Outcome:
        try:
            if self._failure:
                raise self._failure
            outcome = Outcome(unit=unit, footers=[self._run(task, unit) for task in self._stage.tasks])
            if not (self._model and self._model.engine):
                self._ledger.stored()
            return outcome
        except DraftlineError as error:
            return Outcome(unit=unit, failure=str(error), refused=isinstance(error, RefusedError))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {shortened(error)} (in {place.name}, {place.filename}:{place.lineno})"
            return Outcome(unit=unit, failure=f"a worker failed on {unit.part_name} with {cause}")
        finally:
            for task in self._stage.tasks:
                self._tallies.pop((task.step.name, unit.number), None)

    def backlog(self, in_hand: Collection[Unit]) -> Backlog:
        generating = [task.step.name for task in self._stage.tasks if self._model and task.step.model_key]
        begun = {number for (name, number), tally in self._tallies.copy().items() if name in generating and tally.rows}
        unread = sum(unit.rows for unit in in_hand if unit.number not in begun)
        if self._model is None:
            return Backlog(unread, unread)
        return Backlog(unread + self._model.unfinished, unread + self._model.waiting, self._slowdown)

    def close(self) -> None:
        self._closed.set()
        if self._model:
            self._model.close()

    def _start(self) -> None:
        stage, folders = self._stage, [self._stage.output.step(task.step.name) for task in self._stage.tasks]
        folders[0].check_still_ours()
        if isinstance(stage.settings, Settings):
            self._model = Model(stage.settings, stage.loader, self._ledger)
            revision = next(folder.manifest.model_revision for folder in folders if folder.manifest.has_model)
            if not self._model.source.matches(revision):
                raise RefusedError(f"a worker finds other files in {stage.settings.model.name} than the job began with")
        threading.Thread(target=self._report, name="report", daemon=True).start()
        for task in stage.tasks:
            task.step.load(stage.device)

    def _run(self, task: Task, unit: Unit) -> Footer:
        """Takes the unit through one step, and keeps its tally for the progress display."""
        tally = self._tallies[task.step.name, unit.number] = Tally()
        footer = self._write(task, unit, tally)
        tally.rows = tally.rows_done = footer.totals.rows
        tally.candidates, tally.kept = footer.totals.candidates, footer.totals.kept
        return footer

    def _write(self, task: Task, unit: Unit, tally: Tally) -> Footer:
        stage, folder = self._stage, self._stage.output.step(task.step.name)
        part = Part(unit, stage.output, stage.reader, task.scratch, self._model, folder.footer_of(unit), old=task.old)
        part.tally = tally
        if (stored := part.replaces) and stored.format_version == FORMAT_VERSION:
            part.is_current = stored.parent_digest == (task.parent_digest or self._parent_digest_now(folder, unit))
            if part.is_current and not (stage.retry and stored.totals.has_errors):
                return stored  # written by an earlier run, another driver, or this worker before it died
        if folder.manifest.has_model and folder.manifest.config.model.api:
            part.journal = PartJournal(stage.output.staging, task.step.name, unit.number, stored)
        try:
            table = task.step.run(part)
            footer = folder.commit(unit, table, self._footer(task, part, table), replace=stored is not None)
        except DraftlineError:
            # Another driver may have finished the job and tidied the staged input away.
            if stored is None and (theirs := folder.footer_of(unit)):
                return theirs
            raise
        if part.journal:
            part.journal.remove()
        return footer

    def _parent_digest_now(self, folder: OutputFolder, unit: Unit) -> str:
        footers = [self._stage.output.step(name).footer_of(unit) for name in folder.manifest.sources]
        return joined_digest([footer.digest if footer else "-" for footer in footers])

    def _footer(self, task: Task, part: Part, table: pa.Table) -> Footer:
        step, manifest = task.step, self._stage.output.step(task.step.name).manifest
        totals = part.totals + Totals.of(table, branches=step.branches, generates=manifest.has_model)
        totals.paid_tokens = part.journal.tokens() if part.journal else 0
        if part.replaces:
            totals += Totals(**{name: getattr(part.replaces.totals, name) for name in _KEPT_ON_RETRY})
            totals.reused = min(totals.reused, len(table))
        parent_digest = task.parent_digest or joined_digest([part.digests[name] for name in manifest.sources])
        handed_on = [*CARRIED_COLUMNS, *step.own_columns.names, "kept"]
        engine = self._model.engine if self._model and manifest.has_model else None
        return Footer(
            format_version=FORMAT_VERSION,
            job_id=manifest.job_id,
            unit=part.unit.number,
            totals=totals,
            started=part.started,
            ended=time.time(),
            waited=part.waited,
            digest=_digest(table.select(handed_on), parent_digest) if step.name else "",
            parent_digest=parent_digest,
            kernel_paths=sorted(part.kernel_paths),
            reproducible=all(part.kernel_paths.values()),
            context_length=engine.context_length if engine else None,
        )

    def _report(self) -> None:
        process = uuid.uuid4().hex
        while not self._closed.is_set():
            effort = self._model.effort() if self._model else Effort()
            self._slowdown = self._ledger.report(process, effort, dict(self._tallies))
            self._closed.wait(_REPORT_INTERVAL_S)


def _digest(table: pa.Table, parent_digest: str) -> str:
    digest = hashlib.sha256(parent_digest.encode())
    for batch in table.to_batches():
        digest.update(batch.serialize())
    return digest.hexdigest()[:32]
