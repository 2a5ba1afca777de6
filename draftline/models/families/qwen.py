"""Qwen2, Qwen3 and Qwen3-MoE."""

from draftline.models.architecture import Architecture, ExpertsSpec, LayerSpec
from draftline.models.families.common import Config, activation, architecture, attention, mlp, window


def qwen2(config: Config) -> Architecture:
    mixers = [attention(config, qkv_bias=True, output_bias=False, window=window(config, t)) for t in config.layer_types]
    return architecture(config, [LayerSpec(mixer, (mlp(config),)) for mixer in mixers])


def qwen3(config: Config) -> Architecture:
    mixers = [attention(config, head_norms=True, window=window(config, kind)) for kind in config.layer_types]
    return architecture(config, [LayerSpec(mixer, (mlp(config),)) for mixer in mixers])


def qwen3_moe(config: Config) -> Architecture:
    mixer = attention(config, head_norms=True, window=config.sliding_window)
    experts = ExpertsSpec(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        activation(config),
        renormalise=config.norm_topk_prob,
    )

    def layer(index: int) -> LayerSpec:
        dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step or not experts.count
        return LayerSpec(mixer, (mlp(config) if dense else experts,))

    return architecture(config, map(layer, range(config.num_hidden_layers)))
