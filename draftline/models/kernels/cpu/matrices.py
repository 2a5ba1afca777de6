"""The CPU's matrices: panels in one of `linear`'s formats."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from draftline.models.architecture import Activation
from draftline.models.kernels.cpu import linear, packing
from draftline.models.kernels.cpu.linear import Panels, Staging, project
from draftline.models.kernels.cpu.memory import Arena
from draftline.models.kernels.cpu.threads import team
from draftline.models.kernels.matrices import ExpertMatrices, Matrix
from draftline.models.kernels.operands import Norm, Routing

_NONE = np.empty(0, np.int32)
_STAGINGS = {
    name: Staging(kind, np.empty(0, np.float32), 0.0)
    for name, kind in ((None, linear.PLAIN), ("silu", linear.SILU), ("gelu_pytorch_tanh", linear.GELU))
}


def _staging(norm: Norm | None, activation: Activation | None) -> Staging:
    return _STAGINGS[activation] if norm is None else Staging(linear.NORM, norm.weight.numpy(), norm.eps)


class PanelMatrix(Matrix, ExpertMatrices):
    """One matrix, or one for each expert."""

    def __init__(self, weights: Iterable[Tensor], count: int, bias: Tensor | None, format: int, arena: Arena) -> None:
        for index, weight in enumerate(weights):
            if index == 0:
                self._outputs, self._inputs = weight.shape
                words = arena.take((count, *packing.panels_shape(format, *weight.shape)))
            packing.pack(weight, format, words[index])
        self._panels = Panels(words.numpy(), format, packing.group_size(format, self._inputs))
        self._bias = None if bias is None else bias.float().numpy()
        self._arena = arena

    def __call__(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        given, adds = x.numpy(), residual is not None
        out = self._arena.result(len(given), self._outputs) if residual is None else residual.numpy()
        project(given, _staging(norm, activation), self._panels, _NONE, _NONE, out, adds, team())
        if self._bias is not None:
            out += self._bias
        return torch.from_numpy(out) if residual is None else residual

    def rows(self, indices: Tensor) -> Tensor:
        rows = packing.unpack_rows(self._panels.words[0], self._panels.format, indices.numpy())
        return torch.from_numpy(np.ascontiguousarray(rows[:, : self._inputs]))

    def project_tokens(self, x: Tensor, routing: Routing, norm: Norm) -> Tensor:
        return self._project_grouped(x, _staging(norm, None), routing, routing.tokens.numpy())

    def project_rows(self, x: Tensor, routing: Routing, activation: Activation) -> Tensor:
        return self._project_grouped(x, _staging(None, activation), routing, _NONE)

    def _project_grouped(self, x: Tensor, staging: Staging, routing: Routing, sources: np.ndarray) -> Tensor:
        out = self._arena.result(len(routing.tokens), self._outputs)
        project(x.numpy(), staging, self._panels, routing.offsets.numpy(), sources, out, False, team())
        return torch.from_numpy(out)
