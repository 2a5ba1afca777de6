"""The values that a decision over the whole set reads, and the verdicts that it leaves for each unit.

Rows are numbered from 0 in input order. A block is a run of units whose values one task can hold.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftline.errors import RefusedError
from draftline.pipelines.curation.scratch import Tasks, read_table, run_phase, write_table
from draftline.pipelines.curation.words import Integers
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.store.locations import Location

MAX_ROWS = 2**31
BLOCK_BYTES = 32 << 20
MAX_BLOCKS = 512
"""Every block may send a piece to every other, so beyond this many the blocks grow instead."""
_ERROR_COLUMNS = ["error_code", "error_message"]
_KEY_BYTES_PER_ROW = 400
_ROWS_PER_READING_TASK = 16_384

ReadValues = Callable[[Unit], pa.Table]
"""Gives a unit's rows: `id`, `index`, the values to compare, and `failure`, which is null if the row can be judged."""


@dataclass(frozen=True)
class Block:
    scratch: Location
    first_row: int
    units: dict[int, int]
    """The number of rows in each, by the unit's number."""

    @property
    def rows(self) -> int:
        return sum(self.units.values())

    def tables(self, columns: list[str]) -> Iterator[pa.Table]:
        """For each unit, these columns of the rows that can be judged, and their numbers as `row`."""
        start = self.first_row
        for unit, rows in self.units.items():
            table = read_table(_values_file(self.scratch, unit), [*columns, "failure"])
            numbered = table.select(columns).append_column("row", pa.array(np.arange(start, start + rows)))
            yield numbered.filter(table["failure"].is_null()) if table["failure"].null_count < rows else numbered
            start += rows

    def read(self, columns: list[str], rows: Integers | None = None) -> pa.Table:
        """All of `tables`, or only the given rows, in input order."""
        return pa.concat_tables(
            table if rows is None else table.filter(np.isin(table["row"].to_numpy(), rows))
            for table in self.tables(columns)
        )

    def write_verdicts(self, verdicts: pa.Table) -> None:
        """Store a verdict for each row of the block. Those that `verdicts` lacks in its column `row` get nulls."""
        places = np.full(self.rows, -1)
        places[verdicts["row"].to_numpy() - self.first_row] = np.arange(len(verdicts))
        every_row = verdicts.drop_columns("row").take(pa.array(places, mask=places < 0))
        start = 0
        for unit, rows in self.units.items():
            failures = read_table(_values_file(self.scratch, unit), ["failure"])["failure"]
            table = every_row.slice(start, rows).append_column("failure", failures)
            write_table(_verdicts_file(self.scratch, unit), table)
            start += rows


def collect(tasks: Tasks, read: ReadValues) -> list[Block]:
    """Work out and store every unit's values once, and group the units into blocks."""
    runs = dict(enumerate(_runs([unit.rows for unit in tasks.units], _ROWS_PER_READING_TASK)))
    items = {number: tasks.units[run] for number, run in runs.items()}
    stored = run_phase(tasks, "values", partial(_store_values, tasks.scratch, read), items)
    sizes = list(itertools.chain.from_iterable(stored.values()))
    weights = [size + rows * _KEY_BYTES_PER_ROW for _, rows, size in sizes]
    blocks, first_row = [], 0
    for run in _runs(weights, max(BLOCK_BYTES, sum(weights) // MAX_BLOCKS)):
        blocks.append(Block(tasks.scratch, first_row, {unit: rows for unit, rows, _ in sizes[run]}))
        first_row += blocks[-1].rows
    if first_row > MAX_ROWS:
        raise RefusedError(f"the step reads {first_row:,} rows, and can compare at most {MAX_ROWS:,}; split the input")
    return blocks


def block_of(rows: Integers, blocks: Sequence[Block]) -> Integers:
    return np.searchsorted([block.first_row for block in blocks], rows, side="right") - 1


def read_verdicts(scratch: Location, unit: Unit) -> pa.Table:
    """One row for each that the unit had, with its `failure`."""
    return read_table(_verdicts_file(scratch, unit.number))


def for_decision(rows: pa.Table, **values: Any) -> pa.Table:
    """What a decision over the whole set reads of these rows."""
    errors = [rows[name].combine_chunks() for name in _ERROR_COLUMNS]
    failure = pa.StructArray.from_arrays(errors, _ERROR_COLUMNS, mask=errors[0].is_null())
    return pa.table({"id": rows["id"], "index": rows["index"], "failure": failure, **values})


def with_verdicts(rows: pa.Table, verdicts: pa.Table, columns: Sequence[str]) -> pa.Table:
    """`rows` with these columns of their verdicts, and with the errors that they had when they were judged."""
    for name in _ERROR_COLUMNS:
        rows = rows.set_column(rows.schema.get_field_index(name), name, pc.struct_field(verdicts["failure"], name))
    for name in columns:
        rows = rows.append_column(name, verdicts[name])
    return rows


def _store_values(scratch: Location, read: ReadValues, _: int, units: Sequence[Unit]) -> list[tuple[int, int, int]]:
    sizes = []
    for unit in units:
        write_table(_values_file(scratch, unit.number), values := read(unit))
        sizes.append((unit.number, len(values), values.nbytes))
    return sizes


def _runs(weights: list[int], target: int) -> Iterator[slice]:
    """Consecutive ranges, each of which ends as soon as it weighs `target`."""
    start = weight = 0
    for end, each in enumerate(weights, 1):
        weight += each
        if weight >= target or end == len(weights):
            yield slice(start, end)
            start, weight = end, 0


def _values_file(scratch: Location, unit: int) -> Location:
    return scratch / "values" / f"{unit}.parquet"


def _verdicts_file(scratch: Location, unit: int) -> Location:
    return scratch / "verdicts" / f"{unit}.parquet"
