"""The kernels in Triton.

A launch's grid and constants follow from the shapes of its operands alone. Positions, pages, slots and routing are
read on the device, so a launch stays valid when it is captured and replayed on another step's values.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from draftline.models.batch import Batch
from draftline.models.kernels.cuda import attention, delta_net, experts, heads, products, rowwise
from draftline.models.kernels.cuda.matrices import GroupedExperts, InvariantMatrix, LibraryMatrix
from draftline.models.kernels.matrices import ExpertMatrices, Matrix
from draftline.models.kernels.operands import AttentionOperands, DeltaNetOperands, Norm, RouterOperands, Routing
from draftline.models.kernels.portable import Kernels


class TritonKernels(Kernels):
    capturable = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, *, int8: bool = False, reproducible: bool = True
    ) -> None:
        super().__init__(device, dtype, int8=int8)
        self.reproducible = reproducible
        """If not, dense products are PyTorch's."""
        self.tiles = list(products.TILES)
        """Of the matrices that are packed from now on."""

    def _implementation(self) -> str:
        return f"{self._device_name()} {'triton' if self.reproducible else 'triton+cublas'}"

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, exact: bool = False) -> Matrix:
        if not self.reproducible or (self.int8 and not exact):
            return LibraryMatrix(super().pack(weight, bias, exact=exact))
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return InvariantMatrix(weight.to(self.device, self.dtype), bias, self.tiles)

    def pack_experts(self, weights: Iterable[Tensor], count: int, *, exact: bool = False) -> ExpertMatrices:
        dtype = torch.int8 if self.int8 and not exact else self.dtype
        return GroupedExperts(weights, count, self.device, dtype, self.tiles)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(x, norm)

    def add(
        self, residual: Tensor, x: Tensor, *, norm: Norm | None = None, scale: float = 1.0, gate: Tensor | None = None
    ) -> None:
        rowwise.add(residual, x, norm, scale, gate)

    def route(self, logits: Tensor, router: RouterOperands) -> Routing:
        return experts.route(logits, router)

    def combine(self, outputs: Tensor, routing: Routing) -> Tensor:
        return experts.combine(outputs, routing)

    def store_kv(self, projected: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch) -> None:
        heads.prepare_heads(projected, layer, kv, batch)

    def attention(self, projected: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch) -> Tensor:
        queries = heads.prepare_heads(projected, layer, kv, batch)
        return attention.paged_attention(queries, projected, layer, kv, batch.tensors)

    def delta_net(
        self, projected: Tensor, layer: DeltaNetOperands, history: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        return delta_net.delta_net(projected, layer, history, state, batch.tensors)
