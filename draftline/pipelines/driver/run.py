"""`run_job`: plan a job or pick it up again, run what is missing, and report."""

import contextlib
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from draftline.console import say, show
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.config import JobConfig
from draftline.pipelines.driver.decisions import Decisions
from draftline.pipelines.driver.error_watch import ErrorWatch
from draftline.pipelines.driver.executors import IN_THIS_PROCESS, Executor, LocalExecutor, Placement, WithoutEngine
from draftline.pipelines.driver.job import Job, placed_by, stages_of
from draftline.pipelines.driver.progress import JobProgress
from draftline.pipelines.driver.resume import migrated, refuse_other_sampler
from draftline.pipelines.driver.summary import closing_lines
from draftline.pipelines.driver.worker import Stage, Task
from draftline.pipelines.export.status import JobReport
from draftline.pipelines.functions import Functions
from draftline.pipelines.generation.reuse import NothingToCopyError, OldJob
from draftline.pipelines.input.source import Unit
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.generate import Generate
from draftline.pipelines.steps.part import WholeSet
from draftline.pipelines.store.folder import discard_staging, refuse_occupied, staging_of
from draftline.pipelines.store.images import ImageStore
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.journal import paid_tokens
from draftline.pipelines.store.locations import Location, StorageError, storage_refusals
from draftline.pipelines.store.parts import FORMAT_VERSION

PathLike = str | os.PathLike[str]
_MOST_WARNINGS = 50
_SMALL_JOB_ROWS = 5000
"""With no model to load, the driver finishes this many rows in the time that a worker takes to start."""


def run_job(
    config: JobConfig,
    *,
    limit: int | None = None,
    retry_failed: bool = False,
    reuse: PathLike | None = None,
    verify: bool = False,
    functions: Sequence[Callable[..., Any] | PathLike] = (),
) -> JobReport:
    """Run a job, or every step of a recipe, to completion, or resume it.

    `reuse` is an earlier job's output folder, from which unchanged candidates are copied. `verify` reads each finished
    part whole, so that damage inside one is found and the part is written again. `functions` are callables, or Python
    files of them, for expressions to call.

    Raises `RefusedError` if the settings or the input cannot be used, and `DraftlineError` if the job fails.
    """
    from draftline.pipelines.driver.ray_executor import RayExecutor

    try:
        with RayExecutor(config.cluster.address) as executor:
            return run_on(executor, config, Options(limit, retry_failed, reuse, verify, functions))
    except KeyboardInterrupt:
        say("Interrupted. Finished parts are kept, and the same command resumes the job.")
        raise


@dataclass(frozen=True)
class Options:
    limit: int | None = None
    retry_failed: bool = False
    reuse: PathLike | None = None
    verify: bool = False
    functions: Sequence[Callable[..., Any] | PathLike] = ()


def run_on(executor: Executor, config: JobConfig, options: Options) -> JobReport:
    if config.output.path is None:
        raise RefusedError("no output folder is named; give --output, or output.path in the settings file")
    with contextlib.closing(Functions.load(options.functions, config.functions.timeout_s)) as functions:
        run = Run(executor, config, Location.parse(config.output.path), options, functions)
        run.write_parts()
    inventories = list(run.inventories.values())
    report = JobReport.of(run.output, inventories)
    if report.state == "complete":
        with contextlib.suppress(StorageError):  # the results are whole even if leftovers cannot be deleted
            run.output.tidy()
    show(report.describe(), *closing_lines(run.output, inventories, report, run.job.input))
    run.check_errors()
    return report


class Run:
    """One attempt to finish a job. Making it refuses all that can be before a model loads."""

    def __init__(
        self, executor: Executor, config: JobConfig, location: Location, options: Options, functions: Functions
    ) -> None:
        self._executor, self._retry, self._is_new = executor, options.retry_failed, False
        self._advise = config.model is None or config.model.dtype == "auto"
        self._allowed_errors = config.output.max_error_fraction
        with storage_refusals():
            old = None if options.reuse is None else _old_output(options.reuse, location)
            begun = JobOutput.find(location)
            self.job = Job.open(config, functions, options.limit, begun, old)
            if begun is None:
                _require_keys(self.job.steps)
                begun = self._create(location)
                if not self._is_new:  # another driver was first
                    self.job = Job.open(config, functions, options.limit, begun, old)
            self.output = begun
            images = ImageStore(location) if any(isinstance(step, Generate) for step in self.job.steps) else None
            self._reader = self.job.input.reader(begun.folders[0].manifest.plan, begun.staging, images)
            names = [step.name for step in self.job.steps]
            self.inventories = dict(zip(names, begun.inventories(verify=options.verify), strict=True))
            for folder, inventory in zip(begun.folders, self.inventories.values(), strict=True):
                if inventory.foreign:
                    raise RefusedError(
                        f"{folder.location / inventory.foreign[0]} is not part of this job; move it away"
                    )
            self._to_write = self._get_ready() if self._units_to_write(outdated=self._is_current) else {}
            self._old_jobs = {step.name: self._old_job(step, old) for step in self._steps_to_run if old}

    def write_parts(self) -> None:
        if not self._to_write:
            say("Nothing to do: every row is already done.")
        for steps in stages_of(self._steps_to_run):
            try:
                self._run_stage(steps)
            except RefusedError:
                if self._is_new:
                    self.output.discard_if_unused()
                raise
            if any(self._watch(step).has_failed() for step in steps):
                break

    def check_errors(self) -> None:
        """Raises `DraftlineError` if too many rows of any step have failed."""
        for step in self.job.steps:
            self._watch(step).check()

    @property
    def _is_current(self) -> bool:
        return self.output.folders[0].manifest.format_version == FORMAT_VERSION

    @property
    def _steps_to_run(self) -> list[Step[Any]]:
        return [step for step in self.job.steps if step.name in self._to_write]

    def _create(self, location: Location) -> JobOutput:
        refuse_occupied(location)
        job_id, existed = uuid.uuid4().hex, location.exists()
        try:
            manifests = self.job.plan(self._executor, job_id, staging_of(location, job_id))
            output = JobOutput.create(location, manifests)
        except BaseException:
            with contextlib.suppress(StorageError):
                discard_staging(location, job_id)
            if not existed:
                location.remove_if_empty()
            raise
        for warning in manifests[0].warnings:
            say(f"warning: {warning}")
        self._is_new = output.folders[0].manifest.job_id == job_id
        return output

    def _units_to_write(self, *, outdated: bool) -> dict[str, set[Unit]]:
        """The units to run, for each step that has any. `outdated` takes in the parts of an older format."""
        found: dict[str, set[Unit]] = {}
        for step in self.job.steps:
            inventory = self.inventories[step.name]
            units = set(inventory.missing).union(*(found.get(source.name, ()) for source in step.sources))
            for unit, footer in inventory.done.items():
                if (self._retry and footer.totals.has_errors) or (outdated and footer.format_version < FORMAT_VERSION):
                    units.add(unit)
            reads_changes = any(source.name in found for source in step.sources)
            if step.whole_set and units and (reads_changes or not self._decisions(step).still_stand()):
                units.update(inventory.done)
            if units:
                found[step.name] = units
        return found

    def _get_ready(self) -> dict[str, set[Unit]]:
        """Checks and stages what the parts that are left need. Returns their units by step."""
        job, output, executor = self.job, self.output, self._executor
        to_write = self._units_to_write(outdated=True)
        if not self._is_new:
            refuse_other_sampler(output)
            for step in job.steps if not self._retry else ():
                self._watch(step).check_so_far()
            job.bind(self._reader.plan.columns())
            for step in job.steps:
                if step.name in to_write or not self._is_current:
                    job.resolve(step, executor)
        output.make_step_folders()
        (output.staging / "writable").write(b"")
        job.input.stage_again(self._reader.plan, set().union(*to_write.values()), output.staging, executor.map)
        if not self._is_current:
            self.output = migrated(job, output, list(self.inventories.values()), self._reader, executor.loader)
        return to_write

    def _old_job(self, step: Step[Any], old: JobOutput) -> OldJob | None:
        if not isinstance(step, Generate):
            return None
        try:
            source = self._executor.loader.source(step.settings)
            return OldJob.choose(old, self.output.step(step.name).manifest, source)
        except NothingToCopyError as reason:
            whose = f" for step {step.name}" if step.name else ""
            say(f"warning: nothing is copied from {old.location}{whose}: {reason}")
            return None

    def _run_stage(self, steps: Sequence[Step[Any]]) -> None:
        """Writes these steps' parts. A small stage that may need no model starts in the driver, and not on Ray."""
        units = sorted(set().union(*(self._to_write[step.name] for step in steps)))
        lead = next((step for step in steps if step.model_key), steps[0])
        placement = self._executor.place(placed_by(lead))
        starts_here = (
            placement.driver_can_replace
            and self._reader.plan.rows_total <= _SMALL_JOB_ROWS
            and all(self._old_jobs.get(step.name) for step in steps if step.model_key)
        )
        say(
            *([f"Steps    {', '.join(step.name for step in steps)}"] if lead.name else []),
            *lead.describe(),
            *(self.job.input.describe(self._reader.plan) if self.job.steps[0] in steps else []),
            IN_THIS_PROCESS if starts_here else placement.description,
            *([] if self._is_new else [f"Resuming with {len(units):,} part(s) to run"]),
        )
        executor = LocalExecutor(WithoutEngine(self._executor.loader)) if starts_here else self._executor
        stage = self._stage(steps, lead, placement, executor)
        for step in steps:
            self._reopen(step, units)
        if starts_here and isinstance(lead, Generate) and not lead.settings.model.api:
            if not (units := self._write(executor, stage, units, may_fail=True)):
                return
            say(f"Not all can be copied, so {len(units):,} part(s) go to a worker", placement.description)
            executor, stage = self._executor, replace(stage, loader=self._executor.loader)
        if self._write(executor, stage, units):
            raise DraftlineError("the job stopped before its last part; run the same command to resume")

    def _stage(self, steps: Sequence[Step[Any]], lead: Step[Any], placement: Placement, executor: Executor) -> Stage:
        footers = (footer for step in steps for footer in self.inventories[step.name].done.values())
        return Stage(
            tasks=[self._task(step, executor) for step in steps],
            settings=placed_by(lead),
            device="cuda" if placement.hardware.gpu else "cpu",
            output=self.output,
            reader=self._reader,
            loader=executor.loader,
            retry=self._retry,
            context_length=next((footer.context_length for footer in footers if footer.context_length), None),
            paid_tokens=self._paid_tokens(lead),
        )

    def _paid_tokens(self, step: Step[Any]) -> int:
        """What has been spent of the step's budget, which all steps with its model and server share."""
        if not isinstance(step, Generate) or not (api := step.settings.model.api) or not api.max_total_tokens:
            return 0
        alike = [each for each in self.job.steps if isinstance(each, Generate) and each.account == step.account]
        return paid_tokens(self.output.staging, [self.output.step(each.name) for each in alike])

    def _task(self, step: Step[Any], executor: Executor) -> Task:
        """The step as its workers need it. One that needs the whole set makes its decisions here."""
        if not step.whole_set:
            return Task(step, self.output.staging, old=self._old_jobs.get(step.name))
        if not (decisions := self._decisions(step)).still_stand():
            decisions.begin_again()
        units = list(self._reader.plan.units())
        step.prepare(WholeSet(units, self.output, self._reader, decisions.scratch, executor.map))
        return Task(step, decisions.scratch, decisions.parent_digest)

    def _decisions(self, step: Step[Any]) -> Decisions:
        return Decisions(self.output, step.name, self.inventories, retry=self._retry)

    def _reopen(self, step: Step[Any], units: Sequence[Unit]) -> None:
        """Counts these units as not done, and removes the step's damaged parts."""
        inventory = self.inventories[step.name]
        while inventory.damaged:
            part = self.output.step(step.name).location / inventory.damaged.pop().part_name
            say(f"warning: {part} is damaged, so it is written again")
            part.remove()
        for unit in units:
            inventory.done.pop(unit, None)

    def _write(self, executor: Executor, stage: Stage, units: Sequence[Unit], *, may_fail: bool = False) -> list[Unit]:
        """Runs the units, and returns those that are still not done. With `may_fail`, a failure only leaves one so."""
        inventories = {task.step.name: self.inventories[task.step.name] for task in stage.tasks}
        watches, advise = [self._watch(task.step) for task in stage.tasks], self._is_new and self._advise
        with (
            executor.running(stage, units) as running,
            JobProgress(stage, inventories, running.activity, self._store_warning, advise=advise) as progress,
        ):
            for outcome in running.outcomes:
                if outcome.failure and may_fail:
                    continue
                outcome.check()
                progress.add(outcome)
                for inventory, watch, footer in zip(inventories.values(), watches, outcome.footers, strict=True):
                    inventory.done[outcome.unit] = footer
                    watch.check_so_far()
        for inventory in inventories.values():
            inventory.missing = [unit for unit in units if unit not in inventory.done]
        return inventory.missing

    def _watch(self, step: Step[Any]) -> ErrorWatch:
        return ErrorWatch(self.output.step(step.name), self.inventories[step.name], self._allowed_errors)

    def _store_warning(self, step: str, text: str) -> None:
        """Puts a worker's warning in the manifest, so that it stays with the data."""
        manifests, had = [folder.manifest for folder in self.output.folders], self.output.step(step).manifest
        if text not in had.warnings and len(had.warnings) < _MOST_WARNINGS:
            now = had.updated(warnings=[*had.warnings, text])
            with contextlib.suppress(DraftlineError):  # the workers report a store that has failed
                self.output.folders[0].check_still_ours()
                self.output = self.output.rewritten([now if each is had else each for each in manifests])


def _require_keys(steps: Sequence[Step[Any]]) -> None:
    """Refuses a missing key before any step runs, unless the job joins a cluster, which has its own environment."""
    for step in steps:
        if isinstance(step, Generate) and step.settings.model.api and step.settings.cluster.address is None:
            step.settings.model.api.key()


def _old_output(reuse: PathLike, location: Location) -> JobOutput:
    old, step = JobOutput.open(reuse)
    if old.location == location:
        raise RefusedError("--reuse names this job's own folder; give the new job another --output")
    return JobOutput(step.location, (step,)) if step else old
