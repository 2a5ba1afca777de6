"""The innermost loops of every product, in LLVM IR because numba cannot keep a tile in registers.

tile(rows, a, a_stride, b, b_stride, depth, c, c_stride, accumulate, ahead, ahead_stride) sets, or adds to,
c [rows, PANEL] the product of `rows` staged inputs at `a` and the panel at `b`. It takes `depth` steps of `b_stride`
bytes through the panel, and at each it prefetches from `ahead`, which advances by `ahead_stride`. Matrices are
addresses and strides are in bytes. Each sum runs in order of depth whatever `rows` is, which is why a row's result
does not depend on its batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba.core import cgutils

from draftline.models.kernels.cpu.processor import BFLOAT16_DOT, BYTE_PAIRS, LANES, TILE_ROWS, VNNI
from draftline.models.kernels.cpu.quantise import HEADER_BYTES
from draftline.models.kernels.cpu.simd import FLOAT, FLOATS, INT32, INT64, WORDS, at, call, on_integers, shuffle, spread

binding.initialize_native_asmparser()

_VECTOR = 4 * LANES  # bytes
_ENCODING = "" if LANES == 16 else "{vex} "  # of the VNNI instructions
_UNROLLED = 8  # words of four int8 inputs
_BYTES, _SHORTS = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)


class _Step(NamedTuple):
    """One step through a panel."""

    index: Any
    a_rows: list[Any]
    b: Any
    b_stride: Any
    ahead: Any
    ahead_stride: Any
    sums: list[list[Any]]  # [rows, 2] variables, each a vector of floats


def _load(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    return builder.load(at(builder, address, offset, kind), align=4)


def _multiply_add(builder: Any, *operands: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *operands)


def prefetch(builder: Any, address: Any, write: bool = False) -> None:
    """Into L2 to read, or into L1 to write."""
    where = at(builder, address, 0, ir.IntType(8))
    call(builder, "llvm.prefetch.p0", ir.VoidType(), where, INT32(int(write)), INT32(2 + write), INT32(1))


def _prefetch_bytes(builder: Any, address: Any, count: Any) -> None:
    """Into L2, and at least one line. The more tiles share a panel, the fewer lines each has to fetch."""
    if not BYTE_PAIRS:
        with cgutils.for_range_slice(builder, INT64(0), count, INT64(64)) as (offset, _):
            prefetch(builder, builder.add(address, offset))
        return
    # As assembly, because LLVM would unroll the loop, which then takes longer to enter than to run.
    loop = "1: prefetcht1 ($0); add $$64, $0; cmp $2, $0; jb 1b"
    kind, operands = ir.FunctionType(INT64, [INT64, INT64]), [address, builder.add(address, count)]
    builder.asm(kind, loop, "=&r,0,r,~{flags}", operands, side_effect=True)


def _halves(builder: Any, words: Any) -> list[Any]:
    """The low and the high bfloat16 of each word, as floats. A bfloat16 is the top of a float32."""
    halves = builder.shl(words, WORDS([16] * LANES)), builder.and_(words, WORDS([-65536] * LANES))
    return [builder.bitcast(half, FLOATS) for half in halves]


def _accumulate(builder: Any, variables: list[list[Any]], inputs: list[Any], panel: list[Any], add: Any) -> None:
    """variable = add(variable, weights, input), for each row's input (a pointer) and both halves of a panel."""
    for pointer, row in zip(inputs, variables, strict=True):
        value = spread(builder, builder.load(pointer))
        for weights, variable in zip(panel, row, strict=True):
            builder.store(add(builder, builder.load(variable), weights, value), variable)


def _float_step(builder: Any, step: _Step, widen: bool) -> None:
    """One float32 input. With `widen`, word j of the panel holds columns j and LANES + j as bfloat16."""
    prefetch(builder, step.ahead)
    if widen:
        panel = _halves(builder, _load(builder, step.b, 0, WORDS))
    else:
        panel = [_load(builder, step.b, half * _VECTOR, FLOATS) for half in range(2)]
    inputs = [at(builder, row, builder.mul(step.index, INT64(4)), FLOAT) for row in step.a_rows]
    _accumulate(builder, step.sums, inputs, panel, lambda _, total, w, x: _multiply_add(builder, x, w, total))


def _bfloat16_step(builder: Any, step: _Step) -> None:
    """Two bfloat16 inputs. A word of the panel holds one column's two weights."""
    for line in range(max(2 * _VECTOR // 64, 1)):
        prefetch(builder, builder.add(step.ahead, builder.lshr(builder.mul(step.ahead_stride, INT64(line)), INT64(1))))
    panel = [_load(builder, step.b, half * _VECTOR, WORDS) for half in range(2)]
    inputs = [at(builder, row, builder.mul(step.index, INT64(4)), INT32) for row in step.a_rows]
    _accumulate(builder, step.sums, inputs, panel, _dot_bfloat16)


def _dot_bfloat16(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    if BFLOAT16_DOT:
        # llvmlite cannot spell bfloat, so this is the instruction's older signature, which LLVM upgrades.
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, weights, inputs)
    for weight, value in zip(_halves(builder, weights), _halves(builder, inputs), strict=True):
        total = _multiply_add(builder, weight, value, total)
    return total


def _int8_step(builder: Any, step: _Step, pairs: bool) -> None:
    """One group of inputs, laid out as in `quantise`. The panel has their scales, then for every four inputs
    two vectors, in which a word holds one column's four weights, each plus 128.
    """
    # The 16-bit sums of `pairs` have room for one block only.
    blocks = INT64(1) if pairs else builder.udiv(step.b_stride, INT64(2 * _VECTOR * _UNROLLED))
    start = builder.mul(step.index, builder.add(builder.mul(blocks, INT64(4 * _UNROLLED)), INT64(HEADER_BYTES)))
    groups = [builder.add(row, start) for row in step.a_rows]
    offsets = [spread(builder, _load(builder, group, 0, INT32)) for group in groups]
    integers = [[cgutils.alloca_once_value(builder, offset) for _ in range(2)] for offset in offsets]
    hop = builder.udiv(step.ahead_stride, blocks)
    with cgutils.for_range(builder, blocks) as block:
        _prefetch_bytes(builder, builder.add(step.ahead, builder.mul(block.index, hop)), hop)
        b = builder.add(step.b, builder.mul(block.index, INT64(2 * _VECTOR * _UNROLLED)))
        a_rows = [builder.add(group, builder.mul(block.index, INT64(4 * _UNROLLED))) for group in groups]
        for word in range(_UNROLLED):
            panel = [_load(builder, b, (1 + 2 * word + half) * _VECTOR, WORDS) for half in range(2)]
            inputs = [at(builder, row, HEADER_BYTES + 4 * word, INT32) for row in a_rows]
            _accumulate(builder, integers, inputs, panel, _dot_pairs if pairs else _dot_int8)
    weight_scales = _halves(builder, _load(builder, step.b, 0, WORDS))
    for group, row_integers, row_sums in zip(groups, integers, step.sums, strict=True):
        scale = spread(builder, _load(builder, group, 4, FLOAT))
        for weight_scale, variable, total in zip(weight_scales, row_integers, row_sums, strict=True):
            exact = _join_pairs(builder, builder.load(variable)) if pairs else builder.load(variable)
            scaled = builder.fmul(builder.sitofp(exact, FLOATS), scale)
            builder.store(_multiply_add(builder, scaled, weight_scale, builder.load(total)), total)


def _dot_shorts(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    kind = ir.FunctionType(WORDS, [WORDS] * 3)
    if VNNI:  # as assembly, for the reason in `_dot_int8`
        operands = [total, builder.bitcast(weights, WORDS), inputs]
        return builder.asm(kind, f"{_ENCODING}vpdpwssd $3, $2, $0", "=v,0,v,v,~{memory}", operands, side_effect=True)
    products = _short_products(builder, weights, builder.bitcast(inputs, _SHORTS))
    if not BYTE_PAIRS:
        return builder.add(total, products)
    # As assembly, for the reason in `_dot_pairs`.
    kind = ir.FunctionType(WORDS, [WORDS] * 2)
    return builder.asm(kind, "vpaddd $2, $1, $0", "=v,0,v,~{memory}", [total, products], side_effect=True)


def _byte_products(builder: Any, weights: Any, inputs: Any, summed: int) -> Any:
    """Unsigned bytes times signed bytes, added up in runs of `summed`, in plain vector code."""
    wide = ir.VectorType(INT32, 4 * LANES)
    products = builder.mul(
        builder.zext(builder.bitcast(weights, _BYTES), wide), builder.sext(builder.bitcast(inputs, _BYTES), wide)
    )
    while products.type.count > 4 * LANES // summed:
        products = builder.add(*(shuffle(builder, products, range(first, products.type.count, 2)) for first in (0, 1)))
    return products


def _dot_int8(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    if VNNI:
        # As assembly that no load may cross, because LLVM would start the loads early and run out of registers.
        kind, operands = ir.FunctionType(WORDS, [WORDS] * 3), [total, weights, inputs]
        return builder.asm(kind, f"{_ENCODING}vpdpbusd $3, $2, $0", "=v,0,v,v,~{memory}", operands, side_effect=True)
    return builder.add(total, _byte_products(builder, weights, inputs, 4))


def _dot_pairs(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    """Adds in 16 bits, which takes half the multiplications of widening every time. `quantise` keeps it exact."""
    if not BYTE_PAIRS:
        products = builder.trunc(_byte_products(builder, weights, inputs, 2), _SHORTS)
        return builder.bitcast(builder.add(builder.bitcast(total, _SHORTS), products), WORDS)
    name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    products = call(builder, name, _SHORTS, builder.bitcast(weights, _BYTES), builder.bitcast(inputs, _BYTES))
    # As assembly, because LLVM would regroup these additions into trees that no longer fit the registers.
    kind = ir.FunctionType(WORDS, [WORDS, _SHORTS])
    return builder.asm(kind, "vpaddw $2, $1, $0", "=v,0,v", [total, products], side_effect=True)


def _join_pairs(builder: Any, words: Any) -> Any:
    """The sum of each word's two signed halves."""
    return _short_products(builder, builder.bitcast(words, _SHORTS), _SHORTS([1] * 2 * LANES))


def _short_products(builder: Any, left: Any, right: Any) -> Any:
    """Products of signed 16-bit integers, with neighbours added up."""
    if BYTE_PAIRS:
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return call(builder, name, WORDS, left, right)
    wide = ir.VectorType(INT32, 2 * LANES)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    return builder.add(*(shuffle(builder, products, range(first, 2 * LANES, 2)) for first in (0, 1)))


def _emit_tile(emit_step: Callable[[Any, _Step], None], builder: Any, rows: int, args: list[Any]) -> None:
    a, a_stride, b, b_stride, depth, c, c_stride, accumulate, ahead, ahead_stride = args
    sums = [[cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for _ in range(2)] for _ in range(rows)]
    a_rows = [builder.add(a, builder.mul(a_stride, INT64(row))) for row in range(rows)]
    places = [
        (total, at(builder, c, builder.add(builder.mul(c_stride, INT64(row)), INT64(_VECTOR * half)), FLOATS))
        for row, row_sums in enumerate(sums)
        for half, total in enumerate(row_sums)
    ]
    for _, place in places:  # a store that missed the cache would hold up the next tile's
        prefetch(builder, builder.ptrtoint(place, INT64), write=True)
    with cgutils.for_range(builder, depth) as loop:
        own = builder.add(b, builder.mul(loop.index, b_stride))
        upcoming = builder.add(ahead, builder.mul(loop.index, ahead_stride))
        emit_step(builder, _Step(loop.index, a_rows, own, b_stride, upcoming, ahead_stride, sums))
    with builder.if_then(builder.icmp_signed("!=", accumulate, INT64(0))):
        for total, place in places:
            builder.store(builder.fadd(builder.load(total), builder.load(place, align=4)), total)
    for total, place in places:
        builder.store(builder.load(total), place, align=4)


def _emit_shorts_tile(builder: Any, rows: int, args: list[Any]) -> None:
    """Rows from `emit_shorts` by int8. Each of `depth` steps takes two inputs, and each column's two weights.

    In place of `accumulate` it takes the address of the columns' scales, and then sets `c`. Given 0, it adds to `c`.
    """
    a, a_stride, b, b_stride, depth, c, c_stride, scales, ahead, ahead_stride = args
    sums = [[cgutils.alloca_once_value(builder, WORDS([0] * LANES)) for _ in range(2)] for _ in range(rows)]
    a_rows = [builder.add(a, builder.mul(a_stride, INT64(row))) for row in range(rows)]
    kind, unrolled = ir.VectorType(ir.IntType(8), 2 * LANES), 4
    with cgutils.for_range_slice(builder, INT64(0), depth, INT64(unrolled)) as (first, _):
        for step in (builder.add(first, INT64(offset)) for offset in range(unrolled)):
            prefetch(builder, builder.add(ahead, builder.mul(step, ahead_stride)))
            own, word = builder.add(b, builder.mul(step, b_stride)), builder.add(builder.shl(step, INT64(2)), INT64(4))
            panel = [builder.sext(_load(builder, own, half * _VECTOR // 2, kind), _SHORTS) for half in range(2)]
            _accumulate(builder, sums, [at(builder, row, word, INT32) for row in a_rows], panel, _dot_shorts)

    def finish(adds: bool) -> None:
        columns = [] if adds else [_load(builder, scales, half * _VECTOR, FLOATS) for half in range(2)]
        for row, (address, row_sums) in enumerate(zip(a_rows, sums, strict=True)):
            scale = spread(builder, _load(builder, address, 0, FLOAT))
            for half, total in enumerate(row_sums):
                place = at(builder, builder.add(c, builder.mul(c_stride, INT64(row))), half * _VECTOR, FLOATS)
                exact = builder.sitofp(builder.load(total), FLOATS)
                if adds:
                    result = _multiply_add(builder, exact, scale, builder.load(place, align=4))
                else:
                    result = builder.fmul(builder.fmul(exact, scale), columns[half])
                builder.store(result, place, align=4)

    with builder.if_else(builder.icmp_signed("==", scales, INT64(0))) as (adding, setting):
        with adding:
            finish(adds=True)
        with setting:
            finish(adds=False)


def define_tile(module: Any, name: str) -> Any:
    """The tile of that name, as a function of `module`."""
    kind = ir.FunctionType(ir.VoidType(), [INT64] * 11)
    function = cgutils.get_or_insert_function(module, kind, f"draftline_tile_{name}")
    if not function.is_declaration:
        return function
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")  # so that it has every register to itself
    builder = ir.IRBuilder(function.append_basic_block())
    done = function.append_basic_block()
    switch = builder.switch(function.args[0], done)
    for rows in range(1, TILE_ROWS + 1):
        case = function.append_basic_block()
        switch.add_case(INT64(rows), case)
        builder.position_at_end(case)
        TILES[name](builder, rows, list(function.args[1:]))
        builder.branch(done)
    builder.position_at_end(done)
    builder.ret_void()
    return function


def _tile(name: str) -> Any:
    return on_integers(lambda builder, *args: builder.call(define_tile(builder.module, name), args))


TILES: dict[str, Callable[[Any, int, list[Any]], None]] = {
    "float32": partial(_emit_tile, partial(_float_step, widen=False)),
    "widened": partial(_emit_tile, partial(_float_step, widen=True)),
    "bfloat16": partial(_emit_tile, _bfloat16_step),
    "int8": partial(_emit_tile, partial(_int8_step, pairs=False)),
    "int8_pairs": partial(_emit_tile, partial(_int8_step, pairs=True)),
    "shorts": _emit_shorts_tile,
}
tile_float32, tile_widened, tile_bfloat16, tile_int8, tile_int8_pairs, tile_shorts = map(_tile, TILES)
