"""Sending tokens to experts and summing what comes back. `Routing` describes the arrays."""

import numpy as np
from numba import prange

from draftline.models.kernels.cpu.simd import Floats, Ints, exp, kernel, maximum


@kernel()
def _choose(logits: Floats, renormalise: bool, scales: Floats, experts: Ints, weights: Floats) -> None:
    left, best, total = logits.copy(), maximum(logits), np.float32(0)
    for expert in range(len(logits)):
        total += exp(logits[expert] - best)
    for rank in range(len(experts)):
        experts[rank] = np.argmax(left)
        weights[rank] = exp(logits[experts[rank]] - best)
        left[experts[rank]] = -np.inf
    total = weights.sum() if renormalise else total
    for rank in range(len(experts)):
        weights[rank] = weights[rank] / total * scales[experts[rank]]


@kernel()
def route(logits: Floats, top_k: int, renormalise: bool, scales: Floats) -> tuple[Ints, Ints, Ints, Floats]:
    places, weights = np.empty((len(logits), top_k), np.int32), np.empty((len(logits), top_k), np.float32)
    offsets = np.zeros(logits.shape[1] + 1, np.int32)
    for token in range(len(logits)):
        _choose(logits[token], renormalise, scales, places[token], weights[token])
        for expert in places[token]:
            offsets[expert + 1] += 1
    for expert in range(logits.shape[1]):
        offsets[expert + 1] += offsets[expert]
    tokens, free = np.empty(places.size, np.int32), offsets.copy()
    for token in range(len(logits)):
        for rank in range(top_k):
            expert = places[token, rank]
            tokens[free[expert]], places[token, rank] = token, free[expert]
            free[expert] += 1
    return tokens, offsets, places, weights


@kernel()
def _combine_token(outputs: Floats, places: Ints, weights: Floats, total: Floats) -> None:
    total[:] = 0
    for rank in range(len(places)):
        row, weight = outputs[places[rank]], weights[rank]
        for index in range(len(total)):
            total[index] += weight * row[index]


@kernel(parallel=True)
def combine(outputs: Floats, places: Ints, weights: Floats, out: Floats) -> None:
    for token in prange(len(places)):
        _combine_token(outputs, places[token], weights[token], out[token])
