"""Causal attention over paged keys and values, read in place, for any mix of prefill chunks, next tokens and drafts.

The packed tokens are cut into tiles at the start of every sequence and at every multiple of TOKENS. A program
takes one tile and one key head, with all the query heads that share it, so it finds its work without a search.

A token gets the same bits in any batch. The tile's shape is fixed for a model, blocks of keys count from position 0,
and a block that a token cannot see changes nothing. Each SPLIT positions have an online softmax of their own, and
those are merged in order: by the same program or, when there are too few tokens to fill the GPU, by a second launch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline.models.batch import BatchTensors
from draftline.models.kernels.cuda.launch import SMALLEST_DOT, launch, padded, tiles
from draftline.models.kernels.operands import AttentionOperands

SPLIT = 1024
_TILE_BYTES = 16 << 10  # for each of keys and values, so that they fit in shared memory
_LARGEST_TILE = 64
_ENOUGH_PROGRAMS = 256
_MOST_PARTIAL_CELLS = 32 << 20
_NO_WINDOW = 1 << 30
_LOG2_E = math.log2(math.e)


def paged_attention(
    queries: Tensor, projected: Tensor, layer: AttentionOperands, kv: Tensor, batch: BatchTensors
) -> Tensor:
    """Gives [T, heads * head_dim], from `queries` [T, heads, head_dim]. `projected` holds the output gate, if any."""
    spec, page_size = layer.spec, kv.shape[3]
    count, heads, head_dim = queries.shape
    sequences, table_width = batch.block_tables.shape
    group, padded_dim = heads // spec.kv_heads, max(padded(head_dim), SMALLEST_DOT)
    keys = min(max(_TILE_BYTES // (padded_dim * kv.element_size()), SMALLEST_DOT), _LARGEST_TILE)
    rows = max(keys // 2, SMALLEST_DOT, padded(group))
    parts = tiles(table_width * page_size, SPLIT)
    if count * spec.kv_heads > _ENOUGH_PROGRAMS or parts * queries.numel() > _MOST_PARTIAL_CELLS:
        parts = 1

    out = queries.new_empty(count, heads * head_dim)
    # For each head and part: the weighted values, the running maximum and the sum of weights.
    partials = queries.new_empty((count * heads if parts > 1 else 1, parts, head_dim + 2), dtype=torch.float32)
    shared = {
        "gates": projected if spec.gated else None,
        "positions": batch.positions,
        "first_position": layer.first_position,
        "window": spec.window or _NO_WINDOW,
        "parts": parts,
        "KV_HEADS": spec.kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": padded_dim,
        "SPLIT": SPLIT,
    }
    launch(
        attend_tile,
        (sequences + (count - 1) // (rows // group), spec.kv_heads, parts),
        out,
        partials,
        queries,
        kv,
        owners=batch.owners,
        offsets=batch.offsets,
        block_tables=batch.block_tables,
        table_stride=batch.block_tables.stride(0),
        sequences=sequences,
        SCALE=spec.scale / spec.cap if spec.cap else spec.scale * _LOG2_E,
        CAP=(spec.cap or 0.0) * _LOG2_E,
        PAGE_SIZE=page_size,
        ROWS=rows,
        KEYS=keys,
        num_warps=4 if rows * padded_dim <= 4096 else 8,
        num_stages=2 if keys * padded_dim * kv.element_size() <= _TILE_BYTES else 1,
        **shared,
    )
    if parts > 1:
        launch(merge_parts, (count, spec.kv_heads), out, partials, ROWS=padded(group), **shared)
    return out


@triton.jit
def _oldest(newest: tl.tensor, first_position: tl.tensor, window: tl.tensor) -> tl.tensor:
    """The first position that a token at `newest` sees."""
    return tl.maximum(tl.minimum(newest, first_position), newest + 1 - window)


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, PADDED_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The running maximum starts finite, as a whole block may be hidden from a row."""
    return tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED_DIM], tl.float32)


@triton.jit
def _merged(
    peak: tl.tensor, mass: tl.tensor, mixed: tl.tensor, next_peak: tl.tensor, next_mass: tl.tensor, more: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, next_peak)
    fade, next_fade = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    return new_peak, mass * fade + next_mass * next_fade, mixed * fade[:, None] + more * next_fade[:, None]


@triton.jit
def _store_heads(
    out: tl.tensor,
    gates: tl.tensor,
    heads: tl.tensor,  # [ROWS], each row's token * HEADS + head
    result: tl.tensor,  # [ROWS, PADDED_DIM], like `real`
    real: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, result.shape[1])[None, :]
    if gates is not None:  # a token's gates follow its queries, keys and values
        cells = (heads + (heads // HEADS + 1) * (HEADS + 2 * KV_HEADS))[:, None] * HEAD_DIM + dims
        result *= tl.sigmoid(tl.load(gates + cells, mask=real, other=0.0).to(tl.float32))
    tl.store(out + heads[:, None] * HEAD_DIM + dims, result, mask=real)


# These values and alignments change from step to step, and Triton would compile again for each combination.
_VARYING = ["positions", "first_position", "window", "parts"]


@triton.jit(do_not_specialize=[*_VARYING, "owners", "offsets", "block_tables", "table_stride", "sequences"])
def attend_tile(
    out: tl.tensor,
    partials: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    gates: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    offsets: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    first_position: tl.tensor,
    window: tl.tensor,
    parts: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = ROWS // GROUP
    tile, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if tile < sequences:
        sequence = tile
        first = tl.load(offsets + sequence)
    else:
        first = (tile - sequences + 1) * TOKENS
        sequence = tl.load(owners + first)
        if first == tl.load(offsets + sequence):
            return  # a sequence starts here too, and that program has the tile
    end = tl.minimum((first // TOKENS + 1) * TOKENS, tl.load(offsets + sequence + 1))
    if first >= end:
        return  # an empty sequence, which pads a bucket
    # Some row of the tile sees each of the positions from `lowest` up to `stop`, and no others are read.
    lowest = tl.maximum(_oldest(tl.load(positions + first), first_position, window), part * SPLIT)
    stop = tl.load(positions + end - 1) + 1
    if parts > 1:
        stop = tl.minimum(stop, (part + 1) * SPLIT)
    if lowest >= stop:
        return

    # A row is one query head of one token. Spare rows repeat the last token, and are not stored.
    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    real_rows, real_dims = first + rows // GROUP < end, dims < HEAD_DIM
    tokens = tl.minimum(first + rows // GROUP, end - 1)
    heads = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    query = tl.load(queries + heads[:, None] * HEAD_DIM + dims, mask=real_dims, other=0.0)  # [ROWS, PADDED_DIM]
    newest = tl.load(positions + tokens)[:, None]
    oldest = _oldest(newest, first_position, window)
    table = block_tables + sequence.to(tl.int64) * table_stride

    all_peak, all_mass, all_mixed = _empty_softmax(ROWS, PADDED_DIM)
    for split in range(lowest // SPLIT * SPLIT, stop, SPLIT):
        peak, mass, mixed = _empty_softmax(ROWS, PADDED_DIM)
        for block in range(tl.maximum(split, lowest // KEYS * KEYS), tl.minimum(split + SPLIT, stop), KEYS):
            seen = block + tl.arange(0, KEYS)
            # Other memory may hold NaN, which even a weight of zero would spread.
            wanted = (seen >= lowest) & (seen < stop)
            pages = tl.load(table + seen // PAGE_SIZE, mask=wanted, other=0).to(tl.int64)  # pools outgrow int32
            places = (pages * 2 * KV_HEADS + kv_head) * PAGE_SIZE + seen % PAGE_SIZE
            key_cells, loaded = kv + places[:, None] * HEAD_DIM + dims, wanted[:, None] & real_dims
            keys = tl.load(key_cells, mask=loaded, other=0.0)  # [KEYS, PADDED_DIM]
            values = tl.load(key_cells + KV_HEADS * PAGE_SIZE * HEAD_DIM, mask=loaded, other=0.0)

            scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * SCALE  # [ROWS, KEYS], in base 2
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(2 * scores) - 1)  # CAP * tanh(scores)
            scores = tl.where((seen[None, :] >= oldest) & (seen[None, :] <= newest), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            mass = mass * fade + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
            peak = new_peak
        all_peak, all_mass, all_mixed = _merged(all_peak, all_mass, all_mixed, peak, mass, mixed)

    real = real_rows[:, None] & real_dims
    if parts > 1:
        own = partials + (heads * parts + part) * (HEAD_DIM + 2)
        tl.store(own[:, None] + dims, all_mixed, mask=real)
        tl.store(own + HEAD_DIM, all_peak, mask=real_rows)
        tl.store(own + HEAD_DIM + 1, all_mass, mask=real_rows)
    else:
        _store_heads(out, gates, heads, all_mixed / all_mass[:, None], real, KV_HEADS * GROUP, KV_HEADS, HEAD_DIM)


@triton.jit(do_not_specialize=_VARYING)
def merge_parts(
    out: tl.tensor,
    partials: tl.tensor,
    gates: tl.tensor,
    positions: tl.tensor,
    first_position: tl.tensor,
    window: tl.tensor,
    parts: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, rows, dims = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    heads = (token.to(tl.int64) * KV_HEADS + tl.program_id(1)) * GROUP + tl.minimum(rows, GROUP - 1)
    real = (rows < GROUP)[:, None] & (dims < HEAD_DIM)
    newest = tl.load(positions + token)
    peak, mass, mixed = _empty_softmax(ROWS, PADDED_DIM)
    for part in range(_oldest(newest, first_position, window) // SPLIT, newest // SPLIT + 1):
        own = partials + (heads * parts + part) * (HEAD_DIM + 2)
        more = tl.load(own[:, None] + dims, mask=real, other=0.0)
        peak, mass, mixed = _merged(peak, mass, mixed, tl.load(own + HEAD_DIM), tl.load(own + HEAD_DIM + 1), more)
    _store_heads(out, gates, heads, mixed / mass[:, None], real, KV_HEADS * GROUP, KV_HEADS, HEAD_DIM)
