"""A gated delta-net layer in four launches: the convolution, its history, the delta rule and the gated norm.

The rule goes a token at a time with the state held in registers, in float32, for prompts as for next tokens. The
columns of a head's state [key_dim, value_dim] evolve apart, so a program takes a few columns of one head of one
sequence.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline.models.batch import BatchTensors
from draftline.models.kernels.cuda.launch import launch, padded, rows_in_tile, tiles
from draftline.models.kernels.cuda.rowwise import inverse_rms
from draftline.models.kernels.operands import DeltaNetOperands

_STATE_COLUMNS = 32
_CHANNELS = 256


def delta_net(
    projected: Tensor, layer: DeltaNetOperands, history: Tensor, state: Tensor, batch: BatchTensors
) -> Tensor:
    """As `Kernels.delta_net`."""
    spec, (count, width), sequences = layer.spec, projected.shape, batch.slots.shape[0]
    heads, channels = spec.value_heads, spec.channels
    mixed = projected.new_empty((count, channels), dtype=torch.float32)
    read = mixed.new_empty(count, heads, spec.value_dim)
    out = projected.new_empty(count, heads * spec.value_dim)
    shared = {"WIDTH": width, "CHANNELS": channels}
    spans = {"offsets": batch.offsets, "slots": batch.slots}
    taps = {"REACH": spec.conv_kernel - 1, "COLUMNS": _CHANNELS, **spans, **shared}

    rows, columns = rows_in_tile(_CHANNELS), tiles(channels, _CHANNELS)
    operands = projected, history, layer.conv, mixed, batch.owners, count
    launch(convolve, (tiles(count, rows), columns), *operands, ROWS=rows, **taps)
    launch(keep_history, (sequences, columns), projected, history, batch.drafts, ROWS=padded(spec.conv_kernel), **taps)
    launch(
        advance_columns,
        (sequences, heads, tiles(spec.value_dim, _STATE_COLUMNS)),
        projected,
        mixed,
        state,
        read,
        layer.decay_rate,
        layer.decay_bias,
        batch.drafts,
        QUERY_SCALE=spec.key_dim**-0.5,
        KEY_HEADS=spec.key_heads,
        VALUE_HEADS=heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        ROWS=padded(spec.key_dim),
        COLUMNS=_STATE_COLUMNS,
        **spans,
        **shared,
    )
    rows = rows_in_tile(spec.value_dim)
    launch(
        gate_heads,
        (tiles(count * heads, rows),),
        projected,
        read,
        layer.norm.weight,
        out,
        count,
        EPS=layer.norm.eps,
        VALUE_HEADS=heads,
        VALUE_DIM=spec.value_dim,
        ROWS=rows,
        COLUMNS=padded(spec.value_dim),
        **shared,
    )
    return out


@triton.jit
def _inputs(
    projected: tl.tensor,
    history: tl.tensor,  # of the sequence, whose tokens begin at `first`
    first: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs at `tokens`. Those before `first` are in the history."""
    new = tl.load(projected + tokens * WIDTH + channels, mask=real & (tokens >= first), other=0.0)
    old = tl.load(history + (tokens - first + REACH) * CHANNELS + channels, mask=real & (tokens < first), other=0.0)
    return tl.where(tokens >= first, new.to(tl.float32), old)


# These values and alignments change from step to step, and Triton would compile again for each combination.
@triton.jit(do_not_specialize=["owners", "count", "offsets", "slots"])
def convolve(
    projected: tl.tensor,
    histories: tl.tensor,
    conv: tl.tensor,
    mixed: tl.tensor,
    owners: tl.tensor,
    count: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channels = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = (tokens < count) & (channels < CHANNELS)
    sequences = tl.load(owners + tokens, mask=tokens < count, other=0)
    first = tl.load(offsets + sequences)
    history = histories + tl.load(slots + sequences).to(tl.int64) * (REACH * CHANNELS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(REACH + 1):
        inputs = _inputs(projected, history, first, tokens - REACH + tap, channels, real, WIDTH, CHANNELS, REACH)
        total += inputs * tl.load(conv + tap * CHANNELS + channels, mask=channels < CHANNELS, other=0.0)
    tl.store(mixed + tokens * CHANNELS + channels, total * tl.sigmoid(total), mask=real)


@triton.jit(do_not_specialize=["drafts", "offsets", "slots"])
def keep_history(
    projected: tl.tensor,
    histories: tl.tensor,
    drafts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    REACH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    first, known = tl.load(offsets + sequence), tl.load(offsets + sequence + 1) - tl.load(drafts + sequence)
    if known == first:
        return
    rows = tl.arange(0, ROWS).to(tl.int64)[:, None]
    channels = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    real = (rows < REACH) & (channels < CHANNELS)
    history = histories + tl.load(slots + sequence).to(tl.int64) * (REACH * CHANNELS)
    inputs = _inputs(projected, history, first, known - REACH + rows, channels, real, WIDTH, CHANNELS, REACH)
    tl.debug_barrier()  # the rows move up in place, so every thread must have read before any writes
    tl.store(history + rows * CHANNELS + channels, inputs, mask=real)


@triton.jit
def _unit(cells: tl.tensor, real: tl.tensor) -> tl.tensor:
    vector = tl.load(cells, mask=real, other=0.0)
    return (vector * tl.rsqrt(tl.sum(vector * vector) + 1e-6))[:, None]


@triton.jit(do_not_specialize=["drafts", "offsets", "slots"])
def advance_columns(
    projected: tl.tensor,
    mixed: tl.tensor,
    states: tl.tensor,
    read: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    drafts: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    QUERY_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """S = decay * S; S += k (beta * (v - S^T k))^T; the output is S^T q. The slot gets S as it is before the drafts."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(offsets + sequence).to(tl.int64), tl.load(offsets + sequence + 1).to(tl.int64)
    if first == end:
        return  # an empty sequence, which pads a bucket
    last_verified = end - 1 - tl.load(drafts + sequence)
    slot = tl.load(slots + sequence).to(tl.int64)
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)

    rows, columns = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real_rows, real_columns = rows < KEY_DIM, columns < VALUE_DIM
    query_cells = mixed + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + rows
    value_cells = mixed + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    beta_cell = projected + WIDTH - 2 * VALUE_HEADS + head
    cells = states + ((slot * VALUE_HEADS + head) * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
    real_cells = real_rows[:, None] & real_columns[None, :]
    state = tl.load(cells, mask=real_cells, other=0.0)  # [ROWS, COLUMNS]
    for token in range(first, end):
        query = _unit(query_cells + token * CHANNELS, real_rows) * QUERY_SCALE
        key = _unit(query_cells + token * CHANNELS + KEY_HEADS * KEY_DIM, real_rows)
        value = tl.load(value_cells + token * CHANNELS, mask=real_columns, other=0.0)
        beta = tl.sigmoid(tl.load(beta_cell + token * WIDTH).to(tl.float32))
        step = tl.load(beta_cell + token * WIDTH + VALUE_HEADS).to(tl.float32) + bias
        state *= tl.exp(-rate * tl.where(step > 20, step, tl.log(1 + tl.exp(step))))  # softplus
        state += key * (beta * (value - tl.sum(state * key, 0)))[None, :]
        tl.store(read + (token * VALUE_HEADS + head) * VALUE_DIM + columns, tl.sum(state * query, 0), mask=real_columns)
        if token == last_verified:
            tl.store(cells, state, mask=real_cells)


@triton.jit(do_not_specialize=["count"])
def gate_heads(
    projected: tl.tensor,
    read: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out = norm(read) * silu(gate), where a row is one head of one token."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, columns = rows // VALUE_HEADS, tl.arange(0, COLUMNS)[None, :]
    real = (tokens < count) & (columns < VALUE_DIM)
    x = tl.load(read + rows * VALUE_DIM + columns, mask=real, other=0.0)
    x *= inverse_rms(x, VALUE_DIM, EPS) * tl.load(weight + columns, mask=columns < VALUE_DIM, other=0.0)
    gate_cells = projected + tokens * WIDTH + CHANNELS + rows % VALUE_HEADS * VALUE_DIM + columns
    gate = tl.load(gate_cells, mask=real, other=0.0).to(tl.float32)
    tl.store(out + rows * VALUE_DIM + columns, x * gate * tl.sigmoid(gate), mask=real)
