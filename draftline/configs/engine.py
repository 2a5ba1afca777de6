"""The settings that build an engine."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from draftline.configs.limits import MAX_DRAFT_TOKENS
from draftline.configs.model import ModelConfig
from draftline.configs.section import Section


class SpeculationConfig(Section):
    method: Literal["auto", "off", "lookup", "mtp"] = "auto"
    max_draft_tokens: int | None = Field(None, ge=1, le=MAX_DRAFT_TOKENS)
    adaptive: bool = True

    removed: ClassVar[dict[str, str]] = {
        "prompt_lookup_num_tokens": "put it in decoding, or set method: lookup, adaptive: false and max_draft_tokens"
    }

    @classmethod
    def _rewrite(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("method") is False:  # YAML reads a bare `off` as false
            values["method"] = "off"
        return values


def with_fixed_lookup(speculation: Mapping[str, Any], length: Any) -> dict[str, Any]:
    """The `speculation` section that a whole job's `decoding.prompt_lookup_num_tokens` stands for."""
    if speculation.get("method", "auto") not in ("auto", "lookup"):
        raise ValueError("decoding.prompt_lookup_num_tokens means speculation.method: lookup, not another; keep one")
    return {"adaptive": False, **speculation, "method": "lookup", "max_draft_tokens": length}


class EngineConfig(Section):
    backend: Literal["auto", "native", "vllm", "api"] = "auto"
    device: str = "auto"
    kv_cache_gib: PositiveFloat | None = None
    max_sequences: PositiveInt = 256
    reproducible: bool | Literal["auto"] = "auto"
    """`auto` keeps the promise where the engine can, and says where it cannot. `true` is kept or refused."""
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
