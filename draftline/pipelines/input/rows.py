"""Turning records into rows for the engine, and into the output's `input` column."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from draftline.configs import DecodingConfig, Settings
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.openai_format import Call, parse_body
from draftline.pipelines.input.schema import conform
from draftline.prompts.arrow_records import record_values
from draftline.prompts.layouts import RecordRules
from draftline.prompts.rows import Row
from draftline.prompts.template import Template

ARROW_FORMATS = ("parquet", "arrow", "dataset")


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
    return f"{name} {'row' if file_format in (*ARROW_FORMATS, 'xlsx') else 'line'} {line}"


class RowReader:
    def __init__(self, config: Settings) -> None:
        self._config = config
        render = None if config.input.template is None else Template(config.input.template).render
        self.rules = RecordRules(config.input, config.decoding, render)

    def read(self, source: Source, start: int, chunk: pa.Table, schema: pa.Schema) -> tuple[list[Row], pa.StructArray]:
        """The rows of `chunk`, which starts at the file's record number `start`, and their `input` column."""
        records = chunk["record"].combine_chunks()
        values = record_values(records)
        rows, row_bytes = [], records.nbytes // max(1, len(records))
        columns = zip(*(chunk[name].to_pylist() for name in ("id", "line", "error")), values, strict=True)
        for index, (own_id, line, error, record) in enumerate(columns, start):
            origin = place_name(source.name, source.format, line)
            row = Row(own_id or positional_id(source.name, index), origin, self._config.decoding)
            row.nbytes = row_bytes
            if record is None or (source.id_column and not own_id):
                row.error = invalid_row(error or f"its {source.id_column} is empty, or is neither text nor a number")
            else:
                self.fill(row, record, source)
            rows.append(row)
        return rows, _input_column(records, values, schema)

    def fill(self, row: Row, record: Mapping[str, Any], source: Source) -> None:
        """Give `row` its prompt and settings, or its error."""
        if source.format != "openai-batch":
            fields = self.rules.fields(record, source.prompt_column, from_arrow=source.format in ARROW_FORMATS)
            row.prompt, row.decoding, row.continuation = fields.prompt, fields.decoding, fields.continuation
            row.chat, row.error = fields.chat, fields.error
            return
        try:
            call = batch_call(record, row.decoding)
        except RowError as error:
            row.error = error
        else:
            row.prompt, row.decoding, row.continuation = call.prompts[0], call.decoding, call.continuation
            row.chat, row.verbatim = call.options, not call.chat


def batch_call(record: Mapping[str, Any], base: DecodingConfig) -> Call:
    """One line of an OpenAI Batch request file. Raises `RowError`."""
    if str(record.get("method") or "POST").upper() != "POST":
        raise invalid_row("the method must be POST")
    try:
        call = parse_body(str(record.get("url")), record.get("body"), base)
    except RefusedError as error:
        raise RowError.invalid(error) from None
    if len(call.prompts) != 1:
        raise invalid_row("a Batch request takes one prompt; give each its own line")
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
