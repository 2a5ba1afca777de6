"""Writing one Parquet file from many small tables."""

from typing import IO, Self

import pyarrow as pa
import pyarrow.parquet as pq

_ROW_GROUP_BYTES = 2**25


class ParquetFile:
    """Gathers tables into row groups, since a job's parts can be far smaller than readers like a group to be."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self.rows = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._write_group()
        finally:
            if self._writer:
                self._writer.close()

    @property
    def bytes_written(self) -> int:
        return self._file.tell()

    def add(self, table: pa.Table) -> None:
        if len(table):
            self._waiting.append(table)
            self._waiting_bytes += table.nbytes
            self.rows += len(table)
        if self._waiting_bytes >= _ROW_GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        if self._waiting:
            self._writer = self._writer or pq.ParquetWriter(self._file, self._waiting[0].schema, compression="zstd")
            self._writer.write_table(pa.concat_tables(self._waiting))
            self._waiting, self._waiting_bytes = [], 0
