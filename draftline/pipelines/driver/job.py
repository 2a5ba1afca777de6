"""A job: from its settings to its steps and their manifests, for a run, a dry run and a resume alike."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from draftline.configs import DecodingConfig, InputConfig, Sections
from draftline.configs.step import naming_step
from draftline.decoding.noise import SAMPLER_VERSION
from draftline.errors import RefusedError
from draftline.pipelines.config import JobConfig
from draftline.pipelines.driver.executors import Executor, Placement
from draftline.pipelines.driver.resume import refuse_changes
from draftline.pipelines.functions import Functions
from draftline.pipelines.input.source import Input, Survey
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.generate import Generate
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.manifest import FUNCTIONS, Manifest, library_versions
from draftline.pipelines.store.parts import FORMAT_VERSION
from draftline.prompts.columns import find_column

_SKIPPED_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Job:
    """A job's steps and input, with nothing left that depends on the day or the working folder."""

    steps: Sequence[Step[Any]]
    input: Input
    functions: Functions
    limit: int | None

    @classmethod
    def open(
        cls,
        config: JobConfig,
        functions: Functions,
        limit: int | None = None,
        begun: JobOutput | None = None,
        old: JobOutput | None = None,
    ) -> "Job":
        """`begun` is the job to resume, and any change from it is refused. `old` is the one to copy from."""
        if limit is not None and limit < 1:
            raise RefusedError("the limit must be at least 1")
        stored = begun.folders[0].manifest if begun else None
        location = Location.parse(config.output.path) if config.output.path else None
        source = Input.find(_reading(config), location, stored.input if stored else None)
        earlier = begun or old
        date = config.input.date or (earlier.folders[0].manifest.input.date if earlier else datetime.now(UTC).date())
        pins = {"paths": source.config.paths, "seeds": source.config.seeds, "date": date}
        steps = config.model_copy(update={"input": config.input.model_copy(update=pins)}).build_steps()
        job = cls(steps, source, functions, limit)
        if begun:
            refuse_changes(job, begun)
        return job

    def plan(self, executor: Executor, job_id: str, staging: Location | None) -> list[Manifest]:
        """For a new job: reads the input, refuses all that can be before a model loads, and gives the manifests."""
        for step in self.steps:
            with naming_step(step.name):
                step.check(executor.loader)
        first = next((step for step in self.steps if isinstance(step, Generate)), self.steps[0])
        seed = self.steps[0].ancestors[0].settings.decoding.seed  # seeds are drawn with the top-level one
        decoding = first.settings.decoding.model_copy(update={"seed": seed})
        survey = self.input.survey(decoding, self.limit, staging, executor.map)
        warnings = [*self._skipped(), *survey.warnings, *self.bind(survey.schema, survey)]
        workers = max(self.resolve(step, executor, survey.decodings).workers for step in self.steps)
        plan = survey.plan(self._widest(), first.settings.output.rows_per_part, workers)
        return [
            Manifest(
                job_id=job_id if step is self.steps[0] else uuid.uuid4().hex,
                sampler_version=SAMPLER_VERSION,
                created_at=datetime.now(UTC).isoformat(timespec="seconds"),
                warnings=list(dict.fromkeys(warnings)) if step is self.steps[0] else [],
                plan=plan.with_columns(step.inputs),
                **self.manifest_fields(step),
            )
            for step in self.steps
        ]

    def manifest_fields(self, step: Step[Any]) -> dict[str, Any]:
        fields: dict[str, Any] = step.manifest_fields() | {
            "format_version": FORMAT_VERSION,
            "versions": library_versions(),
        }
        return fields | {"fingerprint": fields["fingerprint"] | {FUNCTIONS: self.functions.digest or None}}

    def bind(self, columns: pa.Schema, survey: Survey | None = None) -> list[str]:
        """Gives each step its columns, from the input's. With `survey`, the steps check the input and may warn."""
        self.steps[0].ancestors[0].inputs = columns
        warnings: list[str] = []
        for step in self.steps:
            with naming_step(step.name):
                is_read = any(step in other.ancestors or step in other.sources for other in self.steps)
                if is_read and (column := find_column(tuple(columns.names), (step.name,))):
                    raise RefusedError(f"the input has a column {column!r}, so that name is ambiguous; rename the step")
                warnings += step.check_input(survey) if survey else ()
                step.bind(self.functions)
        return warnings

    def resolve(self, step: Step[Any], executor: Executor, decodings: Sequence[DecodingConfig] = ()) -> Placement:
        with naming_step(step.name):
            placement = executor.place(placed_by(step))
            step.resolve(placement.hardware, decodings, executor.loader)
        return placement

    def _skipped(self) -> list[str]:
        names = self.input.skipped
        shown = ", ".join(names[:_SKIPPED_NAMES_SHOWN])
        return [f"{len(names):,} file(s) of another format are skipped, such as {shown}"] if names else []

    def _widest(self) -> DecodingConfig:
        """Settings that size the parts: every step shares them, so they must suit the one with most to write."""
        decodings = [step.settings.decoding for step in self.steps if isinstance(step, Generate)]
        if not self.steps[0].name:
            return decodings[0]
        written = []
        for step in self.steps:
            rows = 1
            for earlier in step.ancestors[1:]:
                rows *= earlier.fan_out()[1]
            written.append(rows * step.fan_out()[0])
        most = {
            key: max([getattr(each, key) for each in decodings], default=0) for key in ("max_tokens", "top_logprobs")
        }
        return DecodingConfig().model_copy(update=most | {"n": max(written)})


def stages_of(steps: Sequence[Step[Any]]) -> Iterator[list[Step[Any]]]:
    """Runs of steps that share at most one model. A step over the whole set starts a new one, to wait for its rows."""
    stage: list[Step[Any]] = []
    for step in steps:
        other_model = step.model_key and any(each.model_key not in (None, step.model_key) for each in stage)
        if stage and (step.whole_set or other_model):
            yield stage
            stage = []
        stage.append(step)
    if stage:
        yield stage


def placed_by(step: Step[Any]) -> Sections:
    """The settings that choose a step's workers. One that loads no model takes no GPU."""
    if step.model_key:
        return step.settings
    engine = step.settings.engine.model_copy(update={"device": "cpu"})
    cluster = step.settings.cluster.model_copy(update={"gpus_per_actor": 0})
    return step.settings.model_copy(update={"engine": engine, "cluster": cluster})


def _reading(config: JobConfig) -> InputConfig:
    """The settings to read files by. The first template helps to find a header, and turns off the Batch layout."""
    first = next((step for step in config.build_steps() if isinstance(step, Generate) and not step.depth), None)
    return config.input.model_copy(update={"template": first.settings.input.template}) if first else config.input
