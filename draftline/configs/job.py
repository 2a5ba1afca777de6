"""The sections of a settings file."""

import math
import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveInt

from draftline.configs.cluster import ClusterConfig
from draftline.configs.decoding import DecodingConfig
from draftline.configs.engine import EngineConfig, EngineSettings, SpeculationConfig, with_fixed_lookup
from draftline.configs.fields import PathText
from draftline.configs.input import InputConfig
from draftline.configs.model import ModelConfig
from draftline.configs.section import Section
from draftline.configs.serve import ServeConfig
from draftline.configs.settings_file import read_yaml


class OutputConfig(Section):
    path: PathText | None = None
    rows_per_part: PositiveInt | None = None
    max_error_fraction: float = Field(0.5, ge=0, le=1)


class Sections(Section):
    """The sections that jobs, steps and endpoints all have."""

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
                values["speculation"] = with_fixed_lookup(speculation, length)
        return values


class Settings(Sections):
    """One model with all that it runs under: a step that generates, or an endpoint."""

    model: ModelConfig

    def engine_settings(self) -> EngineSettings:
        gpus = self.cluster.gpus_per_actor or 1.0
        return EngineSettings(
            model=self.model,
            engine=self.engine,
            speculation=self.speculation,
            gpus=math.ceil(gpus),
            memory_share=min(1.0, gpus),
        )
