"""Sums over a contiguous float32 array, vectorised in a fixed order.

Value i is added to partial sum i mod 32, and the partial sums are then folded in halves. A plain loop would be
vectorised only if the compiler could choose the order, which `kernel` forbids.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from draftline.models.kernels.cpu.simd import INT32, INT64, RUN, RUN_WORDS, call, emit_exp, fold, intrinsic, spread

_ZEROS = RUN([0.0] * RUN.count)


class _Run:
    """The values of an array from `index` on. Those outside `mask` are past its end, and are not touched."""

    def __init__(self, builder: Any, index: Any, mask: Any) -> None:
        self._builder, self._index, self._mask = builder, index, mask

    def load(self, array: Any) -> Any:
        name = f"llvm.masked.load.v{RUN.count}f32.p0"
        return call(self._builder, name, RUN, self._pointer(array), INT32(4), self._mask, _ZEROS)

    def store(self, array: Any, values: Any) -> None:
        name = f"llvm.masked.store.v{RUN.count}f32.p0"
        call(self._builder, name, ir.VoidType(), values, self._pointer(array), INT32(4), self._mask)

    def _pointer(self, array: Any) -> Any:
        return self._builder.bitcast(self._builder.gep(array.data, [self._index]), RUN.as_pointer())


def _sum_of(terms: Callable[..., Any]) -> Any:
    """An intrinsic that adds up `terms(builder, run, *arguments)` over the length of its first argument.

    `terms` is given each array as it is, and each number as a run of float32.
    """

    def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        arguments = [
            context.make_array(kind)(context, builder, value)
            if isinstance(kind, types.Array)
            else spread(builder, context.cast(builder, value, kind, types.float32), RUN.count)
            for value, kind in zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], strict=True)
        ]
        sums, length = cgutils.alloca_once_value(builder, _ZEROS), arguments[0].nitems

        def add(index: Any, mask: Any) -> None:
            added = builder.select(mask, terms(builder, _Run(builder, index, mask), *arguments), _ZEROS)
            builder.store(builder.fadd(builder.load(sums), added), sums)

        whole = builder.and_(length, INT64(-RUN.count))
        with cgutils.for_range_slice(builder, INT64(0), whole, INT64(RUN.count)) as (index, _):
            add(index, ir.VectorType(ir.IntType(1), RUN.count)([1] * RUN.count))
        with builder.if_then(builder.icmp_signed("<", whole, length)):
            left = spread(builder, builder.trunc(builder.sub(length, whole), INT32), RUN.count)
            add(whole, builder.icmp_signed("<", RUN_WORDS(list(range(RUN.count))), left))
        return builder.extract_element(fold(builder, builder.load(sums), builder.fadd, 1), INT32(0))

    @intrinsic
    def total(typing_context: Any, *given: Any) -> Any:
        arrays = [kind for kind in given if isinstance(kind, types.Array)]
        contiguous = all(kind.dtype == types.float32 and kind.layout == "C" for kind in arrays)
        return (types.float32(types.StarArgTuple.from_types(given)), codegen) if contiguous else None

    return total


@_sum_of
def sum_squares(builder: Any, run: _Run, values: Any) -> Any:
    loaded = run.load(values)
    return builder.fmul(loaded, loaded)


@_sum_of
def sum_at_least(builder: Any, run: _Run, values: Any, floor: Any) -> Any:
    """Of the values that are at least `floor`."""
    loaded = run.load(values)
    return builder.select(builder.fcmp_ordered(">=", loaded, floor), loaded, _ZEROS)


@_sum_of
def sum_exp(builder: Any, run: _Run, values: Any, best: Any) -> Any:
    """Of exp(value - best)."""
    return emit_exp(builder, builder.fsub(run.load(values), best))


@_sum_of
def exponentiate(builder: Any, run: _Run, values: Any, best: Any, scale: Any) -> Any:
    """Set each value to exp((value - best) * scale), and give their sum."""
    powers = emit_exp(builder, builder.fmul(builder.fsub(run.load(values), best), scale))
    run.store(values, powers)
    return powers
