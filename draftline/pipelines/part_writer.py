"""The job's actor: it reads a unit, runs its rows and commits its part."""

import math
import time
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from draftline.actors.worker import Loader, Worker
from draftline.actors.worker_rows import Row
from draftline.configs import JobConfig
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.input.chunks import read_staged
from draftline.pipelines.input.rows import RowReader
from draftline.pipelines.output.folder import OutputFolder
from draftline.pipelines.output.manifest import Unit
from draftline.pipelines.output.parts import Totals, results_table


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
