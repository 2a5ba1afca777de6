"""Turning records into rows for the engine, and into the output's `input` column."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

from draftline.actors.worker_rows import Row
from draftline.configs import DecodingConfig, JobConfig
from draftline.errors import RefusedError, RowError
from draftline.openai_format import Call, parse_body
from draftline.pipelines.input.chunks import record_values
from draftline.pipelines.input.columns import Template, cell
from draftline.pipelines.input.schema import conform
from draftline.pipelines.input.text import fold


@dataclass(frozen=True)
class Source:
    """What a row needs to know of the file that it came from."""

    name: str
    format: str
    prompt_column: str | None
    id_column: str | None


def positional_id(name: str, index: int) -> str:
    return f"{name}:{index + 1}"


def place_name(name: str, file_format: str, line: int) -> str:
    """Where the user can find a record."""
    return f"{name} {'row' if file_format == 'parquet' else 'line'} {line}"


class RowReader:
    def __init__(self, config: JobConfig) -> None:
        self._config = config
        self._template = None if config.input.template is None else Template(config.input.template)
        self._overridden = lru_cache(maxsize=1024)(self._override)

    def read(self, source: Source, start: int, chunk: pa.Table, schema: pa.Schema) -> tuple[list[Row], pa.StructArray]:
        """The rows of `chunk`, which starts at the file's record number `start`, and their `input` column."""
        records = chunk["record"].combine_chunks()
        values = record_values(records)
        rows = []
        columns = zip(*(chunk[name].to_pylist() for name in ("id", "line", "error")), values, strict=True)
        for index, (own_id, line, error, record) in enumerate(columns, start):
            origin = place_name(source.name, source.format, line)
            row = Row(own_id or positional_id(source.name, index), origin, self._config.decoding)
            if record is None or (source.id_column and not own_id):
                row.error = _invalid(error or f"its {source.id_column} is empty, or is neither text nor a number")
            else:
                self.fill(row, record, source)
            rows.append(row)
        return rows, _input_column(records, values, schema)

    def fill(self, row: Row, record: Mapping[str, Any], source: Source) -> None:
        """Give `row` its prompt and settings, or its error."""
        try:
            if source.format == "openai-batch":
                call = batch_call(record, row.decoding)
                row.prompt, row.decoding, row.continuation = call.prompts[0], call.decoding, call.continuation
                row.verbatim = not call.chat
                return
            row.decoding = self.decoding(cell(record, "decoding"))
            row.prompt = self._prompt(record, source)
            if row.decoding.strategy == "score":
                row.continuation = cell(record, self._config.input.continuation_column)
        except RowError as error:
            row.error = error

    def decoding(self, overrides: Any) -> DecodingConfig:
        """The job's settings under a value of the `decoding` column. Raises `RowError`."""
        if overrides is None or overrides == "":
            return self._config.decoding
        return self._overridden(overrides if isinstance(overrides, str) else json.dumps(overrides, default=str))

    def _override(self, text: str) -> DecodingConfig:
        overrides = _parse_json(text, "decoding")
        if not isinstance(overrides, dict):
            raise _invalid('the decoding column must hold an object such as {"max_tokens": 64}')
        if isinstance(bias := overrides.get("logit_bias"), dict):  # a Parquet struct has every row's keys
            overrides["logit_bias"] = {token: value for token, value in bias.items() if value is not None}
        try:
            return self._config.decoding.override(overrides)
        except RefusedError as error:
            raise _invalid(f"decoding: {error}") from None

    def _prompt(self, record: Mapping[str, Any], source: Source) -> Any:
        if self._template:
            return self._template.render(record)
        if source.prompt_column is None:
            raise _invalid("the file has no prompt column")
        prompt = cell(record, source.prompt_column)
        if isinstance(prompt, str) and fold(source.prompt_column) == "messages" and prompt.lstrip().startswith("["):
            return _parse_json(prompt, "messages")  # how a CSV cell holds a conversation
        return prompt


def batch_call(record: Mapping[str, Any], base: DecodingConfig) -> Call:
    """One line of an OpenAI Batch request file. Raises `RowError`."""
    if str(record.get("method") or "POST").upper() != "POST":
        raise _invalid("the method must be POST")
    try:
        call = parse_body(str(record.get("url")), record.get("body"), base)
    except RefusedError as error:
        raise _invalid(str(error)) from None
    if len(call.prompts) != 1:
        raise _invalid("a Batch request takes one prompt; give each its own line")
    return call


def _input_column(records: pa.Array, values: list[dict[str, Any] | None], schema: pa.Schema) -> pa.StructArray:
    typed = {field.name for field in records.type} if pa.types.is_struct(records.type) else set()
    columns = [
        conform(
            records.field(field.name) if field.name in typed else [(row or {}).get(field.name) for row in values], field
        )
        for field in schema
    ]
    fields = [field.remove_metadata() for field in schema]
    return pa.StructArray.from_arrays(columns, fields=fields, mask=records.is_null())


def _parse_json(text: str, column: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(f"the {column} column is not valid JSON: {error}") from None


def _invalid(message: str) -> RowError:
    return RowError("invalid_row", message)
