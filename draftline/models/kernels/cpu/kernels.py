"""The tuned CPU kernels. Every one gives a token the same bits whatever else is in its batch.

Activations between kernels are float32 in every precision. bfloat16 applies to products and the KV cache.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from draftline.models.architecture import AttentionSpec
from draftline.models.batch import Batch
from draftline.models.kernels.cpu import (
    attention,
    delta_net,
    experts,
    int8_pages,
    linear,
    memory,
    pages,
    processor,
    rowwise,
)
from draftline.models.kernels.cpu.formats import FORMAT_NAMES, checked_format
from draftline.models.kernels.cpu.matrices import PanelMatrix
from draftline.models.kernels.cpu.pages import AttentionLayer, Tokens
from draftline.models.kernels.cpu.processor import PANEL
from draftline.models.kernels.cpu.simd import Floats
from draftline.models.kernels.cpu.threads import single_threaded_torch, team
from draftline.models.kernels.matrices import ExpertMatrices, Matrix
from draftline.models.kernels.operands import AttentionOperands, DeltaNetOperands, Norm, RouterOperands, Routing
from draftline.models.kernels.portable import Kernels

_VERSION = 2  # in the kernel path: raise it with any change to a result's bits
_NONE = np.empty(0, np.float32)


class CpuKernels(Kernels):
    reproducible = True

    def __init__(self, dtype: torch.dtype = torch.float32, int8: bool = False, int8_cache: bool = False) -> None:
        super().__init__(torch.device("cpu"), torch.float32, pages.PAGE_SIZE, int8)
        self.precision = dtype
        self.cache_dtype = torch.float32 if int8_cache else dtype  # int8 pages are kept as words
        self._arena = memory.Arena()
        self._narrow_format = checked_format(int8) if int8 or dtype == torch.bfloat16 else None
        self._page_format = linear.FLOAT32
        if int8_cache:
            self._page_format = linear.INT8
        elif dtype == torch.bfloat16:
            self._page_format = linear.BFLOAT16 if checked_format(False) == linear.BFLOAT16 else linear.WIDENED

    def describe(self) -> str:
        return super().describe() + (" int8-cache" if self._page_format == linear.INT8 else "")

    def _implementation(self) -> str:
        """The processor's model counts, since its instructions decide how products are rounded."""
        product = "" if self._narrow_format is None else f" {FORMAT_NAMES[self._narrow_format].replace(' ', '-')}"
        return f"cpu {processor.NAME} v{_VERSION}{product.lower()}"

    def stepping(self) -> AbstractContextManager[None]:
        return single_threaded_torch()

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, exact: bool = False) -> Matrix:
        return PanelMatrix([weight], 1, bias, self._format(weight, exact), self._arena)

    def pack_experts(self, weights: Iterable[Tensor], count: int, *, exact: bool = False) -> ExpertMatrices:
        rest = iter(weights)
        first = next(rest)
        format = self._format(first, exact)
        if format == linear.WIDENED and first.dtype != torch.bfloat16:  # the others may need all their bits
            format = linear.FLOAT32
        return PanelMatrix(chain([first], rest), count, None, format, self._arena)

    def _format(self, weight: Tensor, exact: bool) -> int:
        if self._narrow_format is not None and not exact:
            return self._narrow_format
        # Weights that bfloat16 holds exactly are stored so: that halves what a step reads and changes no result.
        fits = weight.dtype == torch.bfloat16 or torch.equal(weight.bfloat16().to(weight.dtype), weight)
        return linear.WIDENED if fits else linear.FLOAT32

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out = np.empty(x.shape, np.float32)
        rowwise.normalise_rows(x.numpy(), norm.weight.numpy(), norm.eps, out)
        return torch.from_numpy(out)

    def add(
        self, residual: Tensor, x: Tensor, *, norm: Norm | None = None, scale: float = 1.0, gate: Tensor | None = None
    ) -> None:
        x = x if norm is None else self.rms_norm(x, norm)
        rowwise.add_rows(residual.numpy(), x.numpy(), scale, _NONE if gate is None else gate.numpy().ravel())

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        rowwise.soft_cap_rows(x.numpy(), float(cap))
        return x

    def route(self, logits: Tensor, router: RouterOperands) -> Routing:
        arrays = experts.route(logits.numpy(), router.top_k, router.renormalise, router.expert_scales.numpy())
        return Routing._make(map(torch.from_numpy, arrays))

    def combine(self, outputs: Tensor, routing: Routing) -> Tensor:
        out = np.empty((len(routing.places), outputs.shape[1]), np.float32)
        experts.combine(outputs.numpy(), routing.places.numpy(), routing.weights.numpy(), out, team())
        return torch.from_numpy(out)

    def page_shape(self, spec: AttentionSpec) -> tuple[int, ...]:
        if self._page_format == linear.INT8:
            return 1, spec.kv_heads, int8_pages.head_words(spec.head_dim)
        return 2, spec.kv_heads, self.page_size * -(-spec.head_dim // PANEL) * PANEL

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return memory.allocate(shape, dtype)

    def copy_blocks(self, blocks: Tensor, copies: list[tuple[int, int]]) -> None:
        for source, destination in copies:
            blocks[:, destination] = blocks[:, source]

    def store_kv(self, projected: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch) -> None:
        pages.store_kv(*self._attention_arguments(projected, layer, kv, batch), team())

    def attention(self, projected: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch) -> Tensor:
        out = np.empty((len(batch.owners), layer.spec.heads * layer.spec.head_dim), np.float32)
        arguments = self._attention_arguments(projected, layer, kv, batch)
        pages.store_kv(*arguments, team())
        attention.attend(*arguments, batch.sharing_order, out, team())
        return torch.from_numpy(out)

    def _attention_arguments(
        self, projected: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch
    ) -> tuple[Floats, AttentionLayer, Floats, Tokens]:
        spec, narrow = layer.spec, self.cache_dtype == torch.bfloat16
        norms = layer.query_norm, layer.key_norm, layer.value_norm
        query_norm, key_norm, value_norm = (_NONE if norm is None else norm.weight.numpy() for norm in norms)
        constants = AttentionLayer(
            heads=spec.heads,
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            eps=next((norm.eps for norm in norms if norm), 0.0),
            rotary=batch.rotary(layer.rotary, spec.rope).numpy(),
            scale=float(spec.scale),
            cap=float(spec.cap or 0),
            window=spec.window or len(layer.rotary),
            first_position=layer.first_position,
            gated=spec.gated,
            format=self._page_format,
        )
        heads = projected.numpy().reshape(len(batch.owners), -1, spec.head_dim)
        tokens = Tokens(batch.block_tables, batch.owners, batch.positions, batch.rotary_rows)
        return heads, constants, (kv.view(torch.float32) if narrow else kv).numpy(), tokens

    def delta_net(
        self, projected: Tensor, layer: DeltaNetOperands, history: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        out = np.empty((len(batch.owners), layer.spec.value_heads * layer.spec.value_dim), np.float32)
        weights = (tensor.numpy() for tensor in (layer.conv, layer.decay_rate, layer.decay_bias, layer.norm.weight))
        constants = delta_net.DeltaNetLayer._make([*weights, layer.norm.eps])
        sequences = delta_net.Sequences(batch.owners, batch.offsets, batch.slots, batch.drafts)
        delta_net.delta_net(projected.numpy(), constants, history.numpy(), state.numpy(), sequences, out, team())
        return torch.from_numpy(out)
