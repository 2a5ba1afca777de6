"""Paged attention that reads pages in place, and reads a page once for all the neighbouring queries that share it.

`pages` has the layout of `kv` and `projected`.
"""

import numpy as np

from draftline.models.kernels.cpu.int8_pages import KEYS, VALUES, apply_scales, sweep_int8
from draftline.models.kernels.cpu.linear import BFLOAT16, INT8, WIDENED
from draftline.models.kernels.cpu.pages import PAGE_SIZE, AttentionLayer, Tokens, padded_width, rotate
from draftline.models.kernels.cpu.parallel import THREADS, parallel_for
from draftline.models.kernels.cpu.processor import PANEL, TILE_ROWS
from draftline.models.kernels.cpu.quantise import SHORTS_BYTES, SHORTS_GROUP, rotate_blocks, round_to_shorts
from draftline.models.kernels.cpu.rowwise import round_to_bfloat16, soft_cap
from draftline.models.kernels.cpu.simd import Floats, Longs, exp, kernel, maximum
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


@kernel()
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


@kernel()
def _exponentiate(scores: Floats, scale: np.float32) -> np.float32:
    best, total = maximum(scores), np.float32(0)
    for index in range(len(scores)):
        scores[index] = exp((scores[index] - best) * scale)
        total += scores[index]
    return total


@kernel()
def _visible(position: int, layer: AttentionLayer, origin: int) -> tuple[int, int]:
    """The first and the end of the positions that a token attends to, counted from `origin`."""
    return max(min(layer.first_position, position), position + 1 - layer.window) - origin, position + 1 - origin


@kernel()
def _weigh(scores: Floats, layer: AttentionLayer) -> np.float32:
    """Turn scores into the softmax's numerators. Gives their total."""
    if layer.cap:
        soft_cap(scores, layer.scale, layer.cap)
    return _exponentiate(scores, np.float32(1 if layer.cap else layer.scale))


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
    scores = np.empty((rows, reads[-1, 1] - origin + PAGE_SIZE + 16), np.float32)
    _sweep(reads, group, kv, kv_head, layer.format, False, queries, scores)
    weights = np.empty((rows, scores.shape[1] // 2 + 8), np.float32) if paired else scores
    for row in range(rows):
        first, end = _visible(tokens.positions[members[row // group]], layer, origin)
        totals[row] = _weigh(scores[row, first:end], layer)
        scores[row, :first] = 0
        page_end = -(-end // PAGE_SIZE) * PAGE_SIZE
        scores[row, end:page_end] = 0
        if paired:
            round_to_bfloat16(scores[row, :page_end], weights[row])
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
    rounded = np.empty((rows, queries.shape[1] // SHORTS_GROUP * SHORTS_BYTES // 4), np.float32)
    rotate_blocks(queries.reshape(-1))
    round_to_shorts(queries.reshape(-1), rounded.reshape(-1))

    origin = reads[0, 1]
    scores = np.empty((rows, reads[-1, 1] - origin + PAGE_SIZE + 16), np.float32)
    sweep_int8(reads, group, kv, kv_head, KEYS, rounded, scores)
    weights = np.empty((rows, scores.shape[1] // SHORTS_GROUP * SHORTS_BYTES // 4), np.float32)
    for row in range(rows):
        token = members[row // group]
        first, end = _visible(tokens.positions[token], layer, origin)
        page_start, page_end = first // PAGE_SIZE * PAGE_SIZE, -(-end // PAGE_SIZE) * PAGE_SIZE
        table = tokens.block_tables[tokens.owners[token]]
        pages = table[(origin + page_start) // PAGE_SIZE : (origin + page_end) // PAGE_SIZE]
        apply_scales(scores[row, page_start:], pages, kv, kv_head, KEYS)
        totals[row] = _weigh(scores[row, first:end], layer)
        apply_scales(scores[row, page_start:], pages, kv, kv_head, VALUES)
        scores[row, :first] = 0
        scores[row, end:page_end] = 0
        round_to_shorts(scores[row, :page_end], weights[row])
    sweep_int8(reads, group, kv, kv_head, VALUES, weights, sums)
    rotate_blocks(sums.reshape(-1))


@kernel()
def _attend_group(
    members: Longs, kv_head: int, projected: Floats, layer: AttentionLayer, kv: Floats, tokens: Tokens, out: Floats
) -> None:
    head_dim, group = projected.shape[2], layer.heads // kv.shape[2]
    rows, width = len(members) * group, padded_width(head_dim, layer.format)
    reads = _find_reads(members, tokens, layer.window)
    queries = np.zeros((rows, width if layer.format == INT8 else head_dim + head_dim % 2), np.float32)
    for row in range(rows):
        token = members[row // group]
        head = projected[token, kv_head * group + row % group]
        rotate(head, layer.query_norm, layer.eps, layer.rotary[tokens.rotary_rows[token]], queries[row])

    totals = np.empty(rows, np.float32)
    sums = np.zeros((rows, width), np.float32)
    if layer.format == INT8:
        _mix_int8(queries, members, reads, kv_head, layer, kv, tokens, sums, totals)
    else:
        _mix(queries, members, reads, kv_head, layer, kv, tokens, sums, totals)
    for row in range(rows):
        token, head = members[row // group], kv_head * group + row % group
        mixed, summed, scale = out[token, head * head_dim :], sums[row], _ONE / totals[row]
        for index in range(head_dim):
            mixed[index] = summed[index] * scale
        if layer.gated:
            gate = projected[token, layer.heads + 2 * kv.shape[2] + head]
            for index in range(head_dim):
                mixed[index] /= _ONE + exp(-gate[index])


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
