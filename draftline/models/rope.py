"""How attention learns of positions: rotary embeddings, and a factor on distant queries."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

_CHUNK_POSITIONS = 8192


@dataclass(frozen=True)
class Rope:
    """Dimensions i and i + len(frequencies) of a head turn by position * frequencies[i]. The rest stay."""

    frequencies: tuple[float, ...] = field(repr=False)
    attention_factor: float = 1.0
    """YaRN's factor on the cosines and sines."""
    axes: tuple[int, ...] = field(default=(), repr=False)
    """For a model with three positions a token (time, row, column): which of them each frequency turns by."""

    def table(self, length: int) -> Tensor:
        """[length, 2, frequencies], float32: the cosines and sines of every position."""
        table = np.empty((length, 2, len(self.frequencies)), np.float32)
        for start in range(0, length, _CHUNK_POSITIONS):
            # The angles are rounded to float32, as in transformers. NumPy takes their cosines because PyTorch's first
            # threaded call of one in a process can be wrong in the fourth digit (pytorch/pytorch#188792).
            positions = np.arange(start, min(start + _CHUNK_POSITIONS, length), dtype=np.float32)
            angles = (positions[:, None] * np.array(self.frequencies, np.float32)).astype(np.float64)
            table[start : start + len(angles)] = np.stack([np.cos(angles), np.sin(angles)], 1) * self.attention_factor
        return torch.from_numpy(table)


NO_ROPE = Rope(())


@dataclass(frozen=True)
class QueryGrowth:
    """A factor on queries that keeps attention sharp in a long context: 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int

    def table(self, length: int) -> Tensor:
        """[length, 1], float32: the factor at every position."""
        factors = 1 + self.beta * np.log1p(np.arange(length) // self.period)
        return torch.from_numpy(factors.astype(np.float32))[:, None]
