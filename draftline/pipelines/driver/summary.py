"""What a run prints after its report: a few rows, and after `--limit` how long the whole input would take."""

import contextlib
import textwrap
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from draftline.configs import InputConfig
from draftline.errors import DraftlineError
from draftline.pipelines.export.status import JobReport, duration
from draftline.pipelines.input.chunks import FileReader
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.store.folder import Inventory, OutputFolder
from draftline.pipelines.store.job_output import JobOutput

_SAMPLE_ROWS = 3
_BYTES_WORTH_COUNTING = 8 * 2**20
_SAMPLED_BYTES = 4 * 2**20
_LINE_FORMATS = (".jsonl", ".ndjson", ".csv", ".tsv")


def closing_lines(
    output: JobOutput, inventories: Sequence[Inventory], report: JobReport, files: Sequence[InputFile]
) -> Iterator[str]:
    manifest = output.folders[0].manifest
    if manifest.plan.limit and report.seconds and report.rows_done and not report.reused_candidates:
        yield from _projection(report, _count_rows(files, manifest.config.input))
    steps = list(zip(output.folders, inventories, strict=True))
    writing = [step for step in steps if step[0].manifest.config.decoding.strategy != "score"]
    yield from _samples(*(writing or steps)[-1])
    for folder, inventory in steps:
        if any(footer.totals.failed or footer.totals.expression_errors for footer in inventory.done.values()):
            yield f"  error    {first_error(folder, inventory)}"


def first_error(folder: OutputFolder, inventory: Inventory) -> str:
    unit = min(unit for unit, each in inventory.done.items() if each.totals.failed or each.totals.expression_errors)
    part = folder.read_part(unit, ["error_code", "error_message"])
    return "{error_code}: {error_message}".format(**part.drop_null()[:1].to_pylist()[0])


def _samples(folder: OutputFolder, inventory: Inventory) -> Iterator[str]:
    if good := [unit for unit, footer in inventory.done.items() if footer.totals.kept]:
        part = folder.read_part(min(good), ["id", "text", "score", *(["kept"] if folder.manifest.step else [])])
        rows = {row["id"]: row for row in reversed(part.drop_null().to_pylist()) if row.get("kept", True)}
        for row in list(reversed(rows.values()))[:_SAMPLE_ROWS]:  # the first candidate of each
            yield f"  sample   {row['id']!r} (score {row['score']:.2f}): {textwrap.shorten(row['text'], 160)!r}"


def _projection(report: JobReport, rows: int | None) -> Iterator[str]:
    each = report.seconds / report.rows_done
    if rows is None:
        yield f"  in full  at this rate, the whole input would take about {duration(each * 10**6)} a million rows"
    elif rows > report.rows_done:
        yield f"  in full  at this rate, the whole input would take about {duration(each * rows)} ({rows:,} rows)"


def _count_rows(files: Sequence[InputFile], config: InputConfig) -> int | None:
    """Exact for a small input. A large one is estimated, or None, since reading it would outlast the trial run."""
    with contextlib.suppress(DraftlineError, OSError, pa.ArrowException):  # in a part that the job never read
        if sum(file.size for file in files) <= _BYTES_WORTH_COUNTING:
            return sum(len(chunk.table) for file in files for chunk in FileReader(file, config).chunks())
        largest = max(files, key=lambda file: file.size)
        with largest.location.explained("read"), largest.location.fs.open(largest.location.path, "rb") as stream:
            head = stream.read(_SAMPLED_BYTES)
            if head.startswith(b"PAR1"):
                rows_per_byte = pq.read_metadata(stream).num_rows / largest.size
            elif largest.name.lower().endswith(_LINE_FORMATS):
                rows_per_byte = head.count(b"\n") / len(head)
            else:
                return None
        return round(rows_per_byte * sum(file.size for file in files))
    return None
