"""What a new job's input holds, and how that is cut into parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from draftline.configs import DecodingConfig, Settings
from draftline.errors import RefusedError
from draftline.pipelines.input.columns import check_prompt_source
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.plan import Plan, PlannedFile, encode_schema
from draftline.pipelines.input.scan import FileScan, Scanner, ScanTask, keep_example, refuse_repeated_ids, scan_file
from draftline.pipelines.input.schema import ColumnTypes, add_types, input_schema, json_columns
from draftline.pipelines.store.locations import Location
from draftline.prompts.columns import (
    context_candidates,
    find_column,
    id_candidates,
    missing_column,
    prompt_candidates,
)
from draftline.prompts.layouts import final_assistant_warning

_CANDIDATES_PER_PART = 1000
_SMALL_PART_ROWS = 8
_PARTS_PER_ACTOR = 8
_MOST_PARTS = 20_000
_PART_BYTES = 32 * 2**20
_PART_BYTES_WHEN_ROWS_ARE_SET = 256 * 2**20
_MOST_NOTES = 10


@dataclass(frozen=True)
class Survey:
    """The input, read and found usable."""

    files: list[PlannedFile]
    schema: pa.Schema
    limit: int | None
    decodings: list[DecodingConfig]
    """Examples of the rows' own settings."""
    warnings: list[str]
    scans: list[FileScan]

    def plan(self, config: Settings, actors: int) -> Plan:
        """Parts are as many rows as suit the usual row, and are cut short where larger rows would overfill one."""
        total, rows = sum(file.rows for file in self.files), config.output.rows_per_part
        budget = _PART_BYTES_WHEN_ROWS_ARE_SET if rows else _PART_BYTES
        if rows is None:
            usual = np.median([np.median(scan.part_bytes(config.decoding)) for scan in self.scans if scan.rows])
            # With room to spare, so that few parts need cutting.
            rows = min(_rows_per_part(total, actors, config.decoding.n), max(1, int(0.8 * budget / max(1, usual))))
        files = [
            file.model_copy(update={"cuts": _cuts(scan.part_bytes(config.decoding), rows, budget)})
            for file, scan in zip(self.files, self.scans, strict=True)
        ]
        schema = encode_schema(self.schema)
        size = int(sum(np.frombuffer(scan.sizes, np.float32).sum(dtype=np.float64) for scan in self.scans)) // total
        return Plan(
            rows_total=total, rows_per_part=rows, limit=self.limit, input_schema=schema, files=files, row_bytes=size
        )


def survey_input(
    config: Settings, files: Sequence[InputFile], limit: int | None, staging: Location | None, scanner: Scanner
) -> Survey:
    tasks = [ScanTask(file, number, config, staging) for number, file in enumerate(files)]
    scans = list(scanner(tasks)) if limit is None else _scan_first_rows(tasks, limit)
    total = sum(scan.rows for scan in scans)
    if not total:
        raise RefusedError(f"the input holds no rows ({', '.join(file.name for file in files[:3])}); check input.paths")
    types: ColumnTypes = {}
    for scan in scans:
        add_types(types, scan.types)
    if not types:
        cause = next((scan.first_error for scan in scans if scan.first_error), "every record is empty")
        raise RefusedError(f"no input record can be read ({cause}); check the file and input.format")
    batch_files = [scan.format == "openai-batch" for scan in scans if scan.rows]
    if not any(batch_files):
        check_prompt_source(config.input, list(types))
    planned = [_planned(scan, config) for scan in scans]
    refuse_repeated_ids(scans, config)

    schema = input_schema(types)
    warnings = [note for scan in scans for note in scan.notes]
    warnings += [
        f"{scan.unreadable:,} record(s) cannot be read and will be error rows, such as {scan.first_error}"
        for scan in scans
        if scan.unreadable
    ]
    if len(warnings) > _MOST_NOTES:
        warnings[_MOST_NOTES:] = [f"and {len(warnings) - _MOST_NOTES:,} more such notes on the input's files"]
    if config.input.final_assistant is None and (answered := sum(scan.final_assistants for scan in scans)):
        warnings.append(final_assistant_warning(answered))
    warnings += [
        f"{file.name} has no prompt column, so its rows will be error rows"
        for file in planned
        if file.rows and not (file.prompt_column or config.input.template or file.format == "openai-batch")
    ]
    warnings += [
        f"no one Arrow type fits the column {name!r}, so input.{name} holds JSON text"
        for name in json_columns(schema)
        if not (name == "body" and any(batch_files))
    ]
    examples: dict[frozenset[str], DecodingConfig] = {}
    for scan in scans:
        for kind, decoding in scan.decodings.items():
            keep_example(examples, kind, decoding)
    decodings = [examples[kind] for kind in sorted(examples, key=sorted)]
    return Survey(planned, schema, limit if limit == total else None, decodings, warnings, scans)


def describe_plan(config: Settings, plan: Plan) -> list[str]:
    def choices(values: list[str]) -> str:
        return ", ".join(dict.fromkeys(values))

    def prompt(file: PlannedFile) -> str:
        if file.format == "openai-batch":
            return "the Batch requests"
        joined = f" joined with {file.context_column!r} after a blank line" if file.context_column else ""
        return "the template" if config.input.template else f"column {file.prompt_column!r}{joined}"

    files = [file for file in plan.files if file.rows]
    usable = [file for file in files if file.prompt_column or config.input.template or file.format == "openai-batch"]
    ids = [f"column {file.id_column!r}" if file.id_column else "file name and record number" for file in usable]
    return [
        f"Input    {plan.rows_total:,} rows in {len(files):,} file(s) ({choices([file.format for file in files])})",
        f"         prompts from {choices([prompt(file) for file in usable])}; ids from {choices(ids)}",
        f"Plan     {sum(1 for _ in plan.units()):,} part(s) of up to {plan.rows_per_part:,} rows",
    ]


def _scan_first_rows(tasks: Sequence[ScanTask], limit: int) -> list[FileScan]:
    scans = []
    for task in tasks:
        scans.append(scan_file(replace(task, limit=limit)))
        limit -= scans[-1].rows
        if not limit:
            break
    return scans


def _planned(scan: FileScan, config: Settings) -> PlannedFile:
    columns = tuple(scan.types)
    id_column = find_column(columns, id_candidates(config.input))
    if config.input.id_column and columns and not id_column:
        what = f"{scan.file.name} has no column {config.input.id_column!r}"
        raise missing_column(what, list(columns), "correct input.id_column")
    from_column = config.input.template is None and scan.format != "openai-batch"
    prompt_column = find_column(columns, prompt_candidates(config.input)) if from_column else None
    return PlannedFile(
        name=scan.file.name,
        format=scan.format,
        rows=scan.rows,
        prompt_column=prompt_column,
        context_column=find_column(columns, context_candidates(config.input, prompt_column)),
        id_column=id_column,
        size=scan.file.size,
        stamp=scan.file.stamp,
        digest=scan.digest,
    )


def _cuts(row_bytes: np.ndarray, rows_per_part: int, budget: int) -> list[int]:
    """The rows at which a part starts early, since the one before is full. A part has at least one row."""
    cuts, start = [], 0
    while start < len(row_bytes):
        rows = row_bytes[start : start + rows_per_part]
        fitting = max(1, int(np.searchsorted(np.cumsum(rows), budget, side="right")))
        start += fitting
        if fitting < len(rows):
            cuts.append(start)
    return cuts


def _rows_per_part(rows: int, actors: int, candidates: int) -> int:
    """Small enough that every actor has several and a kill loses little; large enough to be cheap."""
    least = min(_SMALL_PART_ROWS, max(1, rows // actors))
    most = max(_SMALL_PART_ROWS, _CANDIDATES_PER_PART // candidates, math.ceil(rows / _MOST_PARTS))
    return max(least, min(most, math.ceil(rows / (_PARTS_PER_ACTOR * actors))))
