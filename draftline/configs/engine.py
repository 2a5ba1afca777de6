"""The settings that build an engine."""

import os
import re
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from draftline.configs.decoding import MAX_DRAFT_TOKENS
from draftline.configs.section import Section


class ModelConfig(Section):
    name: str = Field(min_length=1)
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_length: int | None = Field(None, ge=2)
    mtp_head: str | None = None

    @field_validator("name", "mtp_head", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value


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
