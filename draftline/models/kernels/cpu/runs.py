"""Loops over contiguous float32 arrays that take 32 values at a time, and mask what is left at the end.

numba's own loops leave short arrays, and the ends of long ones, to scalar code.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from draftline.models.kernels.cpu.simd import INT32, INT64, RUN, RUN_WORDS, call, fold, intrinsic, spread

ZEROS = RUN([0.0] * RUN.count)


class Run:
    """The values of an array from `index` on. Those outside `mask` are past its end, and are not touched."""

    def __init__(self, builder: Any, index: Any, mask: Any) -> None:
        self._builder, self._index, self._mask = builder, index, mask

    def load(self, array: Any) -> Any:
        name = f"llvm.masked.load.v{RUN.count}f32.p0"
        return call(self._builder, name, RUN, self._pointer(array), INT32(4), self._mask, ZEROS)

    def store(self, array: Any, values: Any) -> None:
        name = f"llvm.masked.store.v{RUN.count}f32.p0"
        call(self._builder, name, ir.VoidType(), values, self._pointer(array), INT32(4), self._mask)

    def _pointer(self, array: Any) -> Any:
        return self._builder.bitcast(self._builder.gep(array.data, [self._index]), RUN.as_pointer())


def over_runs(emit: Callable[..., Any]) -> Any:
    """An intrinsic from `emit(builder, run, *arguments)`, for each run in the length of its first argument.

    `emit` is given each array as it is, and each number as a run of float32. It may give terms, which the intrinsic
    adds up: value i goes to partial sum i mod 32, and the partial sums are then folded in halves.
    """

    def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        arguments = [
            context.make_array(kind)(context, builder, value)
            if isinstance(kind, types.Array)
            else spread(builder, context.cast(builder, value, kind, types.float32), RUN.count)
            for value, kind in zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], strict=True)
        ]
        sums, length = cgutils.alloca_once_value(builder, ZEROS), arguments[0].nitems

        def visit(index: Any, mask: Any) -> None:
            if (terms := emit(builder, Run(builder, index, mask), *arguments)) is not None:
                builder.store(builder.fadd(builder.load(sums), builder.select(mask, terms, ZEROS)), sums)

        whole = builder.and_(length, INT64(-RUN.count))
        with cgutils.for_range_slice(builder, INT64(0), whole, INT64(RUN.count)) as (index, _):
            visit(index, ir.VectorType(ir.IntType(1), RUN.count)([1] * RUN.count))
        with builder.if_then(builder.icmp_signed("<", whole, length)):
            left = spread(builder, builder.trunc(builder.sub(length, whole), INT32), RUN.count)
            visit(whole, builder.icmp_signed("<", RUN_WORDS(list(range(RUN.count))), left))
        return builder.extract_element(fold(builder, builder.load(sums), builder.fadd, 1), INT32(0))

    @intrinsic
    def function(typing_context: Any, *given: Any) -> Any:
        arrays = [kind for kind in given if isinstance(kind, types.Array)]
        contiguous = all(kind.dtype == types.float32 and kind.layout == "C" for kind in arrays)
        return (types.float32(types.StarArgTuple.from_types(given)), codegen) if contiguous else None

    return function


@over_runs
def scale_into(builder: Any, run: Run, values: Any, factor: Any, out: Any) -> None:
    run.store(out, builder.fmul(run.load(values), factor))


@over_runs
def clear(builder: Any, run: Run, values: Any) -> None:
    run.store(values, ZEROS)
