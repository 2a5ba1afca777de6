"""The settings file: one job, or one endpoint."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from draftline.configs.decoding import DecodingConfig
from draftline.configs.engine import EngineConfig, EngineSettings, ModelConfig, SpeculationConfig
from draftline.configs.section import Section
from draftline.configs.serve import ServeConfig
from draftline.errors import RefusedError


class InputConfig(Section):
    paths: list[str] = Field(default_factory=list)
    format: Literal["auto", "parquet", "jsonl", "json", "csv", "tsv", "openai-batch"] = "auto"
    prompt_column: str | None = None
    id_column: str | None = None
    template: str | None = None
    system: str | None = None
    chat: bool | Literal["auto"] = "auto"
    continuation_column: str = "continuation"
    on_too_long: Literal["error", "truncate"] = "error"

    @field_validator("paths", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]

    @model_validator(mode="after")
    def _one_prompt_source(self) -> Self:
        if self.template is not None and self.prompt_column is not None:
            raise ValueError("give only one of prompt_column and template")
        return self


class OutputConfig(Section):
    path: str | None = None
    rows_per_part: PositiveInt | None = None
    max_error_fraction: float = Field(0.5, ge=0, le=1)

    @field_validator("path", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value


class ClusterConfig(Section):
    address: str | None = None
    actors: PositiveInt | None = None
    gpus_per_actor: NonNegativeFloat | None = None
    cpus_per_actor: PositiveFloat | None = None


class JobConfig(Section):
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
        gpus = max(1, math.ceil(self.cluster.gpus_per_actor or 1))
        return EngineSettings(model=self.model, engine=self.engine, speculation=self.speculation, gpus=gpus)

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


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        values = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise RefusedError(f"cannot read the settings file {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise RefusedError(f"{path} is not valid YAML{where}: {getattr(error, 'problem', 'unreadable')}") from None
    if not isinstance(values, dict | None):
        raise RefusedError(f"{path} must hold sections such as `model:` and `input:`")
    return values or {}


def apply_assignments(values: dict[str, Any], assignments: Iterable[str]) -> None:
    """Apply `--set` arguments, each a dotted key and a YAML value, to raw settings."""
    for assignment in assignments:
        dotted, equals, text = assignment.partition("=")
        if not equals or not dotted:
            raise RefusedError(f"--set takes KEY=VALUE, such as decoding.n=4, not {assignment!r}")
        try:
            value = yaml.safe_load(text)
        except yaml.YAMLError:
            raise RefusedError(f"the value of --set {dotted} is not valid YAML; put it in quotes") from None
        if value is None and text.lstrip().startswith("#"):  # `###` is a stop string here, not a comment
            value = text
        assign(values, dotted.strip(), value)


def assign(values: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, key = dotted.split(".")
    section = values
    for parent in parents:
        if not isinstance(section.get(parent), dict):
            section[parent] = {"name": section[parent]} if parent == "model" and section.get(parent) else {}
        section = section[parent]
    if parents == ["decoding"]:  # the flag wins over the file under either spelling
        key = DecodingConfig.aliases.get(key, key)
        for alias in (alias for alias, name in DecodingConfig.aliases.items() if name == key):
            section.pop(alias, None)
    section[key] = value
