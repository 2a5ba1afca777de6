"""Sending tokens to experts and adding up what comes back, with no atomics and no read by the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline.models.kernels.cuda.launch import launch, padded, rows_in_tile, tiles
from draftline.models.kernels.operands import RouterOperands, Routing

_PAIRS = 1024  # read at a time while sorting


def route(logits: Tensor, router: RouterOperands) -> Routing:
    """As `Kernels.route`."""
    (count, experts), top_k = logits.shape, router.top_k
    chosen = logits.new_empty((count, top_k), dtype=torch.int32)
    weights = logits.new_empty((count, top_k), dtype=torch.float32)
    routing = Routing(chosen.new_empty(count * top_k), chosen.new_empty(experts + 1), torch.empty_like(chosen), weights)
    rows = rows_in_tile(experts)
    launch(
        choose_experts,
        (tiles(count, rows),),
        logits.contiguous(),
        router.expert_scales,
        chosen,
        weights,
        count,
        RENORMALISE=router.renormalise,
        EXPERTS=experts,
        PADDED_EXPERTS=padded(experts),
        TOP_K=top_k,
        PADDED_TOP_K=padded(top_k),
        ROWS=rows,
    )
    launch(sort_by_expert, (experts,), chosen, *routing[:3], count * top_k, TOP_K=top_k, PAIRS=_PAIRS)
    return routing


def combine(outputs: Tensor, routing: Routing) -> Tensor:
    """As `Kernels.combine`."""
    (count, top_k), width = routing.places.shape, outputs.shape[1]
    out, rows = outputs.new_empty(count, width), rows_in_tile(width)
    operands = outputs, routing.places, routing.weights, out, count
    launch(sum_experts, (tiles(count, rows),), *operands, TOP_K=top_k, WIDTH=width, COLUMNS=padded(width), ROWS=rows)
    return out


@triton.jit(do_not_specialize=["count"])
def choose_experts(
    logits: tl.tensor,
    expert_scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    RENORMALISE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    experts, ranks = tl.arange(0, PADDED_EXPERTS)[None, :], tl.arange(0, PADDED_TOP_K)[None, :]
    cells = logits + tl.minimum(rows, count - 1) * EXPERTS + experts
    scores = tl.load(cells, mask=experts < EXPERTS, other=-float("inf")).to(tl.float32)
    odds = tl.exp(scores - tl.max(scores, 1)[:, None])
    total = tl.sum(odds, 1)[:, None]

    best_odds, best_experts = tl.zeros([ROWS, PADDED_TOP_K], tl.float32), tl.zeros([ROWS, PADDED_TOP_K], tl.int32)
    for rank in range(TOP_K):
        best = tl.max(odds, 1)[:, None]
        # The first of equal ones. A row of NaN equals nothing, and must still name an expert that exists.
        expert = tl.min(tl.where(odds == best, experts, EXPERTS - 1), 1)[:, None]
        best_odds = tl.where(ranks == rank, best, best_odds)
        best_experts = tl.where(ranks == rank, expert, best_experts)
        odds = tl.where(experts == expert, -1.0, odds)
    if RENORMALISE:
        total = tl.sum(best_odds, 1)[:, None]
    pairs, real = rows * TOP_K + ranks, (rows < count) & (ranks < TOP_K)
    tl.store(chosen + pairs, best_experts, mask=real)
    tl.store(weights + pairs, best_odds / total * tl.load(expert_scales + best_experts), mask=real)


@triton.jit(do_not_specialize=["count"])
def sort_by_expert(
    chosen: tl.tensor,
    tokens: tl.tensor,
    offsets: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    TOP_K: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A stable counting sort of the `count` (token, expert) pairs, in which a program places one expert's."""
    expert, place = tl.program_id(0), tl.zeros([], tl.int32)
    for start in range(0, count, PAIRS):
        pairs = start + tl.arange(0, PAIRS)
        place += tl.sum((tl.load(chosen + pairs, mask=pairs < count, other=expert) < expert).to(tl.int32))
    tl.store(offsets, place, mask=expert == 0)
    for start in range(0, count, PAIRS):
        pairs = start + tl.arange(0, PAIRS)
        own = tl.load(chosen + pairs, mask=pairs < count, other=-1) == expert
        rows = place + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(places + pairs, rows, mask=own)
        tl.store(tokens + rows, pairs // TOP_K, mask=own)
        place += tl.sum(own.to(tl.int32))
    tl.store(offsets + expert + 1, place)


@triton.jit(do_not_specialize=["count"])
def sum_experts(
    outputs: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    pairs, real = tl.minimum(rows, count - 1) * TOP_K, (rows < count) & (columns < WIDTH)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for rank in range(TOP_K):
        cells = outputs + tl.load(places + pairs + rank).to(tl.int64) * WIDTH + columns
        total += tl.load(cells, mask=real, other=0.0).to(tl.float32) * tl.load(weights + pairs + rank)
    tl.store(out + rows * WIDTH + columns, total, mask=real)
