"""Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.prompts.columns import find_column

ARROW_FILE_MAGIC = b"ARROW1"
# Few, since a dictionary lets a small row group stand for any amount of text.
_BATCH_ROWS = 50
_BATCH_BYTES = 8 * 2**20


def read_batches(file: InputFile, file_format: str) -> Iterator[pa.RecordBatch]:
    """With a column for each of the file's partitions that it does not hold itself."""
    with file.open() as raw:
        for batch in _parquet_batches(raw) if file_format == "parquet" else _arrow_batches(raw):
            names = tuple(batch.schema.names)
            if len(set(names)) < len(names):
                raise RefusedError(f"{file.name} has two columns of the same name; rename one")
            for key, value in file.partitions:
                if not find_column(names, (key,)):
                    batch = batch.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
            yield batch


def _parquet_batches(raw: IO[bytes]) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    row_bytes = max((group.total_byte_size // group.num_rows for group in groups if group.num_rows), default=0)
    unread = parquet.metadata.num_rows
    for batch in parquet.iter_batches(_rows_for(row_bytes), use_threads=False):
        unread -= len(batch)
        yield batch
    if unread > 0:
        raise pa.ArrowInvalid("it holds fewer rows than its footer says")


def _arrow_batches(raw: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """`datasets` writes Arrow's stream format, and most other tools its file format."""
    is_file = raw.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
    raw.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(raw, options=options)
    schema = pa.schema(field.with_type(_without_views(field.type)) for field in reader.schema)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch.validate(full=True)
        batch, rows = batch.cast(schema), _rows_for(batch.nbytes // max(1, len(batch)))
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _rows_for(row_bytes: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(1, row_bytes)))


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars writes text as views, of which every slice carries the whole column's bytes."""
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_without_views(field.type)) for field in kind)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        as_list = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return as_list(kind.value_field.with_type(_without_views(kind.value_type)))
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type))
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind
