"""Kernels that take each row alone. PyTorch's may round an element differently by where it falls in a batch."""

import math

import numpy as np

from draftline.models.kernels.cpu.simd import Floats, exp, kernel
from draftline.models.kernels.cpu.sums import sum_squares

_ONE = np.float32(1)
_GELU_SCALE, _GELU_CUBE = np.float32(2 * math.sqrt(2 / math.pi)), np.float32(0.044715)


@kernel(allocates=False)
def normalise(x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    scale = np.float32(1 / np.sqrt(sum_squares(x[: len(weight)]) / len(weight) + eps))
    for index in range(len(weight)):
        out[index] = x[index] * scale * weight[index]


@kernel(allocates=False)
def normalise_rows(x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    for row in range(len(x)):
        normalise(x[row], weight, eps, out[row])


@kernel(allocates=False)
def silu_gate(gate: Floats, up: Floats, out: Floats) -> None:
    for index in range(len(up)):
        out[index] = gate[index] / (_ONE + exp(-gate[index])) * up[index]


@kernel(allocates=False)
def gelu_gate(gate: Floats, up: Floats, out: Floats) -> None:
    """x * (1 + tanh(u)) / 2 = x * sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3)."""
    for index in range(len(up)):
        x = gate[index]
        out[index] = x / (_ONE + exp(-_GELU_SCALE * (x + _GELU_CUBE * x * x * x))) * up[index]


@kernel(allocates=False)
def soft_cap(values: Floats, scale: float, cap: float) -> None:
    """values = cap * tanh(values * scale / cap), with tanh(u) = 1 - 2 / (1 + exp(2u))."""
    doubled, limit = np.float32(2 * scale / cap), np.float32(cap)
    for index in range(len(values)):
        values[index] = limit - (limit + limit) / (_ONE + exp(values[index] * doubled))


@kernel(allocates=False)
def soft_cap_rows(values: Floats, cap: float) -> None:
    for row in range(len(values)):
        soft_cap(values[row], 1.0, cap)


@kernel(allocates=False)
def add_rows(residual: Floats, x: Floats, scale: float, gate: Floats) -> None:
    """residual += x * scale * sigmoid(gate), where `gate` is [T] or empty."""
    for row in range(len(x)):
        factor = np.float32(scale) / (_ONE + exp(-gate[row])) if len(gate) else np.float32(scale)
        total, added = residual[row], x[row]
        for index in range(len(added)):
            total[index] += added[index] * factor


@kernel(allocates=False)
def bfloat16_bits(value: float) -> np.uint16:
    """Round to nearest, ties to even."""
    bits = np.float32(value).view(np.uint32)
    rounded = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1)))
    return np.uint16(rounded >> np.uint32(16)) if value == value else np.uint16(0x7FC0)


@kernel(allocates=False)
def round_to_bfloat16(values: Floats, out: Floats) -> None:
    """Each word of `out` gets two."""
    halves = out.view(np.uint16)
    for index in range(len(values)):
        halves[index] = bfloat16_bits(values[index])
