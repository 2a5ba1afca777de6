"""`run_job`: plan a job or pick it up again, run what is missing, and report."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import ray

from draftline.actors.cluster import ray_session
from draftline.actors.pool import Pool, await_pool
from draftline.actors.worker import Loader
from draftline.actors.worker_ledger import start_ledger
from draftline.configs import JobConfig
from draftline.configs.recipe import Step, split_steps
from draftline.console import say, show
from draftline.decoding.noise import SAMPLER_VERSION
from draftline.errors import DraftlineError, RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.driver.error_watch import ErrorWatch, all_failed, check_any_succeeded
from draftline.pipelines.driver.execute import running
from draftline.pipelines.driver.plan import checked_survey, choose, pin, refuse_on_any_hardware
from draftline.pipelines.driver.progress import JobProgress
from draftline.pipelines.driver.resume import find_input, keep_resolved, refuse_changes, refuse_other_sampler
from draftline.pipelines.driver.summary import closing_lines
from draftline.pipelines.export.status import JobReport
from draftline.pipelines.input.source import Input, Plan, Survey, Unit
from draftline.pipelines.part_writer import Task
from draftline.pipelines.recipe.plan import check_before_input, input_schemas, widest
from draftline.pipelines.reuse import OldJob
from draftline.pipelines.store.folder import Inventory, OutputFolder, discard_staging, refuse_occupied, staging_of
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.locations import Location, StorageError, storage_refusals
from draftline.pipelines.store.manifest import FORMAT_VERSION, Manifest, library_versions, storable_settings
from draftline.prompts.rows import RowEncoder


def run_job(
    config: JobConfig,
    *,
    limit: int | None = None,
    retry_failed: bool = False,
    reuse: str | os.PathLike[str] | None = None,
    verify: bool = False,
    _loader: Loader | None = None,
) -> JobReport:
    """Run a job, or every step of a recipe, to completion, or resume it.

    `reuse` is an earlier job's output folder, from which unchanged candidates are copied. `verify` reads each finished
    part whole, so that damage inside one is found and the part is written again.

    Raises `RefusedError` if the settings or the input cannot be used, and `DraftlineError` if the job fails.
    """
    if config.output.path is None:
        raise RefusedError("no output folder is named; give --output, or output.path in the settings file")
    if limit is not None and limit < 1:
        raise RefusedError("the limit must be at least 1")
    try:
        with contextlib.ExitStack() as resources:
            job = _Job(config, Location.parse(config.output.path), limit, _loader or Loader(), resources)
            return job.run(retry_failed, reuse, verify)
    except KeyboardInterrupt:
        say("Interrupted. Finished parts are kept, and the same command resumes the job.")
        raise


@dataclass
class _Work:
    """A step that has parts to write."""

    task: Task
    inventory: Inventory
    units: set[Unit]


class _Job:
    def __init__(
        self, config: JobConfig, location: Location, limit: int | None, loader: Loader, resources: contextlib.ExitStack
    ) -> None:
        self._steps, self._location, self._limit, self._loader = split_steps(config), location, limit, loader
        self._resources = resources
        self._is_new = False
        self._warned: set[str] = set()

    @property
    def _first(self) -> JobConfig:
        """The first step's settings say how the input is read."""
        return self._steps[0].config

    def run(self, retry: bool, reuse: str | os.PathLike[str] | None, verify: bool) -> JobReport:
        with storage_refusals():
            old = None if reuse is None else self._old_output(reuse)
            output, files = self._open()
            inventories = output.inventories(verify=verify)
            for folder, inventory in zip(output.folders, inventories, strict=True):
                if inventory.foreign:
                    raise RefusedError(
                        f"{folder.location / inventory.foreign[0]} is not part of this job; move it away"
                    )
            works = self._prepare(output, files, inventories, retry, old)
        if not works:
            say("Nothing to do: every row is already done.")
        for _, same_model in itertools.groupby(works, lambda work: _engine_key(work.task.step.config)):
            self._generate(output, group := list(same_model), retry)
            if any(all_failed(work.inventory) for work in group):
                break
        report = JobReport.of(output, inventories)
        if report.state == "complete":
            with contextlib.suppress(StorageError):  # the results are whole even if leftovers cannot be deleted
                output.tidy()
        show(report.describe(), *closing_lines(output, inventories, report, files))
        for folder, inventory in zip(output.folders, inventories, strict=True):
            check_any_succeeded(folder, inventory)
        return report

    def _old_output(self, reuse: str | os.PathLike[str]) -> JobOutput:
        old, step = JobOutput.open(reuse)
        if old.location == self._location:
            raise RefusedError("--reuse names this job's own folder; give the new job another --output")
        return JobOutput(step.location, (step,)) if step else old

    def _open(self) -> tuple[JobOutput, Input]:
        output = JobOutput.find(self._location)
        self._steps, files = find_input(self._steps, self._location, output)
        self._input = files
        if skipped := files.skipped:
            say(f"Skipping {len(skipped):,} file(s) of another format, such as {skipped[0]}")
        output = output or self._create(files)
        if not self._is_new:
            refuse_changes(output, self._steps, files, self._limit)
        return output, files

    def _create(self, files: Input) -> JobOutput:
        refuse_occupied(self._location)
        checkpoints = [self._checked_model(step) for step in self._steps]
        check_before_input(self._steps, checkpoints)
        ids = [uuid.uuid4().hex for _ in self._steps]
        existed = self._location.exists()
        try:
            survey = checked_survey(files, self._first, self._limit, staging_of(self._location, ids[0]), self._map)
            schemas = input_schemas(self._steps, survey.schema)
            pools = [self._pool(step) for step in self._steps]
            plan = survey.plan(
                widest(self._steps).decoding, self._first.output.rows_per_part, max(pool.actors for pool in pools)
            )
            manifests = [
                _manifest(step, job_id, checkpoint, pool, survey, plan.with_columns(schema))
                for step, job_id, checkpoint, pool, schema in zip(
                    self._steps, ids, checkpoints, pools, schemas, strict=True
                )
            ]
            output = JobOutput.create(self._location, manifests)
        except BaseException:
            with contextlib.suppress(StorageError):
                discard_staging(self._location, ids[0])
            if not existed:
                self._location.remove_if_empty()
            raise
        for warning in survey.warnings:
            say(f"warning: {warning}")
        self._is_new = output.folders[0].manifest.job_id == ids[0]
        return output

    def _checked_model(self, step: Step) -> Checkpoint:
        with step.named():
            checkpoint = self._loader.checkpoint(step.config)
            refuse_on_any_hardware(step.config)
        return checkpoint

    def _prepare(
        self,
        output: JobOutput,
        files: Input,
        inventories: Sequence[Inventory],
        retry: bool,
        old: JobOutput | None,
    ) -> list[_Work]:
        """What each step has left to do, once all is checked that can be before a model loads."""
        works: dict[str, _Work] = {}
        for step, folder, inventory in zip(self._steps, output.folders, inventories, strict=True):
            parent = step.path[-1] if step.path else None
            units = {unit for unit, footer in inventory.done.items() if retry and footer.totals.failed}
            units |= {*inventory.missing, *(works[parent].units if parent in works else ())}
            if not units:
                continue
            inventory.done = {unit: footer for unit, footer in inventory.done.items() if unit not in units}
            inventory.missing = sorted(units)
            ErrorWatch(folder, inventory, step.config.output.max_error_fraction).check()
            task = Task(
                step=self._resolved(step, folder),
                folder=folder,
                reader=files.reader(folder.manifest.plan, output.staging),
                parent=output.step(parent) if parent else None,
                old=OldJob.choose(old, folder.manifest) if old else None,
            )
            works[folder.manifest.name] = _Work(task, inventory, units)
        if works:
            output.make_step_folders()
            (output.staging / "writable").write(b"")
            reading = {unit for work in works.values() if not work.task.parent for unit in work.units}
            files.stage_again(output.folders[0].manifest.plan, reading, output.staging, self._map)
        return list(works.values())

    def _resolved(self, step: Step, folder: OutputFolder) -> Step:
        with step.named():
            refuse_other_sampler(folder)
            config = keep_resolved(folder.manifest, step.config)
            checkpoint = self._loader.checkpoint(config)
        pool = self._pool(step)
        with step.named():
            return step.with_config(pin(config, checkpoint, choose(config, [], pool.hardware)))

    def _generate(self, output: JobOutput, works: Sequence[_Work], retry: bool) -> None:
        """Run steps that share a model on one pool of actors, and add their parts to the inventories."""
        tasks, units = [work.task for work in works], sorted(set().union(*(work.units for work in works)))
        config, total = tasks[0].step.config, tasks[0].folder.manifest.plan.rows_total
        pool = self._pool(tasks[0].step)
        self._announce(tasks, pool, len(units))
        for work in works:
            while work.inventory.damaged:
                part = work.task.folder.location / work.inventory.damaged.pop().part_name
                say(f"warning: {part} is damaged, so it is written again")
                part.remove()
        watches = [ErrorWatch(work.task.folder, work.inventory, config.output.max_error_fraction) for work in works]
        advise = self._is_new and self._first.model.dtype == "auto"
        ledger = start_ledger(pool.actors)
        try:
            with (
                JobProgress(ledger, total - sum(unit.rows for unit in units), total, advise=advise) as progress,
                running(units, config, tasks, pool, retry=retry, loader=self._loader, ledger=ledger) as outcomes,
            ):
                for outcome in outcomes:
                    progress.stored += outcome.unit.rows
                    for work, watch, footer in zip(works, watches, outcome.footers, strict=True):
                        work.inventory.done[outcome.unit] = footer
                        watch.check()
        except RefusedError:
            if self._is_new:
                output.discard_if_unused()
            raise
        finally:
            ray.kill(ledger)
        for work in works:
            work.inventory.missing = [unit for unit in units if unit not in work.inventory.done]
            if work.inventory.missing:
                raise DraftlineError("the job stopped before its last part; run the same command to resume")

    def _announce(self, tasks: Sequence[Task], pool: Pool, parts: int) -> None:
        config, manifest = tasks[0].step.config, tasks[0].folder.manifest
        say(
            *([f"Steps    {', '.join(task.folder.manifest.name for task in tasks)}"] if manifest.step else []),
            f"Model    {config.model.name} ({config.model.dtype})",
            f"Backend  {config.engine.backend}: {manifest.backend_reason}",
            *([] if manifest.path else self._input.describe(manifest.plan)),
            pool.describe(),
            *([] if self._is_new else [f"Resuming with {parts:,} part(s) to run"]),
        )

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any], local: bool) -> Iterable[Any]:
        self._connect()
        return map(function, items) if local else ray.get([ray.remote(function).remote(item) for item in items])

    def _pool(self, step: Step) -> Pool:
        self._connect()
        with step.named():
            pool = await_pool(step.config)
        for warning in set(pool.warnings) - self._warned:  # now, since a pinned device no longer shows the cause
            say(f"warning: {warning}")
        self._warned.update(pool.warnings)
        return pool

    def _connect(self) -> None:
        self._resources.enter_context(ray_session(self._first.cluster.address))


def _manifest(step: Step, job_id: str, checkpoint: Checkpoint, pool: Pool, survey: Survey, plan: Plan) -> Manifest:
    with step.named():
        RowEncoder(checkpoint, step.config.input)
        choice = choose(step.config, [] if step.path else survey.decodings, pool.hardware)
    return Manifest(
        format_version=FORMAT_VERSION,
        job_id=job_id,
        sampler_version=SAMPLER_VERSION,
        created_at=datetime.now(UTC).isoformat(timespec="seconds"),
        model_revision=checkpoint.revision,
        backend_reason=choice.reason,
        settings=storable_settings(pin(step.config, checkpoint, choice)),
        versions=library_versions(),
        plan=plan,
        step=step.rules,
        path=step.path,
    )


def _engine_key(config: JobConfig) -> object:
    return config.engine_settings().model_dump(), config.cluster.model_dump()
