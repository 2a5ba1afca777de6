"""Parquet on S3 or the hub, which is planned from its footers and read by the workers where it lies."""

import bisect
import itertools
import tempfile
import threading
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from draftline.configs import InputConfig
from draftline.pipelines.input.chunks import arrow_chunks, inspected_columns, naming
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.readers.arrow_batches import batch_records, open_parquet, parquet_batches
from draftline.pipelines.input.schema import types_of
from draftline.pipelines.input.staging import CHUNK_ROWS, Chunk, decode_table, encode_table
from draftline.pipelines.store.locations import Location
from draftline.prompts.columns import find_column, id_candidates

_ROW_GROUPS_KEPT = 4
_SPEAKER_KEYS = (".role", ".from")


def is_read_in_place(file: InputFile, file_format: str) -> bool:
    """A job's parts are staged, since only their rows tell how many were kept."""
    return file_format == "parquet" and file.location.is_remote and not file.is_part


def outline(file: InputFile, config: InputConfig, limit: int | None) -> Iterator[Chunk]:
    """Chunks for planning. Types and sizes come from the footer, and of the values only ids, settings and speakers."""
    with naming(file), file.open(read_ahead=False) as raw:
        parquet = open_parquet(raw)
        fields = parquet.schema_arrow
        empty = pa.record_batch([pa.nulls(0, field.type) for field in fields], fields.names)
        types = types_of(batch_records(empty, file).type)
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        row_bytes = [each.total_byte_size // max(1, each.num_rows) for each in groups]
        sizes = np.repeat(np.array(row_bytes, np.float32), [each.num_rows for each in groups])

        leaves = [column.path for column in parquet.schema]
        columns = list(filter(None, [find_column(tuple(fields.names), id_candidates(config))]))
        for name in inspected_columns(types, config):
            speakers = [leaf for leaf in leaves if leaf.startswith(f"{name}.") and leaf.endswith(_SPEAKER_KEYS)]
            columns += speakers if speakers and name.casefold() != "decoding" else [name]
        batches = parquet.iter_batches(CHUNK_ROWS, columns=columns, use_threads=False)
        for chunk in arrow_chunks(batches, file, config, limit=limit):
            yield chunk._replace(types=types, sizes=sizes[chunk.start : chunk.start + len(chunk.table)].tolist())


def read_in_place(file: InputFile, id_column: str | None, start: int, rows: int) -> pa.Table:
    starts, end = _footer(file)[1], start + rows
    groups = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end))
    return pa.concat_tables(table for group in groups for table in _row_group(file, id_column, group).read(start, end))


@lru_cache(maxsize=_ROW_GROUPS_KEPT)
def _footer(file: InputFile) -> tuple[pq.FileMetaData, list[int]]:
    """The file's footer, and the row at which each row group starts."""
    with naming(file), file.open(read_ahead=False) as raw:
        footer = open_parquet(raw).metadata
    return footer, [0, *itertools.accumulate(footer.row_group(at).num_rows for at in range(footer.num_row_groups))]


class _RowGroup:
    """A row group can only be read from its start, and may hold a thousand parts.

    So a process reads it once, only as far as its parts have asked, and keeps what it has read in a temporary file.
    """

    def __init__(self, file: InputFile, id_column: str | None, number: int) -> None:
        self._file, self._id_column, self._number = file, id_column, number
        self._lock = threading.Lock()
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        self._stored: list[tuple[range, int, int]] = []
        """Each chunk's rows, and its offset and size in the copy."""
        self._unread = self._chunks()

    def read(self, start: int, end: int) -> list[pa.Table]:
        """Those of the file's rows from `start` to `end` that lie in this group."""
        with self._lock, Location(tempfile.gettempdir()).explained("use"):
            try:
                while (not self._stored or self._stored[-1][0].stop < end) and (chunk := next(self._unread, None)):
                    rows = range(chunk.start, chunk.start + len(chunk.table))
                    self._stored.append((rows, self._copy.seek(0, 2), self._copy.write(encode_table(chunk.table))))
            except BaseException:  # a generator that has raised gives no more, so the next reader starts afresh
                self._stored, self._unread = [], self._chunks()
                raise
            tables = []
            for rows, offset, size in self._stored:
                if rows.start < end and start < rows.stop:
                    self._copy.seek(offset)
                    tables.append(decode_table(self._copy.read(size))[max(0, start - rows.start) : end - rows.start])
            return tables

    def _chunks(self) -> Iterator[Chunk]:
        footer, starts = _footer(self._file)
        with naming(self._file), self._file.open(read_ahead=False) as raw:
            batches = parquet_batches(open_parquet(raw, footer), [self._number])
            yield from arrow_chunks(batches, self._file, InputConfig(id_column=self._id_column), starts[self._number])


_row_group = lru_cache(maxsize=_ROW_GROUPS_KEPT)(_RowGroup)
