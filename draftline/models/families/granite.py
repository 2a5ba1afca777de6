"""Granite, dense and with experts: Llama with a multiplier on the embeddings, scores, residuals and logits."""

from typing import Any

from draftline.models.architecture import Architecture, ExpertsSpec, LayerSpec, MlpSpec
from draftline.models.families.common import Config, activation, architecture, attention, mlp, rope, unsupported
from draftline.models.rope import NO_ROPE


def granite(config: Config) -> Architecture:
    return _multiplied(config, mlp(config))


def granite_moe(config: Config) -> Architecture:
    return _multiplied(config, _experts(config))


def granite4(config: Config) -> Architecture:
    """The Granite 4.0 models whose layers are all attention. Those with an H in their name have Mamba layers too."""
    if set(config.layer_types) - {"attention", "full_attention"}:
        raise unsupported(f"Mamba layers in {config.model_type}")
    shared = MlpSpec(
        config.shared_intermediate_size,
        activation(config),
        name="shared_mlp",
        inputs=("input_linear",),
        output="output_linear",
    )
    feed_forward = (_experts(config), shared) if config.num_local_experts else (shared,)
    return _multiplied(
        config, *feed_forward, rope=rope(config) if config.position_embedding_type == "rope" else NO_ROPE
    )


def _experts(config: Config) -> ExpertsSpec:
    return ExpertsSpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        activation(config),
        name="block_sparse_moe.experts",
        stacked=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        router="block_sparse_moe.router.layer",
    )


def _multiplied(config: Config, *feed_forward: MlpSpec | ExpertsSpec, **attention_options: Any) -> Architecture:
    mixer = attention(config, scale=float(config.attention_multiplier), **attention_options)
    layer = LayerSpec(mixer, feed_forward, residual_scale=float(config.residual_multiplier))
    return architecture(
        config,
        [layer] * config.num_hidden_layers,
        embedding_scale=float(config.embedding_multiplier),
        logit_scale=1 / config.logits_scaling,
    )
