"""Any input file as a stream of equal chunks, and their staged copies.

Most formats cannot be read from the middle, so planning copies each file once, in chunks, into the output folder.
Workers read only those. A chunk is a table of `id`, `line`, `error` and `record`, where a record is JSON text,
or a struct if it came from Parquet.
"""

import contextlib
import csv
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from draftline.configs import InputConfig
from draftline.console import first_line
from draftline.engine.arrow_records import as_records
from draftline.errors import RefusedError
from draftline.pipelines.input.columns import Template, find_column, id_candidates, id_text, prompt_candidates
from draftline.pipelines.input.csv_records import read_csv
from draftline.pipelines.input.files import InputFile, format_by_name
from draftline.pipelines.input.json_records import read_json
from draftline.pipelines.input.schema import ColumnTypes, infer_types
from draftline.pipelines.input.text import Record, fold, open_bytes, open_text, spreadsheet_encoding, unicode_encoding
from draftline.pipelines.storage import Location, StorageError

CHUNK_ROWS = 1000
_BATCH_KEYS = {"custom_id", "url", "body"}
_SNIFFED_RECORDS = 10


class Chunk(NamedTuple):
    table: pa.Table
    types: ColumnTypes
    overrides: list[Any]
    """The values of the `decoding` column, or for a Batch file the whole requests."""


class FileReader:
    def __init__(self, file: InputFile, config: InputConfig) -> None:
        self._file, self._config = file, config
        with self._naming_the_file():
            self.format = self._detect_format()
            self.encoding = spreadsheet_encoding(file) if self.format in ("csv", "tsv") else None

    def chunks(self, limit: int | None = None) -> Iterator[Chunk]:
        with self._naming_the_file():
            if self.format == "parquet":
                yield from self._parquet_chunks(limit)
                return
            records = itertools.islice(self._records(), limit)
            while some := list(itertools.islice(records, CHUNK_ROWS)):
                yield self._text_chunk(some)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        with self._file.location.explained("read"):
            try:
                yield
            except (pa.ArrowException, OSError, UnicodeError, OverflowError, csv.Error) as error:
                if isinstance(error, PermissionError | FileNotFoundError) or getattr(error, "errno", None):
                    raise
                cause = first_line(error)
                raise RefusedError(f"{self._file.name} is corrupt ({cause}); replace it or leave it out") from None

    def _detect_format(self) -> str:
        named = self._config.format if self._config.format != "auto" else self._format_by_content()
        may_be_batch = self._config.template is None and self._config.prompt_column is None
        if named in ("json", "jsonl") and may_be_batch:
            first = itertools.islice(read_json(self._file, named), _SNIFFED_RECORDS)
            if any(record.values and record.values.keys() >= _BATCH_KEYS for record in first):
                return "openai-batch"
        return named

    def _format_by_content(self) -> str:
        with open_bytes(self._file) as stream:
            if stream.read(4) == b"PAR1":
                return "parquet"
        if named := format_by_name(self._file.name):
            return named
        with open_text(self._file, unicode_encoding(self._file)) as text:
            if text.read(4096).lstrip().startswith(("{", "[")):
                return "json"
        raise RefusedError(
            f"the format of {self._file.name} is not known from its name; set input.format to parquet, jsonl, json, "
            "csv or tsv (a table needs a header row, such as `prompt`)"
        )

    def _records(self) -> Iterator[Record]:
        if self.encoding is None:
            return read_json(self._file, self.format)
        template = self._config.template
        wanted = Template(template).variables if template is not None else prompt_candidates(self._config)
        return read_csv(self._file, self.encoding, self.format, {fold(name) for name in wanted})

    def _text_chunk(self, records: list[Record]) -> Chunk:
        parsed = [record.values for record in records if record.values is not None]
        candidates = id_candidates(self._config)

        def own_id(values: dict[str, Any] | None) -> str | None:
            column = find_column(tuple(values), candidates) if values else None
            return id_text(values[column]) if values and column else None

        table = _table(
            [own_id(record.values) for record in records],
            [record.line for record in records],
            [record.error for record in records],
            pa.array([record.text for record in records], pa.large_string()),
        )
        if self.format == "openai-batch":
            # A struct would add every other request's keys to each body, as nulls.
            return Chunk(table, infer_types({**values, "body": None} for values in parsed) | {"body": None}, parsed)
        types = infer_types(parsed)
        column = find_column(tuple(types), ("decoding",))
        return Chunk(table, types, [values.get(column) for values in parsed] if column else [])

    def _parquet_chunks(self, limit: int | None) -> Iterator[Chunk]:
        with self._file.location.fs.open(self._file.location.path, "rb") as raw:
            parquet = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            if len(set(parquet.schema_arrow.names)) < len(parquet.schema_arrow):
                raise RefusedError(f"{self._file.name} has two columns of the same name; rename one")
            total = parquet.metadata.num_rows if limit is None else min(limit, parquet.metadata.num_rows)
            batches = parquet.iter_batches(CHUNK_ROWS, use_threads=False)
            held = parquet.schema_arrow.empty_table()
            for start in range(0, total, CHUNK_ROWS):
                size = min(CHUNK_ROWS, total - start)
                while len(held) < size:  # a batch may end early, at a row group's edge
                    batch = next(batches, None)
                    if batch is None:
                        raise pa.ArrowInvalid("it holds fewer rows than its footer says")
                    held = pa.concat_tables([held, pa.Table.from_batches([batch])])
                yield self._arrow_chunk(held.slice(0, size), start)
                held = held.slice(size)

    def _arrow_chunk(self, rows: pa.Table, start: int) -> Chunk:
        rows.validate(full=True)
        records = as_records(rows)
        names = tuple(rows.column_names)
        ids, overrides = (find_column(names, wanted) for wanted in (id_candidates(self._config), ("decoding",)))
        table = _table(
            [id_text(value) for value in rows[ids].to_pylist()] if ids else [None] * len(rows),
            list(range(start + 1, start + len(rows) + 1)),
            [None] * len(rows),
            records,
        )
        types: ColumnTypes = {field.name: field.type for field in records.type}
        return Chunk(table, types, rows[overrides].to_pylist(maps_as_pydicts="lossy") if overrides else [])


def chunk_name(file_number: int, chunk_number: int) -> str:
    return f"{file_number}-{chunk_number}.arrow"


def chunk_numbers(start: int, rows: int) -> range:
    """The chunks that hold these rows of a file."""
    return range(start // CHUNK_ROWS, (start + rows - 1) // CHUNK_ROWS + 1)


def write_chunk(target: Location, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(
        sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    ) as writer:
        writer.write_table(table)
    target.write(sink.getvalue().to_pybytes())


def read_staged(staging: Location, file_number: int, start: int, rows: int) -> pa.Table:
    tables = []
    for number in chunk_numbers(start, rows):
        source = staging / chunk_name(file_number, number)
        try:
            options = pa.ipc.IpcReadOptions(use_threads=False)
            tables.append(pa.ipc.open_file(source.read() or b"", options=options).read_all())
        except (pa.ArrowException, OSError):
            source.remove()
            raise StorageError(f"the staged input {source} is missing or damaged; run the same command again") from None
    return pa.concat_tables(tables).slice(start % CHUNK_ROWS, rows)


def _table(ids: list[str | None], lines: list[int], errors: list[str | None], records: pa.Array) -> pa.Table:
    return pa.table(
        {
            "id": pa.array(ids, pa.string()),
            "line": pa.array(lines, pa.int64()),
            "error": pa.array(errors, pa.string()),
            "record": records,
        }
    )
