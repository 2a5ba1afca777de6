"""The settings file: one job, a recipe of several steps, or one endpoint."""

import math
import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from draftline.configs.cluster import ClusterConfig
from draftline.configs.decoding import DecodingConfig
from draftline.configs.engine import EngineConfig, EngineSettings, SpeculationConfig
from draftline.configs.input import InputConfig
from draftline.configs.model import ModelConfig
from draftline.configs.recipe import split_steps
from draftline.configs.section import Section
from draftline.configs.serve import ServeConfig
from draftline.configs.settings_file import read_yaml
from draftline.configs.step import StepConfig


class OutputConfig(Section):
    path: str | None = None
    rows_per_part: PositiveInt | None = None
    max_error_fraction: float = Field(0.5, ge=0, le=1)

    @field_validator("path", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value


class Settings(Section):
    """One model with all that it runs under: a plain job, one step of a recipe, or an endpoint."""

    model: ModelConfig
    input: InputConfig = InputConfig()
    output: OutputConfig = OutputConfig()
    decoding: DecodingConfig = DecodingConfig()
    speculation: SpeculationConfig = SpeculationConfig()
    engine: EngineConfig = EngineConfig()
    cluster: ClusterConfig = ClusterConfig()
    serve: ServeConfig = ServeConfig()

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        return cls.parse(read_yaml(path))

    def engine_settings(self) -> EngineSettings:
        gpus = self.cluster.gpus_per_actor or 1.0
        return EngineSettings(
            model=self.model,
            engine=self.engine,
            speculation=self.speculation,
            gpus=math.ceil(gpus),
            memory_share=min(1.0, gpus),
        )

    @classmethod
    def _rewrite(cls, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(values.get("model"), str):
            values["model"] = {"name": values["model"]}
        # For a whole job the alias is a speculation setting, which a resume may change.
        decoding, speculation = values.get("decoding"), values.get("speculation") or {}
        if isinstance(decoding, Mapping) and isinstance(speculation, Mapping):
            values["decoding"] = dict(decoding)
            length = values["decoding"].pop("prompt_lookup_num_tokens", None)
            if length is not None:
                values["speculation"] = {**speculation, "prompt_lookup_num_tokens": length}
        return values


class JobConfig(Settings):
    steps: list[StepConfig] = Field(default_factory=list, max_length=64)

    @model_validator(mode="after")
    def _steps_fit_together(self) -> Self:
        split_steps(self)
        return self

    @classmethod
    def _rewrite(cls, values: dict[str, Any]) -> dict[str, Any]:
        steps = values.pop("steps", None)
        if steps is not None:
            values["steps"] = steps
        if steps and isinstance(steps, list) and all(isinstance(step, Mapping) and step.get("model") for step in steps):
            values.setdefault("model", steps[0]["model"])  # no step uses it
        return super()._rewrite(values)
