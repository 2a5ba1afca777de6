"""Causal attention over paged keys and values, read in place, for any mix of prefill chunks, next tokens and drafts.

The packed tokens are cut into tiles at the start of every sequence and at every multiple of TOKENS. A program
takes one tile and one key head, with all the query heads that share it, so it finds its work without a search.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline.models.batch import BatchTensors

_SMALLEST_DOT = 16  # tl.dot takes no shorter side
_TILE_BYTES = 16 << 10  # for each of queries, keys and values, so that they fit in shared memory
_LARGEST_TILE = 64


def paged_attention(queries: Tensor, kv: Tensor, batch: BatchTensors, first_position: int) -> Tensor:
    """`queries` and the result are [T, heads, head_dim]; `kv` is [pages, 2, kv_heads, page_size, head_dim]."""
    queries = queries.contiguous()
    out = torch.empty_like(queries)
    tokens, heads, head_dim = queries.shape
    kv_heads, page_size = kv.shape[2:4]
    sequences, table_width = batch.block_tables.shape
    group = heads // kv_heads
    padded_dim = max(triton.next_power_of_2(head_dim), _SMALLEST_DOT)
    tile = min(max(_TILE_BYTES // (padded_dim * kv.element_size()), _SMALLEST_DOT), _LARGEST_TILE)
    decoding = tokens * group <= sequences * _SMALLEST_DOT
    rows = max(_SMALLEST_DOT if decoding else tile, triton.next_power_of_2(group))
    tile_tokens = rows // group
    with torch.cuda.device_of(queries):  # Triton launches on the thread's current GPU, wherever the tensors are
        attend_tile[sequences + (tokens - 1) // tile_tokens, kv_heads](
            queries,
            kv,
            out,
            batch.positions,
            batch.owners,
            batch.offsets,
            batch.block_tables,
            sequences,
            table_width,
            first_position,
            SCALE=math.log2(math.e) / math.sqrt(head_dim),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_DIM=head_dim,
            PADDED_DIM=padded_dim,
            PAGE_SIZE=page_size,
            TOKENS=tile_tokens,
            ROWS=rows,
            KEYS=tile,
            num_stages=2,
            enable_fp_fusion=True,
        )
    return out


# These values and alignments change from step to step, and Triton would compile again for each combination.
@triton.jit(
    do_not_specialize=["positions", "owners", "offsets", "block_tables", "sequences", "table_width", "first_position"]
)
def attend_tile(
    queries: tl.tensor,
    kv: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    offsets: tl.tensor,
    block_tables: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    first_position: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    if tile < sequences:
        sequence = tile
        first = tl.load(offsets + sequence)
    else:
        first = (tile - sequences + 1) * TOKENS
        sequence = tl.load(owners + first)
        if first == tl.load(offsets + sequence):
            return  # a sequence starts here too, and that program has the tile
    end = tl.minimum((first // TOKENS + 1) * TOKENS, tl.load(offsets + sequence + 1))

    # A row is one query head of one token. Spare rows repeat the last token, and are not stored.
    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    real_rows, real_dims = first + rows // GROUP < end, dims < HEAD_DIM
    tokens = tl.minimum(first + rows // GROUP, end - 1)
    heads = (tokens.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    cells = heads[:, None] * HEAD_DIM + dims[None, :]
    query = tl.load(queries + cells, mask=real_dims[None, :], other=0.0)  # [ROWS, PADDED_DIM]
    newest = tl.load(positions + tokens)  # [ROWS], the last position that each row sees
    oldest = tl.minimum(newest, first_position)
    length = tl.load(positions + end - 1) + 1
    table = block_tables + sequence.to(tl.int64) * table_width

    # Softmax a block of keys at a time, in base 2. `peak` starts finite, as a whole block may be hidden from a row.
    peak = tl.full([ROWS], -1e30, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for block in range(0, length, KEYS):
        seen = block + tl.arange(0, KEYS)
        # Memory past the end may hold NaN, which even a weight of zero would spread, so it is never loaded.
        written = (seen < length)[:, None] & real_dims[None, :]
        pages = tl.load(table + seen // PAGE_SIZE, mask=seen < length, other=0).to(tl.int64)  # pools outgrow int32
        places = (pages * 2 * KV_HEADS + kv_head) * PAGE_SIZE + seen % PAGE_SIZE
        key_cells = kv + places[:, None] * HEAD_DIM + dims[None, :]  # [KEYS, PADDED_DIM]
        keys = tl.load(key_cells, mask=written, other=0.0)
        values = tl.load(key_cells + KV_HEADS * PAGE_SIZE * HEAD_DIM, mask=written, other=0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * SCALE  # [ROWS, KEYS]
        visible = (seen[None, :] >= oldest[:, None]) & (seen[None, :] <= newest[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak
    tl.store(out + cells, (mixed / mass[:, None]).to(query.dtype), mask=real_rows[:, None] & real_dims[None, :])
