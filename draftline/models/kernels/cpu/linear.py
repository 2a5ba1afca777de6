"""Matrix products over weights packed in panels, with the norm or activation before them fused in."""

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from draftline.models.kernels.cpu.simd import LANES, PANEL, TILE_ROWS, claim, exp, kernel, tile_bfloat16, tile_float32

Floats = NDArray[np.float32]

_BLOCK_BYTES = 384 * 1024  # of inputs kept in L2 while the weights stream past
_ONE = np.float32(1)


def to_panels(weight: Tensor) -> Tensor:
    """[outputs, inputs] as [panels, inputs, words], where a word is one float32 or two bfloat16.

    Weights that bfloat16 holds exactly are stored so: that halves what a step reads and changes no result.
    """
    narrow = weight.to(torch.bfloat16)
    exact = weight.dtype == torch.bfloat16 or torch.equal(narrow.float(), weight.float())
    padded = torch.nn.functional.pad(narrow if exact else weight.float(), (0, 0, 0, -len(weight) % PANEL))
    if exact:
        return padded.view(-1, 2, LANES, weight.shape[1]).permute(0, 3, 2, 1).contiguous().view(torch.int32)[..., 0]
    return padded.view(-1, PANEL, weight.shape[1]).transpose(1, 2).contiguous().view(torch.int32)


@kernel()
def normalise(x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    squares = np.float32(0)
    for index in range(len(weight)):
        squares += x[index] * x[index]
    scale = np.float32(1 / np.sqrt(squares / len(weight) + eps))
    for index in range(len(weight)):
        out[index] = x[index] * scale * weight[index]


@kernel()
def normalise_rows(x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    for row in range(len(x)):
        normalise(x[row], weight, eps, out[row])


@kernel()
def _stage(x: Floats, norm: Floats, eps: float, depth: int, staged: Floats) -> None:
    if len(norm):
        normalise(x, norm, eps, staged)
    elif len(x) == depth:
        for index in range(depth):
            staged[index] = x[index]
    else:
        up = x[depth:]
        for index in range(depth):
            staged[index] = x[index] / (_ONE + exp(-x[index])) * up[index]


@kernel()
def _multiply(x: Floats, panels: NDArray[np.int32], out: Floats, accumulate: bool, counter: NDArray[np.int64]) -> None:
    """Multiply blocks of rows by panels until none is left. Threads claim them, so a slow one delays little."""
    rows, outputs = out.shape
    count, depth, stride = len(panels), panels.shape[1], panels.strides[1]
    blocks = -(-rows // max(4 * TILE_ROWS, _BLOCK_BYTES // x.strides[0]))
    all_tiles = -(-rows // TILE_ROWS)
    edge = np.empty((TILE_ROWS, PANEL), np.float32)
    item = claim(counter)
    while item < blocks * count:
        block, panel = divmod(item, count)
        item = claim(counter)
        tiles = range(all_tiles * block // blocks, all_tiles * (block + 1) // blocks)
        b = np.int64(panels.ctypes.data) + panel * panels.strides[0]
        # The tiles of this panel share out the fetching of the next.
        ahead, ahead_stride = b + (item % count - panel) * panels.strides[0], -(-stride // len(tiles))
        column = panel * PANEL
        whole = column + PANEL <= outputs
        for tile in tiles:
            row = rows * tile // all_tiles
            height = rows * (tile + 1) // all_tiles - row
            a = np.int64(x.ctypes.data) + row * x.strides[0]
            c, c_stride = np.int64(out.ctypes.data) + row * out.strides[0] + 4 * column, out.strides[0]
            if not whole:
                c, c_stride = np.int64(edge.ctypes.data), edge.strides[0]
            add = accumulate and whole
            if panels.shape[2] == LANES:
                tile_bfloat16(height, a, x.strides[0], b, stride, depth, c, c_stride, add, ahead, ahead_stride)
            else:
                tile_float32(height, a, x.strides[0], b, stride, depth, c, c_stride, add, ahead, ahead_stride)
            ahead += depth * ahead_stride
            for i in range(0 if whole else height):
                for j in range(outputs - column):
                    out[row + i, column + j] = edge[i, j] + (out[row + i, column + j] if accumulate else 0)


@kernel(parallel=True)
def project(
    x: Floats, norm: Floats, eps: float, panels: NDArray[np.int32], out: Floats, accumulate: bool, threads: int
) -> None:
    """Set or add to `out` [T, outputs]. `x` is [T, inputs], normalised first unless `norm` is empty, or
    [T, 2 * inputs] for SwiGLU.
    """
    rows, depth = len(x), panels.shape[1]
    staged = np.empty((rows, depth + 16), np.float32)  # padded, so that a tile's rows fall in different cache sets
    if rows <= TILE_ROWS:
        for row in range(rows):
            _stage(x[row], norm, eps, depth, staged[row])
    else:
        for row in prange(rows):
            _stage(x[row], norm, eps, depth, staged[row])
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _multiply(staged, panels, out, accumulate, counter)
