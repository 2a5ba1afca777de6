"""The CPU's KV cache: how a page is laid out, and writing a token's keys and values to it.

`kv` is [pages, 2, kv_heads, words]. A page's keys are stored [width, page_size] and its values [page_size, width],
where width is head_dim rounded up to whole panels, so that both are ready-made matrix panels in one of `linear`'s
formats: FLOAT32, WIDENED, or BFLOAT16, in which a word holds two neighbours along the product's depth.
`int8_pages` has the layout of the format INT8.
`projected` is [T, all heads, head_dim].
"""

from typing import Any, NamedTuple

import numpy as np

from draftline.models.kernels.cpu.int8_pages import store_int8
from draftline.models.kernels.cpu.linear import BFLOAT16, INT8, WIDENED
from draftline.models.kernels.cpu.parallel import THREADS, parallel_for
from draftline.models.kernels.cpu.processor import LANES, PANEL
from draftline.models.kernels.cpu.quantise import HEADER_BYTES
from draftline.models.kernels.cpu.rowwise import bfloat16_bits, normalise
from draftline.models.kernels.cpu.runs import Run, over_runs, scale_into
from draftline.models.kernels.cpu.simd import Floats, Ints, Longs, aligned_empty, kernel
from draftline.models.kernels.matrices import HADAMARD_SIZE

PAGE_SIZE = 32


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
    format: int


class Tokens(NamedTuple):
    """As in `Batch`."""

    block_tables: Ints
    owners: Ints
    positions: Ints
    rotary_rows: Ints


@kernel(allocates=False)
def padded_width(head_dim: int, format: int) -> int:
    block = HADAMARD_SIZE if format == INT8 else PANEL
    return -(-head_dim // block) * block


@kernel(allocates=False, inline=True)
def _copy(head: Floats, norm: Floats, eps: float, out: Floats) -> None:
    if len(norm):
        normalise(head, norm, eps, out)
    else:
        scale_into(head, 1.0, out)


@over_runs
def _turn(builder: Any, run: Run, cosines: Any, sines: Any, lower: Any, upper: Any) -> None:
    cos, sin, low, high = map(run.load, (cosines, sines, lower, upper))
    run.store(lower, builder.fsub(builder.fmul(low, cos), builder.fmul(high, sin)))
    run.store(upper, builder.fadd(builder.fmul(high, cos), builder.fmul(low, sin)))


@kernel(allocates=False, inline=True)
def apply_rope(head: Floats, norm: Floats, eps: float, rotary: Floats, out: Floats) -> None:
    """Apply the head's norm, if it has one, and then RoPE. `rotary` holds the position's cosines and sines."""
    _copy(head, norm, eps, out)
    _turn(rotary[0], rotary[1], out, out[rotary.shape[1] :])


@kernel(allocates=False, inline=True)
def _store_widened(key: Floats, value: Floats, keys: Floats, values: Floats, offset: int) -> None:
    half = offset // PANEL * PANEL + 2 * (offset % LANES) + offset % PANEL // LANES
    key_halves, words = keys.view(np.uint16)[half:], values.view(np.uint32)[offset * len(value) // 2 :]
    for index in range(len(key)):
        key_halves[index * PAGE_SIZE] = bfloat16_bits(key[index])
    for panel in range(len(value) // PANEL):
        for lane in range(LANES):
            low, high = value[panel * PANEL + lane], value[panel * PANEL + LANES + lane]
            words[panel * LANES + lane] = np.uint32(bfloat16_bits(high)) << 16 | bfloat16_bits(low)


@kernel(allocates=False, inline=True)
def _store_pairs(key: Floats, value: Floats, keys: Floats, values: Floats, offset: int, is_last: bool) -> None:
    key_words, halves = keys.view(np.uint32)[offset:], values.view(np.uint16)[offset // 2 * 2 * len(value) :]
    for pair in range(len(key) // 2):
        key_words[pair * PAGE_SIZE] = np.uint32(bfloat16_bits(key[2 * pair + 1])) << 16 | bfloat16_bits(key[2 * pair])
    if is_last and offset % 2 == 0:  # the other half is multiplied by 0, so it must not be a leftover NaN
        halves[: 2 * len(value)] = 0
    for index in range(len(value)):
        halves[2 * index + offset % 2] = bfloat16_bits(value[index])


@kernel()
def _store_share(share: int, shares: int, projected: Floats, layer: AttentionLayer, kv: Floats, tokens: Tokens) -> None:
    width = padded_width(projected.shape[2], layer.format)
    staged, rounded = aligned_empty(2, width), np.empty((2, (HEADER_BYTES + width) // 4), np.float32)
    share_tokens = len(projected) * share // shares, len(projected) * (share + 1) // shares
    _store_tokens(share_tokens, projected, layer, kv, tokens, staged, rounded)


@kernel(allocates=False)
def _store_tokens(
    bounds: tuple[int, int],
    projected: Floats,
    layer: AttentionLayer,
    kv: Floats,
    tokens: Tokens,
    staged: Floats,
    rounded: Floats,
) -> None:
    kv_heads, width, key, value = kv.shape[2], staged.shape[1], staged[0], staged[1]
    for token in range(*bounds):
        position, owner = tokens.positions[token], tokens.owners[token]
        page, offset = tokens.block_tables[owner, position // PAGE_SIZE], position % PAGE_SIZE
        is_last = token + 1 == len(projected) or tokens.owners[token + 1] != owner
        rotary = layer.rotary[tokens.rotary_rows[token]]
        for kv_head in range(kv_heads):
            key[projected.shape[2] :] = value[projected.shape[2] :] = 0
            apply_rope(projected[token, layer.heads + kv_head], layer.key_norm, layer.eps, rotary, key)
            _copy(projected[token, layer.heads + kv_heads + kv_head], layer.value_norm, layer.eps, value)
            if layer.format == INT8:
                store_int8(key, value, kv[page, 0, kv_head], offset, rounded)
                continue
            keys, values = kv[page, 0, kv_head], kv[page, 1, kv_head]
            if layer.format == BFLOAT16:
                _store_pairs(key, value, keys, values, offset, is_last)
            elif layer.format == WIDENED:
                _store_widened(key, value, keys, values, offset)
            else:
                for index in range(width):
                    keys[index * PAGE_SIZE + offset], values[offset * width + index] = key[index], value[index]


@kernel()
def store_kv(projected: Floats, layer: AttentionLayer, kv: Floats, tokens: Tokens, team: Longs) -> None:
    shares = 1 if len(projected) <= 2 else team[THREADS]
    parallel_for(team, shares, _store_share, (shares, projected, layer, kv, tokens))
