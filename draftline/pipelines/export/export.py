"""`draftline export`: a job's parts as one JSON Lines or Parquet file, in input order, a part at a time."""

import base64
import contextlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from draftline.console import say
from draftline.errors import DraftlineError, RefusedError
from draftline.openai_format.logprobs import finite
from draftline.pipelines.export.batch_lines import BatchLines, Line
from draftline.pipelines.export.target import STANDARD_OUTPUT, refuse_target, writing
from draftline.pipelines.export.training_lines import TrainingLines
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.input.schema import ColumnTypes, add_types, conform, infer_types, input_schema
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.parts import input_values

_PARQUET = (".parquet", ".parq", ".pq")
# Names that promise another format than JSON Lines.
_NOT_WRITTEN = (
    *(".csv", ".tsv", ".tab", ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".ipc", ".orc", ".avro", ".pkl"),
    *(".db", ".sqlite", ".duckdb", ".html", ".xml", ".yaml", ".yml", ".gz", ".zst", ".bz2", ".xz", ".zip"),
)
_ROWS_AT_A_TIME = 256  # as Python objects, a part's numbers take many times its size


def export_results(
    output: str,
    to: str,
    file_format: str = "jsonl",
    *,
    step: str | None = None,
    reply: str | None = None,
    by: str | None = None,
    unique: bool = False,
) -> None:
    whole, named = JobOutput.open(output)
    folder = whole.step(step) if step else named or whole.folders[-1]
    refuse_target(to, whole)
    as_parquet = _is_parquet(to, file_format)
    for_training = file_format in ("messages", "preference")
    if by and file_format != "preference":
        raise RefusedError("--by ranks replies, so it needs --format preference")
    if (reply or unique) and not for_training:
        raise RefusedError(f"{'--reply' if reply else '--unique'} needs --format messages or preference")
    training = TrainingLines(whole, folder, file_format, reply=reply, by=by, unique=unique) if for_training else None
    inventories = whole.inventories()
    inventory = inventories[whole.folders.index(folder)]
    units = list(inventory.done)
    with writing(to) as file:
        if as_parquet and training:
            count = _write_lines_as_parquet(file, lambda: training.of(units, flat=True), training.keys)
        elif as_parquet:
            count = _write_parquet(file, _tables(folder, units))
        elif training:
            count = _write_lines(file, (line for lines in training.of(units) for line in lines))
        else:
            count = _write_lines(file, _lines(folder, units, as_batch=file_format == "openai-batch"))
    shown = "standard output" if to == STANDARD_OUTPUT else to
    say(f"Wrote {count:,} {'rows' if as_parquet else 'lines'} to {shown}", *(training.left_out() if training else []))
    if inventory.missing:
        done, total = sum(unit.rows for unit in units), folder.manifest.plan.rows_total
        raise DraftlineError(
            f"the job is incomplete, so {shown} holds only {done:,} of {total:,} input rows; "
            "finish the job and export again"
        )


def _is_parquet(to: str, file_format: str) -> bool:
    extension = os.path.splitext(to)[1].lower()
    if extension in _NOT_WRITTEN:
        raise RefusedError(
            f"export cannot write {extension}; the formats are JSON Lines (.jsonl) and Parquet (.parquet)"
        )
    if extension in _PARQUET and file_format == "openai-batch":
        raise RefusedError("a Batch result file is JSON Lines; give --to a name that ends in .jsonl")
    return extension in _PARQUET


def _tables(folder: OutputFolder, units: Iterable[Unit]) -> Iterator[pa.Table]:
    """All of a plain job's rows, or a step's kept ones."""
    for unit in units:
        part = folder.read_part(unit)
        yield part.filter(part["kept"]) if folder.manifest.step else part


def _lines(folder: OutputFolder, units: list[Unit], *, as_batch: bool) -> Iterator[Line]:
    batch, schema = BatchLines(folder.manifest) if as_batch else None, folder.manifest.plan.columns()
    for unit, table in zip(units, _tables(folder, units), strict=True):
        rows = (row for some in table.to_batches(_ROWS_AT_A_TIME) for row in _rows(some, schema))
        yield from batch.of(unit, rows) if batch else rows


def _rows(some: pa.RecordBatch, schema: pa.Schema) -> Iterator[Line]:
    place = some.schema.get_field_index("input")
    rows = some.set_column(place, "input", pa.nulls(len(some))).to_pylist(maps_as_pydicts="lossy")
    records = input_values(some["input"], schema)
    return (row | {"input": record or None} for row, record in zip(rows, records, strict=True))


def _write_lines(file: IO[bytes], lines: Iterable[Line]) -> int:
    return sum(bool(file.write(_encode(line))) for line in lines)


def _write_parquet(file: IO[bytes], tables: Iterator[pa.Table]) -> int:
    first = next(tables, pa.table({"id": pa.array([], pa.string())}))
    count = 0
    with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for table in filter(len, itertools.chain([first], tables)):
            writer.write_table(table)
            count += len(table)
    return count


def _write_lines_as_parquet(file: IO[bytes], read: Callable[[], Iterable[list[Line]]], keys: Iterable[str]) -> int:
    """Reads the lines twice: first for their types, so that no message is padded with a key that none has."""
    types: ColumnTypes = dict.fromkeys(keys, pa.null())
    for lines in read():
        add_types(types, infer_types(lines))
    schema = input_schema(types)

    def table(lines: list[Line]) -> pa.Table:
        return pa.table([conform([line.get(field.name) for line in lines], field) for field in schema], schema=schema)

    return _write_parquet(file, map(table, itertools.chain([[]], read())))


def _encode(line: Line) -> bytes:
    with contextlib.suppress(ValueError):
        return f"{json.dumps(line, ensure_ascii=False, allow_nan=False, default=_as_text)}\n".encode()
    return f"{json.dumps(_as_json(line), ensure_ascii=False, default=_as_text)}\n".encode()


def _as_json(value: Any) -> Any:
    """JSON has no infinity or NaN. Minus infinity, a possible logprob, is written as OpenAI writes it."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return finite(value) if value < 0 else None
    return value


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
