"""Matrix products whose sums have one order, whatever the number of rows.

A program owns a tile of the output and walks the whole depth from its start, in steps of a fixed size. Only the
tile's height and width follow the batch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from draftline.models.kernels.cuda.launch import launch, padded, tiles

_DEPTH_BYTES = 128


class Tile(NamedTuple):
    most_rows: float
    """It serves products of up to this many rows, and of up to `most_outputs` columns."""
    most_outputs: float
    rows: int
    columns: int
    warps: int
    stages: int


# With few rows, reading the weights is the cost, and narrow tiles give every multiprocessor a share of it.
TILES = (
    Tile(16, float("inf"), rows=16, columns=32, warps=4, stages=6),
    Tile(128, 8192, rows=64, columns=32, warps=4, stages=5),
    Tile(256, float("inf"), rows=64, columns=64, warps=4, stages=4),
    Tile(float("inf"), float("inf"), rows=128, columns=128, warps=8, stages=3),
)


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, choices: list[Tile]) -> Tensor:
    """x [T, inputs] by weight [outputs, inputs], plus the bias, and added in place to a `residual`."""
    count, (outputs, inputs) = x.shape[0], weight.shape
    out = x.new_empty(count, outputs) if residual is None else residual
    tile = _choose(choices, count, outputs)
    grid = tiles(count, tile.rows), tiles(outputs, tile.columns)
    constants = _constants(tile, weight)
    launch(multiply_tile, grid, x, weight, bias, out, count, outputs, inputs, ADD=residual is not None, **constants)
    return out


def multiply_grouped(
    x: Tensor,
    weights: Tensor,  # [experts, outputs, inputs]
    out: Tensor,  # [routed rows, outputs]
    offsets: Tensor,  # [experts + 1], where each expert's rows of `out` begin
    choices: list[Tile],
    *,
    sources: Tensor | None,
    scales: tuple[Tensor, Tensor] | None,
) -> None:
    """Every expert's product in one launch, whose grid holds enough programs for any routing.

    Row r of `out` takes row `sources[r]` of `x`, or else row r. int8 comes with the `scales` of both sides' rows.
    """
    count, (experts, outputs, inputs) = out.shape[0], weights.shape
    tile = _choose(choices, count // experts, outputs)
    grid = count // tile.rows + min(experts, count), tiles(outputs, tile.columns)
    operands = weights, out, offsets, sources, *(scales or (None, None)), outputs, inputs
    launch(
        multiply_group_tile, grid, x, *operands, EXPERTS=experts, PADDED=padded(experts), **_constants(tile, weights)
    )


def _choose(choices: list[Tile], count: int, outputs: int) -> Tile:
    return next((tile for tile in choices if count <= tile.most_rows and outputs <= tile.most_outputs), choices[-1])


def _constants(tile: Tile, weight: Tensor) -> dict[str, Any]:
    return {
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": _DEPTH_BYTES // weight.element_size(),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


@triton.jit
def _dot_rows(left: tl.tensor, right: tl.tensor, inputs: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """[rows, columns]: the dot products of the rows that begin at the pointers `left` and `right`."""
    SUM: tl.constexpr = tl.int32 if left.dtype.element_ty == tl.int8 else tl.float32
    depth = tl.arange(0, DEPTH)
    left_cells, right_cells = left[:, None] + depth[None, :], right[None, :] + depth[:, None]
    total = tl.zeros([left.shape[0], right.shape[0]], SUM)
    for start in range(0, inputs, DEPTH):
        real = depth < inputs - start
        a = tl.load(left_cells + start, mask=real[None, :], other=0)
        b = tl.load(right_cells + start, mask=real[:, None], other=0)
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=SUM)
    return total.to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def multiply_tile(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # Spare rows and columns repeat the last one, and are not stored.
    left, right = x + tl.minimum(rows, count - 1) * inputs, weight + tl.minimum(columns, outputs - 1) * inputs
    total = _dot_rows(left, right, inputs, DEPTH)
    if bias is not None:
        total += tl.load(bias + columns, mask=columns < outputs, other=0.0).to(tl.float32)[None, :]
    cells = out + rows[:, None] * outputs + columns[None, :]
    real = (rows < count)[:, None] & (columns < outputs)[None, :]
    if ADD:
        total += tl.load(cells, mask=real, other=0.0).to(tl.float32)
    tl.store(cells, total, mask=real)


@triton.jit
def multiply_group_tile(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    sources: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Each expert's rows are cut into tiles, and the programs take those tiles in order.
    tile, experts = tl.program_id(0), tl.arange(0, PADDED)
    starts = tl.load(offsets + experts, mask=experts < EXPERTS, other=0)
    counts = (tl.load(offsets + experts + 1, mask=experts < EXPERTS, other=0) - starts + ROWS - 1) // ROWS
    earlier = tl.cumsum(counts, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    first, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    rows = first + (tile - tl.sum(tl.where(earlier, counts, 0))).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)

    x_rows = tl.minimum(rows, end - 1)
    if sources is not None:
        x_rows = tl.load(sources + x_rows).to(tl.int64)
    weight_rows = expert.to(tl.int64) * outputs + tl.minimum(columns, outputs - 1)
    total = _dot_rows(x + x_rows * inputs, weights + weight_rows * inputs, inputs, DEPTH)
    if x_scales is not None:
        total = total * tl.load(x_scales + x_rows)[:, None] * tl.load(weight_scales + weight_rows)[None, :]
    real = (rows < end)[:, None] & (columns < outputs)[None, :]
    tl.store(out + rows[:, None] * outputs + columns[None, :], total, mask=real)
