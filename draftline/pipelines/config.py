"""A job's settings file: one model, or a recipe of steps."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveFloat, SerializeAsAny, field_validator, model_validator

from draftline.configs import ModelConfig, Sections
from draftline.configs.section import Section
from draftline.configs.step import INPUT, StepConfig, naming_step
from draftline.errors import RefusedError, shortened
from draftline.pipelines.functions import DEFAULT_TIMEOUT_S
from draftline.pipelines.steps.base import InputStep, Step
from draftline.pipelines.steps.kinds import kind_named

_MOST_STEPS = 64


class FunctionsConfig(Section):
    timeout_s: PositiveFloat = DEFAULT_TIMEOUT_S


class JobConfig(Sections):
    model: ModelConfig | None = None
    functions: FunctionsConfig = FunctionsConfig()
    steps: list[SerializeAsAny[StepConfig]] = Field(default_factory=list, max_length=_MOST_STEPS)

    def sections(self) -> Sections:
        return Sections.model_construct(**{name: getattr(self, name) for name in Sections.model_fields})

    def build_steps(self) -> list[Step[Any]]:
        """The steps, each with its settings resolved. A plain job is one step that generates, and has no name."""
        earlier: dict[str, Step[Any]] = {INPUT: InputStep(self)}
        for config in self.steps or [kind_named("generate").Config.model_construct(name="")]:
            with naming_step(config.name):
                step = earlier[config.name] = kind_named(config.kind)(config, self, earlier)
                if step.settings.cluster.address != self.cluster.address:
                    raise RefusedError("all steps run on one cluster; give cluster.address at the top level")
        return list(earlier.values())[1:]

    @field_validator("steps", mode="before")
    @classmethod
    def _of_their_kinds(cls, steps: Any) -> Any:
        if not isinstance(steps, list | tuple) or len(steps) > _MOST_STEPS:
            return [] if steps is None else steps
        return [_of_its_kind(step, number) for number, step in enumerate(steps, 1)]

    @model_validator(mode="after")
    def _steps_fit_together(self) -> Self:
        self.build_steps()
        return self


def _of_its_kind(step: Any, number: int) -> Any:
    if not isinstance(step, Mapping):
        return step
    with naming_step(shortened(step.get("name") or number, 80)):
        if not isinstance(kind := step.get("kind", "generate"), str):
            raise RefusedError("kind must be a name, such as compute", "kind")
        return kind_named(kind).Config.parse(step)
