"""Every kernel in plain PyTorch. This runs anywhere, and is the reference that faster kernels must match.

T counts a batch's tokens.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.models.batch import Batch, upload
from draftline.models.kernels.operands import Attention, DeltaNet, Linear, Norm

_DELTA_CHUNK = 64
_COPY_BYTES = 256 << 20


class Kernels:
    def __init__(self, device: torch.device, dtype: torch.dtype, page_size: int = 32) -> None:
        self.device = device
        self.dtype = dtype
        self.page_size = page_size

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Prepare a [outputs, inputs] matrix, given in the checkpoint's dtype."""
        return Linear(
            weight.to(self.device, self.dtype), None if bias is None else bias.to(self.device, self.dtype), len(weight)
        )

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return F.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps).to(x.dtype)

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None = None) -> Tensor:
        return F.linear(x if norm is None else self.rms_norm(x, norm), linear.weight, linear.bias)

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear, swiglu: bool = False) -> None:
        """Add a projection of `x` to `residual`. With `swiglu`, `x` is [gate | up] and is activated first."""
        if swiglu:
            gate, up = x.chunk(2, dim=-1)
            x = F.silu(gate) * up
        residual += self.linear(x, linear)

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """One layer's keys and values for one page."""
        return 2, kv_heads, self.page_size, head_dim

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Uninitialised memory for a cache."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def copy_blocks(self, blocks: Tensor, copies: list[tuple[int, int]]) -> None:
        """Copy pages or slots, (source, destination), in `blocks` [layers, blocks, ...]."""
        pairs = upload([block for pair in copies for block in pair], self.device).view(-1, 2)
        # The sources pass through a temporary tensor, and one step's recurrent states can run to gigabytes.
        for part in pairs.split(max(_COPY_BYTES // blocks[:, 0].nbytes, 1)):
            blocks[:, part[:, 1]] = blocks[:, part[:, 0]]

    def store_kv(self, projected: Tensor, spec: Attention, kv: Tensor, batch: Batch) -> None:
        """Write the batch's keys and values into `kv` [pages, *page_shape]."""
        tensors = batch.tensors
        heads = projected.unflatten(1, (-1, spec.head_dim))[:, spec.heads :]
        pages = tensors.page_tables[tensors.owners, tensors.positions // self.page_size]
        places = tensors.positions % self.page_size
        kv[:, 0][pages, :, places] = self._rotate(heads[:, : spec.kv_heads], spec.key_norm, spec, batch)
        kv[:, 1][pages, :, places] = heads[:, spec.kv_heads : 2 * spec.kv_heads]

    def attention(self, projected: Tensor, spec: Attention, kv: Tensor, batch: Batch) -> Tensor:
        """Store all of the batch's keys and values, then attend causally. Gives [T, heads * head_dim].

        A sequence may read pages that another one fills in this same call.
        """
        self.store_kv(projected, spec, kv, batch)
        heads = projected.unflatten(1, (-1, spec.head_dim))
        mixed = self._attend(self._rotate(heads[:, : spec.heads], spec.query_norm, spec, batch), spec, kv, batch)
        return (mixed * heads[:, -spec.heads :].sigmoid() if spec.gated else mixed).flatten(1)

    def _rotate(self, heads: Tensor, norm: Norm | None, spec: Attention, batch: Batch) -> Tensor:
        normed = heads if norm is None else self.rms_norm(heads, norm)
        return rotate(normed.float(), spec.rotary[batch.tensors.positions]).to(heads.dtype)

    def _attend(self, queries: Tensor, spec: Attention, kv: Tensor, batch: Batch) -> Tensor:
        """`queries` and the result are [T, heads, head_dim]."""
        outputs = []
        for index, span in enumerate(batch.spans):
            own = slice(batch.offsets[index], batch.offsets[index + 1])
            length = span.start + len(span.tokens)
            pages = kv[batch.tensors.page_tables[index, : len(span.pages)]]
            keys, values = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :length]  # [1, kv_heads, length, D]
            seen, positions = torch.arange(length, device=self.device), batch.tensors.positions[own, None]
            mask = (seen <= positions) & (seen >= positions.clamp(max=spec.first_position))
            mixed = F.scaled_dot_product_attention(
                queries[None, own].transpose(1, 2), keys, values, mask, enable_gqa=True
            )
            outputs.append(mixed[0].transpose(0, 1))
        return torch.cat(outputs)

    def delta_net(self, projected: Tensor, spec: DeltaNet, history: Tensor, state: Tensor, batch: Batch) -> Tensor:
        """A gated delta-net layer between its two projections. Gives [T, value_heads * value_dim].

        `history` [slots, kernel - 1, channels] and `state` [slots, value_heads, key_dim, value_dim], both
        float32, advance over each span's tokens up to its drafts.
        """
        shape = spec.shape
        keys_width, values_width = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
        inputs, gate, strength, decay = projected.float().split(
            [shape.channels, values_width, shape.value_heads, shape.value_heads], dim=1
        )
        mixed = F.silu(self._convolve(inputs, spec, history, batch))
        queries, keys = (
            part * torch.rsqrt(part.square().sum(-1, keepdim=True) + 1e-6)
            for part in mixed[:, : 2 * keys_width].unflatten(1, (2, shape.key_heads, -1)).unbind(1)
        )
        values = mixed[:, 2 * keys_width :].unflatten(1, (shape.value_heads, -1))
        log_decay = -spec.decay_rate * F.softplus(decay + spec.decay_bias)
        read = self._delta_rule(
            queries * shape.key_dim**-0.5, keys, values, strength.sigmoid(), log_decay, state, batch
        )
        return (self.rms_norm(read, spec.norm).flatten(1) * F.silu(gate)).to(self.dtype)

    def _convolve(self, inputs: Tensor, spec: DeltaNet, history: Tensor, batch: Batch) -> Tensor:
        """Causal depthwise convolution of `inputs` [T, channels], each sequence continuing from its history."""
        tensors, reach = batch.tensors, history.shape[1]
        # Lay the sequences end to end, each behind its own history.
        starts = tensors.offsets[:-1] + reach * torch.arange(len(batch.spans), device=self.device)
        window = torch.arange(reach, device=self.device)
        places = torch.arange(len(inputs), device=self.device) + reach * (tensors.owners + 1)
        joined = inputs.new_empty(len(inputs) + reach * len(batch.spans), inputs.shape[1])
        joined[starts[:, None] + window] = history[tensors.slots]
        joined[places] = inputs
        history[tensors.slots] = joined[(starts + tensors.offsets.diff() - tensors.drafts)[:, None] + window]
        output = inputs * spec.conv[reach]
        for tap in range(reach):
            output += joined[places - reach + tap] * spec.conv[tap]
        return output

    def _delta_rule(
        self,
        queries: Tensor,  # [T, key_heads, key_dim]
        keys: Tensor,  # [T, key_heads, key_dim]
        values: Tensor,  # [T, value_heads, value_dim], like the result
        strength: Tensor,  # [T, value_heads]
        log_decay: Tensor,  # [T, value_heads]
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        group = values.shape[1] // keys.shape[1]
        queries, keys = queries.repeat_interleave(group, dim=1), keys.repeat_interleave(group, dim=1)
        operands = [part.transpose(0, 1) for part in (queries, keys, values, strength, log_decay)]
        outputs = []
        for span, start, end in zip(batch.spans, batch.offsets[:-1].tolist(), batch.offsets[1:].tolist(), strict=True):
            known = end - span.drafts
            cuts = [*range(start, known, _DELTA_CHUNK), *range(known, end, _DELTA_CHUNK), end]
            current = state[span.slot]
            for first, last in pairwise(cuts):
                output, current = _delta_chunk(current, *(part[:, first:last] for part in operands))
                outputs.append(output)
                if last == known:
                    state[span.slot] = current
        return torch.cat(outputs, dim=1).transpose(0, 1)


def rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    """Apply RoPE to `heads` [T, heads, head_dim], given each token's row of the table."""
    cos, sin = rotary[:, :, None].unbind(1)  # [T, 1, half]
    half = cos.shape[-1]
    low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _delta_chunk(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, strength: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The delta rule over C tokens at once. Operands are [heads, C, ...]; gives the outputs and the new state.

    Each token writes a correction that depends linearly on the earlier ones, so a triangular solve finds them all.
    """
    total = log_decay.cumsum(1)
    since_start = total.exp()[..., None]  # [heads, C, 1]
    between = (total[:, :, None] - total[:, None, :]).clamp(max=0).exp().tril()  # [heads, C, C]
    coupling = (strength[..., None] * between * (keys @ keys.mT)).tril(-1)
    wanted = strength[..., None] * (values - since_start * (keys @ state))
    writes = torch.linalg.solve_triangular(coupling, wanted, upper=False, unitriangular=True)  # [heads, C, value_dim]
    outputs = since_start * (queries @ state) + (between * (queries @ keys.mT)) @ writes
    return outputs, since_start[:, -1:] * state + (keys * between[:, -1, :, None]).mT @ writes
