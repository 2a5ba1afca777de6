"""What all the Triton launchers share."""

from typing import Any

import torch
from torch import Tensor

SMALLEST_DOT = 16  # tl.dot takes no shorter side
_TILE_CELLS = 2048


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(first):  # Triton launches on the thread's current GPU, wherever the tensors are
        # Left to itself, the compiler may round a * b + c once in one kernel and twice in another.
        kernel[grid](first, *arguments, enable_fp_fusion=False, **constants)


def tiles(count: int, size: int) -> int:
    return -(-count // size)


def padded(width: int) -> int:
    """The power of two that holds `width`, since a tile's sides must be."""
    return 1 << (width - 1).bit_length()


def rows_in_tile(width: int) -> int:
    """How many whole rows a program takes. It follows from the width alone, so the order of a row's sum does too."""
    return max(_TILE_CELLS // padded(width), 1)
