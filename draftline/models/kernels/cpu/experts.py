"""Sending tokens to experts and summing what comes back. `Routing` describes the arrays."""

import numpy as np

from draftline.models.kernels.cpu.parallel import parallel_for
from draftline.models.kernels.cpu.runs import clear
from draftline.models.kernels.cpu.simd import Floats, Ints, Longs, exp, kernel, maximum
from draftline.models.kernels.cpu.sums import sum_exp


@kernel()
def _choose(logits: Floats, renormalise: bool, scales: Floats, experts: Ints, weights: Floats) -> None:
    """Fill `experts` with one token's best, and `weights` with their softmax probabilities times their `scales`."""
    left, best = logits.copy(), maximum(logits)
    for rank in range(len(experts)):
        experts[rank] = np.argmax(left)
        weights[rank] = exp(logits[experts[rank]] - best)
        left[experts[rank]] = -np.inf
    total = weights.sum() if renormalise else sum_exp(logits, best)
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
def _combine_token(token: int, outputs: Floats, places: Ints, weights: Floats, out: Floats) -> None:
    total = out[token]
    clear(total)
    for rank in range(places.shape[1]):
        row, weight = outputs[places[token, rank]], weights[token, rank]
        for index in range(len(total)):
            total[index] += weight * row[index]


@kernel()
def combine(outputs: Floats, places: Ints, weights: Floats, out: Floats, team: Longs) -> None:
    parallel_for(team, len(places), _combine_token, (outputs, places, weights, out))
