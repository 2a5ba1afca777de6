"""Any input file as a stream of chunks, each bounded in rows and in bytes.

A chunk's table has `id`, `line`, `error` and `record`, where a record is JSON text, or a struct if it came from Parquet
or Arrow.
"""

import contextlib
import csv
import itertools
import lzma
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from draftline.configs import InputConfig
from draftline.console import first_line
from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile, format_by_name
from draftline.pipelines.input.hub import is_hub_error
from draftline.pipelines.input.readers.arrow_batches import ARROW_FILE_MAGIC, read_batches
from draftline.pipelines.input.readers.csv_records import read_csv
from draftline.pipelines.input.readers.json_records import read_json
from draftline.pipelines.input.readers.record import Record
from draftline.pipelines.input.readers.sheet_records import read_sheet
from draftline.pipelines.input.readers.text import detect_encoding, open_text
from draftline.pipelines.input.schema import ColumnTypes, infer_types
from draftline.pipelines.input.staging import CHUNK_ROWS, Chunk
from draftline.prompts.arrow_records import as_records, record_values
from draftline.prompts.columns import (
    CONVERSATION_COLUMNS,
    find_column,
    fold,
    id_candidates,
    id_text,
    prompt_candidates,
)
from draftline.prompts.template import Template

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


class FileReader:
    def __init__(self, file: InputFile, config: InputConfig) -> None:
        self._file, self._config = file, config
        self.notes: list[str] = []
        """What the user should know of how the file was read, so far."""
        with self._naming_the_file():
            self.format = self._detect_format()

    def chunks(self, limit: int | None = None) -> Iterator[Chunk]:
        with self._naming_the_file():
            yield from self._arrow_chunks(limit) if self.format in ("parquet", "arrow") else self._text_chunks(limit)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        with self._file.location.explained("read"):
            try:
                yield
            except _DAMAGE as error:
                is_missing = isinstance(error, PermissionError | FileNotFoundError)
                if is_missing or getattr(error, "errno", None) or is_hub_error(error):
                    raise
                remedy = "check input.encoding" if isinstance(error, UnicodeError) else "replace it or leave it out"
                raise RefusedError(f"{self._file.name} is corrupt ({first_line(error)}); {remedy}") from None

    def _detect_format(self) -> str:
        file, config = self._file, self._config
        with file.open() as raw:
            head = raw.read(8)
        binary = next((name for magic, name in _BINARY_FORMATS.items() if head.startswith(magic)), None)
        named = binary or (config.format if config.format != "auto" else format_by_name(file.name))
        if named and named in _BINARY_FORMATS.values():
            return named
        self._encoding = config.encoding
        if config.encoding == "auto":
            self._encoding = detect_encoding(file, is_table=named in ("csv", "tsv"))
            if self._encoding == "cp1252":
                self.notes.append(
                    f"{file.name} is not UTF-8, so it is read as Windows-1252; "
                    "if its accents come out wrong, set input.encoding, such as cp1250"
                )
        if named is None:
            with open_text(file, self._encoding) as text:
                if not text.read(4096).lstrip("\ufeff").lstrip().startswith(("{", "[")):
                    raise RefusedError(
                        f"the format of {file.name} is not known from its name; set input.format to parquet, arrow, "
                        "jsonl, json, csv, tsv or xlsx (a table needs a header row, such as `prompt`)"
                    )
        named = named or "json"
        if named in ("json", "jsonl") and config.template is None and config.prompt_column is None:
            first = itertools.islice(read_json(file, self._encoding, named), _SNIFFED_RECORDS)
            if any(record.values and record.values.keys() >= _BATCH_KEYS for record in first):
                return "openai-batch"
        return named

    def _records(self) -> Iterator[Record]:
        file, config = self._file, self._config
        if self.format not in ("csv", "tsv", "xlsx"):
            return read_json(file, self._encoding, self.format)
        names = prompt_candidates(config) if config.template is None else Template(config.template).columns
        wanted = {fold(name) for name in names}
        if self.format == "xlsx":
            return read_sheet(file, config.sheet, wanted, self.notes)
        return read_csv(file, self._encoding, self.format, config, wanted, self.notes)

    def _text_chunks(self, limit: int | None) -> Iterator[Chunk]:
        held: list[Record] = []
        start = size = 0
        for record in itertools.islice(self._records(), limit):
            held.append(record)
            size += len(record.text or "")
            if size >= CHUNK_BYTES or (start + len(held)) % CHUNK_ROWS == 0:
                yield self._text_chunk(held, start)
                held, start, size = [], start + len(held), 0
        if held:
            yield self._text_chunk(held, start)

    def _text_chunk(self, records: list[Record], start: int) -> Chunk:
        parsed = [record.values for record in records if record.values is not None]
        if self.format == "openai-batch":
            # A struct would add every other request's keys to each body, as nulls.
            types = infer_types({**values, "body": None} for values in parsed) | {"body": None}
        else:
            types = infer_types(parsed)
        candidates = id_candidates(self._config)

        def own_id(values: dict[str, Any] | None) -> str | None:
            column = find_column(tuple(values), candidates) if values else None
            return id_text(values[column]) if values and column else None

        texts = pa.array([record.text for record in records], pa.large_string())
        table = _table(
            [own_id(record.values) for record in records],
            [record.line for record in records],
            [record.error for record in records],
            texts,
        )
        sizes = [len(record.text or "") for record in records]
        return Chunk(start, table, types, sizes, [record.values for record in records])

    def _arrow_chunks(self, limit: int | None) -> Iterator[Chunk]:
        held: list[pa.StructArray] = []
        sizes: list[int] = []
        start = 0
        for batch in read_batches(self._file, self.format):
            batch.validate(full=True)
            records = as_records(pa.table(batch))
            row_bytes = records.nbytes // max(1, len(records))
            while len(records):
                end = min(limit or 2**63, start - start % CHUNK_ROWS + CHUNK_ROWS)
                held.append(records[: end - start - len(sizes)])
                records = records[len(held[-1]) :]
                sizes += [row_bytes] * len(held[-1])
                if start + len(sizes) == end or sum(sizes) >= CHUNK_BYTES:
                    yield self._arrow_chunk(pa.concat_arrays(held), start, sizes)
                    held, sizes, start = [], [], start + len(sizes)
                if start == limit:
                    return
        if held:
            yield self._arrow_chunk(pa.concat_arrays(held), start, sizes)

    def _arrow_chunk(self, records: pa.StructArray, start: int, sizes: list[int]) -> Chunk:
        types: ColumnTypes = {field.name: field.type for field in records.type}
        names, count = tuple(types), len(records)
        id_column, prompt = (find_column(names, each(self._config)) for each in (id_candidates, prompt_candidates))
        ids = [id_text(value) for value in (records.field(id_column).to_pylist() if id_column else [None] * count)]
        if self._file.of_candidates and id_column == "id":
            ids = [f"{own}/{index}" for own, index in zip(ids, records.field("index").to_pylist(), strict=True)]
        is_conversation = prompt and (fold(prompt) in CONVERSATION_COLUMNS or "struct<" in str(types[prompt]))
        needed = [name for name in (find_column(names, ("decoding",)), is_conversation and prompt) if name]
        values: list[dict[str, Any] | None] = [None] * count
        if needed:
            values = record_values(pa.StructArray.from_arrays([records.field(name) for name in needed], needed))
        table = _table(ids, list(range(start + 1, start + count + 1)), [None] * count, records)
        return Chunk(start, table, types, sizes, values)


def _table(ids: list[str | None], lines: list[int], errors: list[str | None], records: pa.Array) -> pa.Table:
    return pa.table(
        {
            "id": pa.array(ids, pa.string()),
            "line": pa.array(lines, pa.int64()),
            "error": pa.array(errors, pa.string()),
            "record": records,
        }
    )
