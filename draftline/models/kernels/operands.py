"""The weights and constants that kernels take, apart from matrices."""

from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from draftline.models.architecture import AttentionSpec, DeltaNetSpec


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor  # [width], float32
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        """The RMS norm in plain PyTorch."""
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps).to(x.dtype)


@dataclass(frozen=True, eq=False)
class AttentionOperands:
    """For a fused projection [queries | keys | values | output gate, if `spec.gated`]."""

    spec: AttentionSpec
    rotary: Tensor  # [max_length, 2, rotated dimensions / 2], float32: cosines, then sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    first_position: int = 0
    """Earlier positions are hidden from later ones: an MTP layer has no real entry there."""


@dataclass(frozen=True, eq=False)
class DeltaNetOperands:
    """For a fused projection [queries | keys | values | output gate | beta | decay]."""

    spec: DeltaNetSpec
    conv: Tensor  # [kernel, channels], float32, over queries, keys and values
    decay_rate: Tensor  # [value_heads], float32: exp(A_log)
    decay_bias: Tensor  # [value_heads], float32
    norm: Norm  # [value_dim]


@dataclass(frozen=True, eq=False)
class RouterOperands:
    top_k: int
    renormalise: bool
    expert_scales: Tensor  # [experts], float32


class Routing(NamedTuple):
    """A batch's T * top_k (token, expert) pairs, as rows sorted by expert."""

    tokens: Tensor  # [T * top_k], each row's token
    offsets: Tensor  # [experts + 1], where each expert's rows begin
    places: Tensor  # [T, top_k], each token's rows, best expert first
    weights: Tensor  # [T, top_k], float32
