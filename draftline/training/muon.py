"""The Muon optimiser. PyTorch's own always multiplies in bfloat16, which most processors emulate slowly."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM, _WEIGHT_DECAY = 0.95, 0.1
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ROUNDS = 5


class Muon:
    def __init__(self, matrices: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
        """`dtype` is that of the optimiser's own products."""
        self._momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
        self._dtype = dtype

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move each matrix against its orthogonalised momentum, scaled so that AdamW's learning rates suit it."""
        for matrix, momentum in self._momenta.items():
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = _orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM).to(self._dtype))
            matrix.mul_(1 - rate * _WEIGHT_DECAY).sub_(update, alpha=rate * 0.2 * max(matrix.shape) ** 0.5)


def _orthogonalise(x: Tensor) -> Tensor:
    """Bring every singular value near 1, by rounds of X = aX + (bG + cG^2)X with G = XX^T."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalise(x.T).T
    a, b, c = _NEWTON_SCHULZ
    x = x / x.norm().clamp(min=1e-12)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
