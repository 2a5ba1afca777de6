"""Reading the test sets that a dataset must not contain."""

import hashlib
import json
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from draftline.configs import DecodingConfig, InputConfig
from draftline.errors import RefusedError
from draftline.pipelines.curation.prompt_text import user_text
from draftline.pipelines.input.chunks import FileReader
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.source import Input
from draftline.prompts.arrow_records import record_values
from draftline.prompts.columns import cell, find_column, missing_column, prompt_candidates
from draftline.prompts.layouts import RecordRules

MAX_CHARACTERS = 100_000_000
"""Of all test items together. Every worker holds their index."""
_ITEMS = pa.schema({"name": pa.string(), "text": pa.string()})


class Benchmark(NamedTuple):
    name: str
    items: pa.Table
    """Each item's `text`, and its `name`: the file's, then the item's id or else its number."""
    digest: str


def read_benchmarks(paths: list[str], column: str | None) -> list[Benchmark]:
    """One for each file. An item that cannot be read is refused, since a dataset could then contain it unnoticed."""
    config = InputConfig(paths=paths, prompt_column=column, system_column=None, history_column=None, image_column=None)
    benchmarks, characters = [], 0
    try:
        for file in Input.find(config).files:
            items, digest = [], hashlib.sha256()
            for name, text in _items(file, config):
                if (characters := characters + len(text)) > MAX_CHARACTERS:
                    raise RefusedError(f"the test items have over {MAX_CHARACTERS:,} characters; use several steps")
                items.append({"name": name, "text": text})
                digest.update(json.dumps([name, text]).encode())
            if not items:
                raise RefusedError(f"{file.name} has no test item; leave it out, or correct column")
            benchmarks.append(Benchmark(file.name, pa.Table.from_pylist(items, _ITEMS), digest.hexdigest()[:32]))
    except RefusedError as refusal:
        raise RefusedError(f"against: {refusal}", "against") from None
    return benchmarks


def _items(file: InputFile, config: InputConfig) -> Iterator[tuple[str, str]]:
    reader, candidates = FileReader(file, config), prompt_candidates(config)
    rules = RecordRules(config, DecodingConfig())
    for chunk in reader.chunks():
        records = record_values(chunk.table["record"].combine_chunks())
        rows = zip(records, chunk.table["id"].to_pylist(), chunk.table["error"].to_pylist(), strict=True)
        for number, (record, own_id, error) in enumerate(rows, chunk.start + 1):
            where = f"record {number} of {file.name}"
            if error or record is None:
                raise RefusedError(f"{where} cannot be read ({error}); correct or remove it")
            if not (column := find_column(tuple(record), candidates)):
                raise missing_column(f"{where} has no column {' or '.join(candidates)}", list(record), "set column")
            if cell(record, column) in (None, "", []):
                continue
            row = rules.fields({**record, "decoding": None}, column, from_arrow=reader.format in ("parquet", "arrow"))
            if row.error or (text := user_text(row.prompt)) is None:
                raise RefusedError(f"{where} holds neither text nor a conversation in {column!r}; set column")
            yield f"{file.name}:{own_id or number}", text
