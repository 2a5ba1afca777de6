"""Phases of tasks that exchange tables through a scratch folder, and that go on after a kill from where they were."""

import contextlib
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from draftline.console import say
from draftline.errors import DraftlineError
from draftline.pipelines.curation.words import Integers
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.store.locations import Location

_BATCH_ROWS = 1 << 16
_NEWS_INTERVAL_S = 10


class Tasks(Protocol):
    """What a decision over the whole set needs from the driver."""

    @property
    def units(self) -> Sequence[Unit]: ...

    @property
    def scratch(self) -> Location: ...

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]: ...


class Piece(NamedTuple):
    """A table that one task wrote for another: a range of bytes in the writer's file."""

    file: Location
    start: int
    end: int

    def read(self) -> pa.Table:
        data = self.file.attempt("read", self.file.fs.cat_file, self.file.path, start=self.start, end=self.end)
        return pa.ipc.open_stream(data).read_all()


Addressed = Iterator[tuple[int, pa.Table]]
"""Tables, each with the number of the task that will read it."""


def run_phase(tasks: Tasks, name: str, function: Callable[[int, Any], Any], items: Mapping[int, Any]) -> dict[int, Any]:
    """Call `function(number, item)` for each item. Results are stored as JSON, and a stored one is not made again."""
    results, announced = {}, time.monotonic()
    made = tasks.map(partial(_run_once, tasks.scratch / name, function), list(items.items()))
    for number, result in zip(items, made, strict=True):
        results[number] = result
        if time.monotonic() > announced + _NEWS_INTERVAL_S:
            say(f"Deciding on the whole set: {name}, {len(results):,} of {len(items):,} tasks done")
            announced = time.monotonic()
    return results


def shuffle(
    tasks: Tasks, name: str, function: Callable[[int, Any], Addressed], items: Mapping[int, Any]
) -> dict[int, list[Piece]]:
    """Run a phase whose tasks yield tables for the tasks of the next one. Returns the pieces for each of those."""
    folder, pieces = tasks.scratch / name, defaultdict(list)
    for number, written in run_phase(tasks, name, partial(_write_pieces, folder, function), items).items():
        file = folder / f"{number}.pieces"
        for reader, start, end in written:
            pieces[reader].append(Piece(file, start, end))
    return dict(sorted(pieces.items()))


def address(table: pa.Table, readers: Integers) -> Addressed:
    """Split `table` by each row's reader, keeping the order of the rows."""
    order = np.argsort(readers, kind="stable")
    for reader, start, count in zip(*np.unique(readers[order], return_index=True, return_counts=True), strict=True):
        yield int(reader), table.take(order[start : start + count])


def query(sql: str, schema: pa.Schema, tables: Iterable[pa.Table], memory_mb: int) -> Iterator[pa.Table]:
    """Stream `tables`, which `sql` calls `given`, through DuckDB. It spills to disk beyond `memory_mb`."""
    failures: list[Exception] = []

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            for table in tables:
                yield from table.to_batches()
        except DraftlineError as error:  # DuckDB would turn it into an error of its own
            failures.append(error)
            raise

    with tempfile.TemporaryDirectory(prefix="draftline-sort-") as spill:
        settings: dict[str, Any] = {"threads": 1, "memory_limit": f"{memory_mb}MB", "temp_directory": spill}
        with contextlib.closing(duckdb.connect(config=settings)) as database:
            database.register("given", pa.RecordBatchReader.from_batches(schema, batches()))
            try:
                for batch in database.sql(sql).to_arrow_reader(_BATCH_ROWS):
                    yield pa.Table.from_batches([batch])
            except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
                raise DraftlineError(f"cannot sort in {spill} ({error}); free space there, or set TMPDIR") from None
            except duckdb.Error as error:
                raise (failures or [error])[0] from None


def write_table(file: Location, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=False, write_statistics=False)
    file.write(sink.getvalue().to_pybytes())


def read_table(file: Location, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(read_bytes(file))).read(columns, use_threads=False)


def read_bytes(file: Location) -> bytes:
    if (data := file.read()) is None:
        raise DraftlineError(f"{file} was deleted while the job was unfinished; delete the folder that held it too")
    return data


def _run_once(folder: Location, function: Callable[[int, Any], Any], numbered: tuple[int, Any]) -> Any:
    file = folder / f"{numbered[0]}.json"
    if (stored := file.read()) is None:
        file.write(stored := json.dumps(function(*numbered)).encode())
    return json.loads(stored)


def _write_pieces(
    folder: Location, function: Callable[[int, Any], Addressed], number: int, item: Any
) -> list[tuple[int, int, int]]:
    written, start = [], 0
    with (folder / f"{number}.pieces").writing() as file:
        for reader, table in function(number, item):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as stream:
                stream.write_table(table)
            size = file.write(sink.getvalue().to_pybytes())
            written.append((reader, start, start + size))
            start += size
    return written
