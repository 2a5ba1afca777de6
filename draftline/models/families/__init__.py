"""The model families that the native engine runs. Each file turns a transformers config into layer specs."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from draftline.console import last_line
from draftline.errors import RefusedError
from draftline.models.architecture import Architecture
from draftline.models.families import gemma, granite, llama, qwen, qwen3_5
from draftline.models.families.common import Config, unsupported

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite4,
    "llama": llama.llama,
    "ministral3": llama.ministral3,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5_text": qwen3_5.dense,
    "qwen3_5_moe_text": qwen3_5.moe,
    "smollm3": llama.smollm3,
}


def parse_architecture(text_config: Mapping[str, Any]) -> Architecture:
    """What the native engine does not implement is refused by name."""
    from transformers import AutoConfig

    values = deepcopy(dict(text_config))
    stated = values.pop("model_type", None)
    family = next((name for name in (stated, f"{stated}_text") if name in FAMILIES), None)
    if family is None:
        known = ", ".join(name.removesuffix("_text") for name in FAMILIES)
        raise unsupported(f"the architecture {stated!r}, only {known}")
    for nested in [key for key in values if key.endswith("_config") and key != "per_layer_config"]:
        del values[nested]  # the other parts of a multimodal model, and the weights' format
    try:
        return FAMILIES[family](AutoConfig.for_model(family, **values))
    except RefusedError:
        raise
    except Exception as error:  # transformers' validators share no base class
        raise RefusedError(f"the model's config is not a valid one for {family}: {last_line(repr(error))}") from None
