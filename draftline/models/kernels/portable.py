"""Every kernel in plain PyTorch. This runs anywhere, and is the reference that faster kernels must match.

T counts a batch's tokens.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.devices import cpu_name, current_gpu, upload
from draftline.models.architecture import AttentionSpec
from draftline.models.batch import Batch
from draftline.models.kernels.matrices import DenseMatrix, ExpertMatrices, Int8Matrix, Matrix, SeparateExperts
from draftline.models.kernels.operands import AttentionOperands, DeltaNetOperands, Norm, RouterOperands, Routing

_DELTA_CHUNK = 64
_COPY_BYTES = 256 << 20


class Kernels:
    capturable = False
    """Whether a pass leaves the values of its batch to the device, so that a CUDA graph can replay it."""
    reproducible = False
    """Whether a token's bits are independent of its batch."""

    def __init__(self, device: torch.device, dtype: torch.dtype, page_size: int = 32, int8: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        """Of the activations between kernels."""
        self.precision = dtype
        """`model.dtype`."""
        self.cache_dtype = dtype
        """Of the tensors that hold the pages."""
        self.page_size = page_size
        self.int8 = int8

    def describe(self) -> str:
        """What decides a token's bits: the kind of device, the kernels and the precision."""
        return f"{self._implementation()} {str(self.precision).removeprefix('torch.')}{' int8' if self.int8 else ''}"

    def _implementation(self) -> str:
        return f"{self._device_name()} pytorch"

    def _device_name(self) -> str:
        if self.device.type != "cuda":
            return cpu_name()
        return "cuda sm{}{}".format(*torch.cuda.get_device_capability(self.device))

    def stepping(self) -> AbstractContextManager[None]:
        """The context in which an engine's step runs."""
        return current_gpu(self.device)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, exact: bool = False) -> Matrix:
        """Prepare a matrix [outputs, inputs], given in the checkpoint's dtype. An `exact` one is never quantised."""
        kind = Int8Matrix if self.int8 and not exact else DenseMatrix
        return kind(weight, bias, self.device, self.dtype)

    def pack_experts(self, weights: Iterable[Tensor], count: int, *, exact: bool = False) -> ExpertMatrices:
        """Prepare `count` matrices of one shape, taking them one at a time."""
        return SeparateExperts([self.pack(weight, exact=exact) for weight in weights])

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return norm(x)

    def add(
        self, residual: Tensor, x: Tensor, *, norm: Norm | None = None, scale: float = 1.0, gate: Tensor | None = None
    ) -> None:
        """residual += norm(x) * scale * sigmoid(gate), where `gate` is [T, 1]."""
        x = x if norm is None else norm(x)
        residual.add_(x if gate is None else x * gate.sigmoid(), alpha=scale)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap). It may overwrite `x`."""
        return x.div_(cap).tanh_().mul_(cap)

    def route(self, logits: Tensor, router: RouterOperands) -> Routing:
        """Choose each token's experts from `logits` [T, experts]. Of equal ones, the first wins."""
        ranked, experts = logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
        weights, experts = ranked[:, : router.top_k], experts[:, : router.top_k]
        if router.renormalise:
            weights = weights / weights.sum(1, keepdim=True)
        ordered, order = experts.flatten().sort(stable=True)
        offsets = torch.searchsorted(ordered, torch.arange(logits.shape[1] + 1, device=self.device))
        places = order.argsort().view(experts.shape)
        return Routing(order // router.top_k, offsets, places, weights * router.expert_scales[experts])

    def combine(self, outputs: Tensor, routing: Routing) -> Tensor:
        """[T, hidden]: the weighted sum of each token's rows of `outputs` [T * top_k, hidden], best expert first."""
        total = outputs[routing.places[:, 0]] * routing.weights[:, :1]
        for rank in range(1, routing.places.shape[1]):
            total += outputs[routing.places[:, rank]] * routing.weights[:, rank, None]
        return total.to(outputs.dtype)

    def page_shape(self, spec: AttentionSpec) -> tuple[int, ...]:
        """One layer's keys and values for one page."""
        return 2, spec.kv_heads, self.page_size, spec.head_dim

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Uninitialised memory for a cache."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def copy_blocks(self, blocks: Tensor, copies: list[tuple[int, int]]) -> None:
        """Copy pages or slots, (source, destination), in `blocks` [layers, blocks, ...]."""
        pairs = upload([block for pair in copies for block in pair], self.device).view(-1, 2)
        # The sources pass through a temporary tensor, and one step's recurrent states can run to gigabytes.
        for part in pairs.split(max(_COPY_BYTES // blocks[:, 0].nbytes, 1)):
            blocks[:, part[:, 1]] = blocks[:, part[:, 0]]

    def store_kv(self, projected: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch) -> None:
        """Write the batch's keys and values into `kv` [pages, *page_shape]."""
        spec, tensors = layer.spec, batch.tensors
        heads = projected.unflatten(1, (-1, spec.head_dim))[:, spec.heads :]
        keys, values = heads[:, : spec.kv_heads], heads[:, spec.kv_heads : 2 * spec.kv_heads]
        pages = tensors.block_tables[tensors.owners, tensors.positions // self.page_size]
        offsets = tensors.positions % self.page_size
        kv[:, 0][pages, :, offsets] = self._rotate(keys, layer.key_norm, layer, batch)
        kv[:, 1][pages, :, offsets] = values if layer.value_norm is None else layer.value_norm(values)

    def attention(self, projected: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch) -> Tensor:
        """Store all of the batch's keys and values, then attend causally. Gives [T, heads * head_dim].

        A sequence may read pages that another one fills in this same call.
        """
        self.store_kv(projected, layer, kv, batch)
        spec = layer.spec
        heads = projected.unflatten(1, (-1, spec.head_dim))
        mixed = self._attend(self._rotate(heads[:, : spec.heads], layer.query_norm, layer, batch), layer, kv, batch)
        return (mixed * heads[:, -spec.heads :].sigmoid() if spec.gated else mixed).flatten(1)

    def _rotate(self, heads: Tensor, norm: Norm | None, layer: AttentionOperands, batch: Batch) -> Tensor:
        normed = heads if norm is None else norm(heads)
        rotary = batch.rotary(layer.rotary, layer.spec.rope)[batch.tensors.rotary_rows]
        return rotate(normed.float(), rotary).to(heads.dtype)

    def _attend(self, queries: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch) -> Tensor:
        """`queries` and the result are [T, heads, head_dim]."""
        spec, outputs = layer.spec, []
        for index, span in enumerate(batch.spans):
            own = slice(batch.offsets[index], batch.offsets[index + 1])
            end = span.start + len(span.tokens)
            first_page = max(span.start + 1 - (spec.window or end), 0) // self.page_size
            start = first_page * self.page_size
            pages = kv[batch.tensors.block_tables[index, first_page : len(span.block_table)]]
            keys, values = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, : end - start]  # [1, kv_heads, L, D]
            seen, positions = torch.arange(start, end, device=self.device), batch.tensors.positions[own, None]
            mask = (seen <= positions) & (seen >= positions.clamp(max=layer.first_position))
            if spec.window:
                mask &= seen > positions - spec.window
            outputs.append(_attend_masked(queries[None, own].transpose(1, 2), keys, values, mask, spec)[0])
        return torch.cat(outputs, dim=1).transpose(0, 1)

    def delta_net(
        self, projected: Tensor, layer: DeltaNetOperands, history: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        """A gated delta-net layer between its two projections. Gives [T, value_heads * value_dim].

        `history` [slots, kernel - 1, channels] and `state` [slots, value_heads, key_dim, value_dim], both
        float32, advance over each span's tokens up to its drafts.
        """
        shape = layer.spec
        keys_width, values_width = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
        inputs, gate, beta, decay = projected.float().split(
            [shape.channels, values_width, shape.value_heads, shape.value_heads], dim=1
        )
        mixed = F.silu(self._convolve(inputs, layer, history, batch))
        queries, keys = (
            part * torch.rsqrt(part.square().sum(-1, keepdim=True) + 1e-6)
            for part in mixed[:, : 2 * keys_width].unflatten(1, (2, shape.key_heads, -1)).unbind(1)
        )
        values = mixed[:, 2 * keys_width :].unflatten(1, (shape.value_heads, -1))
        log_decay = -layer.decay_rate * F.softplus(decay + layer.decay_bias)
        read = self._delta_rule(queries * shape.key_dim**-0.5, keys, values, beta.sigmoid(), log_decay, state, batch)
        return (self.rms_norm(read, layer.norm).flatten(1) * F.silu(gate)).to(self.dtype)

    def _convolve(self, inputs: Tensor, layer: DeltaNetOperands, history: Tensor, batch: Batch) -> Tensor:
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
        output = inputs * layer.conv[reach]
        for tap in range(reach):
            output += joined[places - reach + tap] * layer.conv[tap]
        return output

    def _delta_rule(
        self,
        queries: Tensor,  # [T, key_heads, key_dim]
        keys: Tensor,  # [T, key_heads, key_dim]
        values: Tensor,  # [T, value_heads, value_dim], like the result
        beta: Tensor,  # [T, value_heads]
        log_decay: Tensor,  # [T, value_heads]
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        group = values.shape[1] // keys.shape[1]
        queries, keys = queries.repeat_interleave(group, dim=1), keys.repeat_interleave(group, dim=1)
        operands = [part.transpose(0, 1) for part in (queries, keys, values, beta, log_decay)]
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


def _attend_masked(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    if spec.cap is None:
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale, enable_gqa=True)
    keys, values = (part.repeat_interleave(spec.heads // spec.kv_heads, dim=1) for part in (keys, values))
    scores = (queries.float() @ keys.float().mT * (spec.scale / spec.cap)).tanh() * spec.cap
    return scores.masked_fill(~mask, -torch.inf).softmax(-1).to(values.dtype) @ values


def rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    """Apply RoPE to `heads` [T, heads, head_dim], given each token's row of the table."""
    cos, sin = rotary[:, :, None].unbind(1)  # [T, 1, half]
    half = cos.shape[-1]
    low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _delta_chunk(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, beta: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The delta rule over C tokens at once. Operands are [heads, C, ...]; gives the outputs and the new state.

    Each token writes a correction that depends linearly on the earlier ones, so a triangular solve finds them all.
    """
    total = log_decay.cumsum(1)
    since_start = total.exp()[..., None]  # [heads, C, 1]
    between = (total[:, :, None] - total[:, None, :]).clamp(max=0).exp().tril()  # [heads, C, C]
    coupling = (beta[..., None] * between * (keys @ keys.mT)).tril(-1)
    wanted = beta[..., None] * (values - since_start * (keys @ state))
    writes = torch.linalg.solve_triangular(coupling, wanted, upper=False, unitriangular=True)  # [heads, C, value_dim]
    outputs = since_start * (queries @ state) + (between * (queries @ keys.mT)) @ writes
    return outputs, since_start[:, -1:] * state + (keys * between[:, -1, :, None]).mT @ writes
