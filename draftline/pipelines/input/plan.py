"""How the input is cut into units, as the manifest stores it."""

import base64
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
from pydantic import BaseModel, PositiveInt

from draftline.pipelines.input.source_rows import BATCH, SourceFile


class PlannedFile(BaseModel, frozen=True):
    name: str
    format: str
    rows: int
    prompt_column: str | None
    id_column: str | None
    size: int
    stamp: str
    digest: str
    context_column: str | None = None
    cuts: list[int] = []
    """The rows at which a part starts early, so that long rows make no large part."""
    shares_part: bool = False
    """Whether all its rows go into the last part of the files before it."""

    @property
    def source(self) -> SourceFile:
        return SourceFile(self.name, self.format, self.prompt_column, self.id_column)


class Unit(NamedTuple):
    """Consecutive rows that become one part. They begin at row `start` of a file, and may run on into later files."""

    number: int
    file: int
    start: int
    rows: int

    @property
    def part_name(self) -> str:
        return f"part-{self.number:06d}.parquet"


class Span(NamedTuple):
    """Consecutive rows of one file."""

    file: int
    start: int
    rows: int


class Plan(BaseModel, frozen=True):
    rows_total: int
    rows_per_part: PositiveInt
    limit: int | None
    input_schema: str
    """An Arrow schema, serialised, in base64."""
    files: list[PlannedFile]
    row_bytes: int = 0
    """Of an input row, on average."""
    seed: int = 0
    """That of the draws, if the rows are made from `input.seeds`."""

    def units(self) -> Iterator[Unit]:
        units: list[Unit] = []
        for position, file in enumerate(self.files):
            if file.shares_part:
                units[-1] = units[-1]._replace(rows=units[-1].rows + file.rows)
                continue
            for first, end in itertools.pairwise([0, *file.cuts, file.rows]):
                for start in range(first, end, self.rows_per_part):
                    units.append(Unit(len(units), position, start, min(self.rows_per_part, end - start)))
        return iter(units)

    def spans(self, unit: Unit) -> Iterator[Span]:
        """The unit's rows, file by file."""
        file, start, left = unit.file, unit.start, unit.rows
        while left:
            if rows := min(left, self.files[file].rows - start):
                yield Span(file, start, rows)
            file, start, left = file + 1, 0, left - rows

    def has_batch_requests(self, unit: Unit) -> bool:
        """Whether the unit's rows are OpenAI Batch requests. Either all of them are, or none is."""
        return self.files[unit.file].format == BATCH

    def columns(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.input_schema)))

    def with_columns(self, schema: pa.Schema) -> "Plan":
        return self.model_copy(update={"input_schema": encode_schema(schema)})


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()
