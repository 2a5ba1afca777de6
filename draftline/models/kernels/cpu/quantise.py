"""Rounding a row of weights or activations to int8.

Each block of 64 values is first multiplied by a Hadamard matrix. Done on both sides, that leaves a product unchanged
and spreads its outliers. Then each group of values gets one scale. A stored group is

    int32 offset | float32 scale | int8 values

The instructions multiply unsigned by signed bytes, so a panel holds each weight plus 128. The offset, which is
-128 * sum(values), starts a product's sum and takes that out again. A scale is always a whole bfloat16.

Without VNNI the sums are kept in 16 bits, in groups of 32: one sum for the first two of every four values, one for
the other two. The offset is then two int16. Those sums may wrap on the way, and still end up exact if the result
fits. So the scale keeps the length of each sum's 16 values under 181, since |w . x| <= |w| |x| < 2^15; and it keeps
neighbouring activations' sum within 128, since vpmaddubsw saturates at 255 * 128.5.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from draftline.models.kernels.cpu.simd import (
    FLOAT,
    INT32,
    INT64,
    ROUNDER,
    RUN,
    RUN_WORDS,
    Floats,
    at,
    call,
    fold,
    kernel,
    larger_of,
    on_integers,
    shuffle,
    spread,
)
from draftline.models.kernels.matrices import HADAMARD_SIZE

HEADER_BYTES = 8
PAIRS_GROUP = RUN.count

# Rounding adds up to 1 to a pair, and 2 to a length.
_LARGEST_VALUE, _LARGEST_PAIR, _LARGEST_LENGTH = 127, 127, 179


def _swap(builder: Any, vector: Any, span: int) -> Any:
    return shuffle(builder, vector, (lane ^ span for lane in range(vector.type.count)))


def _absolute(builder: Any, vector: Any) -> Any:
    return call(builder, f"llvm.fabs.v{vector.type.count}f32", vector.type, vector)


def _rotate(builder: Any, address: Any) -> None:
    kind = ir.VectorType(FLOAT, HADAMARD_SIZE)
    block = builder.fmul(builder.load(at(builder, address, 0, kind), align=4), kind([HADAMARD_SIZE**-0.5] * kind.count))
    for span in (1 << bit for bit in range(HADAMARD_SIZE.bit_length() - 1)):
        signs = kind([-1.0 if lane & span else 1.0 for lane in range(kind.count)])
        block = call(builder, f"llvm.fmuladd.v{kind.count}f32", kind, block, signs, _swap(builder, block, span))
    builder.store(block, at(builder, address, 0, kind), align=4)


def _whole_bfloat16(builder: Any, scale: Any) -> Any:
    """A bfloat16 that is positive and no smaller than `scale`."""
    raised = call(builder, "llvm.fmuladd.f32", FLOAT, scale, FLOAT(1 + 2**-7), FLOAT(1e-30))
    return builder.bitcast(builder.and_(builder.bitcast(raised, INT32), INT32(-65536)), FLOAT)


def _divide(builder: Any, run: Any, scale: Any) -> Any:
    """Words whose low 16 bits hold the integers nearest to `run` / `scale`."""
    inverse = spread(builder, builder.fdiv(FLOAT(1.0), scale), PAIRS_GROUP)
    shifted = call(builder, f"llvm.fmuladd.v{PAIRS_GROUP}f32", RUN, run, inverse, RUN([ROUNDER] * PAIRS_GROUP))
    return builder.bitcast(shifted, RUN_WORDS)


def _round(builder: Any, run: Any, scale: Any, destination: Any) -> Any:
    """Store `run` / `scale` as bytes. Gives the words of `_divide`."""
    words, kind = _divide(builder, run, scale), ir.VectorType(ir.IntType(8), PAIRS_GROUP)
    builder.store(builder.trunc(words, kind), at(builder, destination, HEADER_BYTES, kind), align=1)
    return words


def _quantise_group(builder: Any, source: Any, destination: Any, group: Any) -> None:
    runs, larger = builder.udiv(group, INT64(PAIRS_GROUP)), larger_of(builder)

    def run(index: Any) -> Any:
        return builder.load(at(builder, source, builder.mul(index, INT64(4 * PAIRS_GROUP)), RUN), align=4)

    zeros = RUN([0.0] * PAIRS_GROUP)
    largest, spoilt = cgutils.alloca_once_value(builder, zeros), cgutils.alloca_once_value(builder, FLOAT(0.0))
    with cgutils.for_range(builder, runs) as loop:
        values = run(loop.index)
        builder.store(larger(_absolute(builder, values), builder.load(largest)), largest)
        # A maximum would drop NaN. Rotation has spread it over its block, so one value shows it.
        first = builder.fmul(builder.extract_element(values, INT32(0)), FLOAT(0.0))
        builder.store(builder.fadd(builder.load(spoilt), first), spoilt)
    peak = builder.extract_element(fold(builder, builder.load(largest), larger, 1), INT32(0))
    scale = _whole_bfloat16(builder, builder.fadd(builder.fmul(peak, FLOAT(1 / _LARGEST_VALUE)), builder.load(spoilt)))
    total = cgutils.alloca_once_value(builder, RUN_WORDS([0] * PAIRS_GROUP))
    with cgutils.for_range(builder, runs) as loop:
        place = builder.add(destination, builder.mul(loop.index, INT64(PAIRS_GROUP)))
        builder.store(builder.add(builder.load(total), _round(builder, run(loop.index), scale, place)), total)
    summed = builder.extract_element(fold(builder, builder.load(total), builder.add, 1), INT32(0))
    exact = builder.sext(builder.trunc(summed, ir.IntType(16)), INT32)  # 256 values add up to less than 2^15
    builder.store(builder.mul(exact, INT32(-128)), at(builder, destination, 0, INT32))
    builder.store(scale, at(builder, destination, 4, FLOAT))


def _quantise_pairs(builder: Any, source: Any, destination: Any, pair_weight: Any) -> None:
    """`pair_weight` is 1 for activations and 0 for weights, whose pairs cannot saturate anything."""
    run, larger = builder.load(at(builder, source, 0, RUN), align=4), larger_of(builder)
    factor = spread(builder, builder.sitofp(pair_weight, FLOAT), PAIRS_GROUP)
    pairs = call(builder, f"llvm.fmuladd.v{PAIRS_GROUP}f32", RUN, _swap(builder, run, 1), factor, run)
    peaks = fold(builder, larger(_absolute(builder, run), _absolute(builder, pairs)), larger, 4)
    squares = fold(builder, builder.fmul(run, run), builder.fadd, 4)
    lengths = call(builder, "llvm.sqrt.v4f32", squares.type, builder.fadd(squares, _swap(builder, squares, 1)))
    scales = larger(
        builder.fmul(peaks, peaks.type([1 / _LARGEST_PAIR] * 4)),
        builder.fmul(lengths, peaks.type([1 / _LARGEST_LENGTH] * 4)),
    )
    scale = _whole_bfloat16(builder, builder.extract_element(fold(builder, scales, larger, 1), INT32(0)))
    sums = fold(builder, _round(builder, run, scale, destination), builder.add, 4)
    sums = shuffle(builder, builder.add(sums, _swap(builder, sums, 1)), [0, 2])
    offsets = builder.trunc(builder.mul(sums, sums.type([-128] * 2)), ir.VectorType(ir.IntType(16), 2))
    builder.store(builder.bitcast(offsets, INT32), at(builder, destination, 0, INT32))
    builder.store(scale, at(builder, destination, 4, FLOAT))


def emit_shorts(builder: Any, source: Any, destination: Any, count: Any) -> None:
    """Round `count` floats, in whole runs, to: float32 scale | int16 values. Their product with int8 fits an int32."""

    def larger(left: Any, right: Any) -> Any:
        return builder.select(builder.icmp_signed(">", left, right), left, right)

    def run(index: Any) -> Any:
        return builder.load(at(builder, source, builder.mul(index, INT64(4 * RUN.count)), RUN), align=4)

    # Magnitudes are compared by their bits, among which NaN is the largest, so that it reaches the scale.
    runs, peaks = builder.udiv(count, INT64(RUN.count)), cgutils.alloca_once_value(builder, RUN_WORDS([0] * RUN.count))
    with cgutils.for_range(builder, runs) as loop:
        bits = builder.bitcast(_absolute(builder, run(loop.index)), RUN_WORDS)
        builder.store(larger(bits, builder.load(peaks)), peaks)
    peak = builder.bitcast(builder.extract_element(fold(builder, builder.load(peaks), larger, 1), INT32(0)), FLOAT)
    # 1 / the largest integer, which is 32,767 up to a `count` of 512.
    unit = builder.fmul(builder.sitofp(larger(count, INT64(512)), FLOAT), FLOAT(1 / (512 * (2**15 - 1))))
    scale = call(builder, "llvm.fmuladd.f32", FLOAT, peak, unit, FLOAT(1e-30))
    builder.store(scale, at(builder, destination, 0, FLOAT))
    with cgutils.for_range(builder, runs) as loop:
        kind, offset = ir.VectorType(ir.IntType(16), RUN.count), builder.mul(loop.index, INT64(2 * RUN.count))
        shorts = builder.trunc(_divide(builder, run(loop.index), scale), kind)
        builder.store(shorts, at(builder, destination, builder.add(offset, INT64(4)), kind), align=4)


_rotate_at = on_integers(_rotate)
_quantise_group_at, _quantise_pairs_at = on_integers(_quantise_group), on_integers(_quantise_pairs)


@kernel(allocates=False, inline=True)
def rotate_blocks(row: Floats) -> None:
    """Multiply each whole block by the Hadamard matrix, which is its own inverse."""
    for block in range(len(row) // HADAMARD_SIZE):
        _rotate_at(np.int64(row.ctypes.data) + 4 * HADAMARD_SIZE * block)


@kernel(allocates=False, inline=True)
def quantise(row: Floats, group: int, activations: bool, out: Floats) -> None:
    """Fill `out` with the stored groups of `row`, which is whole blocks and groups long, and is left rotated."""
    source, destination = np.int64(row.ctypes.data), np.int64(out.ctypes.data)
    rotate_blocks(row)
    for index in range(len(row) // group):
        values, stored = source + 4 * group * index, destination + (HEADER_BYTES + group) * index
        if group == PAIRS_GROUP:
            _quantise_pairs_at(values, stored, activations)
        else:
            _quantise_group_at(values, stored, group)
