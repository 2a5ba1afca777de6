"""Sums over a contiguous float32 array, in the fixed order of `over_runs`.

A plain loop would be vectorised only if the compiler could choose the order, which `kernel` forbids.
"""

from typing import Any

from draftline.models.kernels.cpu.runs import ZEROS, Run, over_runs
from draftline.models.kernels.cpu.simd import emit_exp


@over_runs
def sum_squares(builder: Any, run: Run, values: Any) -> Any:
    loaded = run.load(values)
    return builder.fmul(loaded, loaded)


@over_runs
def sum_at_least(builder: Any, run: Run, values: Any, floor: Any) -> Any:
    """Of the values that are at least `floor`."""
    loaded = run.load(values)
    return builder.select(builder.fcmp_ordered(">=", loaded, floor), loaded, ZEROS)


@over_runs
def sum_exp(builder: Any, run: Run, values: Any, best: Any) -> Any:
    """Of exp(value - best)."""
    return emit_exp(builder, builder.fsub(run.load(values), best))


@over_runs
def exponentiate(builder: Any, run: Run, values: Any, best: Any, scale: Any) -> Any:
    """Set each value to exp((value - best) * scale), and give their sum."""
    powers = emit_exp(builder, builder.fmul(builder.fsub(run.load(values), best), scale))
    run.store(values, powers)
    return powers
