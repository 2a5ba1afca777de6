"""Paged attention that reads pages in place, and reads a page once for all the neighbouring queries that share it.

`kv` is [pages, 2, kv_heads, words]. A page's keys are stored [width, page_size] and its values [page_size, width],
where width is head_dim rounded up to whole panels, so that both are ready-made matrix panels. In bfloat16 they are
interleaved as `tile_widened` reads them. `projected` is [T, all heads, head_dim].
"""

from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from draftline.models.kernels.cpu.processor import LANES, PANEL, TILE_ROWS
from draftline.models.kernels.cpu.rowwise import bfloat16_bits, normalise, soft_cap
from draftline.models.kernels.cpu.simd import Floats, Ints, claim, exp, kernel, maximum
from draftline.models.kernels.cpu.tiles import tile_float32, tile_widened

Longs = NDArray[np.int64]

PAGE_SIZE = 32
_GROUP_TOKENS = 16  # queries attended together
_ONE = np.float32(1)


class AttentionLayer(NamedTuple):
    """As in `AttentionOperands`. An absent norm is empty, and an absent cap is 0."""

    heads: int
    query_norm: Floats
    key_norm: Floats
    value_norm: Floats
    eps: float
    rotary: Floats
    scale: float
    cap: float
    window: int
    first_position: int
    gated: bool
    bfloat16: bool


class Tokens(NamedTuple):
    """As in `Batch`."""

    block_tables: Ints
    owners: Ints
    positions: Ints


@kernel()
def _copy(head: Floats, norm: Floats, eps: float, out: Floats) -> None:
    if len(norm):
        normalise(head, norm, eps, out)
    else:
        for index in range(len(head)):
            out[index] = head[index]


@kernel()
def _rotate(head: Floats, norm: Floats, eps: float, rotary: Floats, out: Floats) -> None:
    _copy(head, norm, eps, out)
    cos, sin, upper = rotary[0], rotary[1], out[rotary.shape[1] :]
    for index in range(len(cos)):
        low, high = out[index], upper[index]
        out[index] = low * cos[index] - high * sin[index]
        upper[index] = high * cos[index] + low * sin[index]


@kernel()
def _store_head(projected: Floats, layer: AttentionLayer, kv: Floats, tokens: Tokens, kv_head: int) -> None:
    head_dim, width = projected.shape[2], -(-projected.shape[2] // PANEL) * PANEL
    key, value = np.empty(head_dim, np.float32), np.zeros(width, np.float32)
    for token in range(len(projected)):
        position = tokens.positions[token]
        page, offset = tokens.block_tables[tokens.owners[token], position // PAGE_SIZE], position % PAGE_SIZE
        _rotate(projected[token, layer.heads + kv_head], layer.key_norm, layer.eps, layer.rotary[position], key)
        _copy(projected[token, layer.heads + kv.shape[2] + kv_head], layer.value_norm, layer.eps, value)
        keys, values = kv[page, 0, kv_head], kv[page, 1, kv_head]
        if layer.bfloat16:
            half = offset // PANEL * PANEL + 2 * (offset % LANES) + offset % PANEL // LANES
            key_halves, words = keys.view(np.uint16)[half:], values.view(np.uint32)[offset * width // 2 :]
            for index in range(head_dim):
                key_halves[index * PAGE_SIZE] = bfloat16_bits(key[index])
            for panel in range(width // PANEL):
                for lane in range(LANES):
                    low, high = value[panel * PANEL + lane], value[panel * PANEL + LANES + lane]
                    words[panel * LANES + lane] = np.uint32(bfloat16_bits(high)) << 16 | bfloat16_bits(low)
        else:
            keys, values = keys[offset:], values[offset * width :]
            for index in range(head_dim):
                keys[index * PAGE_SIZE] = key[index]
            for index in range(width):
                values[index] = value[index]


@kernel(parallel=True)
def store_kv(projected: Floats, layer: AttentionLayer, kv: Floats, tokens: Tokens) -> None:
    if len(projected) <= 2:
        for kv_head in range(kv.shape[2]):
            _store_head(projected, layer, kv, tokens, kv_head)
    else:
        for kv_head in prange(kv.shape[2]):
            _store_head(projected, layer, kv, tokens, np.int64(kv_head))


@kernel()
def _find_reads(members: Longs, tokens: Tokens, window: int) -> Longs:
    """Rows of (page, its first position, first member, end member, positions in use): one for each run of
    neighbouring `members` that have the same page at the same place in their tables and see some of it.
    """
    first_page, end_page = tokens.block_tables.shape[1], 0
    for token in members:
        first_page = min(first_page, max(tokens.positions[token] + 1 - window, 0) // PAGE_SIZE)
        end_page = max(end_page, tokens.positions[token] // PAGE_SIZE + 1)
    reads = np.empty(((end_page - first_page) * len(members), 5), np.int64)
    count = 0
    for index in range(first_page, end_page):
        start = index * PAGE_SIZE
        previous = -1
        for member, token in enumerate(members):
            position = tokens.positions[token]
            seen = start <= position < start + PAGE_SIZE - 1 + window
            page = tokens.block_tables[tokens.owners[token], index] if seen else -1
            if page >= 0:
                if page != previous:
                    reads[count, 0], reads[count, 1], reads[count, 2], reads[count, 4] = page, start, member, 0
                    count += 1
                reads[count - 1, 3] = member + 1
                reads[count - 1, 4] = max(reads[count - 1, 4], min(PAGE_SIZE, position + 1 - start))
            previous = page
    return reads[:count]


@kernel()
def _sweep(
    reads: Longs, group: int, kv: Floats, kv_head: int, bfloat16: bool, values: bool, a: Floats, c: Floats
) -> None:
    """Multiply by every page read: queries `a` by keys into scores `c`, or weights `a` by `values` into sums `c`.

    Scores and weights begin at the first read's position.
    """
    size = 2 if bfloat16 else 4
    base = np.int64(kv.ctypes.data) + values * kv.strides[1] + kv_head * kv.strides[2]
    for read in range(len(reads)):
        start, first, last = reads[read, 1] - reads[0, 1], reads[read, 2] * group, reads[read, 3] * group
        page = base + reads[read, 0] * kv.strides[0]
        depth, columns = (reads[read, 4], c.shape[1]) if values else (a.shape[1], PAGE_SIZE)
        ahead = base + reads[min(read + 1, len(reads) - 1), 0] * kv.strides[0]
        if read + 1 == len(reads) and not values:
            ahead = base + kv.strides[1] + reads[0, 0] * kv.strides[0]  # the first values come next
        tiles = -(-(last - first) // TILE_ROWS)
        hop = size * PANEL // tiles
        for tile in range(tiles):
            row = first + (last - first) * tile // tiles
            count = first + (last - first) * (tile + 1) // tiles - row
            a_at = np.int64(a.ctypes.data) + row * a.strides[0] + (4 * start if values else 0)
            c_at = np.int64(c.ctypes.data) + row * c.strides[0] + (0 if values else 4 * start)
            for column in range(0, columns, PANEL):
                b_at, stride, out = page + size * column, size * columns, c_at + 4 * column
                args = count, a_at, a.strides[0], b_at, stride, depth, out, c.strides[0], values, ahead, hop
                if bfloat16:
                    tile_widened(*args)
                else:
                    tile_float32(*args)
                ahead += depth * hop


@kernel()
def _exponentiate(scores: Floats, scale: np.float32) -> np.float32:
    best, total = maximum(scores), np.float32(0)
    for index in range(len(scores)):
        scores[index] = exp((scores[index] - best) * scale)
        total += scores[index]
    return total


@kernel()
def _attend_group(
    members: Longs, kv_head: int, projected: Floats, layer: AttentionLayer, kv: Floats, tokens: Tokens, out: Floats
) -> None:
    head_dim, group = projected.shape[2], layer.heads // kv.shape[2]
    rows = len(members) * group
    reads = _find_reads(members, tokens, layer.window)
    queries = np.empty((rows, head_dim), np.float32)
    for row in range(rows):
        token = members[row // group]
        head = projected[token, kv_head * group + row % group]
        _rotate(head, layer.query_norm, layer.eps, layer.rotary[tokens.positions[token]], queries[row])

    origin = reads[0, 1]
    scores = np.empty((rows, reads[-1, 1] - origin + PAGE_SIZE + 16), np.float32)
    _sweep(reads, group, kv, kv_head, layer.bfloat16, False, queries, scores)
    totals = np.empty(rows, np.float32)
    for row in range(rows):
        position = tokens.positions[members[row // group]]
        first, end = (
            max(min(layer.first_position, position), position + 1 - layer.window) - origin,
            position + 1 - origin,
        )
        if layer.cap:
            soft_cap(scores[row, first:end], layer.scale, layer.cap)
        totals[row] = _exponentiate(scores[row, first:end], np.float32(1 if layer.cap else layer.scale))
        scores[row, :first] = 0
        scores[row, end : -(-end // PAGE_SIZE) * PAGE_SIZE] = 0

    sums = np.zeros((rows, -(-head_dim // PANEL) * PANEL), np.float32)
    _sweep(reads, group, kv, kv_head, layer.bfloat16, True, scores, sums)
    for row in range(rows):
        token, head = members[row // group], kv_head * group + row % group
        mixed, summed, scale = out[token, head * head_dim :], sums[row], _ONE / totals[row]
        for index in range(head_dim):
            mixed[index] = summed[index] * scale
        if layer.gated:
            gate = projected[token, layer.heads + 2 * kv.shape[2] + head]
            for index in range(head_dim):
                mixed[index] /= _ONE + exp(-gate[index])


@kernel(parallel=True)
def attend(
    projected: Floats, layer: AttentionLayer, kv: Floats, tokens: Tokens, order: Longs, out: Floats, threads: int
) -> None:
    """Fill `out` [T, heads * head_dim]. `order` is the batch's `sharing_order`."""
    kv_heads = kv.shape[2]
    size = max(1, min(_GROUP_TOKENS, len(order) * kv_heads // (2 * threads)))
    groups = -(-len(order) // size)
    claims = np.empty(1, np.int64)
    claims[0] = 0
    for _ in prange(threads):
        _attend_claimed(projected, layer, kv, tokens, order, groups, claims, out)


@kernel()
def _attend_claimed(
    projected: Floats,
    layer: AttentionLayer,
    kv: Floats,
    tokens: Tokens,
    order: Longs,
    groups: int,
    claims: Longs,
    out: Floats,
) -> None:
    item = claim(claims)
    while item < groups * kv.shape[2]:
        index, kv_head = divmod(item, kv.shape[2])
        members = order[len(order) * index // groups : len(order) * (index + 1) // groups]
        _attend_group(members, kv_head, projected, layer, kv, tokens, out)
        item = claim(claims)
