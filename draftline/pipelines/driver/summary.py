"""What a run prints after its report: a few rows, and after `--limit` how long the whole input would take."""

import textwrap
from collections.abc import Iterator, Sequence

from draftline.pipelines.export.status import JobReport, duration
from draftline.pipelines.input.source import Input
from draftline.pipelines.store.folder import Inventory, OutputFolder
from draftline.pipelines.store.job_output import JobOutput

_SAMPLE_ROWS = 3


def closing_lines(
    output: JobOutput, inventories: Sequence[Inventory], report: JobReport, source: Input
) -> Iterator[str]:
    if output.folders[0].manifest.plan.limit and report.seconds and report.rows_done and not report.reused_candidates:
        yield from _projection(report, source.count_rows())
    steps = list(zip(output.folders, inventories, strict=True))
    generating = [step for step in steps if step[0].manifest.has_model]
    writing = [step for step in generating if step[0].manifest.config.decoding.strategy != "score"]
    for folder, inventory in (writing or generating)[-1:]:
        yield from _samples(folder, inventory)
    for folder, inventory in steps:
        if any(footer.totals.has_errors for footer in inventory.done.values()):
            yield f"  error    {first_error(folder, inventory)}"


def first_error(folder: OutputFolder, inventory: Inventory) -> str:
    unit = min(unit for unit, footer in inventory.done.items() if footer.totals.has_errors)
    part = folder.read_part(unit, ["error_code", "error_message"])
    return "{error_code}: {error_message}".format(**part.drop_null()[:1].to_pylist()[0])


def _samples(folder: OutputFolder, inventory: Inventory) -> Iterator[str]:
    if good := [unit for unit, footer in inventory.done.items() if footer.totals.kept]:
        part = folder.read_part(min(good), ["id", "text", "score", "kept"])
        kept = part.filter(part["kept"]).to_pylist()
        rows = {row["id"]: row for row in reversed(kept)}  # the first candidate of each
        for row in list(reversed(rows.values()))[:_SAMPLE_ROWS]:
            score = "" if row["score"] is None else f" (score {row['score']:.2f})"
            yield f"  sample   {row['id']!r}{score}: {textwrap.shorten(row['text'], 160)!r}"


def _projection(report: JobReport, rows: int | None) -> Iterator[str]:
    each = report.seconds / report.rows_done
    if rows is None:
        yield f"  in full  at this rate, the whole input would take about {duration(each * 10**6)} a million rows"
    elif rows > report.rows_done:
        yield f"  in full  at this rate, the whole input would take about {duration(each * rows)} ({rows:,} rows)"
