"""The weights and constants that kernels take."""

from dataclasses import dataclass

from torch import Tensor

from draftline.models.architecture import DeltaNetShape


@dataclass(frozen=True)
class Linear:
    """Made by `Kernels.pack`, and laid out as those kernels like."""

    weight: Tensor
    bias: Tensor | None
    outputs: int


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width], float32
    eps: float


@dataclass(frozen=True)
class Attention:
    """Describes a fused projection [queries | keys | values | output gate, if `gated`]."""

    heads: int
    kv_heads: int
    head_dim: int
    rotary: Tensor  # [max_length, 2, rotated dimensions / 2], float32: cosines, then sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    gated: bool = False
    first_position: int = 0
    """Earlier positions are hidden from later ones: an MTP layer has no real entry there."""


@dataclass(frozen=True)
class DeltaNet:
    """Describes a fused projection [queries | keys | values | output gate | write strength | decay]."""

    shape: DeltaNetShape
    conv: Tensor  # [kernel, channels], float32, over queries, keys and values
    decay_rate: Tensor  # [value_heads], float32: exp(A_log)
    decay_bias: Tensor  # [value_heads], float32
    norm: Norm  # [value_dim]
