"""The decoder's layers. Each adds to the residual stream [T, hidden] in place."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftline.models.architecture import Architecture, DeltaNetShape
from draftline.models.batch import Batch
from draftline.models.kernels import Kernels
from draftline.models.kernels.operands import Attention, DeltaNet, Linear, Norm
from draftline.models.weights import Weights


@dataclass(frozen=True)
class Loader:
    """Turns stored tensors into kernel operands."""

    weights: Weights
    architecture: Architecture
    kernels: Kernels

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.weights.get(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.floats(f"{name}.weight", width or self.architecture.hidden_size)
        return Norm(weight + self.architecture.norm_offset, self.architecture.norm_eps)

    def linear(self, outputs: dict[str, int], inputs: int, bias: bool = False, order: Tensor | None = None) -> Linear:
        """Fuse projections of one input, given by name and width, and optionally reorder the result's rows."""

        def fused(kind: str, *rest: int) -> Tensor:
            tensor = torch.cat([self.weights.get(f"{name}.{kind}", width, *rest) for name, width in outputs.items()])
            return tensor if order is None else tensor[order]

        return self.kernels.pack(fused("weight", inputs), fused("bias") if bias else None)


class Mlp:
    def __init__(self, load: Loader, prefix: str) -> None:
        hidden, inner, bias = (
            load.architecture.hidden_size,
            load.architecture.intermediate_size,
            load.architecture.mlp_bias,
        )
        self._kernels = load.kernels
        self._norm = load.norm(f"{prefix}.post_attention_layernorm")
        self._gate_up = load.linear({f"{prefix}.mlp.gate_proj": inner, f"{prefix}.mlp.up_proj": inner}, hidden, bias)
        self._down = load.linear({f"{prefix}.mlp.down_proj": hidden}, inner, bias)

    def __call__(self, x: Tensor) -> None:
        self._kernels.add_linear(x, self._kernels.linear(x, self._gate_up, self._norm), self._down, swiglu=True)


class AttentionLayer:
    def __init__(self, load: Loader, prefix: str, rotary: Tensor, first_position: int = 0) -> None:
        shape, own = load.architecture, f"{prefix}.self_attn"
        width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        projections = {f"{own}.q_proj": width, f"{own}.k_proj": kv_width, f"{own}.v_proj": kv_width}
        order = None
        if shape.gated_attention:  # q_proj yields [query, gate] for each head; the kernels want the gates last
            projections[f"{own}.q_proj"] *= 2
            rows = torch.arange(2 * width + 2 * kv_width, device="cpu")
            queries, gates = rows[: 2 * width].view(shape.heads, 2, -1).unbind(1)
            order = torch.cat([queries.flatten(), rows[2 * width :], gates.flatten()])
        self._kernels = load.kernels
        self._norm = load.norm(f"{prefix}.input_layernorm")
        self._input = load.linear(projections, shape.hidden_size, shape.qkv_bias, order)
        self._output = load.linear({f"{own}.o_proj": shape.hidden_size}, width, shape.output_bias)
        self._spec = Attention(
            shape.heads,
            shape.kv_heads,
            shape.head_dim,
            rotary,
            query_norm=load.norm(f"{own}.q_norm", shape.head_dim) if shape.head_norms else None,
            key_norm=load.norm(f"{own}.k_norm", shape.head_dim) if shape.head_norms else None,
            gated=shape.gated_attention,
            first_position=first_position,
        )
        self._mlp = Mlp(load, prefix)

    def __call__(self, x: Tensor, kv: Tensor, batch: Batch) -> None:
        projected = self._kernels.linear(x, self._input, self._norm)
        self._kernels.add_linear(x, self._kernels.attention(projected, self._spec, kv, batch), self._output)
        self._mlp(x)

    def store_kv(self, x: Tensor, kv: Tensor, batch: Batch) -> None:
        """Fill the cache, for when the layer's output is not wanted."""
        self._kernels.store_kv(self._kernels.linear(x, self._input, self._norm), self._spec, kv, batch)


class DeltaNetLayer:
    def __init__(self, load: Loader, prefix: str, shape: DeltaNetShape) -> None:
        hidden, own = load.architecture.hidden_size, f"{prefix}.linear_attn"
        width = shape.value_heads * shape.value_dim
        projections = {"qkv": shape.channels, "z": width, "b": shape.value_heads, "a": shape.value_heads}
        self._kernels = load.kernels
        self._norm = load.norm(f"{prefix}.input_layernorm")
        self._input = load.linear({f"{own}.in_proj_{name}": size for name, size in projections.items()}, hidden)
        self._output = load.linear({f"{own}.out_proj": hidden}, width)
        self._spec = DeltaNet(
            shape,
            conv=load.floats(f"{own}.conv1d.weight", shape.channels, 1, shape.conv_kernel)[:, 0].T.contiguous(),
            decay_rate=load.floats(f"{own}.A_log", shape.value_heads).exp(),
            decay_bias=load.floats(f"{own}.dt_bias", shape.value_heads),
            norm=Norm(load.floats(f"{own}.norm.weight", shape.value_dim), load.architecture.norm_eps),  # no offset
        )
        self._mlp = Mlp(load, prefix)

    def __call__(self, x: Tensor, history: Tensor, state: Tensor, batch: Batch) -> Tensor:
        """Returns the projected input, from which `recur` can take the state over accepted drafts."""
        projected = self._kernels.linear(x, self._input, self._norm)
        self._kernels.add_linear(x, self.recur(projected, history, state, batch), self._output)
        self._mlp(x)
        return projected

    def recur(self, projected: Tensor, history: Tensor, state: Tensor, batch: Batch) -> Tensor:
        return self._kernels.delta_net(projected, self._spec, history, state, batch)
