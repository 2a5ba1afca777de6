"""Matrix products over weights packed in panels of PANEL outputs, with the norm or activation before them fused in."""

from typing import NamedTuple

import numpy as np

from draftline.models.kernels.cpu.parallel import THREADS, parallel_for
from draftline.models.kernels.cpu.processor import PANEL, TILE_ROWS
from draftline.models.kernels.cpu.quantise import HEADER_BYTES, quantise
from draftline.models.kernels.cpu.rowwise import bfloat16_bits, gelu_gate, normalise, round_to_bfloat16, silu_gate
from draftline.models.kernels.cpu.runs import scale_into
from draftline.models.kernels.cpu.simd import Floats, Ints, Longs, aligned_empty, claim, kernel
from draftline.models.kernels.cpu.tiles import tile_bfloat16, tile_float32, tile_int8, tile_int8_pairs, tile_widened

FLOAT32, WIDENED, ROUNDED, BFLOAT16, INT8, INT8_PAIRS = range(6)
"""Formats. WIDENED stores bfloat16 and multiplies in float32. ROUNDED does too, with its inputs rounded to bfloat16."""
PLAIN, NORM, SILU, GELU = range(4)
"""What is done to the input first."""

_BLOCK_BYTES = 192 * 1024  # of inputs kept in L2 while the weights stream past
_RUN_BYTES = 96 * 1024  # of weights that a thread claims at a time


class Panels(NamedTuple):
    words: Ints  # [matrices, panels, steps, words a step]
    format: int
    group: int
    """How many inputs a step takes."""


class Staging(NamedTuple):
    kind: int
    norm: Floats  # [inputs], for NORM
    eps: float


@kernel(allocates=False)
def _stage(x: Floats, staging: Staging, format: int, group: int, scratch: Floats, staged: Floats) -> None:
    """Prepare rows of input as the format's tile reads them. `scratch` is as long as the inputs and their padding."""
    inputs, depth = x.shape[1] // 2 if staging.kind >= SILU else x.shape[1], len(scratch)
    for row in range(len(x)):
        given, out = x[row], staged[row]
        values = scratch if format >= ROUNDED else out
        if staging.kind == NORM:
            normalise(given, staging.norm, staging.eps, values)
        elif staging.kind == SILU:
            silu_gate(given, given[inputs:], values)
        elif staging.kind == GELU:
            gelu_gate(given, given[inputs:], values)
        else:
            scale_into(given, 1.0, values)
        values[inputs:depth] = 0
        if format >= INT8:
            quantise(values, group, True, out)
        elif format == BFLOAT16:
            round_to_bfloat16(scratch, out)
        elif format == ROUNDED:
            words = out.view(np.uint32)
            for index in range(depth):
                words[index] = np.uint32(bfloat16_bits(values[index])) << np.uint32(16)


@kernel()
def _blocks(offsets: Ints, row_bytes: int) -> Longs:
    """Rows of (matrix, first row, end row): each matrix's rows, cut evenly into blocks that stay in the cache."""
    most = max(6 * TILE_ROWS, _BLOCK_BYTES // row_bytes)
    blocks, count = np.empty((len(offsets) + offsets[-1] // most, 3), np.int64), 0
    for matrix in range(len(offsets) - 1):
        first, end = offsets[matrix], offsets[matrix + 1]
        parts, tiles = -(-(end - first) // most), -(-(end - first) // TILE_ROWS)
        for part in range(parts):
            blocks[count, 0], blocks[count, 1] = matrix, first + tiles * part // parts * TILE_ROWS
            blocks[count, 2] = min(first + tiles * (part + 1) // parts * TILE_ROWS, end)
            count += 1
    return blocks[:count]


@kernel()
def _multiply(_: int, x: Floats, panels: Panels, blocks: Longs, out: Floats, accumulate: bool, claims: Longs) -> None:
    """Multiply blocks of rows by panels until none is left. Threads claim them in runs, so a slow one delays little.

    `claims` holds the number of runs taken, and a run's length.
    """
    words, format, outputs, run = panels.words, panels.format, out.shape[1], claims[1]
    count, depth, stride, x_stride = words.shape[1], words.shape[2], words.strides[2], x.strides[0]
    base, items = np.int64(words.ctypes.data), len(blocks) * count
    # A short int8 group ends often, so its float sums need registers too.
    tile_rows = min(TILE_ROWS, 6) if format == INT8 and panels.group < 256 else TILE_ROWS
    edge = np.empty((TILE_ROWS, PANEL), np.float32)
    item = claim(claims) * run
    while item < items:
        block, panel = divmod(item, count)
        item = item + 1 if (item + 1) % run else claim(claims) * run
        first, rows = blocks[block, 1], blocks[block, 2] - blocks[block, 1]
        b = base + (blocks[block, 0] * count + panel) * words.strides[1]
        # The tiles of this panel share out the fetching of the next.
        tiles, following = -(-rows // tile_rows), min(item, items - 1)
        ahead = base + (blocks[following // count, 0] * count + following % count) * words.strides[1]
        hop, column = -(-stride // tiles), panel * PANEL
        whole = column + PANEL <= outputs
        for tile in range(tiles):
            row = first + rows * tile // tiles
            height = first + rows * (tile + 1) // tiles - row
            a = np.int64(x.ctypes.data) + row * x_stride
            c, c_stride = np.int64(out.ctypes.data) + row * out.strides[0] + 4 * column, out.strides[0]
            if not whole:
                c, c_stride = np.int64(edge.ctypes.data), edge.strides[0]
            args = height, a, x_stride, b, stride, depth, c, c_stride, accumulate and whole, ahead, hop
            if format == INT8_PAIRS:
                tile_int8_pairs(*args)
            elif format == INT8:
                tile_int8(*args)
            elif format == BFLOAT16:
                tile_bfloat16(*args)
            elif format == FLOAT32:
                tile_float32(*args)
            else:
                tile_widened(*args)
            ahead += depth * hop
            for i in range(0 if whole else height):
                for j in range(outputs - column):
                    out[row + i, column + j] = edge[i, j] + (out[row + i, column + j] if accumulate else 0)


@kernel()
def project(
    x: Floats,
    staging: Staging,
    panels: Panels,
    offsets: Ints,
    sources: Ints,
    out: Floats,
    accumulate: bool,
    team: Longs,
) -> None:
    """Set or add to `out` [rows, outputs]. Rows `offsets[m]` to `offsets[m + 1]` take matrix m; with no `offsets`,
    all take the first. Row r takes row `sources[r]` of `x`; with no `sources`, row r.
    """
    rows, format, group, steps = len(x), panels.format, panels.group, panels.words.shape[2]
    threads = team[THREADS]
    step_words = (HEADER_BYTES + group) // 4 if format >= INT8 else 1
    staged = np.empty((rows, steps * step_words + 16), np.float32)  # padded, so that rows fall in different cache sets
    if rows <= TILE_ROWS:
        _stage_share(0, 1, x, staging, panels, staged)
    else:
        parallel_for(team, threads, _stage_share, (threads, x, staging, panels, staged))
    inputs = _gather(staged, sources)
    blocks, claims = _share_out(inputs, panels, offsets, threads)
    parallel_for(team, threads, _multiply, (inputs, panels, blocks, out, accumulate, claims))


@kernel()
def _stage_share(share: int, shares: int, x: Floats, staging: Staging, panels: Panels, staged: Floats) -> None:
    first, end = len(x) * share // shares, len(x) * (share + 1) // shares
    scratch = aligned_empty(1, panels.words.shape[2] * panels.group)[0]
    _stage(x[first:end], staging, panels.format, panels.group, scratch, staged[first:end])


@kernel()
def _gather(staged: Floats, sources: Ints) -> Floats:
    if not len(sources):
        return staged
    gathered = np.empty((len(sources), staged.shape[1]), np.float32)
    for row in range(len(sources)):
        source, copy = staged[sources[row]], gathered[row]
        for index in range(len(source)):
            copy[index] = source[index]
    return gathered


@kernel()
def _share_out(x: Floats, panels: Panels, offsets: Ints, threads: int) -> tuple[Longs, Longs]:
    blocks = _blocks(offsets if len(offsets) else np.array([0, len(x)], np.int32), x.strides[0])
    items = len(blocks) * panels.words.shape[1]
    return blocks, np.array([0, max(1, min(_RUN_BYTES // panels.words.strides[1], items // (12 * threads)))])
