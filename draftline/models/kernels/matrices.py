"""Weight matrices, each of which owns its format and its product. These ones use plain PyTorch."""

from abc import ABC, abstractmethod
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.models.architecture import Activation
from draftline.models.kernels.operands import Norm, Routing

HADAMARD_SIZE = 64
_MIN_INT8_ROWS = 32  # cuBLAS takes no integer product of 16 rows or fewer
_QUANTISED_ROWS = 4096  # at a time, to bound the float32 copies


class Matrix(ABC):
    """A weight [outputs, inputs] and its bias."""

    @abstractmethod
    def __call__(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The product [T, outputs] with `x` [T, inputs], normalised first if there is a `norm`.

        With an `activation`, `x` is [gate | up] and the input is activation(gate) * up.
        With a `residual`, the product is added to it in place, and that is the result.
        """

    @abstractmethod
    def rows(self, indices: Tensor) -> Tensor:
        """[indices, inputs] of the weight, so that a tied embedding needs no copy of its own."""


class ExpertMatrices(ABC):
    """One weight [outputs, inputs] for each expert. Both products give [T * top_k, outputs], in routed order."""

    @abstractmethod
    def project_tokens(self, x: Tensor, routing: Routing, norm: Norm) -> Tensor:
        """Each token of `x` [T, inputs], normalised, by each of its experts."""

    @abstractmethod
    def project_rows(self, x: Tensor, routing: Routing, activation: Activation) -> Tensor:
        """Each row of `x` [T * top_k, gate | up], activated, by its own expert."""


class TorchMatrix(Matrix):
    """Prepares the input with PyTorch, and leaves the product to a subclass."""

    def __call__(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if norm is not None:
            x = norm(x)
        if activation is not None:
            gate, up = x.chunk(2, dim=-1)
            x = (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up
        return self._multiply(x) if residual is None else residual.add_(self._multiply(x))

    @abstractmethod
    def _multiply(self, x: Tensor) -> Tensor: ...


class DenseMatrix(TorchMatrix):
    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        self.weight = weight.to(device, dtype)
        self.bias = None if bias is None else bias.to(device, dtype)

    def rows(self, indices: Tensor) -> Tensor:
        return torch.index_select(self.weight, 0, indices)

    def _multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Int8Matrix(TorchMatrix):
    """Rotated int8 weights and activations with one scale a row. Integer sums are exact in any order."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        (self._outputs, self._inputs), self._dtype = weight.shape, dtype
        parts = [quantise(part.to(device)) for part in weight.split(_QUANTISED_ROWS)]
        # cuBLAS wants the outputs in eights.
        self._values = F.pad(torch.cat([values for values, _ in parts]), (0, 0, 0, -self._outputs % 8))
        self._scales = torch.cat([scales for _, scales in parts])  # [outputs, 1]
        self._bias = None if bias is None else bias.to(device, torch.float32)

    def rows(self, indices: Tensor) -> Tensor:
        rows = hadamard(self._values[indices] * self._scales[indices])
        return rows[:, : self._inputs].to(self._dtype).contiguous()

    def _multiply(self, x: Tensor) -> Tensor:
        values, scales = quantise(x)
        sums = torch._int_mm(F.pad(values, (0, 0, 0, max(_MIN_INT8_ROWS - len(x), 0))), self._values.T)
        out = sums[: len(x), : self._outputs] * scales * self._scales.T
        return (out if self._bias is None else out + self._bias).to(self._dtype)


class SeparateExperts(ExpertMatrices):
    """One product for each expert in use. On a GPU it waits for the routing."""

    def __init__(self, matrices: list[Matrix]) -> None:
        self._matrices = matrices

    def project_tokens(self, x: Tensor, routing: Routing, norm: Norm) -> Tensor:
        return torch.cat([matrix(x[routing.tokens[rows]], norm=norm) for matrix, rows in self._in_use(routing)])

    def project_rows(self, x: Tensor, routing: Routing, activation: Activation) -> Tensor:
        return torch.cat([matrix(x[rows], activation=activation) for matrix, rows in self._in_use(routing)])

    def _in_use(self, routing: Routing) -> list[tuple[Matrix, slice]]:
        ranges = zip(self._matrices, pairwise(routing.offsets.tolist()), strict=True)
        return [(matrix, slice(first, end)) for matrix, (first, end) in ranges if first < end]


def hadamard(x: Tensor) -> Tensor:
    """Multiply each block of 64 columns of `x` [rows, columns] by the orthonormal Hadamard matrix, its own inverse.

    Rotating both sides leaves a product unchanged, and spreads the outliers that would waste int8's range.
    """
    rows, span = len(x), 1
    while span < HADAMARD_SIZE:
        low, high = x.reshape(rows, -1, 2, span).unbind(2)
        x, span = torch.stack([low + high, low - high], dim=2), 2 * span
    return x.view(rows, -1) * HADAMARD_SIZE**-0.5


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rotated rows as int8, padded to whole blocks, and their scales [rows, 1]."""
    rotated = hadamard(F.pad(x.float(), (0, -x.shape[1] % HADAMARD_SIZE)))
    scales = rotated.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (rotated / scales).round().to(torch.int8), scales
