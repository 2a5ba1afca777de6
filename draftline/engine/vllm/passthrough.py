"""What `engine.vllm_args` may not hold. A settings file names no code and no secret, and loads no pickle."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from draftline.errors import RefusedError

_SET_ELSEWHERE = {
    "model": "model.name",
    "model_weights": "model.name",
    "hf_config_path": "model.name",
    "tokenizer": "model.name",
    "revision": "model.revision",
    "tokenizer_revision": "model.revision",
    "dtype": "model.dtype",
    "tensor_parallel_size": "cluster.gpus_per_actor",
    "data_parallel_size": "cluster.actors",
    "spec_method": "vllm_args.speculative_config",
    "spec_model": "vllm_args.speculative_config",
    "spec_tokens": "vllm_args.speculative_config",
    "hf_token": "the HF_TOKEN environment variable",
}
_CHANGES_COLUMNS = {"logprobs_mode", "structured_outputs_config", "reasoning_parser", "disable_log_stats"}
# At any depth: vLLM imports what these name, or passes it to something that does.
_NAMES_CODE = re.compile(
    r"trust_remote_code|auto_map|logits_processors|model_class_overrides|inductor_passes|inductor_compile_config"
    r"|.*_(cls|plugin|module_path|transfer_config|manager_config)|.*log(ging)?_config_file"
)
_SAFE_LOAD_FORMATS = ("safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "sharded_state", "dummy")
_ALLOWED_VALUES = {
    "load_format": _SAFE_LOAD_FORMATS,
    "distributed_executor_backend": ("mp", "uni"),
    "compilation_config.backend": ("", "eager", "inductor"),
}


def check_passthrough(vllm_args: Mapping[str, Any]) -> None:
    for key, value in vllm_args.items():
        if key in _SET_ELSEWHERE:
            raise RefusedError(f"engine.vllm_args cannot set {key}; use {_SET_ELSEWHERE[key]}")
        if key in _CHANGES_COLUMNS:
            raise RefusedError(f"engine.vllm_args cannot set {key}, which Draftline's results depend on; remove it")
        if key in ("compilation_config", "speculative_config") and not isinstance(value, Mapping | int | None):
            raise RefusedError(f"engine.vllm_args.{key} must be a mapping")
    for path, value in _entries(vllm_args):
        key = path.rpartition(".")[2]
        allowed = _ALLOWED_VALUES.get(path) or _ALLOWED_VALUES.get(key)
        if allowed and value not in allowed:
            raise RefusedError(
                f"engine.vllm_args.{path} must be one of {', '.join(filter(None, allowed))}; "
                "others can run code or load pickled weights"
            )
        if (value and _NAMES_CODE.fullmatch(key)) or _is_custom_proposer(path, value):
            raise RefusedError(f"engine.vllm_args.{path} would run code that the settings name; remove it")


def _is_custom_proposer(path: str, value: Any) -> bool:
    # With no method given, vLLM reads a dotted `model` as a class to import.
    if path != "speculative_config" or not isinstance(value, Mapping):
        return False
    dotted = re.fullmatch(r"\w+(\.\w+)+", str(value.get("model")))
    return value.get("method") == "custom_class" or bool(dotted)


def _entries(values: Mapping[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield f"{parent}{key}", value
        if isinstance(value, Mapping):
            yield from _entries(value, f"{parent}{key}.")
