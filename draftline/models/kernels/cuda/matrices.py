"""Matrices whose inputs are normalised and activated in Triton."""

from collections.abc import Iterable

import torch
from torch import Tensor

from draftline.models.architecture import Activation
from draftline.models.kernels.cuda import products, rowwise
from draftline.models.kernels.matrices import ExpertMatrices, Matrix, quantise
from draftline.models.kernels.operands import Norm, Routing


class LibraryMatrix(Matrix):
    """Leaves the product to a PyTorch matrix: the integer one, or the fastest where rows need not repeat."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix

    def __call__(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self._matrix(_prepared(x, norm, activation), residual=residual)

    def rows(self, indices: Tensor) -> Tensor:
        return self._matrix.rows(indices)


class InvariantMatrix(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor | None, tiles: list[products.Tile]) -> None:
        self._weight, self._bias, self._tiles = weight.contiguous(), bias, tiles

    def __call__(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return products.multiply(_prepared(x, norm, activation), self._weight, self._bias, residual, self._tiles)

    def rows(self, indices: Tensor) -> Tensor:
        return torch.index_select(self._weight, 0, indices)


class GroupedExperts(ExpertMatrices):
    """All experts in one tensor, so that one launch serves them and the host never learns the routing."""

    def __init__(
        self,
        weights: Iterable[Tensor],
        count: int,
        device: torch.device,
        dtype: torch.dtype,
        tiles: list[products.Tile],
    ) -> None:
        """`dtype` is that of the stored weights, and may be int8."""
        self._tiles = tiles
        scales = []
        for expert, weight in enumerate(weights):
            values = weight.to(device)
            if dtype == torch.int8:
                values, scale = quantise(values)
                scales.append(scale)
            if expert == 0:
                self._weights = values.new_empty((count, *values.shape), dtype=dtype)
            self._weights[expert] = values
        self._scales = torch.stack(scales) if scales else None  # [experts, outputs, 1]

    def project_tokens(self, x: Tensor, routing: Routing, norm: Norm) -> Tensor:
        return self._multiply(rowwise.rms_norm(x, norm), routing, routing.tokens)

    def project_rows(self, x: Tensor, routing: Routing, activation: Activation) -> Tensor:
        return self._multiply(rowwise.activate(x, activation), routing, None)

    def _multiply(self, x: Tensor, routing: Routing, sources: Tensor | None) -> Tensor:
        out, scales = x.new_empty(len(routing.tokens), self._weights.shape[1]), None
        if self._scales is not None:
            x, x_scales = quantise(x)
            scales = x_scales, self._scales
        products.multiply_grouped(x, self._weights, out, routing.offsets, self._tiles, sources=sources, scales=scales)
        return out


def _prepared(x: Tensor, norm: Norm | None, activation: Activation | None) -> Tensor:
    x = x.contiguous() if norm is None else rowwise.rms_norm(x, norm)
    return x if activation is None else rowwise.activate(x, activation)
