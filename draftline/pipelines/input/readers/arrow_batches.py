"""Parquet and Arrow files, a few rows at a time."""

import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.prompts.columns import fold

ARROW_FILE_MAGIC = b"ARROW1"
# Few, since a dictionary lets a small row group stand for any amount of text.
_BATCH_ROWS = 50
_BATCH_BYTES = 8 * 2**20


def open_parquet(raw: IO[bytes], footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(raw, metadata=footer, buffer_size=2**20, pre_buffer=False)


def parquet_batches(parquet: pq.ParquetFile, groups: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
    sizes = list(map(parquet.metadata.row_group, groups or range(parquet.num_row_groups)))
    row_bytes = max((group.total_byte_size // group.num_rows for group in sizes if group.num_rows), default=0)
    unread = sum(group.num_rows for group in sizes)
    for batch in parquet.iter_batches(_rows_for(row_bytes), groups, use_threads=False):
        unread -= len(batch)
        yield batch
    if unread > 0:
        raise pa.ArrowInvalid("it holds fewer rows than its footer says")


def arrow_batches(raw: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """`datasets` writes Arrow's stream format, and most other tools its file format."""
    is_file = raw.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
    raw.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(raw, options=options)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch = _plain_batch(batch)  # before slicing, since every slice of a view carries the whole column's bytes
        rows = _rows_for(batch.nbytes // max(1, len(batch)))
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def batch_records(batch: pa.RecordBatch, file: InputFile) -> pa.StructArray:
    """The rows in plain types, with a column for each of the file's partitions that it does not hold itself."""
    names = batch.schema.names
    if len(set(names)) < len(names):
        raise RefusedError(f"{file.name} has two columns of the same name; rename one")
    for key, value in file.partitions:
        if fold(key) not in map(fold, names):
            batch = batch.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
    return _plain_batch(batch).to_struct_array()


def plain_type(kind: pa.DataType) -> pa.DataType:
    """A type for the same values that templates, DuckDB and the Parquet writer all know."""
    if "arrow.uuid" in str(kind) or "list_view<" in str(kind):  # Arrow's casts refuse or garble these
        return pa.string() if kind == pa.uuid() else pa.json_()
    if pa.types.is_struct(kind):
        return pa.struct((field.name, plain_type(field.type)) for field in kind)
    if pa.types.is_map(kind):
        return pa.map_(plain_type(kind.key_type), plain_type(kind.item_type))
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return kind if isinstance(kind, pa.JsonType) else plain_type(kind.storage_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type))
    if pa.types.is_decimal256(kind):
        return pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.string()
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary(), pa.float16(): pa.float32()}.get(kind, kind)


def _plain_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)
    for position, (name, column) in enumerate(zip(batch.schema.names, batch.columns, strict=True)):
        batch = batch.set_column(position, name, _cast(column, plain_type(column.type)))
    return batch


def _cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type == kind:
        return column
    if column.type != pa.uuid() and kind != pa.json_():
        return column.cast(kind)
    as_text: Any = str if column.type == pa.uuid() else lambda value: json.dumps(value, default=str)
    return pa.array([None if value is None else as_text(value) for value in column.to_pylist()], kind)


def _rows_for(row_bytes: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(1, row_bytes)))
