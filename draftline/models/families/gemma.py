"""The text models of Gemma 2, 3 and 4: sliding windows between global layers, and a norm after each block too."""

from dataclasses import replace
from typing import Any

from draftline.models.architecture import Architecture, AttentionSpec, ExpertsSpec, LayerSpec
from draftline.models.families.common import (
    Config,
    activation,
    architecture,
    attention,
    mlp,
    refuse_options,
    rope,
    unsupported,
    window,
)


def gemma2(config: Config) -> Architecture:
    refuse_options(config, "use_bidirectional_attention")
    scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping
    mixers = [attention(config, scale=scale, cap=cap, window=window(config, kind)) for kind in config.layer_types]
    return _gemma(config, [_layer(config, mixer) for mixer in mixers], norm_offset=1.0)


def gemma3(config: Config) -> Architecture:
    refuse_options(config, "use_bidirectional_attention", "attn_logit_softcapping")
    scale = config.query_pre_attn_scalar**-0.5
    mixers = [
        attention(config, rope=rope(config, kind), scale=scale, window=window(config, kind), head_norms=True)
        for kind in config.layer_types
    ]
    return _gemma(config, [_layer(config, mixer) for mixer in mixers], norm_offset=1.0)


def gemma4(config: Config) -> Architecture:
    """Reads Gemma 4, and `gemma4_unified`, whose text model is the same but has no key for experts."""
    refuse_options(config, "hidden_size_per_layer_input", "num_kv_shared_layers")
    if config.use_bidirectional_attention == "all":
        raise unsupported("use_bidirectional_attention: all")
    layers = []
    for index, kind in enumerate(config.layer_types):
        own = config.per_layer_config[index]  # global layers have wider heads, and fewer for keys
        mixer = attention(
            own,
            rope=rope(own, kind),
            scale=1.0,
            window=window(config, kind),
            head_norms=True,
            value_norm=True,
            keys_as_values=config.attention_k_eq_v and kind == "full_attention",
        )
        layer = replace(_layer(config, mixer), output_scale="layer_scalar")
        layers.append(_with_experts(config, layer) if getattr(config, "enable_moe_block", False) else layer)
    return _gemma(config, layers)


def _with_experts(config: Config, layer: LayerSpec) -> LayerSpec:
    experts = ExpertsSpec(
        config.num_experts,
        config.top_k_experts,
        config.moe_intermediate_size,
        activation(config),
        name="experts",
        stacked=("experts.gate_up_proj", "experts.down_proj"),
        router="router.proj",
        router_scale="router.scale",
        expert_scales="router.per_expert_scale",
        norm="pre_feedforward_layernorm_2",
        output_norm="post_feedforward_layernorm_2",
    )
    dense = replace(layer.feed_forward[0], output_norm="post_feedforward_layernorm_1")
    return replace(layer, feed_forward=(dense, experts))


def _layer(config: Config, mixer: AttentionSpec) -> LayerSpec:
    return LayerSpec(
        mixer,
        (mlp(config, norm="pre_feedforward_layernorm"),),
        mixer_output_norm="post_attention_layernorm",
        feed_forward_output_norm="post_feedforward_layernorm",
    )


def _gemma(config: Config, layers: list[LayerSpec], **options: Any) -> Architecture:
    cap = config.final_logit_softcapping
    return architecture(config, layers, embedding_scale=config.hidden_size**0.5, logit_cap=cap, **options)
