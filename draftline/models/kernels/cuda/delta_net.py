"""The gated delta rule, a token at a time, with the state held in registers.

The columns of a head's state [key_dim, value_dim] evolve apart, so a program takes a few columns of one head of
one sequence.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline.models.batch import BatchTensors

_COLUMNS = 32


def delta_rule(
    queries: Tensor,  # [T, key_heads, key_dim]
    keys: Tensor,  # [T, key_heads, key_dim]
    values: Tensor,  # [T, value_heads, value_dim], like the result
    strength: Tensor,  # [T, value_heads]
    log_decay: Tensor,  # [T, value_heads]
    state: Tensor,  # [slots, value_heads, key_dim, value_dim]
    batch: BatchTensors,
) -> Tensor:
    """All in float32. Each sequence's slot is left with the state before its drafts."""
    out = values.new_empty(values.shape)
    _, value_heads, key_dim, value_dim = state.shape
    with torch.cuda.device_of(state):
        advance_columns[len(batch.slots), value_heads, triton.cdiv(value_dim, _COLUMNS)](
            *(operand.contiguous() for operand in (queries, keys, values, strength, log_decay)),
            state,
            out,
            batch.offsets,
            batch.slots,
            batch.drafts,
            KEY_HEADS=keys.shape[1],
            VALUE_HEADS=value_heads,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            PADDED_KEY_DIM=triton.next_power_of_2(key_dim),
            COLUMNS=_COLUMNS,
            enable_fp_fusion=True,
        )
    return out


@triton.jit(do_not_specialize=["offsets", "slots", "drafts"])  # their alignment changes from step to step
def advance_columns(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    strength: tl.tensor,
    log_decay: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    drafts: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    first, end = tl.load(offsets + sequence).to(tl.int64), tl.load(offsets + sequence + 1).to(tl.int64)
    last_verified = end - 1 - tl.load(drafts + sequence)
    slot = tl.load(slots + sequence).to(tl.int64)

    rows, columns = tl.arange(0, PADDED_KEY_DIM), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real_rows, real_columns = rows < KEY_DIM, columns < VALUE_DIM
    cells = states + ((slot * VALUE_HEADS + head) * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
    real_cells = real_rows[:, None] & real_columns[None, :]
    state = tl.load(cells, mask=real_cells, other=0.0)  # [PADDED_KEY_DIM, COLUMNS]
    for token in range(first, end):
        key_cells = (token * KEY_HEADS + key_head) * KEY_DIM + rows
        own = token * VALUE_HEADS + head
        query = tl.load(queries + key_cells, mask=real_rows, other=0.0)[:, None]
        key = tl.load(keys + key_cells, mask=real_rows, other=0.0)[:, None]
        value = tl.load(values + own * VALUE_DIM + columns, mask=real_columns, other=0.0)
        state *= tl.exp(tl.load(log_decay + own))
        correction = tl.load(strength + own) * (value - tl.sum(state * key, 0))  # [COLUMNS]
        state += key * correction[None, :]
        tl.store(out + own * VALUE_DIM + columns, tl.sum(state * query, 0), mask=real_columns)
        if token == last_verified:
            tl.store(cells, state, mask=real_cells)
