"""Memory for weights, the KV cache and the results of products."""

import contextlib
import math
import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

_ARENA_BYTES = 64 << 20


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Memory that is taken from the system only as it is used, in huge pages where there are any."""
    count = math.prod(shape)
    return torch.frombuffer(_map(max(count, 1) * dtype.itemsize), dtype=dtype)[:count].view(shape)


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Arena:
    """The memory of one model's matrices, and of their results."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int32, device="cpu")
        self._results: dict[mmap.mmap, weakref.ref[np.ndarray]] = {}

    def result(self, rows: int, columns: int) -> np.ndarray:
        """An aligned float32 array, in a buffer whose last array is gone.

        malloc would hand large ones back to the system after every layer, and then fault their pages in again.
        """
        size = 4 * rows * columns
        unused = (memory for memory, user in self._results.items() if user() is None and len(memory) >= size)
        memory = next(unused, None) or _map(max(1 << size.bit_length(), _ARENA_BYTES))
        array = np.ndarray((rows, columns), np.float32, memory)
        self._results[memory] = weakref.ref(array)
        return array

    def take(self, shape: tuple[int, ...]) -> Tensor:
        """Words for a matrix. Matrices share allocations, since one is often smaller than a huge page."""
        count = math.prod(shape)
        size = -(-count // 16) * 16  # keeps the next matrix on a cache line
        if size > len(self._free):
            self._free = allocate((max(size, _ARENA_BYTES // 4),), torch.int32)
        taken, self._free = self._free[:count], self._free[size:]
        return taken.view(shape)
