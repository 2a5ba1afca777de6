"""`draftline export`: a job's results as one JSON Lines or Parquet file."""

import os
from typing import IO, Any

from draftline.console import say
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.export.dataset import Dataset
from draftline.pipelines.export.json_lines import write_json_lines
from draftline.pipelines.export.options import ExportOptions
from draftline.pipelines.export.parquet import ParquetFile
from draftline.pipelines.export.status import counted
from draftline.pipelines.export.target import STANDARD_OUTPUT, open_step, refuse_target, writing

_PARQUET = (".parquet", ".parq", ".pq")
# Names that promise another format than JSON Lines.
_NOT_WRITTEN = (
    *(".csv", ".tsv", ".tab", ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".ipc", ".orc", ".avro", ".pkl"),
    *(".db", ".sqlite", ".duckdb", ".html", ".xml", ".yaml", ".yml", ".gz", ".zst", ".bz2", ".xz", ".zip"),
)


def export_results(output: str, to: str, format: str | None = None, **flags: Any) -> None:
    """Writes the file `to`. `flags` are the other fields of `ExportOptions`."""
    options = ExportOptions(format or "jsonl", **flags)
    whole, folder = open_step(output, options.step)
    refuse_target(to, whole)
    as_parquet = _is_parquet(to, options)
    dataset = Dataset(whole, folder, options, errors=True)
    with writing(to) as file:
        count = _write_parquet(file, dataset) if as_parquet else write_json_lines(file, dataset.lines())
        if not count:
            raise dataset.nothing_to_write()
    shown = "standard output" if to == STANDARD_OUTPUT else to
    say(f"Wrote {counted(count, 'row' if as_parquet else 'line')} to {shown}", *dataset.notes())
    if dataset.inventory.missing:
        done, total = sum(unit.rows for unit in dataset.inventory.done), folder.manifest.plan.rows_total
        raise DraftlineError(
            f"the job is incomplete, so {shown} holds only {done:,} of {total:,} input rows; "
            "finish the job and export again"
        )


def _is_parquet(to: str, options: ExportOptions) -> bool:
    extension = os.path.splitext(to)[1].lower()
    if extension in _NOT_WRITTEN:
        raise RefusedError(
            f"export cannot write {extension}; the formats are JSON Lines (.jsonl) and Parquet (.parquet)"
        )
    if extension in _PARQUET and options.format == "openai-batch":
        raise RefusedError("a Batch result file is JSON Lines; give --to a name that ends in .jsonl")
    return extension in _PARQUET


def _write_parquet(file: IO[bytes], dataset: Dataset) -> int:
    with ParquetFile(file) as parquet:
        for table, _ in dataset.tables():
            parquet.add(table)
    return parquet.rows
