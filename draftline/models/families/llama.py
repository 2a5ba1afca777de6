"""Llama, and the families that differ from it only in which positions a layer sees and turns."""

from draftline.models.architecture import Architecture, LayerSpec
from draftline.models.families.common import Config, architecture, attention, mlp, refuse_options, rope, window
from draftline.models.rope import NO_ROPE, QueryGrowth


def llama(config: Config) -> Architecture:
    refuse_options(config, "use_sliding_window")
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        refuse_options(config, "layer_types")
    return architecture(config, [LayerSpec(attention(config), (mlp(config),))] * config.num_hidden_layers)


def mistral(config: Config) -> Architecture:
    refuse_options(config, "layer_types")
    layer = LayerSpec(attention(config, window=config.sliding_window), (mlp(config),))
    return architecture(config, [layer] * config.num_hidden_layers)


def ministral3(config: Config) -> Architecture:
    refuse_options(config, "layer_types")
    stated = config.rope_parameters
    growth = QueryGrowth(stated["llama_4_scaling_beta"], stated["original_max_position_embeddings"])
    mixer = attention(config, window=config.sliding_window, query_growth=growth if growth.beta else None)
    return architecture(config, [LayerSpec(mixer, (mlp(config),))] * config.num_hidden_layers)


def smollm3(config: Config) -> Architecture:
    # Despite its name, `no_rope_layers` holds 1 for the layers that have RoPE.
    mixers = [
        attention(config, rope=rope(config) if has_rope else NO_ROPE, window=window(config, kind))
        for kind, has_rope in zip(config.layer_types, config.no_rope_layers, strict=False)
    ]
    return architecture(config, [LayerSpec(mixer, (mlp(config),)) for mixer in mixers])
