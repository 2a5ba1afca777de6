"""Vector building blocks of the CPU kernels, written as LLVM IR where numba would not vectorise them."""

import math
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic
from numpy.typing import NDArray

from draftline.models.kernels.cpu.processor import LANES

intrinsic: Any = _intrinsic  # callers leave out the typing context, which numba's annotations do not know

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
RUN, RUN_WORDS = ir.VectorType(FLOAT, 32), ir.VectorType(INT32, 32)
"""Vectors that are as long on every processor."""
ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in a float's low bits."""

_SOURCES_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def kernel(allocates: bool = True, inline: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compile with numba, once for each machine. Arithmetic is done as written, so long sums should use `sums`.

    numba optimises a kernel again inside each caller, and which copy runs depends on whether the process compiled it or
    loaded it from the cache. If the compiler could reorder or fuse arithmetic, those copies would give different bits.

    A kernel that `allocates` updates an atomic reference count for each slice that it takes or is given, which can
    cost more than a short row's arithmetic. So loops over rows belong in kernels that do not. Passing the arrays can
    too, which `inline` avoids.
    """

    def compiled(function: Callable[..., Any]) -> Any:
        # numba's cache notices edits to a kernel's own file only, yet holds its callees too. It goes by this name.
        function.__qualname__ += f"_{_SOURCES_CHECKSUM:08x}"
        options: dict[str, Any] = {"forceinline": inline, "_nrt": allocates}
        return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)

    return compiled


@kernel()
def aligned_empty(rows: int, columns: int) -> Floats:
    """Scratch memory that begins on a cache line."""
    memory = np.empty(rows * columns + 16, np.float32)
    skipped = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[skipped : skipped + rows * columns].reshape(rows, columns)


def on_integers(emit: Callable[..., Any]) -> Any:
    """An intrinsic that takes integers or addresses, from a function that emits its IR."""

    @intrinsic
    def function(typing_context: Any, *given: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> None:
            values = zip(cgutils.unpack_tuple(builder, packed[0]), given, strict=True)
            emit(builder, *(context.cast(builder, value, kind, types.int64) for value, kind in values))

        return types.void(types.StarArgTuple.from_types(given)), codegen

    return function


def at(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    """A pointer to a `kind`, `offset` bytes past an integer address."""
    base = builder.inttoptr(address, ir.IntType(8).as_pointer())
    return builder.bitcast(builder.gep(base, [INT64(offset) if isinstance(offset, int) else offset]), kind.as_pointer())


def call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def shuffle(builder: Any, vector: Any, lanes: Iterable[int]) -> Any:
    mask = list(lanes)
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, len(mask))(mask))


def spread(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT32(0))
    return shuffle(builder, first, [0] * lanes)


def fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any], lanes: int) -> Any:
    """Combine a vector's halves until it has `lanes`."""
    while (count := vector.type.count) > lanes:
        vector = combine(
            shuffle(builder, vector, range(count // 2)), shuffle(builder, vector, range(count // 2, count))
        )
    return vector


def larger_of(builder: Any) -> Callable[[Any, Any], Any]:
    """Emits the larger of two floats or vectors, and the second if either is NaN."""
    return lambda left, right: builder.select(builder.fcmp_ordered(">", left, right), left, right)


def emit_exp(builder: Any, x: Any) -> Any:
    """`exp` of a float or of a `RUN`."""
    is_run = x.type == RUN
    kind, integers, suffix = (RUN, RUN_WORDS, f"v{RUN.count}f32") if is_run else (FLOAT, INT32, "f32")

    def constant(value: float, kind: Any = kind) -> Any:
        return kind([value] * RUN.count if is_run else value)

    def fused(*operands: Any) -> Any:
        return call(builder, f"llvm.fmuladd.{suffix}", kind, *operands)

    tiny = builder.fcmp_ordered("<", x, constant(-87.0))
    x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    x = builder.select(tiny, constant(0.0), x)
    # exp(x) = 2^n exp(r), with ln 2 in two parts so that r is exact, and a Taylor series for exp(r).
    shifted = fused(x, constant(1 / math.log(2)), constant(ROUNDER + 127))  # its low bits are 2^n's exponent
    n = builder.fsub(shifted, constant(ROUNDER + 127))
    r = fused(n, constant(0.693359375 - math.log(2)), fused(n, constant(-0.693359375), x))
    series = constant(1 / math.factorial(7))
    for power in range(6, -1, -1):
        series = fused(series, r, constant(1 / math.factorial(power)))
    exponent = builder.shl(builder.bitcast(shifted, integers), constant(23, integers))
    return builder.select(tiny, constant(0.0), builder.fmul(series, builder.bitcast(exponent, kind)))


@intrinsic
def exp(typing_context: Any, value: Any) -> Any:
    """float32 exp that LLVM can vectorise, good to about 2e-7. It gives 0 below -87 and saturates above 88."""
    return types.float32(types.float32), lambda context, builder, signature, args: emit_exp(builder, args[0])


@intrinsic
def multiply_add(typing_context: Any, left: Any, right: Any, added: Any) -> Any:
    """left * right + added in float32, as one instruction where there is one."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, "llvm.fmuladd.f32", FLOAT, *args)

    return types.float32(types.float32, types.float32, types.float32), codegen


@intrinsic
def maximum(typing_context: Any, values: Any) -> Any:
    """The largest of a contiguous float32 array, NaN aside. numba's own `max` is not vectorised."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def raise_to(best: Any, value: Any) -> None:
            builder.store(larger_of(builder)(value, builder.load(best)), best)

        array = context.make_array(signature.args[0])(context, builder, args[0])
        whole = builder.and_(array.nitems, INT64(-RUN.count))
        lanes = cgutils.alloca_once_value(builder, RUN([-math.inf] * RUN.count))
        with cgutils.for_range_slice(builder, INT64(0), whole, INT64(RUN.count)) as (index, _):
            raise_to(lanes, builder.load(builder.bitcast(builder.gep(array.data, [index]), RUN.as_pointer()), align=4))
        folded = fold(builder, builder.load(lanes), larger_of(builder), 1)
        best = cgutils.alloca_once_value(builder, builder.extract_element(folded, INT32(0)))
        with cgutils.for_range_slice(builder, whole, array.nitems, INT64(1)) as (index, _):
            raise_to(best, builder.load(builder.gep(array.data, [index])))
        return builder.load(best)

    contiguous = values.dtype == types.float32 and values.layout == "C"
    return (types.float32(values), codegen) if contiguous else None


@intrinsic
def claim(typing_context: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]`, an int64, and give what it held."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, args[0])
        return builder.atomic_rmw("add", array.data, INT64(1), "monotonic")

    return types.int64(counter), codegen
