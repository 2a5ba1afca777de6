"""Rows as the input's files have them, with where each came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from draftline.pipelines.input.images import JobImages
from draftline.pipelines.input.schema import conform
from draftline.prompts.arrow_records import record_values
from draftline.prompts.image_sources import ImageReader

ARROW_FORMATS = ("parquet", "arrow", "dataset")
BATCH = "openai-batch"
SEEDS = "seeds"


@dataclass(frozen=True)
class SourceFile:
    """What a row needs to know of the file that it came from."""

    name: str
    format: str
    prompt_column: str | None
    id_column: str | None

    @property
    def from_arrow(self) -> bool:
        """Whether its structs hold nulls for the keys that only other rows have."""
        return self.format in ARROW_FORMATS


@dataclass(frozen=True)
class SourceRows:
    """Some consecutive rows of the input. Every field has one item for each row."""

    ids: pa.Array
    inputs: pa.StructArray
    """The output's `input` column, in the types that the whole job uses."""
    origins: Sequence[str]
    """Where the user can find each row, such as `a.jsonl line 3`."""
    errors: Sequence[str | None]
    """Why a row cannot be used: its record is unreadable, or it lacks its id or a cell that the prompt needs."""
    files: Sequence[SourceFile]
    images: JobImages
    _raw: Sequence[pa.Array]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self._raw)

    def records(self) -> list[dict[str, Any] | None]:
        """The values as the file has them, whatever other rows hold. None for an unreadable record."""
        return [record for piece in self._raw for record in record_values(piece)]

    def image_readers(self, rows: Iterable[int]) -> list[ImageReader]:
        """For each of these rows, the reader that finds paths from its own file's folder."""
        readers = {file.name: self.images.reader(file.name) for file in set(self.files)}
        return [readers[self.files[row].name] for row in rows]

    @classmethod
    def of(cls, file: SourceFile, start: int, chunk: pa.Table, schema: pa.Schema, images: JobImages) -> "SourceRows":
        """The rows of a chunk that begins at the file's record number `start`."""
        records, own_ids = chunk["record"].combine_chunks(), chunk["id"].to_pylist()
        ids = [own or positional_id(file.name, index) for index, own in enumerate(own_ids, start)]
        no_id = file.id_column and f"its {file.id_column} is empty, or is neither text nor a number"
        errors = [
            error or (None if own else no_id) for own, error in zip(own_ids, chunk["error"].to_pylist(), strict=True)
        ]
        origins = [place_name(file.name, file.format, line) for line in chunk["line"].to_pylist()]
        inputs = _input_column(records, schema)
        return cls(pa.array(ids, pa.string()), inputs, origins, errors, [file] * len(ids), images, [records])

    @classmethod
    def join(cls, pieces: Iterable["SourceRows"]) -> "SourceRows":
        pieces = list(pieces)
        if len(pieces) == 1:
            return pieces[0]
        return cls(
            pa.concat_arrays([piece.ids for piece in pieces]),
            pa.concat_arrays([piece.inputs for piece in pieces]),
            [origin for piece in pieces for origin in piece.origins],
            [error for piece in pieces for error in piece.errors],
            [file for piece in pieces for file in piece.files],
            pieces[0].images,
            [raw for piece in pieces for raw in piece._raw],
        )


def positional_id(name: str, index: int) -> str:
    return f"{name}:{index + 1}"


def place_name(name: str, file_format: str, line: int) -> str:
    """Where the user can find a record."""
    word = "record" if file_format == "json" else "row" if file_format in (*ARROW_FORMATS, "xlsx", SEEDS) else "line"
    return f"{name} {word} {line}"


def _input_column(records: pa.Array, schema: pa.Schema) -> pa.StructArray:
    typed = {field.name for field in records.type} if pa.types.is_struct(records.type) else set()
    values = [None] * len(records) if typed else record_values(records)
    columns = [
        conform(
            records.field(field.name) if field.name in typed else [(row or {}).get(field.name) for row in values], field
        )
        for field in schema
    ]
    fields = [field.remove_metadata() for field in schema]
    return pa.StructArray.from_arrays(columns, fields=fields, mask=records.is_null())
