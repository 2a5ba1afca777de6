"""Granite 3, dense and with experts: Llama with a multiplier on the embeddings, scores, residuals and logits."""

from draftline.models.architecture import Architecture, ExpertsSpec, LayerSpec, MlpSpec
from draftline.models.families.common import Config, activation, architecture, attention, mlp


def granite(config: Config) -> Architecture:
    return _multiplied(config, mlp(config))


def granite_moe(config: Config) -> Architecture:
    experts = ExpertsSpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        activation(config),
        name="block_sparse_moe.experts",
        stacked=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        router="block_sparse_moe.router.layer",
    )
    return _multiplied(config, experts)


def _multiplied(config: Config, feed_forward: MlpSpec | ExpertsSpec) -> Architecture:
    mixer = attention(config, scale=float(config.attention_multiplier))
    layer = LayerSpec(mixer, (feed_forward,), residual_scale=float(config.residual_multiplier))
    return architecture(
        config,
        [layer] * config.num_hidden_layers,
        embedding_scale=float(config.embedding_multiplier),
        logit_scale=1 / config.logits_scaling,
    )
