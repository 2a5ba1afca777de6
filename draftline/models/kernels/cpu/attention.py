"""Paged attention that reads pages in place, and reads a page once for all the neighbouring queries that share it.

`kv` is [pages, 2, kv_heads, page_size * width], where width is head_dim rounded up to whole panels. A page's keys
are stored [width, page_size] and its values [page_size, width], so that both are ready-made matrix panels.
"""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from draftline.models.kernels.cpu.linear import Floats, normalise
from draftline.models.kernels.cpu.simd import PANEL, TILE_ROWS, exp, kernel, maximum, tile_float32

Ints = NDArray[np.int32]

PAGE_SIZE = 32
_GROUP_TOKENS = 16  # queries attended together
_ONE = np.float32(1)


@kernel()
def _rotate(head: Floats, norm: Floats, eps: float, rotary: Floats, out: Floats) -> None:
    if len(norm):
        normalise(head, norm, eps, out)
    else:
        for index in range(len(head)):
            out[index] = head[index]
    cos, sin, upper = rotary[0], rotary[1], out[rotary.shape[1] :]
    for index in range(len(cos)):
        low, high = out[index], upper[index]
        out[index] = low * cos[index] - high * sin[index]
        upper[index] = high * cos[index] + low * sin[index]


@kernel()
def _store_head(
    projected: Floats,
    heads: int,
    key_norm: Floats,
    eps: float,
    rotary: Floats,
    kv: Floats,
    pages: Ints,
    positions: Ints,
    kv_head: int,
) -> None:
    head_dim, width = projected.shape[2], kv.shape[3] // PAGE_SIZE
    key = np.empty(head_dim, np.float32)
    for token in range(len(projected)):
        place = positions[token] % PAGE_SIZE
        _rotate(projected[token, heads + kv_head], key_norm, eps, rotary[positions[token]], key)
        value = projected[token, heads + kv.shape[2] + kv_head]
        keys, values = kv[pages[token], 0, kv_head, place:], kv[pages[token], 1, kv_head, place * width :]
        for index in range(head_dim):
            keys[index * PAGE_SIZE] = key[index]
        for index in range(head_dim):
            values[index] = value[index]
        values[head_dim:width] = 0


@kernel(parallel=True)
def store_kv(
    projected: Floats,  # [T, all heads, head_dim]
    heads: int,
    key_norm: Floats,
    eps: float,
    rotary: Floats,
    kv: Floats,
    page_tables: Ints,
    owners: Ints,
    positions: Ints,
) -> None:
    pages = np.empty(len(projected), np.int32)
    for token in range(len(projected)):
        pages[token] = page_tables[owners[token], positions[token] // PAGE_SIZE]
    if len(projected) <= 2:
        for kv_head in range(kv.shape[2]):
            _store_head(projected, heads, key_norm, eps, rotary, kv, pages, positions, kv_head)
    else:
        for kv_head in prange(kv.shape[2]):
            _store_head(projected, heads, key_norm, eps, rotary, kv, pages, positions, np.int64(kv_head))


@kernel()
def _find_reads(tokens: NDArray[np.int64], page_tables: Ints, owners: Ints, positions: Ints) -> NDArray[np.int64]:
    """Rows of (page, its first position, first token, end token, places in use): one for each run of
    neighbouring `tokens` that have the same page at the same place in their tables.
    """
    longest = 0
    for token in tokens:
        longest = max(longest, positions[token] // PAGE_SIZE + 1)
    reads = np.empty((longest * len(tokens), 5), np.int64)
    count = 0
    for index in range(longest):
        start = index * PAGE_SIZE
        previous = -1
        for member, token in enumerate(tokens):
            page = page_tables[owners[token], index] if positions[token] >= start else -1
            if page >= 0:
                if page != previous:
                    reads[count, 0], reads[count, 1], reads[count, 2], reads[count, 4] = page, start, member, 0
                    count += 1
                reads[count - 1, 3] = member + 1
                reads[count - 1, 4] = max(reads[count - 1, 4], min(PAGE_SIZE, positions[token] + 1 - start))
            previous = page
    return reads[:count]


@kernel()
def _sweep(
    reads: NDArray[np.int64], group: int, kv: Floats, kv_head: int, values: bool, a: Floats, c: Floats, head_dim: int
) -> None:
    """Multiply by every page read: queries `a` by keys into scores `c`, or weights `a` by values into sums `c`."""
    width = kv.shape[3] // PAGE_SIZE
    base = np.int64(kv.ctypes.data) + values * kv.strides[1] + kv_head * kv.strides[2]
    for read in range(len(reads)):
        start, first, last = reads[read, 1], reads[read, 2] * group, reads[read, 3] * group
        page = base + reads[read, 0] * kv.strides[0]
        depth, columns = (reads[read, 4], width) if values else (head_dim, PAGE_SIZE)
        ahead = base + reads[min(read + 1, len(reads) - 1), 0] * kv.strides[0]
        tiles = -(-(last - first) // TILE_ROWS)
        ahead_stride = 4 * PANEL // tiles
        for tile in range(tiles):
            row = first + (last - first) * tile // tiles
            count = first + (last - first) * (tile + 1) // tiles - row
            a_at = np.int64(a.ctypes.data) + row * a.strides[0] + (4 * start if values else 0)
            c_at = np.int64(c.ctypes.data) + row * c.strides[0] + (0 if values else 4 * start)
            for offset in range(0, 4 * columns, 4 * PANEL):
                b_at, c_stride = page + offset, c.strides[0]
                tile_float32(
                    count,
                    a_at,
                    a.strides[0],
                    b_at,
                    4 * columns,
                    depth,
                    c_at + offset,
                    c_stride,
                    values,
                    ahead,
                    ahead_stride,
                )
                ahead += depth * ahead_stride


@kernel()
def _exponentiate(scores: Floats, scale: np.float32) -> np.float32:
    best, total = maximum(scores), np.float32(0)
    for index in range(len(scores)):
        scores[index] = exp((scores[index] - best) * scale)
        total += scores[index]
    return total


@kernel()
def _attend_group(
    tokens: NDArray[np.int64],
    kv_head: int,
    projected: Floats,
    query_norm: Floats,
    eps: float,
    rotary: Floats,
    first_position: int,
    kv: Floats,
    page_tables: Ints,
    owners: Ints,
    positions: Ints,
    out: Floats,
) -> None:
    _, heads, head_dim = out.shape
    group = heads // kv.shape[2]
    rows = len(tokens) * group
    reads = _find_reads(tokens, page_tables, owners, positions)
    queries = np.empty((rows, head_dim), np.float32)
    for row in range(rows):
        token = tokens[row // group]
        _rotate(
            projected[token, kv_head * group + row % group], query_norm, eps, rotary[positions[token]], queries[row]
        )

    scores = np.empty((rows, reads[-1, 1] + PAGE_SIZE + 16), np.float32)
    _sweep(reads, group, kv, kv_head, False, queries, scores, head_dim)
    totals = np.empty(rows, np.float32)
    for row in range(rows):
        position = positions[tokens[row // group]]
        first = min(first_position, position)
        totals[row] = _exponentiate(scores[row, first : position + 1], np.float32(head_dim**-0.5))
        scores[row, :first] = 0
        scores[row, position + 1 : (position // PAGE_SIZE + 1) * PAGE_SIZE] = 0

    sums = np.zeros((rows, kv.shape[3] // PAGE_SIZE), np.float32)
    _sweep(reads, group, kv, kv_head, True, scores, sums, head_dim)
    gates = heads + 2 * kv.shape[2]
    for row in range(rows):
        token, head = tokens[row // group], kv_head * group + row % group
        mixed, summed, scale = out[token, head], sums[row], _ONE / totals[row]
        for index in range(head_dim):
            mixed[index] = summed[index] * scale
        if projected.shape[1] > gates:
            gate = projected[token, gates + head]
            for index in range(head_dim):
                mixed[index] /= _ONE + exp(-gate[index])


@kernel(parallel=True)
def attend(
    projected: Floats,  # [T, all heads, head_dim]
    query_norm: Floats,
    eps: float,
    rotary: Floats,
    first_position: int,
    kv: Floats,
    page_tables: Ints,
    owners: Ints,
    positions: Ints,
    order: NDArray[np.int64],
    out: Floats,  # [T, heads, head_dim]
    threads: int,
) -> None:
    kv_heads = kv.shape[2]
    size = max(1, min(_GROUP_TOKENS, len(order) * kv_heads // (2 * threads)))
    groups = -(-len(order) // size)
    for thread in prange(threads):
        for item in range(np.int64(thread), groups * kv_heads, threads):  # interleaved: later groups see more keys
            index = item // kv_heads
            tokens = order[len(order) * index // groups : len(order) * (index + 1) // groups]
            _attend_group(
                tokens,
                item % kv_heads,
                projected,
                query_norm,
                eps,
                rotary,
                first_position,
                kv,
                page_tables,
                owners,
                positions,
                out,
            )
