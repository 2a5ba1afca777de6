"""How the input is cut into units, as the manifest stores it."""

import base64
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
from pydantic import BaseModel, PositiveInt

from draftline.pipelines.input.rows import Source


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

    @property
    def source(self) -> Source:
        return Source(self.name, self.format, self.prompt_column, self.id_column)


class Unit(NamedTuple):
    """A range of one file's rows. It becomes one part."""

    number: int
    file: int
    start: int
    rows: int

    @property
    def part_name(self) -> str:
        return f"part-{self.number:06d}.parquet"


class Plan(BaseModel, frozen=True):
    rows_total: int
    rows_per_part: PositiveInt
    limit: int | None
    input_schema: str
    """An Arrow schema, serialised, in base64."""
    files: list[PlannedFile]
    row_bytes: int = 0
    """Of an input row, on average."""

    def units(self) -> Iterator[Unit]:
        number = 0
        for position, file in enumerate(self.files):
            for first, end in itertools.pairwise([0, *file.cuts, file.rows]):
                for start in range(first, end, self.rows_per_part):
                    yield Unit(number, position, start, min(self.rows_per_part, end - start))
                    number += 1

    def columns(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.input_schema)))

    def with_columns(self, schema: pa.Schema) -> "Plan":
        return self.model_copy(update={"input_schema": encode_schema(schema)})


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()
