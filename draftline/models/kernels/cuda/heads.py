"""Everything between the fused projection and attention, in one launch: head norms, RoPE and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from draftline.models.batch import Batch
from draftline.models.kernels.cuda.launch import launch, padded, rows_in_tile, tiles
from draftline.models.kernels.cuda.rowwise import inverse_rms
from draftline.models.kernels.operands import AttentionOperands


def prepare_heads(projected: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch) -> Tensor:
    """Write keys and values into `kv` [pages, 2, kv_heads, page_size, head_dim]. Gives the queries [T, heads, dim]."""
    spec, count, tensors = layer.spec, projected.shape[0], batch.tensors
    queries = projected.new_empty(count, spec.heads, spec.head_dim)
    norms = layer.query_norm, layer.key_norm, layer.value_norm
    rows = rows_in_tile(spec.head_dim)
    launch(
        prepare_head_rows,
        (tiles(count * (spec.heads + 2 * spec.kv_heads), rows),),
        projected,
        queries,
        kv,
        batch.rotary(layer.rotary, spec.rope),
        *(norm and norm.weight for norm in norms),
        positions=tensors.positions,
        rotary_rows=tensors.rotary_rows,
        owners=tensors.owners,
        block_tables=tensors.block_tables,
        table_stride=tensors.block_tables.stride(0),
        count=count,
        EPS=next((norm.eps for norm in norms if norm), 0.0),
        WIDTH=projected.shape[1],
        HEADS=spec.heads,
        KV_HEADS=spec.kv_heads,
        HEAD_DIM=spec.head_dim,
        PADDED_DIM=padded(spec.head_dim),
        HALF=layer.rotary.shape[2],
        PAGE_SIZE=kv.shape[3],
        ROWS=rows,
    )
    return queries


@triton.jit
def _normalised(x: tl.tensor, scale: tl.tensor, weight: tl.tensor, dims: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    if weight is not None:
        x = tl.where(chosen, x * scale * tl.load(weight + dims), x)
    return x


# These values and alignments change from step to step, and Triton would compile again for each combination.
@triton.jit(do_not_specialize=["positions", "rotary_rows", "owners", "block_tables", "table_stride", "count"])
def prepare_head_rows(
    projected: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    rotary: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    positions: tl.tensor,
    rotary_rows: tl.tensor,
    owners: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    count: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # A row is one head of one token: its queries come first, then its keys, then its values.
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token, head = (rows // (HEADS + 2 * KV_HEADS)).to(tl.int64), rows % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real = (token < count) & (dims < HEAD_DIM)
    position = tl.load(positions + token, mask=token < count, other=0)

    source, safe_dims = projected + token * WIDTH + head * HEAD_DIM, tl.minimum(dims, HEAD_DIM - 1)
    x = tl.load(source + dims, mask=real, other=0.0).to(tl.float32)
    scale = inverse_rms(x, HEAD_DIM, EPS)
    x = _normalised(x, scale, query_norm, safe_dims, is_query)
    x = _normalised(x, scale, key_norm, safe_dims, is_key)
    x = _normalised(x, scale, value_norm, safe_dims, is_value)
    if HALF > 0:
        # With j = i + HALF: (x_i, x_j) becomes (x_i cos - x_j sin, x_j cos + x_i sin).
        turns = real & (dims < 2 * HALF) & (head < HEADS + KV_HEADS)
        partners = (dims + HALF) % (2 * HALF)
        other = tl.load(source + partners, mask=turns, other=0.0).to(tl.float32)
        other = _normalised(other, scale, query_norm, partners, is_query)
        other = _normalised(other, scale, key_norm, partners, is_key)
        rotary_row = tl.load(rotary_rows + token, mask=token < count, other=0)
        cosines = rotary + rotary_row.to(tl.int64) * (2 * HALF) + dims % HALF
        cos, sin = tl.load(cosines, mask=turns, other=1.0), tl.load(cosines + HALF, mask=turns, other=0.0)
        x = x * cos + other * tl.where(dims < HALF, -sin, sin)

    tl.store(queries + (token * HEADS + head) * HEAD_DIM + dims, x, mask=real & is_query)
    owner = tl.load(owners + token, mask=token < count, other=0).to(tl.int64)
    page = tl.load(block_tables + owner * table_stride + position // PAGE_SIZE).to(tl.int64)  # pools outgrow int32
    place = (page * 2 * KV_HEADS + head - HEADS) * PAGE_SIZE + position % PAGE_SIZE
    tl.store(kv + place * HEAD_DIM + dims, x, mask=real & (head >= HEADS))
