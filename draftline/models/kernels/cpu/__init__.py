"""float32 on the CPU, in numba. Every kernel gives a token the same bits whatever else is in its batch."""

import contextlib
import math
import mmap

import numba
import numpy as np
import torch
from torch import Tensor

from draftline.models.batch import Batch
from draftline.models.kernels.cpu import attention, delta_net
from draftline.models.kernels.cpu.linear import Floats, normalise_rows, project, to_panels
from draftline.models.kernels.cpu.simd import PANEL
from draftline.models.kernels.operands import Attention, DeltaNet, Linear, Norm
from draftline.models.kernels.portable import Kernels

_NO_NORM = np.empty(0, np.float32), 0.0
_ARENA_BYTES = 64 << 20


class CpuKernels(Kernels):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32, attention.PAGE_SIZE)
        self._threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        numba.set_num_threads(self._threads)
        torch.set_num_threads(self._threads)  # starting numba resets OpenMP's count to every core
        self._arena = torch.empty(0, dtype=torch.int32, device=self.device)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        panels = to_panels(weight)
        size = -(-panels.numel() // 16) * 16  # keeps the next matrix on a cache line
        if size > len(self._arena):  # matrices share an arena, since one is often smaller than a huge page
            self._arena = self.allocate((max(size, _ARENA_BYTES // 4),), torch.int32)
        stored, self._arena = self._arena[: panels.numel()], self._arena[size:]
        return Linear(stored.view(panels.shape).copy_(panels), None if bias is None else bias.float(), len(weight))

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out = np.empty(x.shape, np.float32)
        normalise_rows(x.numpy(), *_norm(norm), out)
        return torch.from_numpy(out)

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None = None) -> Tensor:
        out = np.empty((x.shape[0], linear.outputs), np.float32)
        project(x.numpy(), *_norm(norm), linear.weight.numpy(), out, False, self._threads)
        if linear.bias is not None:
            out += linear.bias.numpy()
        return torch.from_numpy(out)

    def add_linear(self, residual: Tensor, x: Tensor, linear: Linear, swiglu: bool = False) -> None:
        project(x.numpy(), *_NO_NORM, linear.weight.numpy(), residual.numpy(), True, self._threads)
        if linear.bias is not None:
            residual += linear.bias

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return 2, kv_heads, self.page_size * -(-head_dim // PANEL) * PANEL

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory that is taken from the system only as it is used, in huge pages where there are any."""
        count = math.prod(shape)
        memory = mmap.mmap(-1, max(count, 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype)[:count].view(shape)

    def copy_blocks(self, blocks: Tensor, copies: list[tuple[int, int]]) -> None:
        for source, destination in copies:
            blocks[:, destination] = blocks[:, source]

    def store_kv(self, projected: Tensor, spec: Attention, kv: Tensor, batch: Batch) -> None:
        heads = projected.numpy().reshape(len(batch.owners), -1, spec.head_dim)
        where = batch.page_tables, batch.owners, batch.positions
        attention.store_kv(heads, spec.heads, *_norm(spec.key_norm), spec.rotary.numpy(), kv.numpy(), *where)

    def attention(self, projected: Tensor, spec: Attention, kv: Tensor, batch: Batch) -> Tensor:
        heads = projected.numpy().reshape(len(batch.owners), -1, spec.head_dim)
        rotary, where = spec.rotary.numpy(), (kv.numpy(), batch.page_tables, batch.owners, batch.positions)
        out = np.empty((len(heads), spec.heads, spec.head_dim), np.float32)
        attention.store_kv(heads, spec.heads, *_norm(spec.key_norm), rotary, *where)
        attention.attend(
            heads, *_norm(spec.query_norm), rotary, spec.first_position, *where, batch.sharing_order, out, self._threads
        )
        return torch.from_numpy(out.reshape(len(heads), -1))

    def delta_net(self, projected: Tensor, spec: DeltaNet, history: Tensor, state: Tensor, batch: Batch) -> Tensor:
        out = np.empty((len(batch.owners), spec.shape.value_heads * spec.shape.value_dim), np.float32)
        weights = spec.conv.numpy(), spec.decay_rate.numpy(), spec.decay_bias.numpy(), *_norm(spec.norm)
        where = batch.owners, batch.offsets, batch.slots, batch.drafts
        delta_net.delta_net(projected.numpy(), *weights, history.numpy(), state.numpy(), *where, out)
        return torch.from_numpy(out)


def _norm(norm: Norm | None) -> tuple[Floats, float]:
    return _NO_NORM if norm is None else (norm.weight.numpy(), norm.eps)
