"""The blocks through which a token sees earlier ones. Each takes the residual stream x [T, hidden]."""

import torch
from torch import Tensor

from draftline.models.architecture import AttentionSpec, DeltaNetSpec
from draftline.models.batch import Batch
from draftline.models.kernels.operands import AttentionOperands, DeltaNetOperands, Norm
from draftline.models.kv_cache import LayerCache
from draftline.models.loader import WeightLoader


class Attention:
    def __init__(self, load: WeightLoader, prefix: str, spec: AttentionSpec, first_position: int) -> None:
        hidden, own = load.architecture.hidden_size, f"{prefix}.self_attn"
        width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        order = None
        if spec.gated:  # q_proj yields [query, gate] for each head; the kernels want the gates last
            rows = torch.arange(2 * width + 2 * kv_width, device="cpu")
            queries, gates = rows[: 2 * width].view(spec.heads, 2, -1).unbind(1)
            order = torch.cat([queries.flatten(), rows[2 * width :], gates.flatten()])
        self._kernels = load.kernels
        self.input = load.matrix(
            (f"{own}.q_proj", width * (1 + spec.gated)),
            (f"{own}.k_proj", kv_width),
            (f"{own}.k_proj" if spec.keys_as_values else f"{own}.v_proj", kv_width),
            inputs=hidden,
            bias=spec.qkv_bias,
            order=order,
        )
        self.output = load.matrix((f"{own}.o_proj", hidden), inputs=width, bias=spec.output_bias)
        unweighted = Norm(torch.ones(spec.head_dim, device=load.kernels.device), load.architecture.norm_eps)
        self._operands = AttentionOperands(
            spec,
            load.rotary(spec.rope),
            query_norm=load.norm(f"{own}.q_norm", spec.head_dim) if spec.head_norms else None,
            key_norm=load.norm(f"{own}.k_norm", spec.head_dim) if spec.head_norms else None,
            value_norm=unweighted if spec.value_norm else None,
            first_position=first_position,
        )
        self._query_width = width
        growth = spec.query_growth
        self._query_factors = growth.table(load.max_length).to(load.kernels.device) if growth else None

    def mix(self, projected: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        if self._query_factors is not None:  # RoPE is linear, so scaling before it equals scaling after it
            projected[:, : self._query_width].mul_(torch.index_select(self._query_factors, 0, batch.tensors.positions))
        return self._kernels.attention(projected, self._operands, cache[0], batch)

    def remember(self, projected: Tensor, cache: LayerCache, batch: Batch) -> None:
        """Only update the cache."""
        self._kernels.store_kv(projected, self._operands, cache[0], batch)


class DeltaNet:
    def __init__(self, load: WeightLoader, prefix: str, spec: DeltaNetSpec) -> None:
        hidden, own = load.architecture.hidden_size, f"{prefix}.linear_attn"
        width = spec.value_heads * spec.value_dim
        widths = {"qkv": spec.channels, "z": width, "b": spec.value_heads, "a": spec.value_heads}
        self._kernels = load.kernels
        self.input = load.matrix(*((f"{own}.in_proj_{name}", size) for name, size in widths.items()), inputs=hidden)
        self.output = load.matrix((f"{own}.out_proj", hidden), inputs=width)
        self._operands = DeltaNetOperands(
            spec,
            conv=load.floats(f"{own}.conv1d.weight", spec.channels, 1, spec.conv_kernel)[:, 0].T.contiguous(),
            decay_rate=load.floats(f"{own}.A_log", spec.value_heads).exp(),
            decay_bias=load.floats(f"{own}.dt_bias", spec.value_heads),
            norm=Norm(load.floats(f"{own}.norm.weight", spec.value_dim), load.architecture.norm_eps),  # no offset
        )

    def mix(self, projected: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        history, state = cache
        return self._kernels.delta_net(projected, self._operands, history, state, batch)

    def remember(self, projected: Tensor, cache: LayerCache, batch: Batch) -> None:
        self.mix(projected, cache, batch)
