"""The int8 KV cache: how its pages are laid out and written, and the products that attention takes with them.

A token's key or value for one head is rotated and rounded as in `quantise`, with one scale. It depends on no other
token, so a page holds the same bytes however its sequence was chunked, forked or recomputed. Queries and attention
weights are rounded to int16, which adds next to nothing to the error and multiplies twice as fast as float32.

`kv` is [pages, 1, kv_heads, words]. With width for head_dim in whole blocks of the rotation, a head's words hold

    float32 key scales [page_size] | float32 value scales [page_size] |
    int8 keys [width / 2, page_size, 2] | int8 values [page_size / 2, width, 2]

The last axis pairs neighbours along the product's depth, as `tile_shorts` reads them.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from draftline.models.kernels.cpu.processor import PANEL, TILE_ROWS
from draftline.models.kernels.cpu.quantise import (
    HEADER_BYTES,
    emit_shorts,
    quantise,
    rotate_blocks,
)
from draftline.models.kernels.cpu.simd import (
    FLOAT,
    INT32,
    INT64,
    ROUNDER,
    RUN,
    RUN_WORDS,
    Floats,
    Ints,
    Longs,
    at,
    call,
    fold,
    kernel,
    larger_of,
    on_integers,
    spread,
)
from draftline.models.kernels.cpu.tiles import prefetch, tile_shorts
from draftline.models.kernels.matrices import HADAMARD_SIZE

_PAGE_SIZE = RUN.count
WEIGHT_WORDS = 1 + _PAGE_SIZE // 2
"""Of one row's attention weights for one page, which share a scale."""
_SCALE_BYTES = 2 * 4 * _PAGE_SIZE
_READS_AHEAD = 3  # a page takes less time to multiply than to arrive from memory
_LEAST_POWER = -64.0  # of 2, in a weight: too small to count, and too large to give a slow subnormal product


def head_words(head_dim: int) -> int:
    """The size of one head's part of a page."""
    return (_SCALE_BYTES + 2 * _PAGE_SIZE * -(-head_dim // HADAMARD_SIZE) * HADAMARD_SIZE) // 4


def _scatter(bits: int, count: int) -> Any:
    """An intrinsic (source, destination, stride) that sets `count` adjacent integers `stride` bytes apart."""

    def emit(builder: Any, source: Any, destination: Any, stride: Any) -> None:
        for index in range(count):
            value = builder.load(at(builder, source, index * bits // 8, ir.IntType(bits)))
            builder.store(value, at(builder, destination, builder.mul(stride, INT64(index)), value.type))

    return on_integers(emit)


_scatter_pairs, _scatter_bytes = _scatter(16, HADAMARD_SIZE // 2), _scatter(8, HADAMARD_SIZE)
_round_to_shorts = on_integers(emit_shorts)


@kernel(allocates=False, inline=True)
def store_int8(key: Floats, value: Floats, head: Floats, offset: int, rounded: Floats) -> None:
    """Write a token's `key` and `value` [width] to a page's `head`. They and `rounded` [2, words] are overwritten."""
    width = len(key)
    quantise(key, width, False, rounded[0])
    quantise(value, width, False, rounded[1])
    head[offset], head[_PAGE_SIZE + offset] = rounded[0, 1], rounded[1, 1]
    given, keys = np.int64(rounded.ctypes.data) + HEADER_BYTES, np.int64(head.ctypes.data) + _SCALE_BYTES
    values = keys + _PAGE_SIZE * width + offset // 2 * 2 * width + offset % 2
    for first in range(0, width, HADAMARD_SIZE):
        _scatter_pairs(given + first, keys + first * _PAGE_SIZE + 2 * offset, 2 * _PAGE_SIZE)
        _scatter_bytes(given + rounded.strides[0] + first, values + 2 * first, 2)


@kernel(allocates=False)
def round_queries(queries: Floats, scale: float, rounded: Floats) -> None:
    """Fill `rounded` [rows, 1 + width / 2] so that scores come out times `scale`, in powers of 2 and not of e."""
    for row in range(len(queries)):
        rotate_blocks(queries[row])
    for row in range(len(queries)):
        _round_to_shorts(queries[row].ctypes.data, rounded[row].ctypes.data, queries.shape[1])
        rounded[row, 0] *= np.float32(scale / math.log(2))


def _exp2(builder: Any, x: Any) -> Any:
    """2^x for a run of x <= 0, good to 5e-5. It is 2^n 2^r, with n the nearest integer and a Taylor series for 2^r."""
    x = larger_of(builder)(RUN([_LEAST_POWER] * RUN.count), x)
    rounder = RUN([ROUNDER + 127] * RUN.count)  # leaves the bits of 2^n's exponent
    shifted = builder.fadd(x, rounder)
    r = builder.fsub(x, builder.fsub(shifted, rounder))
    series, *terms = (RUN([math.log(2) ** power / math.factorial(power)] * RUN.count) for power in range(4, -1, -1))
    for term in terms:
        series = call(builder, f"llvm.fmuladd.v{RUN.count}f32", RUN, series, r, term)
    power = builder.shl(builder.bitcast(shifted, RUN_WORDS), RUN_WORDS([23] * RUN.count))
    return builder.fmul(series, builder.bitcast(power, RUN))


@on_integers
def _weigh_at(
    builder: Any, scores: Any, first: Any, end: Any, table: Any, scales: Any, stride: Any, weights: Any, total: Any
) -> None:
    pages = builder.udiv(builder.add(end, INT64(_PAGE_SIZE - 1)), INT64(_PAGE_SIZE))
    larger, zeros, lowest = larger_of(builder), RUN([0.0] * RUN.count), RUN([-math.inf] * RUN.count)

    def words(scalar: Any) -> Any:
        return spread(builder, builder.trunc(scalar, INT32), RUN.count)

    def place(page: Any) -> Any:
        return at(builder, scores, builder.mul(page, INT64(4 * _PAGE_SIZE)), RUN)

    def visible(page: Any, run: Any, otherwise: Any) -> Any:
        start = words(builder.sub(builder.mul(page, INT64(_PAGE_SIZE)), first))
        past_first = builder.add(start, RUN_WORDS(list(range(RUN.count))))
        return builder.select(builder.icmp_unsigned("<", past_first, words(builder.sub(end, first))), run, otherwise)

    bests, totals = cgutils.alloca_once_value(builder, lowest), cgutils.alloca_once_value(builder, zeros)
    with cgutils.for_range(builder, pages) as loop:
        run = visible(loop.index, builder.load(place(loop.index), align=4), lowest)
        builder.store(larger(run, builder.load(bests)), bests)
    best = spread(builder, builder.extract_element(fold(builder, builder.load(bests), larger, 1), INT32(0)), RUN.count)
    with cgutils.for_range(builder, pages) as loop:
        run = _exp2(builder, builder.fsub(builder.load(place(loop.index), align=4), best))
        builder.store(builder.fadd(builder.load(totals), visible(loop.index, run, zeros)), totals)
        page = builder.sext(builder.load(at(builder, table, builder.mul(loop.index, INT64(4)), INT32)), INT64)
        scaled = builder.fmul(run, builder.load(at(builder, scales, builder.mul(page, stride), RUN), align=4))
        builder.store(visible(loop.index, scaled, zeros), place(loop.index), align=4)
    summed = builder.extract_element(fold(builder, builder.load(totals), builder.fadd, 1), INT32(0))
    builder.store(summed, at(builder, total, 0, FLOAT))
    with cgutils.for_range(builder, pages) as loop:
        destination = builder.add(weights, builder.mul(loop.index, INT64(4 * WEIGHT_WORDS)))
        emit_shorts(builder, builder.ptrtoint(place(loop.index), INT64), destination, INT64(_PAGE_SIZE))


@kernel(allocates=False, inline=True)
def weigh_int8(
    scores: Floats, first: int, end: int, pages: Ints, kv: Floats, kv_head: int, weights: Floats, total: Floats
) -> None:
    """The softmax of `scores[first:end]`, which are one row's for `pages`, and are overwritten.

    `weights` gets its numerators times the values' scales, with 0 for a page's other positions. `total[0]` gets its
    denominator.
    """
    scales = np.int64(kv.ctypes.data) + kv_head * kv.strides[2] + 4 * _PAGE_SIZE
    outputs = weights.ctypes.data, total.ctypes.data
    _weigh_at(scores.ctypes.data, first, end, pages.ctypes.data, scales, kv.strides[0], *outputs)


@on_integers
def _prefetch_scales(builder: Any, head: Any) -> None:
    for offset in range(0, _SCALE_BYTES, 64):
        prefetch(builder, builder.add(head, INT64(offset)))


@kernel(allocates=False)
def sweep_int8(reads: Longs, group: int, kv: Floats, kv_head: int, values: bool, a: Floats, c: Floats) -> None:
    """As attention's `_sweep`, with `a` from `round_queries` or `weigh_int8`."""
    width = (kv.strides[2] - _SCALE_BYTES) // (2 * _PAGE_SIZE)
    heads, values_at = np.int64(kv.ctypes.data) + kv_head * kv.strides[2], _SCALE_BYTES + _PAGE_SIZE * width
    depth, columns = (_PAGE_SIZE // 2, width) if values else (width // 2, _PAGE_SIZE)
    for read in range(len(reads)):
        index, head = (reads[read, 1] - reads[0, 1]) // _PAGE_SIZE, heads + reads[read, 0] * kv.strides[0]
        later = read + _READS_AHEAD  # the first values come after the last keys
        ahead = heads + reads[later if later < len(reads) else min(later - len(reads), read), 0] * kv.strides[0]
        if values or later >= len(reads):
            ahead += values_at
        else:
            _prefetch_scales(ahead)
            ahead += _SCALE_BYTES
        first, last, hop = reads[read, 2] * group, reads[read, 3] * group, 2 * PANEL
        for row in range(first, last, TILE_ROWS):
            a_at = np.int64(a.ctypes.data) + row * a.strides[0] + (4 * WEIGHT_WORDS * index if values else 0)
            c_at = np.int64(c.ctypes.data) + row * c.strides[0] + (0 if values else 4 * _PAGE_SIZE * index)
            count = min(TILE_ROWS, last - row)
            for column in range(0, columns, PANEL):
                b_at, out = head + (values_at if values else _SCALE_BYTES) + 2 * column, c_at + 4 * column
                scales = 0 if values else head + 4 * column
                tile_shorts(count, a_at, a.strides[0], b_at, 2 * columns, depth, out, c.strides[0], scales, ahead, hop)
                ahead += depth * hop
            hop = 0
