"""The copy of the input that workers read.

Most formats cannot be read from the middle, so planning copies each file once into the output folder. Every thousand
rows have a staged file. Where they take several chunks, that file holds the first and lists the others, and is written
last.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from draftline.pipelines.input.schema import ColumnTypes
from draftline.pipelines.store.locations import Location, StorageError

CHUNK_ROWS = 1000
_LATER_STARTS = b"draftline.later_starts"


class Chunk(NamedTuple):
    """Consecutive records of a file. A chunk never crosses a multiple of `CHUNK_ROWS`."""

    start: int
    table: pa.Table
    types: ColumnTypes
    sizes: list[int]
    """About how many bytes each record has."""
    values: list[dict[str, Any] | None]
    """Of each record, at least what planning reads: its `decoding` and its conversation."""


def chunk_table(ids: list[Any], lines: list[int], errors: list[Any], records: pa.Array) -> pa.Table:
    """A record is JSON text, or a struct if it came from Parquet or Arrow."""
    schema = pa.schema({"id": pa.string(), "line": pa.int64(), "error": pa.string(), "record": records.type})
    return pa.table([ids, lines, errors, records], schema=schema)


def chunk_name(file_number: int, chunk_number: int) -> str:
    return f"{file_number}-{chunk_number}.arrow"


def chunk_numbers(start: int, rows: int) -> range:
    """The staged files that hold these rows of a file."""
    return range(start // CHUNK_ROWS, (start + rows - 1) // CHUNK_ROWS + 1)


def staged(chunks: Iterable[Chunk], staging: Location, file_number: int) -> Iterator[Chunk]:
    """`chunks` again. All have been staged when the last has been taken."""
    for number, group in itertools.groupby(chunks, lambda chunk: chunk.start // CHUNK_ROWS):
        first, later_starts = pa.table({}), []
        for chunk in group:
            if chunk.start % CHUNK_ROWS:
                (staging / _later_name(file_number, chunk.start)).write(encode_table(chunk.table))
                later_starts.append(chunk.start)
            else:
                first = chunk.table
            yield chunk
        first = first.replace_schema_metadata({_LATER_STARTS: json.dumps(later_starts)})
        (staging / chunk_name(file_number, number)).write(encode_table(first))


def read_staged(staging: Location, file_number: int, start: int, rows: int) -> pa.Table:
    tables, end = [], start + rows
    for number in chunk_numbers(start, rows):
        source = staging / chunk_name(file_number, number)
        try:
            first = decode_table(source.read())
            later_starts = json.loads((first.schema.metadata or {}).get(_LATER_STARTS, "[]"))
            for low, high in itertools.pairwise([number * CHUNK_ROWS, *later_starts, (number + 1) * CHUNK_ROWS]):
                if low < end and start < high:
                    later = staging / _later_name(file_number, low)
                    table = decode_table(later.read()) if low % CHUNK_ROWS else first
                    tables.append(table[max(0, start - low) : end - low].replace_schema_metadata())
        except (pa.ArrowException, OSError):
            source.remove()
            raise StorageError(f"the staged input {source} is missing or damaged; run the same command again") from None
    return pa.concat_tables(tables)


def _later_name(file_number: int, start: int) -> str:
    return f"{file_number}-row-{start}.arrow"


def encode_table(table: pa.Table) -> bytes:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def decode_table(data: bytes | None) -> pa.Table:
    return pa.ipc.open_file(data or b"", options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
