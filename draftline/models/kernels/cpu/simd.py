"""The vector code under the CPU kernels, written as LLVM IR because numba cannot keep a tile in registers.

numba's cache notices edits to a kernel's own file only: after editing this one, delete the `__pycache__` folders.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic

# With OpenMP the kernels share PyTorch's worker threads instead of competing with them.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]

intrinsic: Any = _intrinsic  # callers leave out the typing context, which numba's annotations do not know

_FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()  # type: ignore[attr-defined]
# A tile is TILE_ROWS x PANEL sums, which with their operands fill the vector registers.
LANES, TILE_ROWS = (16, 12) if "+avx512f" in _FEATURES else (8, 6)
PANEL = 2 * LANES

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_FLOATS, _WORDS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT32, LANES)
_BYTES = ir.IntType(8).as_pointer()


def kernel(*, parallel: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compile with numba, once for each machine. Sums may be reordered; infinities and NaN keep their meaning."""
    return numba.njit(
        cache=True, nogil=True, parallel=parallel, error_model="numpy", fastmath={"reassoc", "contract", "nsz"}
    )


def _at(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(builder.inttoptr(address, _BYTES), [offset]), kind.as_pointer())


def _load_float32(builder: Any, address: Any, offset: Any) -> list[Any]:
    halves = (offset, builder.add(offset, _INT64(4 * LANES)))
    return [builder.load(_at(builder, address, half, _FLOATS), align=4) for half in halves]


def _load_bfloat16(builder: Any, address: Any, offset: Any) -> list[Any]:
    # Word j holds columns j (low half) and LANES + j (high half). A bfloat16 is the top of a float32.
    words = builder.load(_at(builder, address, offset, _WORDS), align=4)
    halves = builder.shl(words, _WORDS([16] * LANES)), builder.and_(words, _WORDS([-65536] * LANES))
    return [builder.bitcast(half, _FLOATS) for half in halves]


def _emit_tile(builder: Any, rows: int, load_panel: Callable[..., list[Any]], args: list[Any]) -> None:
    a, a_stride, b, b_stride, depth, c, c_stride, accumulate, ahead, ahead_stride = args
    multiply_add = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_FLOATS, [_FLOATS] * 3), f"llvm.fmuladd.v{LANES}f32"
    )
    prefetch = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32]), "llvm.prefetch.p0"
    )
    sums = [[cgutils.alloca_once_value(builder, _FLOATS([0.0] * LANES)) for _ in range(2)] for _ in range(rows)]
    a_rows = [builder.add(a, builder.mul(a_stride, _INT64(row))) for row in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        upcoming = _at(builder, ahead, builder.mul(loop.index, ahead_stride), ir.IntType(8))
        builder.call(prefetch, [upcoming, _INT32(0), _INT32(2), _INT32(1)])  # read, into L2, data
        panel = load_panel(builder, b, builder.mul(loop.index, b_stride))
        for a_row, row_sums in zip(a_rows, sums, strict=True):
            scalar = builder.load(_at(builder, a_row, builder.mul(loop.index, _INT64(4)), _FLOAT))
            first_lane = builder.insert_element(_FLOATS(ir.Undefined), scalar, _INT32(0))
            spread = builder.shuffle_vector(first_lane, first_lane, _WORDS([0] * LANES))
            for half, total in zip(panel, row_sums, strict=True):
                builder.store(builder.call(multiply_add, [spread, half, builder.load(total)]), total)
    places = [
        (total, _at(builder, c, builder.add(builder.mul(c_stride, _INT64(row)), _INT64(4 * LANES * half)), _FLOATS))
        for row, row_sums in enumerate(sums)
        for half, total in enumerate(row_sums)
    ]
    with builder.if_then(builder.icmp_signed("!=", accumulate, _INT64(0))):
        for total, place in places:
            builder.store(builder.fadd(builder.load(total), builder.load(place, align=4)), total)
    for total, place in places:
        builder.store(builder.load(total), place, align=4)


def _tile_intrinsic(name: str, load_panel: Callable[..., list[Any]]) -> Any:
    @intrinsic
    def tile(typing_context: Any, *given: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> None:
            values = cgutils.unpack_tuple(builder, packed[0])
            args = [context.cast(builder, value, kind, types.int64) for value, kind in zip(values, given, strict=True)]
            function = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(ir.VoidType(), [_INT64] * 11), name
            )
            if function.is_declaration:
                _define_tile(function, load_panel)
            builder.call(function, args)

        return types.void(types.StarArgTuple.from_types(given)), codegen

    return tile


def _define_tile(function: Any, load_panel: Callable[..., list[Any]]) -> None:
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")  # so that it has every register to itself
    builder = ir.IRBuilder(function.append_basic_block())
    done = function.append_basic_block()
    switch = builder.switch(function.args[0], done)
    for rows in range(1, TILE_ROWS + 1):
        case = function.append_basic_block()
        switch.add_case(_INT64(rows), case)
        builder.position_at_end(case)
        _emit_tile(builder, rows, load_panel, list(function.args[1:]))
        builder.branch(done)
    builder.position_at_end(done)
    builder.ret_void()


# tile(rows, a, a_stride, b, b_stride, depth, c, c_stride, accumulate, ahead, ahead_stride) sets, or adds to,
# c [rows, PANEL] the product of a [rows, depth] and b [depth, PANEL], and prefetches `depth` times from `ahead`.
# Matrices are addresses and strides are in bytes. Each sum runs in order of depth whatever `rows` is, which is
# why a row's result does not depend on its batch.
tile_float32 = _tile_intrinsic("draftline_tile_float32", _load_float32)
tile_bfloat16 = _tile_intrinsic("draftline_tile_bfloat16", _load_bfloat16)


@intrinsic
def exp(typing_context: Any, value: Any) -> Any:
    """float32 exp that LLVM can vectorise, good to about 2e-7. It gives 0 below -87 and saturates above 88."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def call(name: str, *operands: Any) -> Any:
            kind = ir.FunctionType(_FLOAT, [_FLOAT] * len(operands))
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.f32"), operands)

        tiny = builder.fcmp_ordered("<", args[0], _FLOAT(-87.0))
        x = builder.select(builder.fcmp_ordered(">", args[0], _FLOAT(88.0)), _FLOAT(88.0), args[0])
        x = builder.select(tiny, _FLOAT(0.0), x)
        # exp(x) = 2^n exp(r), with ln 2 in two parts so that r is exact, and a Taylor series for exp(r).
        n = call("rint", builder.fmul(x, _FLOAT(1 / math.log(2))))
        r = call("fmuladd", n, _FLOAT(-0.693359375), x)
        r = call("fmuladd", n, _FLOAT(0.693359375 - math.log(2)), r)
        series = _FLOAT(1 / math.factorial(7))
        for power in range(6, -1, -1):
            series = call("fmuladd", series, r, _FLOAT(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.fptosi(n, _INT32), _INT32(127)), _INT32(23))
        return builder.select(tiny, _FLOAT(0.0), builder.fmul(series, builder.bitcast(exponent, _FLOAT)))

    return types.float32(types.float32), codegen


@intrinsic
def maximum(typing_context: Any, values: Any) -> Any:
    """The largest of a contiguous float32 array, NaN aside. numba's own `max` is not vectorised."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def raise_to(best: Any, value: Any) -> None:
            builder.store(
                builder.select(builder.fcmp_ordered(">", value, builder.load(best)), value, builder.load(best)), best
            )

        array = context.make_array(signature.args[0])(context, builder, args[0])
        whole = builder.and_(array.nitems, _INT64(-LANES))
        lanes = cgutils.alloca_once_value(builder, _FLOATS([-math.inf] * LANES))
        with cgutils.for_range_slice(builder, _INT64(0), whole, _INT64(LANES)) as (index, _):
            raise_to(
                lanes, builder.load(builder.bitcast(builder.gep(array.data, [index]), _FLOATS.as_pointer()), align=4)
            )
        best = cgutils.alloca_once_value(builder, _FLOAT(-math.inf))
        for lane in range(LANES):
            raise_to(best, builder.extract_element(builder.load(lanes), _INT32(lane)))
        with cgutils.for_range_slice(builder, whole, array.nitems, _INT64(1)) as (index, _):
            raise_to(best, builder.load(builder.gep(array.data, [index])))
        return builder.load(best)

    contiguous = values.dtype == types.float32 and values.layout == "C"
    return (types.float32(values), codegen) if contiguous else None


@intrinsic
def claim(typing_context: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]`, an int64, and give what it held."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, args[0])
        return builder.atomic_rmw("add", array.data, _INT64(1), "monotonic")

    return types.int64(counter), codegen
