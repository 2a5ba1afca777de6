"""The keyed sampler in Triton. It mirrors `sampler`, but makes its noise on the device.

One program takes one row, in chunks of a fixed size, so no sum depends on the rest of the batch.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline.decoding import noise, sampler
from draftline.devices import upload
from draftline.errors import DraftlineError
from draftline.models.kernels.cuda.launch import launch

_BLOCK = tl.constexpr(noise.BLOCK)
_BLOCKS = tl.constexpr(8)  # in a chunk
_CHUNK = tl.constexpr(8 * noise.BLOCK)
_GAMMA, _FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, noise.SPLITMIX64)


def log_normaliser(logits: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape[0])
    launch(normalise_row, (logits.shape[0],), logits.contiguous(), out, logits.shape[1], num_warps=8)
    return out


def sample(scores: Tensor, params: sampler.SamplingParams) -> tuple[Tensor, Tensor]:
    """As `sampler.sample`."""
    return _sample_rows(scores, params, confidence=False)


def draft(scores: Tensor, params: sampler.SamplingParams) -> tuple[Tensor, Tensor]:
    """As `sampler.draft`."""
    return _sample_rows(scores, params, confidence=True)


def _sample_rows(scores: Tensor, params: sampler.SamplingParams, confidence: bool) -> tuple[Tensor, Tensor]:
    count, vocabulary = scores.shape
    tokens, out = scores.new_empty(count, dtype=torch.int64), scores.new_empty(count)
    columns = params.temperature, params.top_k, params.top_p, params.min_p, params.streams.view(np.float64)
    settings = upload(np.stack(columns, axis=1), scores.device)
    launch(sample_row, (count,), scores.contiguous(), settings, tokens, out, vocabulary, confidence, num_warps=16)
    return tokens, out


@torch.inference_mode()
def check(device: torch.device) -> None:
    """Raises unless it gives the tokens of the sampler in PyTorch, under each filter."""
    settings = np.array([(0, 0, 1, 0), (1, 0, 1, 0), (0.8, 50, 0.9, 0), (1.2, 0, 1, 0.05)], np.float64).T.copy()
    params = sampler.SamplingParams._make([*settings, noise.streams([1, 2, 3, 4], [0, 5, 6, 7])])
    scores = upload(2 * np.random.default_rng(0).standard_normal((4, 2500), np.float32), device)
    actual = torch.stack([*sample(scores, params), *draft(scores, params), log_normaliser(scores)])
    expected = torch.stack(
        [*sampler.sample(scores, params), *sampler.draft(scores, params), sampler.log_normaliser(scores)]
    )
    if not torch.allclose(actual, expected, rtol=0, atol=1e-3):
        raise DraftlineError("its draws differ from the reference's")


@triton.jit
def _best(row: tl.tensor, vocabulary: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest score, which is infinite if any is NaN, and its first token."""
    best, tokens = tl.full([_CHUNK], -float("inf"), tl.float32), tl.zeros([_CHUNK], tl.int32)
    for start in range(0, vocabulary, _CHUNK):
        chunk = start + tl.arange(0, _CHUNK)
        scores = tl.load(row + chunk, mask=chunk < vocabulary, other=-float("inf"))
        scores = tl.where(scores == scores, scores, float("inf"))
        tokens = tl.where(scores > best, chunk, tokens)
        best = tl.maximum(best, scores)
    highest = tl.max(best)
    return highest, tl.min(tl.where(best == highest, tokens, vocabulary))


@triton.jit
def _weights(source: tl.tuple, tokens: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """exp((score - best) / temperature), or 0 where that is below the floor. The best token's weight is 1."""
    row, vocabulary, best, temperature = source
    weights = tl.exp((tl.load(row + tokens, mask=tokens < vocabulary, other=-float("inf")) - best) / temperature)
    return tl.where(weights >= floor, weights, 0.0)


@triton.jit
def _mass(source: tl.tuple, floor: tl.tensor) -> tl.tensor:
    total = tl.zeros([_CHUNK], tl.float32)
    for start in range(0, source[1], _CHUNK):
        total += _weights(source, start + tl.arange(0, _CHUNK), floor)
    return tl.sum(total)


@triton.jit
def _highest_floor(source: tl.tuple, wanted: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """The largest floor that keeps the wanted mass or count.

    Floats from 0 to 1 order like their 30 bits, so each pass tries eight floors and settles three of the bits.
    """
    known = tl.zeros([], tl.int32)
    for level in range(10):
        tried = known + (tl.arange(0, 8) << (27 - 3 * level))
        floors, kept = tried.to(tl.float32, bitcast=True)[:, None], tl.zeros([8, _CHUNK], tl.float32)
        for start in range(0, source[1], _CHUNK):
            weights = _weights(source, start + tl.arange(0, _CHUNK)[None, :], 0.0)
            kept += tl.where(weights >= floors, weights if BY_MASS else 1.0, 0.0)
        known = tl.max(tl.where(tl.sum(kept, 1).to(tl.float64) >= wanted, tried, known))
    return known.to(tl.float32, bitcast=True)


@triton.jit
def _exponentials(stream: tl.tensor, draws: tl.tensor) -> tl.tensor:
    """As `noise.exponentials`."""
    z = stream + (draws + 1).to(tl.uint64) * _GAMMA
    z = (z ^ (z >> 30)) * _FIRST_FACTOR
    z = (z ^ (z >> 27)) * _SECOND_FACTOR
    return -tl.log((((z ^ (z >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52)


@triton.jit
def _power(ratios: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """ratios ^ temperature, in float64. The temperature is capped where the largest ratio, 2^61, would overflow."""
    powers = tl.exp(tl.minimum(temperature, 16.0) * tl.log(tl.where(ratios > 0, ratios, 1.0)))
    return tl.where(ratios > 0, powers, 0.0)


# A row's address may change how it is loaded, and so the order of its sums, unless the compiler assumes nothing.
@triton.jit(do_not_specialize=["logits", "vocabulary"])
def normalise_row(logits: tl.tensor, out: tl.tensor, vocabulary: tl.tensor) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * vocabulary
    best, _ = _best(row, vocabulary)
    result = best + tl.log(_mass((row, vocabulary, best, 1.0), 0.0))
    tl.store(out + tl.program_id(0), tl.where(tl.abs(best) < float("inf"), result, float("nan")))


@triton.jit(do_not_specialize=["scores", "vocabulary"])
def sample_row(
    scores: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    vocabulary: tl.tensor,
    CONFIDENCE: tl.constexpr,
) -> None:
    """Stores a row's token, and in `out` its log-probability, or else the confidence that `sampler.draft` defines."""
    index = tl.program_id(0)
    row, own = scores + index.to(tl.int64) * vocabulary, settings + index * 5
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    best, token = _best(row, vocabulary)
    possible = tl.abs(best) < float("inf")
    result = tl.where(possible, 0.0, float("nan"))
    if possible & (temperature > 0):
        source = (row, vocabulary, best, tl.maximum(temperature.to(tl.float32), 1e-30))
        floor = tl.zeros([], tl.float32)
        if (top_k > 0) & (top_k < vocabulary):
            floor = _highest_floor(source, top_k, False)
        if top_p < 1:
            floor = tl.maximum(floor, _highest_floor(source, top_p * _mass(source, floor), True))
        floor = tl.maximum(floor, tl.load(own + 3).to(tl.float32))

        stream, members = tl.load(own + 4).to(tl.uint64, bitcast=True), tl.arange(0, _BLOCK)
        leading, leaders = tl.zeros([_BLOCKS], tl.float64), tl.zeros([_BLOCKS], tl.int32)
        total, powers = tl.zeros([_BLOCKS], tl.float32), tl.zeros([_BLOCKS], tl.float64)
        for start in range(0, vocabulary, _CHUNK):
            blocks = start // _BLOCK + tl.arange(0, _BLOCKS)
            masses = tl.sum(_weights(source, blocks[:, None] * _BLOCK + members[None, :], floor), 1)
            ratios = masses.to(tl.float64) / _exponentials(stream, blocks + _BLOCK)
            leaders = tl.where(ratios > leading, blocks, leaders)
            leading = tl.maximum(leading, ratios)
            total += masses
            if CONFIDENCE:
                powers += _power(ratios, temperature)
        first = tl.min(tl.where(leading == tl.max(leading), leaders, vocabulary)) * _BLOCK
        weights = _weights(source, first + members, floor)
        member_ratios = weights.to(tl.float64) / _exponentials(stream, members)
        member = tl.argmax(member_ratios, 0)
        token = first + member
        if CONFIDENCE:
            block_share = tl.max(_power(leading, temperature)) / tl.sum(powers)
            member_powers = _power(member_ratios, temperature)
            result = (block_share * (tl.max(member_powers) / tl.sum(member_powers))).to(tl.float32)
        else:
            result = tl.log(tl.sum(tl.where(members == member, weights, 0.0)) / tl.sum(total))
    elif CONFIDENCE:
        result += 1 / _mass((row, vocabulary, best, 1.0), 0.0)
    tl.store(tokens + index, token)
    tl.store(out + index, result)
