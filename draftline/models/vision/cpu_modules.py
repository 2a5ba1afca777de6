"""A tower's heavy parts on a CPU, in forms whose bits do not depend on the number of threads.

In an engine's step PyTorch itself has one thread, so these are also what puts the other cores to work.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from draftline.models.kernels.cpu import parallel, rowwise
from draftline.models.kernels.cpu.threads import single_threaded_torch, team
from draftline.models.kernels.matrices import Matrix

CPU_ATTENTION = "draftline_cpu"


class PackedLinear(nn.Module):
    """Stands in for `nn.Linear`, with the product that the decoder uses."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__()
        self._matrix = matrix

    def forward(self, x: Tensor) -> Tensor:
        return self._matrix(x.reshape(-1, x.shape[-1]).contiguous()).unflatten(0, x.shape[:-1])


class TanhGelu(nn.Module):
    """The decoder's GELU, which is several times quicker than PyTorch's. It overwrites its input."""

    def forward(self, x: Tensor) -> Tensor:
        ones, out = np.ones(x.shape[-1], np.float32), np.empty(x.shape[-1], np.float32)
        for row in x.view(-1, x.shape[-1]).numpy():
            rowwise.gelu_gate(row, ones, out)
            row[:] = out
        return x


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Every patch sees every other. Takes [1, heads, patches, head_dim], and gives [1, patches, heads, head_dim]."""

    def one_head(head: int) -> Tensor:
        with single_threaded_torch():
            queries, keys, values = (each[:, head : head + 1].contiguous() for each in (query, key, value))
            return nn.functional.scaled_dot_product_attention(queries, keys, values, scale=scaling)[:, 0]

    with ThreadPoolExecutor(int(team()[parallel.THREADS])) as threads:
        return torch.stack(list(threads.map(one_head, range(query.shape[1]))), dim=2), None


AttentionInterface.register(CPU_ATTENTION, _attend)
