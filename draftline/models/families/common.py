"""Reading the config keys that most families share."""

from collections.abc import Iterable
from typing import Any, get_args

import torch

from draftline.errors import RefusedError
from draftline.models.architecture import Activation, Architecture, AttentionSpec, LayerSpec, MlpSpec
from draftline.models.rope import Rope

Config = Any  # a transformers config, whose attributes differ by family

# The others change with a row's length, so a token's keys could be neither cached nor shared.
_SCALED_ROPE_TYPES = ("linear", "llama3", "yarn", "proportional")


def unsupported(what: str) -> RefusedError:
    return RefusedError(f"the native engine does not support {what}; use another model, or engine.backend: vllm")


def refuse_options(config: Config, *keys: str) -> None:
    for key in keys:
        if getattr(config, key, None):
            raise unsupported(f"{key} in {config.model_type}")


def architecture(config: Config, layers: Iterable[LayerSpec], **options: Any) -> Architecture:
    refuse_options(config, "rope_interleaved", "use_qk_norm")
    tied = bool(config.tie_word_embeddings)
    return Architecture(config.vocab_size, config.hidden_size, tuple(layers), config.rms_norm_eps, tied, **options)


def attention(config: Config, **options: Any) -> AttentionSpec:
    """Llama's attention, but for `options`."""
    heads, size, bias = config.num_attention_heads, head_dim(config), bool(getattr(config, "attention_bias", False))
    usual = {"scale": size**-0.5, "qkv_bias": bias, "output_bias": bias}
    if "rope" not in options:
        usual["rope"] = rope(config)
    return AttentionSpec(heads, config.num_key_value_heads or heads, size, **usual | options)


def mlp(config: Config, **options: Any) -> MlpSpec:
    bias = bool(getattr(config, "mlp_bias", False))
    return MlpSpec(config.intermediate_size, activation(config), bias, **options)


def head_dim(config: Config) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def activation(config: Config) -> Activation:
    name: Any = getattr(config, "hidden_activation", None) or config.hidden_act
    name = "silu" if name == "swish" else name
    if name not in get_args(Activation):
        raise unsupported(f"the activation {name!r}")
    return name


def window(config: Config, layer_type: str) -> int | None:
    if layer_type not in ("full_attention", "sliding_attention"):
        raise unsupported(f"{layer_type} layers")
    return config.sliding_window if layer_type == "sliding_attention" else None


def rope(config: Config, layer_type: str | None = None, *, partial: bool = False) -> Rope:
    """Reads a config's rotary embedding.

    `layer_type` is for configs with a RoPE for each. `partial` says that the family may turn only part of a head.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = parameters.get("rope_type", "default"), parameters.get("partial_rotary_factor") or 1.0
    if share != 1 and not partial and kind != "proportional":
        raise unsupported(f"partial_rotary_factor in {config.model_type}")
    if kind == "default":
        size = int(head_dim(config) * share)
        exponents = torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))
    if kind not in _SCALED_ROPE_TYPES:
        raise unsupported(f"the RoPE type {kind!r}")
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), float(factor))
