"""Vector building blocks of the CPU kernels, written as LLVM IR where numba would not vectorise them.

numba's cache notices edits to a kernel's own file only. After editing code that another file's kernels call, delete
the `__pycache__` folders.
"""

import math
from collections.abc import Callable, Iterable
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


def kernel() -> Callable[[Callable[..., Any]], Any]:
    """Compile with numba, once for each machine. Sums may be reordered; infinities and NaN keep their meaning."""
    return numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})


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


@intrinsic
def exp(typing_context: Any, value: Any) -> Any:
    """float32 exp that LLVM can vectorise, good to about 2e-7. It gives 0 below -87 and saturates above 88."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def multiply_add(*operands: Any) -> Any:
            return call(builder, "llvm.fmuladd.f32", FLOAT, *operands)

        tiny = builder.fcmp_ordered("<", args[0], FLOAT(-87.0))
        x = builder.select(builder.fcmp_ordered(">", args[0], FLOAT(88.0)), FLOAT(88.0), args[0])
        x = builder.select(tiny, FLOAT(0.0), x)
        # exp(x) = 2^n exp(r), with ln 2 in two parts so that r is exact, and a Taylor series for exp(r).
        n = call(builder, "llvm.rint.f32", FLOAT, builder.fmul(x, FLOAT(1 / math.log(2))))
        r = multiply_add(n, FLOAT(-0.693359375), x)
        r = multiply_add(n, FLOAT(0.693359375 - math.log(2)), r)
        series = FLOAT(1 / math.factorial(7))
        for power in range(6, -1, -1):
            series = multiply_add(series, r, FLOAT(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.fptosi(n, INT32), INT32(127)), INT32(23))
        return builder.select(tiny, FLOAT(0.0), builder.fmul(series, builder.bitcast(exponent, FLOAT)))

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
        whole = builder.and_(array.nitems, INT64(-LANES))
        lanes = cgutils.alloca_once_value(builder, FLOATS([-math.inf] * LANES))
        with cgutils.for_range_slice(builder, INT64(0), whole, INT64(LANES)) as (index, _):
            raise_to(
                lanes, builder.load(builder.bitcast(builder.gep(array.data, [index]), FLOATS.as_pointer()), align=4)
            )
        best = cgutils.alloca_once_value(builder, FLOAT(-math.inf))
        for lane in range(LANES):
            raise_to(best, builder.extract_element(builder.load(lanes), INT32(lane)))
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
