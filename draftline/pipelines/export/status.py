"""Where a job stands: what `status` prints and `run_job` returns."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal

from draftline.pipelines.store.folder import Inventory
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.parts import Totals

_CUT_OFF_SHARE_TO_WARN = 0.1


@dataclass(frozen=True)
class JobReport:
    """`rows_total`, `rows_done` and `rows_failed` count input rows, and `rows_done` includes the failed ones.

    A recipe's `rows_total` and `rows_done` count source rows, its `rows_kept` is the last step's, and the other
    figures are sums over its `steps`.
    """

    output: str
    state: Literal["complete", "incomplete"]
    rows_total: int
    rows_done: int
    rows_failed: int
    errors: dict[str, int]
    parts_total: int
    parts_done: int
    prompt_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    tokens_per_step: float | None
    problems: list[str]
    seconds: float = field(default=0.0, compare=False)
    """How long parts were under way, over all runs. Start-up and pauses are left out."""
    finish_reasons: dict[str, int] = field(default_factory=dict)
    drop_reasons: dict[str, int] = field(default_factory=dict)
    candidates: int = 0
    rows_kept: int = 0
    reused_candidates: int = 0
    kernel_paths: list[str] = field(default_factory=list)
    reproducible: bool = True
    """Whether the same job would give these rows to the bit: its settings promise it, and one kernel path kept that."""
    warnings: list[str] = field(default_factory=list)
    steps: dict[str, "JobReport"] = field(default_factory=dict)

    @classmethod
    def of(cls, output: JobOutput, inventories: Sequence[Inventory]) -> "JobReport":
        steps: dict[str, JobReport] = {}
        for folder, inventory, seconds in zip(output.folders, inventories, _seconds(inventories), strict=True):
            report = cls._of_parts(str(folder.location), [inventory], seconds)
            manifest, total = folder.manifest, folder.manifest.plan.rows_total
            read = manifest.sources if len(manifest.sources) > 1 else manifest.path[-1:]
            if manifest.sources and not inventory.missing:
                total = report.rows_done
            elif read:  # its rows are known only as the earlier steps keep them
                total = sum(steps[name].rows_kept for name in read if name in steps) or report.rows_done
            reproducible, warnings = manifest.reproducible and report.reproducible, manifest.warnings + report.warnings
            steps[manifest.name] = replace(report, rows_total=total, reproducible=reproducible, warnings=warnings)
        *_, last = steps.values()
        if not output.is_recipe:
            return last
        through = [unit for unit in inventories[0].done if all(unit in each.done for each in inventories)]
        return replace(
            cls._of_parts(str(output.location), inventories, sum(step.seconds for step in steps.values())),
            rows_total=output.folders[0].manifest.plan.rows_total,
            rows_done=sum(unit.rows for unit in through),
            rows_kept=last.rows_kept,
            reproducible=all(step.reproducible for step in steps.values()),
            problems=[f"{name}/{problem}" for name, step in steps.items() for problem in step.problems],
            warnings=[f"{name}: {warning}" for name, step in steps.items() for warning in step.warnings],
            steps=steps,
        )

    @classmethod
    def _of_parts(cls, output: str, inventories: Sequence[Inventory], seconds: float) -> "JobReport":
        totals = sum((each.totals() for each in inventories), Totals())
        done, missing = (sum(len(getattr(each, name)) for each in inventories) for name in ("done", "missing"))
        problems = [problem for each in inventories for problem in _problems(each)]
        footers = [footer for each in inventories for footer in each.done.values()]
        paths = sorted({path for footer in footers for path in footer.kernel_paths})
        return cls(
            output=output,
            state="incomplete" if missing or problems else "complete",
            rows_total=totals.rows,
            rows_done=totals.rows,
            rows_failed=totals.failed,
            errors=totals.errors,
            parts_total=done + missing,
            parts_done=done,
            prompt_tokens=totals.prompt_tokens,
            generated_tokens=totals.generated_tokens,
            drafted_tokens=totals.drafted_tokens,
            accepted_tokens=totals.accepted_tokens,
            tokens_per_step=_tokens_per_step(footer.totals for footer in footers),
            problems=problems,
            seconds=seconds,
            finish_reasons=totals.finish_reasons,
            drop_reasons=totals.drop_reasons,
            candidates=totals.candidates,
            rows_kept=totals.kept,
            reused_candidates=totals.reused,
            kernel_paths=paths,
            reproducible=len(paths) < 2 and all(footer.reproducible for footer in footers),
            warnings=list(_warnings(totals, paths)),
        )

    def as_dict(self) -> dict[str, Any]:
        values = asdict(replace(self, steps={}))
        del values["steps"]
        return values | ({"steps": {name: step.as_dict() for name, step in self.steps.items()}} if self.steps else {})

    def describe(self) -> str:
        lines = [
            f"{self.state.capitalize()}: {self.output}",
            f"  rows     {self.rows_done:,} of {self.rows_total:,} done, {self.rows_failed:,} failed"
            + (f" ({_listed(self.errors)})" if self.errors else ""),
            *(f"  step     {name}: {step._funnel()}" for name, step in self.steps.items()),
            f"  parts    {self.parts_done:,} of {self.parts_total:,}",
            f"  tokens   {self.prompt_tokens:,} in prompts, {self.generated_tokens:,} generated",
        ]
        if self.finish_reasons and not self.steps:
            lines.append(f"  endings  {_listed(self.finish_reasons)}")
        if self.drafted_tokens:
            per_step = f", {self.tokens_per_step:.2f} tokens per step" if self.tokens_per_step else ""
            lines.append(f"  drafts   {self.drafted_tokens:,} drafted, {self.accepted_tokens:,} accepted{per_step}")
        if self.reused_candidates:
            generated = sum(count for reason, count in self.finish_reasons.items() if reason != "error")
            lines.append(f"  reused   {self.reused_candidates:,} of {generated:,} candidates")
        if self.seconds:
            lines.append(f"  time     {self.speed()}")
        lines += [f"  warning  {warning}" for warning in self.warnings]
        return "\n".join(lines + [f"  problem  {problem}" for problem in self.problems])

    def speed(self) -> str:
        """The time and the rates. Copied tokens cost nothing, so a job that reused any is given no token rate."""
        rows = self.rows_done / self.seconds
        rates = [duration(self.seconds), f"{rows:,.0f} rows/s" if rows >= 100 else f"{rows:.3g} rows/s"]
        if self.generated_tokens and not self.reused_candidates:
            rates.append(f"{self.generated_tokens / self.seconds:,.0f} tokens/s")
        return ", ".join(rates)

    def _funnel(self) -> str:
        failed = f", {self.rows_failed:,} failed" if self.rows_failed else ""
        candidates = counted(self.candidates, "candidate")
        dropped = f" (dropped: {_listed(self.drop_reasons)})" if self.drop_reasons else ""
        return f"{counted(self.rows_done)}{failed}, {candidates}, {self.rows_kept:,} kept{dropped}"


def read_report(output: str | os.PathLike[str], *, verify: bool = False) -> JobReport:
    whole, step = JobOutput.open(output)
    report = JobReport.of(whole, whole.inventories(verify=verify))
    return report.steps[step.manifest.name] if step else report


def counted(number: int, noun: str = "row") -> str:
    """Such as `1 row` or `2,000 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _seconds(inventories: Sequence[Inventory]) -> list[float]:
    """Each step's time. Steps that share a model overlap, so each moment is split among the parts under way."""
    events = []
    for step, inventory in enumerate(inventories):
        for footer in inventory.done.values():
            if (length := footer.ended - footer.started) > 0:
                at_work = max(1, round(100 * (1 - footer.waited / length)))  # in percent, so that sums are exact
                events += [(footer.started, step, at_work), (footer.ended, step, -at_work)]
    seconds, under_way, before = [0.0] * len(inventories), [0] * len(inventories), 0.0
    for moment, step, change in sorted(events):
        if whole := sum(under_way):
            seconds = [had + (moment - before) * own / whole for had, own in zip(seconds, under_way, strict=True)]
        under_way[step] += change
        before = moment
    return seconds


def _tokens_per_step(parts: Iterable[Totals]) -> float | None:
    """Leaves out copied tokens, a server's parts, and old parts that did not count what they copied."""
    stepped = [part for part in parts if part.verified_steps and (part.reused_tokens or not part.reused)]
    tokens = sum(part.generated_tokens - part.reused_tokens for part in stepped)
    return tokens / sum(part.verified_steps for part in stepped) if stepped else None


def _problems(inventory: Inventory) -> Iterable[str]:
    again = "again with --verify" if inventory.verified else "again"
    yield from (f"{unit.part_name} is damaged; running the job {again} replaces it" for unit in inventory.damaged)
    yield from (f"{name} is not part of this job; move it away" for name in inventory.foreign)


def _warnings(totals: Totals, kernel_paths: Sequence[str]) -> Iterable[str]:
    if len(kernel_paths) > 1:
        yield f"its rows are a mixture ({'; '.join(kernel_paths)}), so no one machine would repeat them all to the bit"
    if sum(totals.not_reused.values()) > totals.rows / 2:
        yield f"--reuse copied little: of {totals.rows:,} rows, {_listed(totals.not_reused)}"
    cut_off = totals.finish_reasons.get("length", 0)
    replies = cut_off + totals.finish_reasons.get("stop", 0)
    if cut_off and cut_off >= _CUT_OFF_SHARE_TO_WARN * replies:
        yield (
            f"{cut_off:,} of {replies:,} replies ({cut_off / replies:.0%}) were cut off; raise decoding.max_tokens, "
            "and --reuse copies the others"
        )
    if totals.expression_errors:
        yield (
            f"an expression or a function failed on {totals.expression_errors:,} candidate(s), which were not kept; "
            "their error_message says why, and TRY_CAST gives null in place of an error"
        )
    if totals.rows > totals.failed and not totals.kept:
        yield "no candidate was kept"


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))
