"""Paged attention that reads pages in place, and reads a page once for all the neighbouring queries that share it.

`pages` has the layout of `kv` and `projected`.
"""

import math

import numpy as np

from draftline.models.kernels.cpu.int8_pages import WEIGHT_WORDS, round_queries, sweep_int8, weigh_int8
from draftline.models.kernels.cpu.linear import BFLOAT16, INT8, WIDENED
from draftline.models.kernels.cpu.pages import PAGE_SIZE, AttentionLayer, Tokens, apply_rope, padded_width
from draftline.models.kernels.cpu.parallel import THREADS, parallel_for
from draftline.models.kernels.cpu.processor import PANEL, TILE_ROWS
from draftline.models.kernels.cpu.quantise import rotate_blocks
from draftline.models.kernels.cpu.rowwise import round_to_bfloat16, soft_cap
from draftline.models.kernels.cpu.runs import clear, scale_into
from draftline.models.kernels.cpu.simd import Floats, Longs, aligned_empty, exp, kernel, maximum
from draftline.models.kernels.cpu.sums import exponentiate
from draftline.models.kernels.cpu.tiles import tile_bfloat16, tile_float32, tile_widened

_GROUP_TOKENS = 16  # queries attended together
_ONE = np.float32(1)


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


@kernel(allocates=False)
def _sweep(reads: Longs, group: int, kv: Floats, kv_head: int, format: int, values: bool, a: Floats, c: Floats) -> None:
    """Multiply by every page read: queries `a` by keys into scores `c`, or weights `a` by `values` into sums `c`.

    Scores and weights begin at the first read's position.
    """
    size = 2 if format == WIDENED else 4  # bytes a column, at each step
    inputs = 2 if format == BFLOAT16 else 1  # that a step takes
    base = np.int64(kv.ctypes.data) + values * kv.strides[1] + kv_head * kv.strides[2]
    for read in range(len(reads)):
        start, first, last = reads[read, 1] - reads[0, 1], reads[read, 2] * group, reads[read, 3] * group
        page = base + reads[read, 0] * kv.strides[0]
        depth, columns = (-(-reads[read, 4] // inputs), c.shape[1]) if values else (a.shape[1], PAGE_SIZE)
        ahead = base + reads[min(read + 1, len(reads) - 1), 0] * kv.strides[0]
        if read + 1 == len(reads) and not values:
            ahead = base + kv.strides[1] + reads[0, 0] * kv.strides[0]  # the first values come next
        tiles = -(-(last - first) // TILE_ROWS)
        hop = size * PANEL // tiles
        for tile in range(tiles):
            row = first + (last - first) * tile // tiles
            count = first + (last - first) * (tile + 1) // tiles - row
            a_at = np.int64(a.ctypes.data) + row * a.strides[0] + (4 * start // inputs if values else 0)
            c_at = np.int64(c.ctypes.data) + row * c.strides[0] + (0 if values else 4 * start)
            for column in range(0, columns, PANEL):
                b_at, stride, out = page + size * column, size * columns, c_at + 4 * column
                args = count, a_at, a.strides[0], b_at, stride, depth, out, c.strides[0], values, ahead, hop
                if format == BFLOAT16:
                    tile_bfloat16(*args)
                elif format == WIDENED:
                    tile_widened(*args)
                else:
                    tile_float32(*args)
                ahead += depth * hop


@kernel(allocates=False, inline=True)
def _visible(position: int, layer: AttentionLayer, origin: int) -> tuple[int, int]:
    """The first and the end of the positions that a token attends to, counted from `origin`."""
    return max(min(layer.first_position, position), position + 1 - layer.window) - origin, position + 1 - origin


@kernel(allocates=False)
def _weigh(
    scores: Floats, origin: int, members: Longs, layer: AttentionLayer, tokens: Tokens, weights: Floats, totals: Floats
) -> None:
    """Turn each row's `scores` into the softmax's numerators and their total. BFLOAT16 takes them from `weights`."""
    group = len(scores) // len(members)
    for row in range(len(scores)):
        first, end = _visible(tokens.positions[members[row // group]], layer, origin)
        seen = scores[row, first:end]
        if layer.cap:
            soft_cap(seen, layer.scale, layer.cap)
        totals[row] = exponentiate(seen, maximum(seen), 1.0 if layer.cap else layer.scale)
        clear(scores[row, :first])
        page_end = -(-end // PAGE_SIZE) * PAGE_SIZE
        clear(scores[row, end:page_end])
        if layer.format == BFLOAT16:
            round_to_bfloat16(scores[row, :page_end], weights[row])


@kernel(allocates=False)
def _weigh_int8(
    scores: Floats,
    origin: int,
    members: Longs,
    layer: AttentionLayer,
    tokens: Tokens,
    kv: Floats,
    kv_head: int,
    weights: Floats,
    totals: Floats,
) -> None:
    group = len(scores) // len(members)
    for member, token in enumerate(members):
        position = tokens.positions[token]
        page = max(position + 1 - layer.window, 0) // PAGE_SIZE  # the first that it reads
        first, end = _visible(position, layer, page * PAGE_SIZE)
        pages, skipped = tokens.block_tables[tokens.owners[token], page:], page - origin // PAGE_SIZE
        for row in range(member * group, (member + 1) * group):
            own, own_weights = scores[row, skipped * PAGE_SIZE :], weights[row, skipped * WEIGHT_WORDS :]
            if layer.cap:
                soft_cap(own[first:end], 1.0, layer.cap / math.log(2))
            weigh_int8(own, first, end, pages, kv, kv_head, own_weights, totals[row:])


@kernel()
def _mix(
    queries: Floats,
    members: Longs,
    reads: Longs,
    kv_head: int,
    layer: AttentionLayer,
    kv: Floats,
    tokens: Tokens,
    sums: Floats,
    totals: Floats,
) -> None:
    """Add each query's weighted values to `sums` [rows, width], and set `totals` [rows] to its weights' total."""
    rows, group = len(queries), len(queries) // len(members)
    paired = layer.format == BFLOAT16
    if paired:
        exact, queries = queries, np.empty((rows, queries.shape[1] // 2), np.float32)
        round_to_bfloat16(exact.reshape(-1), queries.reshape(-1))

    origin = reads[0, 1]
    scores = aligned_empty(rows, reads[-1, 1] - origin + PAGE_SIZE + 16)
    _sweep(reads, group, kv, kv_head, layer.format, False, queries, scores)
    weights = np.empty((rows, scores.shape[1] // 2 + 8), np.float32) if paired else scores
    _weigh(scores, origin, members, layer, tokens, weights, totals)
    _sweep(reads, group, kv, kv_head, layer.format, True, weights, sums)


@kernel()
def _mix_int8(
    queries: Floats,
    members: Longs,
    reads: Longs,
    kv_head: int,
    layer: AttentionLayer,
    kv: Floats,
    tokens: Tokens,
    sums: Floats,
    totals: Floats,
) -> None:
    """As `_mix`. Keys and values are stored rotated, so the queries are rotated too, and the sums are rotated back."""
    rows, group = len(queries), len(queries) // len(members)
    rounded = np.empty((rows, 1 + queries.shape[1] // 2), np.float32)
    round_queries(queries, layer.scale, rounded)

    origin = reads[0, 1]
    scores = aligned_empty(rows, reads[-1, 1] - origin + PAGE_SIZE + 16)
    sweep_int8(reads, group, kv, kv_head, False, rounded, scores)
    weights = np.empty((rows, scores.shape[1] // PAGE_SIZE * WEIGHT_WORDS), np.float32)
    _weigh_int8(scores, origin, members, layer, tokens, kv, kv_head, weights, totals)
    sweep_int8(reads, group, kv, kv_head, True, weights, sums)
    rotate_blocks(sums.reshape(-1))


@kernel(allocates=False)
def _load_queries(
    members: Longs, kv_head: int, projected: Floats, layer: AttentionLayer, tokens: Tokens, queries: Floats
) -> None:
    group = len(queries) // len(members)
    for member, token in enumerate(members):
        rotary = layer.rotary[tokens.rotary_rows[token]]
        for own in range(group):
            query = queries[member * group + own]
            apply_rope(projected[token, kv_head * group + own], layer.query_norm, layer.eps, rotary, query)
            query[projected.shape[2] :] = 0


@kernel(allocates=False)
def _store_outputs(
    members: Longs, kv_head: int, projected: Floats, layer: AttentionLayer, sums: Floats, totals: Floats, out: Floats
) -> None:
    head_dim, group = projected.shape[2], len(sums) // len(members)
    for member, token in enumerate(members):
        for own in range(group):
            row, head = member * group + own, kv_head * group + own
            mixed = out[token, head * head_dim :]
            scale_into(sums[row, :head_dim], _ONE / totals[row], mixed)
            if layer.gated:
                gate = projected[token, projected.shape[1] - layer.heads + head]
                for index in range(head_dim):
                    mixed[index] /= _ONE + exp(-gate[index])


@kernel()
def _attend_group(
    members: Longs, kv_head: int, projected: Floats, layer: AttentionLayer, kv: Floats, tokens: Tokens, out: Floats
) -> None:
    head_dim, group = projected.shape[2], layer.heads // kv.shape[2]
    rows, width = len(members) * group, padded_width(head_dim, layer.format)
    reads = _find_reads(members, tokens, layer.window)
    queries = aligned_empty(rows, width if layer.format == INT8 else head_dim + head_dim % 2)
    _load_queries(members, kv_head, projected, layer, tokens, queries)
    sums, totals = aligned_empty(rows, width), np.empty(rows, np.float32)
    clear(sums.reshape(-1))
    if layer.format == INT8:
        _mix_int8(queries, members, reads, kv_head, layer, kv, tokens, sums, totals)
    else:
        _mix(queries, members, reads, kv_head, layer, kv, tokens, sums, totals)
    _store_outputs(members, kv_head, projected, layer, sums, totals, out)


@kernel()
def attend(
    projected: Floats, layer: AttentionLayer, kv: Floats, tokens: Tokens, order: Longs, out: Floats, team: Longs
) -> None:
    """Fill `out` [T, heads * head_dim]. `order` is the batch's `sharing_order`."""
    kv_heads = kv.shape[2]
    size = max(1, min(_GROUP_TOKENS, len(order) * kv_heads // (2 * team[THREADS])))
    groups = -(-len(order) // size)
    parallel_for(team, groups * kv_heads, _attend_task, (projected, layer, kv, tokens, order, groups, out))


@kernel()
def _attend_task(
    task: int,
    projected: Floats,
    layer: AttentionLayer,
    kv: Floats,
    tokens: Tokens,
    order: Longs,
    groups: int,
    out: Floats,
) -> None:
    index, kv_head = divmod(task, kv.shape[2])
    members = order[len(order) * index // groups : len(order) * (index + 1) // groups]
    _attend_group(members, kv_head, projected, layer, kv, tokens, out)
