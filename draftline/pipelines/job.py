"""`run_job`: plan a job or pick it up again, run what is missing, and report."""

import contextlib
import textwrap
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import ray

from draftline.actors.cluster import ray_session
from draftline.actors.pool import Pool, await_pool
from draftline.actors.worker import Loader
from draftline.actors.worker_ledger import start_ledger
from draftline.actors.worker_rows import RowEncoder
from draftline.configs import JobConfig
from draftline.console import say
from draftline.decoding.noise import SAMPLER_VERSION
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.execute import running
from draftline.pipelines.input.chunks import chunk_name, chunk_numbers
from draftline.pipelines.input.files import InputFile, find_files
from draftline.pipelines.input.scan import FileScan, ScanTask, scan_file, scan_here
from draftline.pipelines.output.folder import Inventory, OutputFolder, discard_staging, refuse_occupied, staging_of
from draftline.pipelines.output.manifest import FORMAT_VERSION, Manifest, Unit, library_versions, storable_settings
from draftline.pipelines.output.parts import Totals
from draftline.pipelines.output.report import JobReport
from draftline.pipelines.plan import choose, describe_plan, pin, refuse_on_any_hardware, survey_input
from draftline.pipelines.progress import JobProgress
from draftline.pipelines.resume import keep_resolved, refuse_changes, refuse_other_sampler
from draftline.pipelines.storage import Location, StorageError, storage_refusals

_ROWS_BEFORE_JUDGING = 200
# Below this, the driver reads the input before Ray could have started, and refuses a bad one sooner.
_BYTES_WORTH_TASKS = 64 * 2**20
_SAMPLE_ROWS = 3


def run_job(
    config: JobConfig, *, limit: int | None = None, retry_failed: bool = False, _loader: Loader | None = None
) -> JobReport:
    """Run a job to completion, or resume it.

    Raises `RefusedError` if the settings or the input cannot be used, and `DraftlineError` if the job fails.
    """
    if config.output.path is None:
        raise RefusedError("no output folder is named; give --output, or output.path in the settings file")
    if limit is not None and limit < 1:
        raise RefusedError("the limit must be at least 1")
    try:
        with contextlib.ExitStack() as resources:
            job = _Job(config, Location.parse(config.output.path), limit, _loader or Loader(), resources)
            return job.run(retry_failed)
    except KeyboardInterrupt:
        say("Interrupted. Finished parts are kept, and the same command resumes the job.")
        raise


class _Job:
    def __init__(
        self, config: JobConfig, location: Location, limit: int | None, loader: Loader, resources: contextlib.ExitStack
    ) -> None:
        self._config, self._location, self._limit, self._loader = config, location, limit, loader
        self._resources = resources
        self._is_new = False

    def run(self, retry_failed: bool) -> JobReport:
        with storage_refusals():
            files, skipped = find_files(self._config.input, self._location)
            if skipped:
                say(f"Skipping {len(skipped):,} file(s) of another format, such as {skipped[0]}")
            folder = OutputFolder.find(self._location) or self._create(files)
            if not self._is_new:
                refuse_changes(folder, self._config, files, self._limit)
            inventory = folder.inventory()
        if inventory.foreign:
            raise RefusedError(f"{self._location / inventory.foreign[0]} is not part of this job; move it away")
        retried = [unit for unit, totals in inventory.done.items() if retry_failed and totals.failed]
        seconds = 0.0
        if units := sorted(inventory.missing + retried):
            seconds = self._generate(folder, files, inventory, units, retry_failed)
        else:
            say("Nothing to do: every row is already done.")
        with contextlib.suppress(StorageError):  # the results are whole even if leftovers cannot be deleted
            folder.tidy()
        report = JobReport.of(folder, Inventory(inventory.done), seconds)
        print(report.describe(), *_samples(folder, inventory), sep="\n")
        if report.rows_failed == report.rows_total:
            raise DraftlineError(f"every row failed, the first with {_first_error(folder, inventory.done)}")
        return report

    def _create(self, files: Sequence[InputFile]) -> OutputFolder:
        refuse_occupied(self._location)
        config, job_id = self._config, uuid.uuid4().hex
        checkpoint = self._loader.checkpoint(config)
        refuse_on_any_hardware(config)
        existed = self._location.exists()
        try:
            survey = survey_input(config, files, self._limit, staging_of(self._location, job_id), self._scan)
            RowEncoder(checkpoint, config.input)
            revision = checkpoint.revision
            pool = self._pool()
            choice = choose(config, survey.decodings, pool.hardware)
            manifest = Manifest(
                format_version=FORMAT_VERSION,
                job_id=job_id,
                sampler_version=SAMPLER_VERSION,
                created_at=datetime.now(UTC).isoformat(timespec="seconds"),
                model_revision=revision,
                backend_reason=choice.reason,
                settings=storable_settings(pin(config, checkpoint, choice)),
                versions=library_versions(),
                plan=survey.plan(config, pool.actors),
            )
            folder = OutputFolder.create(self._location, manifest)
        except BaseException:
            with contextlib.suppress(StorageError):
                discard_staging(self._location, job_id)
            if not existed:
                self._location.remove_if_empty()
            raise
        for warning in survey.warnings:
            say(f"warning: {warning}")
        self._is_new = folder.manifest.job_id == job_id
        return folder

    def _generate(
        self, folder: OutputFolder, files: Sequence[InputFile], inventory: Inventory, units: list[Unit], retry: bool
    ) -> float:
        """Run `units`, adding them to `inventory.done`. Returns the time that it took, start-up aside."""
        plan = folder.manifest.plan
        for unit in units:
            inventory.done.pop(unit, None)
        errors = _ErrorWatch(folder, inventory.done, self._config.output.max_error_fraction)
        errors.check()
        with storage_refusals():
            config, pool = self._prepare(folder, files, units)
            for unit in inventory.damaged:
                say(f"warning: {unit.part_name} is damaged, so it is written again")
                (self._location / unit.part_name).remove()
        ledger = start_ledger(pool.actors)
        self._resources.callback(ray.kill, ledger)
        advise = self._is_new and self._config.model.dtype == "auto"
        started, ended = float("inf"), 0.0
        try:
            with (
                JobProgress(
                    ledger, sum(unit.rows for unit in inventory.done), plan.rows_total, advise=advise
                ) as progress,
                running(units, config, folder, pool, retry=retry, loader=self._loader, ledger=ledger) as outcomes,
            ):
                for outcome in outcomes:
                    inventory.done[outcome.unit] = outcome.totals
                    progress.stored += outcome.unit.rows
                    started, ended = min(started, outcome.started), max(ended, outcome.ended)
                    errors.check()
        except RefusedError:
            if self._is_new:
                folder.discard_if_unused()
            raise
        if any(unit not in inventory.done for unit in units):
            raise DraftlineError("the job stopped before its last part; run the same command to resume")
        return ended - started

    def _prepare(self, folder: OutputFolder, files: Sequence[InputFile], units: list[Unit]) -> tuple[JobConfig, Pool]:
        """Check all that can be checked before a model loads, and say what is about to run."""
        manifest = folder.manifest
        refuse_other_sampler(folder)
        config = keep_resolved(manifest, self._config)
        checkpoint = self._loader.checkpoint(config)
        (folder.staging / "writable").write(b"")
        self._stage_again(folder, files, units)
        pool = self._pool()
        config = pin(config, checkpoint, choose(config, [], pool.hardware))
        say(
            f"Model    {config.model.name} ({config.model.dtype})",
            f"Backend  {config.engine.backend}: {manifest.backend_reason}",
            *describe_plan(config, manifest.plan),
            *pool.describe(),
        )
        if not self._is_new:
            say(f"Resuming with {len(units):,} part(s) to run")
        return config, pool

    def _stage_again(self, folder: OutputFolder, files: Sequence[InputFile], units: list[Unit]) -> None:
        """Staged input is only a cache: a finished job deletes it, and so may the user."""
        staged = set(folder.staging.names())
        lacking = {
            unit.file
            for unit in units
            if any(chunk_name(unit.file, number) not in staged for number in chunk_numbers(unit.start, unit.rows))
        }
        planned = folder.manifest.plan.files
        self._scan([ScanTask(files[at], at, self._config, folder.staging, planned[at].rows) for at in sorted(lacking)])

    def _scan(self, tasks: Sequence[ScanTask]) -> list[FileScan]:
        size = sum(task.file.size for task in tasks)
        if size > _BYTES_WORTH_TASKS:
            say(f"Reading {size / 2**20:,.0f} MiB of input")
        if len(tasks) < 2 or size <= _BYTES_WORTH_TASKS:
            return list(scan_here(tasks))
        self._connect()
        return _scan_on_ray(tasks)

    def _pool(self) -> Pool:
        self._connect()
        return await_pool(self._config)

    def _connect(self) -> None:
        self._resources.enter_context(ray_session(self._config.cluster.address))


class _ErrorWatch:
    """Judges rows in input order. Error rows finish first, so the parts done so far would be an unfair sample."""

    def __init__(self, folder: OutputFolder, done: dict[Unit, Totals], allowed: float) -> None:
        self._folder, self._done, self._allowed = folder, done, allowed
        self._unjudged = deque(folder.manifest.plan.units())
        self._totals = Totals()

    def check(self) -> None:
        while self._unjudged and self._unjudged[0] in self._done:
            self._totals += self._done[self._unjudged.popleft()]
        rows, failed = self._totals.rows, self._totals.failed
        if rows >= _ROWS_BEFORE_JUDGING and failed > self._allowed * rows:
            raise DraftlineError(
                f"stopped because {failed:,} of the first {rows:,} rows failed, more than output.max_error_fraction "
                f"({self._allowed:g}) allows, starting with {_first_error(self._folder, self._done)}; "
                "raise that setting to go on, or use --retry-failed once the cause is gone"
            )


def _scan_on_ray(tasks: Sequence[ScanTask]) -> list[FileScan]:
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
    # Only the driver's machine is sure to see a local path.
    local = not all(task.file.location.on_s3 and task.staging and task.staging.on_s3 for task in tasks)
    has_cpus = next(node for node in ray.nodes() if node["NodeID"] == here.node_id)["Resources"].get("CPU", 0) >= 1
    if local and not has_cpus:
        return list(scan_here(tasks))
    remote_scan = ray.remote(scan_file).options(scheduling_strategy=here if local else "DEFAULT")
    pending = [remote_scan.remote(task) for task in tasks]
    try:
        return list(ray.get(pending))
    except ray.exceptions.RayError as error:
        for reference in pending:
            ray.cancel(reference, force=True)
        cause = getattr(error, "cause", error)
        raise (
            cause if isinstance(cause, DraftlineError) else DraftlineError(f"reading the input failed: {cause}")
        ) from None


def _first_error(folder: OutputFolder, done: dict[Unit, Totals]) -> str:
    part = folder.read_part(min(unit for unit in done if done[unit].failed), ["error_code", "error_message"])
    return "{error_code}: {error_message}".format(**part.drop_null()[:1].to_pylist()[0])


def _samples(folder: OutputFolder, inventory: Inventory) -> Iterable[str]:
    if good := [unit for unit, totals in inventory.done.items() if totals.failed < totals.rows]:
        part = folder.read_part(min(good), ["id", "index", "text", "score"]).drop_null()
        for row in [row for row in part.to_pylist() if row["index"] == 0][:_SAMPLE_ROWS]:
            yield f"  sample   {row['id']!r} (score {row['score']:.2f}): {textwrap.shorten(row['text'], 160)!r}"
    if any(totals.failed for totals in inventory.done.values()):
        yield f"  error    {_first_error(folder, inventory.done)}"
