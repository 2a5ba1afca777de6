"""The CPU kernels' sums, and that a kernel's bits do not depend on how the compiler got it."""

import numba
import numpy as np
import pytest

from draftline.models.kernels.cpu import sums
from draftline.models.kernels.cpu.rowwise import normalise


@numba.njit
def all_sums(values):
    totals = sums.sum_squares(values), sums.sum_at_least(values, -0.5), sums.sum_exp(values, 3.0)
    return (*totals, sums.exponentiate(values, 3.0, 0.5))


def in_fixed_order(terms):
    partial = np.zeros(32, np.float32)
    for index, term in enumerate(terms):
        partial[index % 32] += term
    while len(partial) > 1:
        partial = np.add(*np.split(partial, 2))
    return partial[0]


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 1000])
def test_sums_add_in_their_stated_order_and_stay_inside_their_array(length):
    given = np.random.default_rng(0).standard_normal(length).astype(np.float32)
    memory = np.append(given, np.full(40, 7, np.float32))
    squares, at_least, exps, scaled = all_sums(memory[:length])
    assert squares == in_fixed_order(given * given)
    assert at_least == in_fixed_order(np.where(given >= -0.5, given, 0))
    assert exps == pytest.approx(np.exp(given.astype(np.float64) - 3).sum(), rel=1e-6)
    np.testing.assert_allclose(memory[:length], np.exp((given.astype(np.float64) - 3) / 2), rtol=1e-6)
    assert scaled == in_fixed_order(memory[:length])
    assert (memory[length:] == 7).all()


def test_a_kernel_does_its_arithmetic_as_written():
    """If the compiler could regroup it, a process that compiles a kernel could disagree with one that loads it."""
    x, weight = np.random.default_rng(0).standard_normal((2, 1000)).astype(np.float32)
    out = np.empty_like(x)
    normalise(x, weight, 1e-5, out)
    scale = np.float32(1 / np.sqrt(float(in_fixed_order(x * x)) / 1000 + 1e-5))
    np.testing.assert_array_equal(out, x * scale * weight)
