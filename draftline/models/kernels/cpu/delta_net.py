"""The gated delta rule, token by token in compiled code: a head's state stays in cache for a whole chunk."""

from typing import NamedTuple

import numpy as np

from draftline.models.kernels.cpu.parallel import parallel_for
from draftline.models.kernels.cpu.rowwise import normalise
from draftline.models.kernels.cpu.runs import clear
from draftline.models.kernels.cpu.simd import Floats, Ints, Longs, exp, kernel, multiply_add
from draftline.models.kernels.cpu.sums import sum_squares

_ONE = np.float32(1)


class DeltaNetLayer(NamedTuple):
    """As in `DeltaNetOperands`."""

    conv: Floats
    decay_rate: Floats
    decay_bias: Floats
    norm: Floats
    eps: float


class Sequences(NamedTuple):
    """As in `Batch`."""

    owners: Ints
    offsets: Ints
    slots: Ints
    drafts: Ints


@kernel(allocates=False)
def _convolve(projected: Floats, token: int, start: int, history: Floats, conv: Floats, out: Floats) -> None:
    reach = len(history)
    clear(out)
    for tap in range(reach + 1):
        source = token - reach + tap
        inputs, weights = projected[source] if source >= start else history[reach + source - start], conv[tap]
        for channel in range(len(out)):
            out[channel] = multiply_add(inputs[channel], weights[channel], out[channel])
    for channel in range(len(out)):
        out[channel] /= _ONE + exp(-out[channel])


@kernel(allocates=False)
def _remember(inputs: Floats, history: Floats) -> None:
    for place in range(len(history)):
        source = place + len(inputs)
        kept, row = history[place], history[source] if source < len(history) else inputs[source - len(history)]
        for channel in range(len(kept)):
            kept[channel] = row[channel]


@kernel(allocates=False)
def _inverse_length(vector: Floats) -> np.float32:
    return _ONE / np.sqrt(sum_squares(vector) + np.float32(1e-6))


@kernel(allocates=False)
def _advance(
    state: Floats,
    query: Floats,
    key: Floats,
    value: Floats,
    beta: np.float32,
    decay: np.float32,
    write: Floats,
    read: Floats,
) -> None:
    """One token, with unit-length k and q: S = decay S + k (beta (v - decay k^T S))^T, and read = q^T S / sqrt(dim)."""
    key_scale, query_scale = _inverse_length(key), _inverse_length(query) / np.float32(np.sqrt(len(query)))
    clear(write)
    clear(read)
    for i in range(len(key)):
        row, k = state[i], key[i] * key_scale
        for j in range(len(value)):
            write[j] = multiply_add(k, row[j], write[j])
    for j in range(len(value)):
        write[j] = beta * (value[j] - decay * write[j])
    for i in range(len(key)):
        row, k, q = state[i], key[i] * key_scale, query[i] * query_scale
        for j in range(len(value)):
            row[j] = multiply_add(k, write[j], decay * row[j])
            read[j] = multiply_add(q, row[j], read[j])


@kernel()
def _run_head(
    head: int, mixed: Floats, projected: Floats, known: int, state: Floats, layer: DeltaNetLayer, out: Floats
) -> None:
    _, decay_rate, decay_bias, norm, eps = layer
    (key_dim, value_dim), value_heads, channels = state.shape, len(decay_rate), mixed.shape[1]
    keys_width = (channels - value_heads * value_dim) // 2
    query_at = head // (value_heads * key_dim // keys_width) * key_dim
    key_at, value_at, own = keys_width + query_at, 2 * keys_width + head * value_dim, head * value_dim
    write, read = np.empty(value_dim, np.float32), np.empty(value_dim, np.float32)
    for token in range(len(mixed)):
        if token == known:
            state = state.copy()  # drafts leave no trace
        row, scalars = mixed[token], projected[token, channels + value_heads * value_dim :]
        beta = _ONE / (_ONE + exp(-scalars[head]))
        decay = np.float32(
            np.exp(-decay_rate[head] * np.logaddexp(0.0, scalars[value_heads + head] + decay_bias[head]))
        )
        query, key = row[query_at : query_at + key_dim], row[key_at : key_at + key_dim]
        _advance(state, query, key, row[value_at : value_at + value_dim], beta, decay, write, read)
        gate, result = projected[token, channels + own :], out[token, own:]
        normalise(read, norm, eps, result)
        for j in range(value_dim):
            result[j] *= gate[j] / (_ONE + exp(-gate[j]))


@kernel()
def _convolve_task(
    token: int, projected: Floats, conv: Floats, history: Floats, sequences: Sequences, mixed: Floats
) -> None:
    owner = sequences.owners[token]
    _convolve(projected, token, sequences.offsets[owner], history[sequences.slots[owner]], conv, mixed[token])


@kernel()
def _head_task(
    task: int,
    mixed: Floats,
    projected: Floats,
    layer: DeltaNetLayer,
    history: Floats,
    state: Floats,
    sequences: Sequences,
    out: Floats,
) -> None:
    _, offsets, slots, drafts = sequences
    head, sequence = divmod(task, len(slots))
    start, end, slot = offsets[sequence], offsets[sequence + 1], slots[sequence]
    known = end - start - drafts[sequence]
    if head == 0:
        _remember(projected[start : start + known], history[slot])
    _run_head(head, mixed[start:end], projected[start:end], known, state[slot, head], layer, out[start:end])


@kernel()
def delta_net(
    projected: Floats,
    layer: DeltaNetLayer,
    history: Floats,
    state: Floats,
    sequences: Sequences,
    out: Floats,
    team: Longs,
) -> None:
    """Shapes are as in `Kernels.delta_net`."""
    mixed = np.empty((len(projected), layer.conv.shape[1]), np.float32)
    parallel_for(team, len(projected), _convolve_task, (projected, layer.conv, history, sequences, mixed))
    tasks = len(layer.decay_rate) * len(sequences.slots)
    parallel_for(team, tasks, _head_task, (mixed, projected, layer, history, state, sequences, out))
