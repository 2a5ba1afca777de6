"""Where a job stands: what `status` prints and `run_job` returns."""

import os
from dataclasses import asdict, dataclass
from typing import Any, Literal

from draftline.pipelines.output.folder import Inventory, OutputFolder
from draftline.pipelines.output.parts import Totals


@dataclass(frozen=True)
class JobReport:
    """`rows_*` count input rows, and `rows_done` includes the failed ones."""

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
    seconds: float = 0.0
    """How long this run generated, start-up aside."""

    @classmethod
    def of(cls, folder: OutputFolder, inventory: Inventory, seconds: float = 0.0) -> "JobReport":
        totals = sum(inventory.done.values(), Totals())
        problems = [f"{unit.part_name} is damaged; running the job again replaces it" for unit in inventory.damaged]
        problems += [f"{name} is not part of this job; move it away" for name in inventory.foreign]
        return cls(
            output=str(folder.location),
            state="incomplete" if inventory.missing or problems else "complete",
            rows_total=folder.manifest.plan.rows_total,
            rows_done=totals.rows,
            rows_failed=totals.failed,
            errors=totals.errors,
            parts_total=len(inventory.done) + len(inventory.missing),
            parts_done=len(inventory.done),
            prompt_tokens=totals.prompt_tokens,
            generated_tokens=totals.generated_tokens,
            drafted_tokens=totals.drafted_tokens,
            accepted_tokens=totals.accepted_tokens,
            tokens_per_step=totals.generated_tokens / totals.verified_steps if totals.verified_steps else None,
            problems=problems,
            seconds=seconds,
        )

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "seconds"}

    def describe(self) -> str:
        failures = ", ".join(f"{count:,} {code}" for code, count in sorted(self.errors.items()))
        lines = [
            f"{self.state.capitalize()}: {self.output}",
            f"  rows     {self.rows_done:,} of {self.rows_total:,} done, {self.rows_failed:,} failed"
            + (f" ({failures})" if failures else ""),
            f"  parts    {self.parts_done:,} of {self.parts_total:,}",
            f"  tokens   {self.prompt_tokens:,} in prompts, {self.generated_tokens:,} generated",
        ]
        if self.drafted_tokens:
            per_step = f", {self.tokens_per_step:.2f} tokens per step" if self.tokens_per_step else ""
            lines.append(f"  drafts   {self.drafted_tokens:,} drafted, {self.accepted_tokens:,} accepted{per_step}")
        return "\n".join(lines + [f"  problem  {problem}" for problem in self.problems])


def read_report(output: str | os.PathLike[str]) -> JobReport:
    folder = OutputFolder.open(output)
    return JobReport.of(folder, folder.inventory())
