"""A model as a list of layer specs. A family's file builds them; the layers, the cache and the checks read them.

Names are those of the checkpoint's tensors, below a layer's prefix.
"""

from dataclasses import dataclass, replace
from typing import Literal

from draftline.models.rope import QueryGrowth, Rope

Activation = Literal["silu", "gelu_pytorch_tanh"]


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    """Of the dot products."""
    window: int | None = None
    """How many positions a token sees, its own included."""
    cap: float | None = None
    """Scaled scores s become cap * tanh(s / cap)."""
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False
    """An RMS norm on each head's query and key, before RoPE."""
    value_norm: bool = False
    """An RMS norm with no weight on each head's value."""
    keys_as_values: bool = False
    """`k_proj` gives the values too."""
    gated: bool = False
    """`q_proj` also gives a sigmoid gate on each head's output."""
    query_growth: QueryGrowth | None = None
    """Scales each query by its position, before any head norm."""


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def projected_width(self) -> int:
        """The channels, then each value head's output gate, beta and decay."""
        return self.channels + self.value_heads * (self.value_dim + 2)


@dataclass(frozen=True)
class MlpSpec:
    """down(activation(gate(x)) * up(x))."""

    width: int
    activation: Activation = "silu"
    bias: bool = False
    name: str = "mlp"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    """The gate and up projections, or the one matrix that holds both, gate first."""
    output: str = "down_proj"
    norm: str = "post_attention_layernorm"
    output_norm: str | None = None
    output_gate: str | None = None
    """A projection to one value, whose sigmoid scales the output."""


@dataclass(frozen=True)
class ExpertsSpec:
    """`count` gated MLPs. A token goes to the `top_k` that the router's softmax rates highest."""

    count: int
    top_k: int
    width: int
    activation: Activation = "silu"
    renormalise: bool = True
    """Whether the chosen experts' weights are scaled to add up to 1."""
    name: str = "mlp.experts"
    stacked: tuple[str, str] = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    """The 3-D tensors that hold all experts, unless each has its own below `name`."""
    router: str = "mlp.gate"
    router_scale: str | None = None
    """The router then has its own RMS norm, with this weight over the root of the width."""
    expert_scales: str | None = None
    """A factor on each expert's weight."""
    norm: str = "post_attention_layernorm"
    output_norm: str | None = None


@dataclass(frozen=True)
class LayerSpec:
    """x += mixer(norm(x)), then x += the sum of the feed-forward branches, each with its own input norm."""

    mixer: AttentionSpec | DeltaNetSpec
    feed_forward: tuple[MlpSpec | ExpertsSpec, ...]
    mixer_output_norm: str | None = None
    feed_forward_output_norm: str | None = None
    residual_scale: float = 1.0
    """Of what is added to x."""
    output_scale: str | None = None
    """A stored number that multiplies x at the end."""


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_embeddings: bool
    norm_offset: float = 0.0
    """Added to the stored norm weights: Qwen3.5 and Gemma 3 scale by 1 + w."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    mtp_layers: tuple[LayerSpec, ...] = ()
    """Of the MTP head that the checkpoint may hold."""

    @property
    def mixers(self) -> tuple[AttentionSpec | DeltaNetSpec, ...]:
        """Each distinct mixer, once."""
        return tuple(dict.fromkeys(layer.mixer for layer in self.layers))

    @property
    def trained_head_layer(self) -> tuple[AttentionSpec, MlpSpec]:
        """The layer of a head from `train-head`: a plain, dense one of this model's size. Head format 1 fixes it."""
        layer = next(layer for layer in self.layers if isinstance(layer.mixer, AttentionSpec))
        assert isinstance(layer.mixer, AttentionSpec)
        plain = replace(layer.mixer, window=None, cap=None, value_norm=False, keys_as_values=False, query_growth=None)
        width = sum(part.width * (part.top_k if isinstance(part, ExpertsSpec) else 1) for part in layer.feed_forward)
        bias = any(isinstance(part, MlpSpec) and part.bias for part in layer.feed_forward)
        return replace(plain, scale=plain.head_dim**-0.5), MlpSpec(width, bias=bias)
