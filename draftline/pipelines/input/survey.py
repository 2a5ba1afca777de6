"""What a new job's input holds, and how that is cut into parts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from draftline.configs import DecodingConfig, InputConfig
from draftline.errors import RefusedError
from draftline.pipelines.input.decodings import DecodingExamples
from draftline.pipelines.input.plan import Plan, PlannedFile, encode_schema
from draftline.pipelines.input.scan import FileScan, refuse_repeated_ids
from draftline.pipelines.input.schema import ColumnTypes, add_types, input_schema, json_columns
from draftline.pipelines.input.source_rows import BATCH, SEEDS
from draftline.prompts.columns import context_candidates, find_column, id_candidates, missing_column

_CANDIDATES_PER_PART = 1000
_SMALL_PART_ROWS = 8
_PARTS_PER_ACTOR = 8
_PARTS_LEFT_PER_OTHER_ACTOR = 16
_SMALLEST_PARTS_PER_ACTOR = 128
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
    final_assistants: int
    """Rows whose prompt column ends with an assistant turn."""
    warnings: list[str]
    scans: list[FileScan]
    seed: int = 0

    def plan(self, widest: DecodingConfig, rows_per_part: int | None, actors: int) -> Plan:
        """Parts are as many rows as suit the usual row, and are cut short where larger rows would overfill one."""
        total, rows = sum(file.rows for file in self.files), rows_per_part
        budget = _PART_BYTES_WHEN_ROWS_ARE_SET if rows else _PART_BYTES
        if rows is None:
            usual = np.median([np.median(scan.part_bytes(widest)) for scan in self.scans if scan.rows])
            # With room to spare, so that few parts need cutting.
            rows = min(_rows_per_part(total, actors, widest.n), max(1, int(0.8 * budget / max(1, usual))))
        size = sum(np.frombuffer(scan.sizes, np.float32).sum(dtype=np.float64) for scan in self.scans)
        return Plan(
            rows_total=total,
            rows_per_part=rows,
            limit=self.limit,
            input_schema=encode_schema(self.schema),
            files=list(self._cut_files(widest, rows, budget, 1 if rows_per_part else actors)),
            row_bytes=int(size) // total,
            seed=self.seed,
        )

    def _cut_files(self, widest: DecodingConfig, rows_per_part: int, budget: int, actors: int) -> Iterator[PlannedFile]:
        """A large file is cut into parts of its own. Small ones share a part for as long as they fit in it whole."""
        rows_left, bytes_left, of_requests = 0, 0.0, False
        total, before = sum(file.rows for file in self.files), 0
        for file, scan in zip(self.files, self.scans, strict=True):
            sizes, is_batch = scan.part_bytes(widest), file.format == BATCH
            most_rows = partial(_tapered, rows_per_part, actors, total, before)
            before += file.rows
            shares = 0 < file.rows <= rows_left and sizes.sum() <= bytes_left and is_batch == of_requests
            if file.rows and not shares:
                rows_left, bytes_left, of_requests = most_rows(0), budget, is_batch
            rows_left, bytes_left = rows_left - file.rows, bytes_left - sizes.sum()
            cuts = [] if shares else _cuts(sizes, rows_per_part, budget, most_rows)
            yield file.model_copy(update={"cuts": cuts, "shares_part": bool(shares)})


def survey_scans(scans: list[FileScan], config: InputConfig, limit: int | None, later_types: ColumnTypes) -> Survey:
    """Refuses an input that cannot be used. `later_types` are those of the files past the limit."""
    total = sum(scan.rows for scan in scans)
    if not total:
        names = "; ".join(scan.notes[-1] if scan.notes else scan.file.name for scan in scans[:3])
        what = "no row that its job kept" if any(scan.file.is_part for scan in scans) else "no rows"
        raise RefusedError(f"the input holds {what} ({names}); check input.paths")
    types: ColumnTypes = {}
    for more in [*(scan.types for scan in scans), later_types]:
        add_types(types, more)
    if not types:
        cause = next((scan.first_error for scan in scans if scan.first_error), "every record is empty")
        raise RefusedError(f"no input record can be read ({cause}); check the file and input.format")
    planned = [_planned(scan, config) for scan in scans]
    refuse_repeated_ids(scans, config)

    schema = input_schema(types)
    warnings = [note for scan in scans for note in scan.notes]
    warnings += [
        f"{scan.unreadable:,} record(s) cannot be used and will be error rows, such as {scan.first_error}"
        for scan in scans
        if scan.unreadable
    ]
    if len(warnings) > _MOST_NOTES:
        warnings[_MOST_NOTES:] = [f"and {len(warnings) - _MOST_NOTES:,} more such notes on the input's files"]
    warnings += [
        f"the column {name!r} holds JSON or values of mixed types, so the output has it as JSON text"
        for name in json_columns(schema)
        if not (name == "body" and any(scan.format == BATCH for scan in scans))
    ]
    examples = DecodingExamples()
    for scan in scans:
        examples.merge(scan.decodings)
    answered = sum(scan.final_assistants for scan in scans)
    return Survey(planned, schema, limit if limit == total else None, examples.all(), answered, warnings, scans)


def _planned(scan: FileScan, config: InputConfig) -> PlannedFile:
    columns = tuple(scan.types)
    id_column = None if scan.format == SEEDS else find_column(columns, id_candidates(config))
    if config.id_column and columns and not id_column:
        what = f"{scan.file.name} has no column {config.id_column!r}"
        raise missing_column(what, list(columns), "correct input.id_column")
    prompt_column = None if scan.format == BATCH else find_column(columns, scan.file.prompt_candidates(config))
    return PlannedFile(
        name=scan.file.name,
        format=scan.format,
        rows=scan.rows,
        prompt_column=prompt_column,
        context_column=find_column(columns, context_candidates(config, prompt_column)),
        id_column=id_column,
        size=scan.file.size,
        stamp=scan.file.stamp,
        digest=scan.digest,
    )


def _cuts(row_bytes: np.ndarray, rows_per_part: int, budget: int, most_rows: Callable[[int], int]) -> list[int]:
    """The rows at which a part starts early, since the one before is full. A part has at least one row."""
    cuts, start = [], 0
    while start < len(row_bytes):
        rows = row_bytes[start : start + rows_per_part]
        fitting = max(1, min(most_rows(start), int(np.searchsorted(np.cumsum(rows), budget, side="right"))))
        start += fitting
        if fitting < len(rows):
            cuts.append(start)
    return cuts


def _tapered(rows_per_part: int, actors: int, total: int, before: int, start: int) -> int:
    """The most rows of a part that begins at row `start` of a file, which has `before` rows before it.

    A part stays with its actor, so with several actors the parts shrink as the end nears, and all finish together.
    """
    if actors == 1:
        return rows_per_part
    least = max(_SMALL_PART_ROWS, total // (_SMALLEST_PARTS_PER_ACTOR * actors))
    return min(rows_per_part, max(least, (total - before - start) // (_PARTS_LEFT_PER_OTHER_ACTOR * (actors - 1))))


def _rows_per_part(rows: int, actors: int, candidates: int) -> int:
    """Small enough that every actor has several and a kill loses little; large enough to be cheap."""
    least = min(_SMALL_PART_ROWS, max(1, rows // actors))
    most = max(_SMALL_PART_ROWS, _CANDIDATES_PER_PART // candidates, math.ceil(rows / _MOST_PARTS))
    return max(least, min(most, math.ceil(rows / (_PARTS_PER_ACTOR * actors))))
