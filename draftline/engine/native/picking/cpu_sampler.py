"""The keyed sampler for the CPU: a few vectorised passes over each row, and no sort. It mirrors `sampler`."""

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from draftline.decoding.noise import BLOCK
from draftline.decoding.sampler import SamplingParams
from draftline.models.kernels.cpu.simd import Floats, exp, kernel, maximum

Doubles = NDArray[np.float64]

_BITS_OF_ONE = 0x3F800000


def log_normaliser(logits: Tensor) -> Tensor:
    out = np.empty(len(logits), np.float32)
    _log_normalisers(logits.numpy(), out)
    return torch.from_numpy(out)


def sample(scores: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    tokens, logprobs = np.empty(len(scores), np.int64), np.empty(len(scores), np.float32)
    _sample_rows(scores.numpy(), *params[:4], params.noise(scores.shape[1]), tokens, logprobs)
    return torch.from_numpy(tokens), torch.from_numpy(logprobs)


@kernel()
def _log_normaliser(logits: Floats) -> float:
    best, total = maximum(logits), np.float32(0)
    for token in range(len(logits)):
        total += exp(logits[token] - best)
    return best + np.log(total)


@kernel(parallel=True)
def _log_normalisers(logits: Floats, out: Floats) -> None:
    for row in prange(len(logits)):
        out[row] = _log_normaliser(logits[row])


@kernel()
def _mass(weights: Floats, floor: np.float32) -> np.float32:
    total = np.float32(0)
    for token in range(len(weights)):
        total += weights[token] if weights[token] >= floor else np.float32(0)
    return total


@kernel()
def _count(weights: Floats, floor: np.float32) -> np.float32:
    total = np.float32(0)
    for token in range(len(weights)):
        total += np.float32(1) if weights[token] >= floor else np.float32(0)
    return total


@kernel()
def _highest_floor(weights: Floats, wanted: float, by_mass: bool) -> np.float32:
    """The largest floor that keeps the wanted mass or count. Positive floats order like their bits, so bisect those."""
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        floor = np.int32(middle).view(np.float32)
        if (_mass(weights, floor) if by_mass else _count(weights, floor)) >= wanted:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@kernel()
def _at_least(weights: Floats, floor: float) -> Floats:
    kept, count = np.empty(len(weights) + 1, np.float32), 0
    for token in range(len(weights)):
        kept[count] = weights[token]
        count += weights[token] >= floor
    return kept[:count]


@kernel()
def _filter_floor(weights: Floats, top_k: float, top_p: float, min_p: float) -> np.float32:
    """Top-k, top-p and min-p each keep the weights above some floor."""
    floor = np.float32(0)
    if 0 < top_k < len(weights):
        floor = _highest_floor(weights, top_k, False)
    if top_p < 1:
        total = _mass(weights, floor)
        # Weights below this cannot add up to the tail that top-p cuts, so the search can do without them.
        negligible = min(1.0, (1 - top_p) * total / len(weights))
        floor = max(floor, _highest_floor(_at_least(weights, max(floor, negligible)), top_p * total, True))
    return max(floor, np.float32(min_p))


@kernel()
def _draw(weights: Floats, floor: np.float32, noise: Doubles) -> tuple[int, float]:
    start, leading, total = 0, -1.0, 0.0
    for block in range(len(noise) - BLOCK):
        mass = _mass(weights[block * BLOCK : (block + 1) * BLOCK], floor)
        total += mass
        if mass / noise[BLOCK + block] > leading:
            start, leading = block * BLOCK, mass / noise[BLOCK + block]
    winner, leading = start, -1.0
    for token in range(start, min(start + BLOCK, len(weights))):
        if weights[token] >= floor and weights[token] / noise[token - start] > leading:
            winner, leading = token, weights[token] / noise[token - start]
    return winner, np.log(weights[winner] / total)


@kernel()
def _sample_row(
    scores: Floats, temperature: float, top_k: float, top_p: float, min_p: float, noise: Doubles
) -> tuple[int, float]:
    best = maximum(scores)
    if not np.isfinite(best):
        return 0, np.nan
    if temperature == 0:
        token = 0
        while scores[token] != best:
            token += 1
        return token, 0.0
    weights, scale = np.empty(len(scores), np.float32), np.float32(1 / max(temperature, 1e-30))
    for token in range(len(scores)):
        weights[token] = exp((scores[token] - best) * scale)
    return _draw(weights, _filter_floor(weights, top_k, top_p, min_p), noise)


@kernel(parallel=True)
def _sample_rows(
    scores: Floats,
    temperature: Doubles,
    top_k: Doubles,
    top_p: Doubles,
    min_p: Doubles,
    noise: Doubles,
    tokens: NDArray[np.int64],
    logprobs: Floats,
) -> None:
    for row in prange(len(scores)):
        tokens[row], logprobs[row] = _sample_row(
            scores[row], temperature[row], top_k[row], top_p[row], min_p[row], noise[row]
        )
