"""Memory for weights and the KV cache."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_ARENA_BYTES = 64 << 20


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory that is taken from the system only as it is used, in huge pages where there are any."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(count, 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(shape)


class Arena:
    """Matrices share allocations, since one is often smaller than a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int32, device="cpu")

    def take(self, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        size = -(-count // 16) * 16  # keeps the next matrix on a cache line
        if size > len(self._free):
            self._free = allocate((max(size, _ARENA_BYTES // 4),), torch.int32)
        taken, self._free = self._free[:count], self._free[size:]
        return taken.view(shape)
