"""The settings that build an engine."""

import os
import re
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from draftline.configs.limits import MAX_DRAFT_TOKENS
from draftline.configs.section import Section


class ModelConfig(Section):
    name: str = Field(min_length=1)
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["none", "int8"] = "none"
    max_length: int | None = Field(None, ge=2)
    mtp_head: str | None = None
    adapter: str | None = Field(None, min_length=1)
    """A PEFT LoRA: a folder, a hub id, or a hub id followed by `@revision`."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)

    @field_validator("name", "mtp_head", "adapter", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("quantization", mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return "none" if value is None else value

    @field_validator("config_overrides", mode="before")
    @classmethod
    def _null_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value


class SpeculationConfig(Section):
    method: Literal["auto", "off", "lookup", "mtp"] = "auto"
    max_draft_tokens: int | None = Field(None, ge=1, le=MAX_DRAFT_TOKENS)
    adaptive: bool = True

    aliases: ClassVar[dict[str, str]] = {"prompt_lookup_num_tokens": "prompt_lookup_num_tokens"}

    @classmethod
    def _rewrite(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("method") is False:  # YAML reads a bare `off` as false
            values["method"] = "off"
        length = values.pop("prompt_lookup_num_tokens", None)
        if length is None:
            return values
        if values.get("method", "auto") not in ("auto", "lookup"):
            raise ValueError(f"prompt_lookup_num_tokens means method: lookup, not {values['method']}; keep one")
        return {"adaptive": False, **values, "method": "lookup", "max_draft_tokens": length}


class EngineConfig(Section):
    backend: Literal["auto", "native", "vllm"] = "auto"
    device: str = "auto"
    kv_cache_gib: PositiveFloat | None = None
    max_sequences: PositiveInt = 256
    reproducible: bool = True
    cuda_graphs: bool = False
    vllm_args: dict[str, Any] = Field(default_factory=dict)

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value):
            raise ValueError("must be auto, cpu, cuda or cuda:N")
        return value


class EngineSettings(Section):
    """Everything that one engine is built from."""

    model: ModelConfig
    engine: EngineConfig = EngineConfig()
    speculation: SpeculationConfig = SpeculationConfig()
    gpus: PositiveInt = 1
    """How many GPUs share the model, by tensor parallelism."""
    memory_share: float = Field(1.0, gt=0, le=1)
    """The fraction of the device's memory that is this engine's, when several share one GPU."""
