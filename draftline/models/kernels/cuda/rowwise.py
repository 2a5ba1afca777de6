"""Norms, residual sums and activations. A row is never split between programs that would have to add up."""

import triton
import triton.language as tl
from torch import Tensor

from draftline.models.architecture import Activation
from draftline.models.kernels.cuda.launch import launch, padded, rows_in_tile, tiles
from draftline.models.kernels.operands import Norm

_ACTIVATION_CELLS = 1024


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    _scale(x, out, norm, None, 1.0, add=False)
    return out


def add(residual: Tensor, x: Tensor, norm: Norm | None, scale: float, gate: Tensor | None) -> None:
    """As `Kernels.add`."""
    _scale(x, residual, norm, gate, scale, add=True)


def activate(x: Tensor, activation: Activation) -> Tensor:
    """activation(gate) * up, for `x` [T, gate | up]."""
    out = x.new_empty(x.shape[0], x.shape[1] // 2)
    launch(
        activate_cells,
        (tiles(out.numel(), _ACTIVATION_CELLS),),
        x,
        out,
        x.shape[0],
        WIDTH=out.shape[1],
        SILU=activation == "silu",
        CELLS=_ACTIVATION_CELLS,
    )
    return out


def _scale(x: Tensor, out: Tensor, norm: Norm | None, gate: Tensor | None, scale: float, *, add: bool) -> None:
    count, width = x.shape
    rows = rows_in_tile(width)
    launch(
        scale_rows,
        (tiles(count, rows),),
        x.contiguous(),
        out,
        norm and norm.weight,
        gate,
        count,
        EPS=norm.eps if norm else 0.0,
        SCALE=scale,
        ADD=add,
        WIDTH=width,
        COLUMNS=padded(width),
        ROWS=rows,
        num_warps=8,
    )


@triton.jit
def inverse_rms(x: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """[rows, 1], for `x` [rows, columns] in float32 with zeros past WIDTH."""
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None]


@triton.jit(do_not_specialize=["count"])
def scale_rows(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    gate: tl.tensor,
    count: tl.tensor,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    cells, real = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    values = tl.load(x + cells, mask=real, other=0.0).to(tl.float32)
    if weight is not None:
        values *= inverse_rms(values, WIDTH, EPS) * tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    if gate is not None:
        values *= tl.sigmoid(tl.load(gate + rows, mask=rows < count, other=0.0).to(tl.float32))
    if ADD:
        values = tl.load(out + cells, mask=real, other=0.0).to(tl.float32) + values * SCALE
    tl.store(out + cells, values, mask=real)


@triton.jit(do_not_specialize=["count"])
def activate_cells(
    x: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, SILU: tl.constexpr, CELLS: tl.constexpr
) -> None:
    cells = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    rows = cells // WIDTH
    gate = tl.load(x + cells + rows * WIDTH, mask=rows < count, other=0.0).to(tl.float32)
    up = tl.load(x + cells + (rows + 1) * WIDTH, mask=rows < count, other=0.0).to(tl.float32)
    # GELU's (1 + tanh(u)) / 2 is sigmoid(2 u), where u = sqrt(2 / pi) (g + 0.044715 g^3).
    opening = gate if SILU else 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    tl.store(out + cells, gate * tl.sigmoid(opening) * up, mask=rows < count)
