"""Any input file as a stream of chunks, each bounded in rows and in bytes."""

import contextlib
import csv
import itertools
import lzma
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from draftline.configs import InputConfig
from draftline.console import first_line
from draftline.errors import RefusedError
from draftline.pipelines.input import job_results
from draftline.pipelines.input.files import InputFile, format_by_name
from draftline.pipelines.input.readers.arrow_batches import (
    ARROW_FILE_MAGIC,
    arrow_batches,
    batch_records,
    open_parquet,
    parquet_batches,
)
from draftline.pipelines.input.readers.csv_records import read_csv
from draftline.pipelines.input.readers.header import TableReader
from draftline.pipelines.input.readers.json_records import json_format, read_json_array, read_json_lines
from draftline.pipelines.input.readers.record import Record
from draftline.pipelines.input.readers.sheet_records import read_sheet
from draftline.pipelines.input.readers.text import read_head
from draftline.pipelines.input.schema import ColumnTypes, infer_types, types_of
from draftline.pipelines.input.source_rows import BATCH
from draftline.pipelines.input.staging import CHUNK_ROWS, Chunk, chunk_table
from draftline.prompts.arrow_records import record_values
from draftline.prompts.columns import CONVERSATION_COLUMNS, find_column, fold, id_candidates, id_text, prompt_candidates

CHUNK_BYTES = 8 * 2**20
_BATCH_KEYS = {"custom_id", "url", "body"}
_SNIFFED_RECORDS = 10
_BINARY_FORMATS = {
    b"PAR1": "parquet",
    ARROW_FILE_MAGIC: "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"PK\x03\x04": "xlsx",
    b"\xd0\xcf\x11\xe0": "xlsx",  # an older workbook, or one with a password: its reader says so
}
_DAMAGE = (pa.ArrowException, OSError, EOFError, UnicodeError, OverflowError, csv.Error, lzma.LZMAError, zlib.error)


@contextlib.contextmanager
def naming(file: InputFile) -> Iterator[None]:
    """Turns what a library raises about a damaged file into a refusal that names it."""
    with file.location.explained("read"):
        try:
            yield
        except _DAMAGE as error:
            if isinstance(error, PermissionError | FileNotFoundError) or getattr(error, "errno", None):
                raise
            remedy = "check input.encoding" if isinstance(error, UnicodeError) else "replace it or leave it out"
            raise RefusedError(f"{file.name} is corrupt ({first_line(error)}); {remedy}") from None


class FileReader:
    """One pass over a file."""

    def __init__(self, file: InputFile, config: InputConfig) -> None:
        self._file, self._config = file, config
        self.notes: list[str] = []
        """What the user should know of how the file was read, so far."""
        with naming(file):
            self.format = self._detect_format()
            self._records = self._read_records()
            if self.format in ("json", "jsonl"):
                first = list(itertools.islice(self._records, _SNIFFED_RECORDS))
                self._records = itertools.chain(first, self._records)
                has_requests = any(record.values and record.values.keys() >= _BATCH_KEYS for record in first)
                if config.format == BATCH or (has_requests and not (config.template or config.prompt_column)):
                    self.format = BATCH

    def chunks(self, limit: int | None = None) -> Iterator[Chunk]:
        """In a text file, a second call goes on from where the first stopped."""
        with naming(self._file):
            if self.format not in ("parquet", "arrow"):
                yield from record_chunks(itertools.islice(self._records, limit), self._config, self.format)
                return
            with self._file.open() as raw:
                batches = parquet_batches(open_parquet(raw)) if self.format == "parquet" else arrow_batches(raw)
                yield from arrow_chunks(batches, self._file, self._config, limit=limit)

    def _detect_format(self) -> str:
        file, config = self._file, self._config
        with file.open(read_ahead=False) as raw:
            magic = raw.read(8)
        binary = next((name for start, name in _BINARY_FORMATS.items() if magic.startswith(start)), None)
        named = binary or (config.format if config.format != "auto" else format_by_name(file.name))
        if named and named not in ("json", "jsonl", BATCH):
            return named
        head = read_head(file, config.encoding, 4096)
        if named is None and not head.lstrip().startswith(("{", "[")):
            raise RefusedError(
                f"the format of {file.name} is not known from its name; set input.format to parquet, arrow, "
                "jsonl, json, csv, tsv or xlsx (a table needs a header row, such as `prompt`)"
            )
        return json_format(head, file.name, named)

    def _read_records(self) -> Iterator[Record]:
        file, config = self._file, self._config
        if self.format in ("json", "jsonl"):
            return (read_json_array if self.format == "json" else read_json_lines)(file, config.encoding)
        if self.format == "xlsx":
            return read_sheet(file, config.sheet, TableReader(file.name, config, self.notes, is_sheet=True))
        if self.format in ("csv", "tsv"):
            return read_csv(file, self.format, config, TableReader(file.name, config, self.notes))
        return iter(())


def record_chunks(records: Iterable[Record], config: InputConfig, file_format: str) -> Iterator[Chunk]:
    held: list[Record] = []
    start = size = 0
    for record in records:
        held.append(record)
        size += len(record.text or "")
        if size >= CHUNK_BYTES or (start + len(held)) % CHUNK_ROWS == 0:
            yield _record_chunk(held, start, config, file_format)
            held, start, size = [], start + len(held), 0
    if held:
        yield _record_chunk(held, start, config, file_format)


def _record_chunk(records: list[Record], start: int, config: InputConfig, file_format: str) -> Chunk:
    lines, values, texts, errors = map(list, zip(*records, strict=True))
    if file_format == BATCH:  # a struct would add every other request's keys to each body, as nulls
        types = infer_types({**each, "body": None} for each in values if each) | {"body": None}
    else:
        types = infer_types(filter(None, values))
    columns = [find_column(tuple(each), id_candidates(config)) if each else None for each in values]
    ids = [id_text(each[column]) if column else None for each, column in zip(values, columns, strict=True)]
    table = chunk_table(ids, lines, errors, pa.array(texts, pa.large_string()))
    return Chunk(start, table, types, [len(text or "") for text in texts], values)


def arrow_chunks(
    batches: Iterable[pa.RecordBatch], file: InputFile, config: InputConfig, start: int = 0, limit: int | None = None
) -> Iterator[Chunk]:
    """`batches` begin at the file's row `start`."""
    held: list[pa.Table] = []
    sizes: list[int] = []
    line = start + 1
    for batch in batches:
        records = batch_records(job_results.with_content(batch) if file.is_part else batch, file)
        rows = pa.table({"line": pa.array(range(line, line + len(batch)), pa.int64()), "record": records})
        rows = rows.filter(job_results.is_kept(batch)) if file.is_part else rows
        line, row_bytes = line + len(batch), records.nbytes // max(1, len(records))
        while len(rows):
            end = min(limit or 2**63, start - start % CHUNK_ROWS + CHUNK_ROWS)
            held.append(rows[: end - start - len(sizes)])
            rows = rows[len(held[-1]) :]
            sizes += [row_bytes] * len(held[-1])
            if start + len(sizes) == end or sum(sizes) >= CHUNK_BYTES:
                yield _arrow_chunk(pa.concat_tables(held), start, sizes, file, config)
                held, sizes, start = [], [], start + len(sizes)
            if start == limit:
                return
    if held:
        yield _arrow_chunk(pa.concat_tables(held), start, sizes, file, config)


def inspected_columns(types: ColumnTypes, config: InputConfig) -> list[str]:
    """The columns whose values planning looks at: a row's own settings, and its conversation."""
    prompt = find_column(tuple(types), prompt_candidates(config))
    if prompt and fold(prompt) not in CONVERSATION_COLUMNS and not _may_hold_objects(types[prompt]):
        prompt = None
    return [name for name in (find_column(tuple(types), ("decoding",)), prompt) if name]


def _may_hold_objects(kind: pa.DataType | None) -> bool:
    return kind is None or "struct<" in str(kind)


def _arrow_chunk(rows: pa.Table, start: int, sizes: list[int], file: InputFile, config: InputConfig) -> Chunk:
    records, nothing = rows["record"].combine_chunks(), [None] * len(rows)
    types = types_of(records.type)
    id_column = find_column(tuple(types), id_candidates(config))
    ids = list(map(id_text, records.field(id_column).to_pylist() if id_column else nothing))
    if file.of_candidates and id_column == "id":
        ids = [f"{own}/{index}" for own, index in zip(ids, records.field("index").to_pylist(), strict=True)]
    values: list[Any] = nothing
    if names := inspected_columns(types, config):
        values = record_values(pa.StructArray.from_arrays([records.field(name) for name in names], names))
    return Chunk(start, chunk_table(ids, rows["line"].to_pylist(), nothing, records), types, sizes, values)
