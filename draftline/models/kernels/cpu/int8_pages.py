"""The int8 KV cache: how its pages are laid out and written, and the products that attention takes with them.

A token's key or value for one head is rotated and rounded as in `quantise`, with one scale. It depends on no other
token, so a page holds the same bytes however its sequence was chunked, forked or recomputed. Queries and attention
weights are rounded to int16, which adds next to nothing to the error and multiplies twice as fast as float32.

`kv` is [pages, 1, kv_heads, words]. With width for head_dim in whole blocks of the rotation, a head's words hold

    float32 key scales [page_size] | float32 value scales [page_size] |
    int8 keys [width / 2, page_size, 2] | int8 values [page_size / 2, width, 2]

The last axis pairs neighbours along the product's depth, as `tile_shorts` reads them.
"""

from typing import Any

import numpy as np

from draftline.models.kernels.cpu.processor import PANEL, TILE_ROWS
from draftline.models.kernels.cpu.quantise import HEADER_BYTES, RUN, SHORTS_BYTES, SHORTS_GROUP, on_integers, quantise
from draftline.models.kernels.cpu.simd import Floats, Ints, Longs, at, kernel
from draftline.models.kernels.cpu.tiles import tile_shorts
from draftline.models.kernels.matrices import HADAMARD_SIZE

KEYS, VALUES = 0, 1
_PAGE_SIZE = SHORTS_GROUP  # a page's attention weights share one scale
_SCALE_BYTES = 2 * 4 * _PAGE_SIZE
_READS_AHEAD = 2  # a page takes less time to multiply than to arrive from memory


def head_words(head_dim: int) -> int:
    """The size of one head's part of a page."""
    return (_SCALE_BYTES + 2 * _PAGE_SIZE * -(-head_dim // HADAMARD_SIZE) * HADAMARD_SIZE) // 4


@kernel()
def store_int8(key: Floats, value: Floats, head: Floats, offset: int, rounded: Floats) -> None:
    """Write a token's `key` and `value` [width] to a page's `head`. All but `head` are overwritten."""
    width = len(key)
    quantise(key, width, False, rounded)
    head[offset] = rounded[1]
    given, keys = rounded.view(np.int16)[HEADER_BYTES // 2 :], head.view(np.int16)[_SCALE_BYTES // 2 + offset :]
    for pair in range(width // 2):
        keys[pair * _PAGE_SIZE] = given[pair]

    quantise(value, width, False, rounded)
    head[_PAGE_SIZE + offset] = rounded[1]
    first = _SCALE_BYTES + _PAGE_SIZE * width + offset // 2 * 2 * width + offset % 2
    integers, values = rounded.view(np.int8)[HEADER_BYTES:], head.view(np.int8)[first:]
    for index in range(width):
        values[2 * index] = integers[index]


@on_integers
def _multiply_run(builder: Any, run: Any, factors: Any) -> None:
    left, right = (builder.load(at(builder, address, 0, RUN), align=4) for address in (run, factors))
    builder.store(builder.fmul(left, right), at(builder, run, 0, RUN), align=4)


@kernel()
def apply_scales(scores: Floats, pages: Ints, kv: Floats, kv_head: int, part: int) -> None:
    """Multiply one row's `scores` for `pages` by the scales of their KEYS or VALUES."""
    scales = np.int64(kv.ctypes.data) + kv_head * kv.strides[2] + part * 4 * _PAGE_SIZE
    for index in range(len(pages)):
        _multiply_run(np.int64(scores.ctypes.data) + 4 * _PAGE_SIZE * index, scales + pages[index] * kv.strides[0])


@kernel()
def sweep_int8(reads: Longs, group: int, kv: Floats, kv_head: int, part: int, a: Floats, c: Floats) -> None:
    """As attention's `_sweep`, with `a` from `round_to_shorts`, and without the pages' scales."""
    width = (kv.strides[2] - _SCALE_BYTES) // (2 * _PAGE_SIZE)
    heads = np.int64(kv.ctypes.data) + kv_head * kv.strides[2]
    values_at = _SCALE_BYTES + _PAGE_SIZE * width
    depth, columns = (1, width) if part == VALUES else (width // SHORTS_GROUP, _PAGE_SIZE)
    # The keys are fetched with both sets of scales, which lie before them.
    share = (_PAGE_SIZE * width if part == VALUES else values_at) // (depth * (columns // PANEL))
    for read in range(len(reads)):
        index, first, last = (
            (reads[read, 1] - reads[0, 1]) // _PAGE_SIZE,
            reads[read, 2] * group,
            reads[read, 3] * group,
        )
        page = heads + reads[read, 0] * kv.strides[0] + (values_at if part == VALUES else _SCALE_BYTES)
        later = read + _READS_AHEAD
        ahead = heads + (values_at if part == VALUES or later >= len(reads) else 0)  # values follow the last keys
        ahead += reads[later if later < len(reads) else min(later - len(reads), read), 0] * kv.strides[0]
        for row in range(first, last, TILE_ROWS):
            count, hop = min(TILE_ROWS, last - row), share if row == first else 0
            a_at = np.int64(a.ctypes.data) + row * a.strides[0] + (SHORTS_BYTES * index if part == VALUES else 0)
            c_at = np.int64(c.ctypes.data) + row * c.strides[0] + (0 if part == VALUES else 4 * _PAGE_SIZE * index)
            for column in range(0, columns, PANEL):
                b_at, stride, out = page + 2 * column, SHORTS_GROUP * columns, c_at + 4 * column
                tile_shorts(count, a_at, a.strides[0], b_at, stride, depth, out, c.strides[0], part, ahead, hop)
                ahead += depth * hop
