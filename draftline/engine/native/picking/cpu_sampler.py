"""The keyed sampler for the CPU: a few vectorised passes over each row, and no sort. It mirrors `sampler`."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftline.decoding.noise import BLOCK
from draftline.decoding.sampler import SamplingParams
from draftline.models.kernels.cpu.parallel import parallel_for
from draftline.models.kernels.cpu.simd import Floats, Longs, exp, kernel, maximum
from draftline.models.kernels.cpu.sums import sum_at_least, sum_exp
from draftline.models.kernels.cpu.threads import team

Doubles = NDArray[np.float64]
Settings = tuple[Doubles, ...]
"""Each row's temperature, top_k, top_p and min_p."""

_BITS_OF_ONE = 0x3F800000


def log_normaliser(logits: Tensor) -> Tensor:
    out = np.empty(len(logits), np.float32)
    _log_normalisers(logits.numpy(), out, team())
    return torch.from_numpy(out)


def sample(scores: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    tokens, logprobs = np.empty(len(scores), np.int64), np.empty(len(scores), np.float32)
    _sample_rows(scores.numpy(), tuple(params[:4]), params.noise(scores.shape[1]), tokens, logprobs, team())
    return torch.from_numpy(tokens), torch.from_numpy(logprobs)


def draft(scores: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    tokens, confidences = np.empty(len(scores), np.int64), np.empty(len(scores), np.float32)
    _draft_rows(scores.numpy(), tuple(params[:4]), params.noise(scores.shape[1]), tokens, confidences, team())
    return torch.from_numpy(tokens), torch.from_numpy(confidences)


def topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `torch.topk` on [rows, vocabulary], but on the kernels' threads."""
    shape = len(scores), min(k + 1, scores.shape[1])  # one more shows a tie for the last place
    values, tokens = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64)
    _top_rows(scores.numpy(), values, tokens, team())
    if (values[:, :-1] > values[:, 1:]).all() and np.isfinite(values).all():
        return torch.from_numpy(values[:, :k]), torch.from_numpy(tokens[:, :k])
    return torch.topk(scores, k)  # PyTorch's order among equal scores is part of a row's result


@kernel()
def _top_row(row: int, scores: Floats, values: Floats, tokens: Longs) -> None:
    """Insert each score into the row's `values`, which are in descending order, if it beats the last."""
    best, best_tokens, last = values[row], tokens[row], values.shape[1] - 1
    for token, score in enumerate(scores[row]):
        if not score <= best[last]:  # NaN ranks highest, as in PyTorch
            place = last
            while place and not score <= best[place - 1]:
                best[place], best_tokens[place] = best[place - 1], best_tokens[place - 1]
                place -= 1
            best[place], best_tokens[place] = score if score == score else np.inf, token


@kernel()
def _top_rows(scores: Floats, values: Floats, tokens: Longs, team: Longs) -> None:
    parallel_for(team, len(scores), _top_row, (scores, values, tokens))


@kernel()
def _log_normaliser(logits: Floats) -> float:
    best = maximum(logits)
    return best + np.log(sum_exp(logits, best))


@kernel()
def _log_normaliser_task(row: int, logits: Floats, out: Floats) -> None:
    out[row] = _log_normaliser(logits[row])


@kernel()
def _log_normalisers(logits: Floats, out: Floats, team: Longs) -> None:
    parallel_for(team, len(logits), _log_normaliser_task, (logits, out))


@kernel()
def _count(weights: Floats, floor: np.float32) -> int:
    count = 0
    for token in range(len(weights)):
        count += weights[token] >= floor
    return count


@kernel()
def _highest_floor(weights: Floats, wanted: float, by_mass: bool) -> np.float32:
    """The largest floor that keeps the wanted mass or count. Positive floats order like their bits, so bisect those."""
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        floor = np.int32(middle).view(np.float32)
        if (sum_at_least(weights, floor) if by_mass else _count(weights, floor)) >= wanted:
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
        total = sum_at_least(weights, floor)
        # Weights below this cannot add up to the tail that top-p cuts, so the search can do without them.
        negligible = min(1.0, (1 - top_p) * total / len(weights))
        floor = max(floor, _highest_floor(_at_least(weights, max(floor, negligible)), top_p * total, True))
    return max(floor, np.float32(min_p))


@kernel()
def _draw(weights: Floats, floor: np.float32, noise: Doubles) -> tuple[int, float]:
    start, leading, total = 0, -1.0, 0.0
    for block in range(len(noise) - BLOCK):
        mass = sum_at_least(weights[block * BLOCK : (block + 1) * BLOCK], floor)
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


@kernel()
def _sample_task(row: int, scores: Floats, settings: Settings, noise: Doubles, tokens: Longs, logprobs: Floats) -> None:
    temperature, top_k, top_p, min_p = settings
    tokens[row], logprobs[row] = _sample_row(
        scores[row], temperature[row], top_k[row], top_p[row], min_p[row], noise[row]
    )


@kernel()
def _sample_rows(
    scores: Floats, settings: Settings, noise: Doubles, tokens: Longs, logprobs: Floats, team: Longs
) -> None:
    parallel_for(team, len(scores), _sample_task, (scores, settings, noise, tokens, logprobs))


@kernel()
def _winner(masses: Floats, noise: Doubles, temperature: float) -> tuple[int, float]:
    """One round's winner, and its part of the confidence."""
    ratios = masses / noise[: len(masses)]
    winner, total = int(ratios.argmax()), 0.0
    for ratio in ratios:
        if ratio > 0:
            total += exp(np.float32(temperature) * np.log(np.float32(ratio / ratios[winner])))
    return winner, 1 / total


@kernel()
def _draft_row(
    scores: Floats, temperature: float, top_k: float, top_p: float, min_p: float, noise: Doubles
) -> tuple[int, float]:
    best = maximum(scores)
    if temperature == 0 or not np.isfinite(best):
        return _sample_row(scores, 0.0, top_k, top_p, min_p, noise)[0], np.exp(best - _log_normaliser(scores))
    weights, scale = np.empty(len(scores), np.float32), np.float32(1 / max(temperature, 1e-30))
    for token in range(len(scores)):
        weights[token] = exp((scores[token] - best) * scale)
    floor, masses = _filter_floor(weights, top_k, top_p, min_p), np.empty(len(noise) - BLOCK, np.float32)
    for block in range(len(masses)):
        masses[block] = sum_at_least(weights[block * BLOCK : (block + 1) * BLOCK], floor)
    block, block_share = _winner(masses, noise[BLOCK:], temperature)
    members = weights[block * BLOCK : (block + 1) * BLOCK]
    member, member_share = _winner(np.where(members >= floor, members, np.float32(0)), noise, temperature)
    return block * BLOCK + member, block_share * member_share


@kernel()
def _draft_task(row: int, scores: Floats, settings: Settings, noise: Doubles, tokens: Longs, out: Floats) -> None:
    temperature, top_k, top_p, min_p = settings
    tokens[row], out[row] = _draft_row(scores[row], temperature[row], top_k[row], top_p[row], min_p[row], noise[row])


@kernel()
def _draft_rows(scores: Floats, settings: Settings, noise: Doubles, tokens: Longs, out: Floats, team: Longs) -> None:
    parallel_for(team, len(scores), _draft_task, (scores, settings, noise, tokens, out))
