"""Whether a command continues the job that an output folder holds, and bringing an older folder up to date."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from draftline.actors.model import Loader
from draftline.decoding.noise import SAMPLER_VERSION
from draftline.decoding.types import Result
from draftline.errors import RefusedError
from draftline.pipelines.generation.reuse import StoredCandidates
from draftline.pipelines.input.source import UnitReader
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.generate import Generate
from draftline.pipelines.steps.part import Part
from draftline.pipelines.store.folder import Inventory
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.manifest import FUNCTIONS, Manifest, changed
from draftline.pipelines.store.parts import FORMAT_VERSION

if TYPE_CHECKING:
    from draftline.pipelines.driver.job import Job

_MOST_CHANGES_SHOWN = 6


def refuse_changes(job: "Job", output: JobOutput) -> None:
    manifests = [folder.manifest for folder in output.folders]
    before, now = ([each.name for each in steps if each.name] for steps in (manifests, job.steps))
    if before != now:
        changes = list(changed("steps", before or None, now or None))
    elif now and not output.is_recipe:
        changes = ["it is one step's folder, and the recipe's is the one above it"]
    else:
        found = {
            step.name: list(_step_changes(step, stored)) for step, stored in zip(job.steps, manifests, strict=True)
        }
        changes = [change for change in found[job.steps[0].name] if all(change in each for each in found.values())]
        changes += [f"in step {name}, {each}" for name in found for each in found[name] if each not in changes]
    if (digest := manifests[0].fingerprint.get(FUNCTIONS)) != (job.functions.digest or None):
        changes.append("--functions was not given" if digest is None else "the functions are missing or have changed")
    changes += job.input.changes(manifests[0].plan, job.limit)
    if changes:
        more = f"; and {len(changes) - _MOST_CHANGES_SHOWN} more" if len(changes) > _MOST_CHANGES_SHOWN else ""
        raise RefusedError(
            f"cannot resume the job in {output.location}: {'; '.join(changes[:_MOST_CHANGES_SHOWN])}{more}. "
            "Undo the change, or choose another output folder; --reuse then copies from this one what is unchanged"
        )


def refuse_other_sampler(output: JobOutput) -> None:
    for manifest in (folder.manifest for folder in output.folders):
        if manifest.sampler_version != SAMPLER_VERSION and manifest.has_model and manifest.reproducible:
            raise RefusedError(
                f"the job in {output.location} has sampler_version {manifest.sampler_version}, but this Draftline has "
                f"{SAMPLER_VERSION}; finish it with Draftline {manifest.versions.get('draftline')}"
            )


def migrated(
    job: "Job", output: JobOutput, inventories: Sequence[Inventory], reader: UnitReader, loader: Loader
) -> JobOutput:
    """An unfinished job of an older format, under today's manifests. It is refused if a finished row would now differ.

    Only the manifests change here. The run then rewrites each old part as it would any other that is out of date, and
    copies its candidates, so a kill at any point leaves a folder that opens and resumes.
    """
    manifests = []
    for step, folder, inventory in zip(job.steps, output.folders, inventories, strict=True):
        assert isinstance(step, Generate)  # the older formats had no other kind
        for unit in inventory.done:
            for difference in _differences(step, Part(unit, output, reader, output.staging), loader):
                raise RefusedError(
                    f"cannot resume the job in {output.location}, which an older Draftline began: {difference}. "
                    f"To carry on, run the same command with --output {output.location}-2 --reuse {output.location}, "
                    "which copies every row that is unchanged"
                )
        plan = folder.manifest.plan.with_columns(step.inputs)
        manifests.append(folder.manifest.updated(**job.manifest_fields(step), plan=plan, removed_settings={}))
    return output.rewritten(manifests)


def _differences(step: Generate, part: Part, loader: Loader) -> Iterator[str]:
    rows, source = step.rows(step.parent.read(part, replies=False), part.source), loader.source(step.settings)
    folder, encoder = part.output.step(step.name), step.encoder(source)
    stored = StoredCandidates(folder, [part.unit], [row.id for row in rows], source, is_other_job=False)
    for row in filter(lambda row: stored.has(row.id), rows):
        if isinstance(request := encoder.encode(row), Result):
            yield f"a finished row would now fail ({request.error_message})"
        elif difference := stored.difference(row, request):
            yield f"finished rows such as {row.id!r} would now {difference}"


def _step_changes(step: Step[Any], stored: Manifest) -> Iterator[str]:
    if stored.format_version < FORMAT_VERSION:
        # An `input` key that the job did not have, or left open, may be set now: `migrated` compares the prompts.
        open_keys = ("date", "final_assistant" if stored.input.final_assistant is None else "")
        fixed = {key: value for key, value in stored.settings["input"].items() if key not in open_keys}
        stored = stored.updated(
            settings=stored.settings | {"input": step.settings.input.model_dump(mode="json") | fixed}
        )
    if step.config.kind == stored.kind:
        return step.resume(stored)
    return changed("kind", stored.kind, step.config.kind)
