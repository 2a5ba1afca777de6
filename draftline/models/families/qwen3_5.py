"""Qwen3.5 and its successors of the same layout: delta-net layers, gated attention and an MTP head."""

from dataclasses import replace

from draftline.models.architecture import Architecture, DeltaNetSpec, ExpertsSpec, LayerSpec, MlpSpec
from draftline.models.families.common import (
    Config,
    activation,
    architecture,
    attention,
    mlp,
    refuse_options,
    rope,
    unsupported,
)
from draftline.models.rope import Rope


def dense(config: Config) -> Architecture:
    return _hybrid(config, (mlp(config),))


def moe(config: Config) -> Architecture:
    name = activation(config)
    experts = ExpertsSpec(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, name)
    shared = MlpSpec(
        config.shared_expert_intermediate_size, name, name="mlp.shared_expert", output_gate="mlp.shared_expert_gate"
    )
    return _hybrid(config, (experts, shared))


def _three_axis_rope(config: Config) -> Rope:
    """The frequencies take time, row and column in turn, until an axis has had its section. Time takes the rest."""
    plain, sections = rope(config, partial=True), config.rope_parameters.get("mrope_section", (11, 11, 10))
    axes = (index % 3 if index < 3 * sections[index % 3] else 0 for index in range(len(plain.frequencies)))
    return replace(plain, axes=tuple(axes))


def _hybrid(config: Config, feed_forward: tuple[MlpSpec | ExpertsSpec, ...]) -> Architecture:
    refuse_options(config, "use_sliding_window", "mtp_use_dedicated_embeddings")
    if getattr(config, "attn_output_gate", True) is False:
        raise unsupported("attn_output_gate: false")
    if activation(config) != "silu":  # the delta-net's convolution uses it too
        raise unsupported(f"the activation {activation(config)!r} in {config.model_type}")
    if (gate := getattr(config, "output_gate_type", None)) not in (None, "silu", "swish"):  # of the delta-net
        raise unsupported(f"output_gate_type {gate!r} in {config.model_type}")
    delta_net = DeltaNetSpec(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    full = attention(config, rope=_three_axis_rope(config), head_norms=True, gated=True)
    kinds = {"linear_attention": LayerSpec(delta_net, feed_forward), "full_attention": LayerSpec(full, feed_forward)}
    for kind in set(config.layer_types) - set(kinds):
        raise unsupported(f"{kind} layers")
    depth = getattr(config, "mtp_num_hidden_layers", getattr(config, "num_mtp_layers", None)) or 0
    layers = [kinds[kind] for kind in config.layer_types]
    return architecture(config, layers, norm_offset=1.0, mtp_layers=(kinds["full_attention"],) * depth)
