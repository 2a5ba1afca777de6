"""The keyed sampler in PyTorch, for any device. It never waits for the device. `noise` defines the algorithm."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from draftline.decoding.noise import BLOCK, exponentials
from draftline.devices import upload


class SamplingParams(NamedTuple):
    """Each row's settings and stream of noise, on the host."""

    temperature: NDArray[np.float64]  # [R], 0 for greedy
    top_k: NDArray[np.float64]  # [R], 0 for all
    top_p: NDArray[np.float64]  # [R]
    min_p: NDArray[np.float64]  # [R]
    streams: NDArray[np.uint64]  # [R]

    def noise(self, vocab_size: int) -> NDArray[np.float64]:
        """[R, BLOCK + blocks], or [R, 0] if all are greedy."""
        return exponentials(self.streams, vocab_size) if self.temperature.any() else np.empty((len(self.streams), 0))


def log_normaliser(logits: Tensor) -> Tensor:
    return logits.logsumexp(1)


def stable_topk(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of float32 rows, with ties going to the lower token. A GPU's own choice among them follows the batch."""
    bits = scores.view(torch.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # as integers, these are in the floats' order
    tokens = torch.arange(scores.shape[1], device=scores.device)
    best = ((ordered.long() << 32) - tokens).topk(count).indices
    return scores.gather(1, best), best


def sample(scores: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Tokens [R] and their log-probabilities as sampled: NaN where no token is possible. Filters keep ties."""
    best, best_tokens = scores.max(1)
    failed = torch.where(best.isfinite(), 0.0, torch.nan)
    if not params.temperature.any():
        return best_tokens, failed
    race = _race(scores - best[:, None], params)
    logprobs = (race.weight / race.total).log()
    greedy = race.temperature == 0
    return torch.where(greedy, best_tokens, race.token), logprobs.masked_fill(greedy, 0) + failed


def draft(scores: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """`sample`'s tokens [R] for a drafter's scores, and how clearly each won, from 0 to 1.

    For a greedy row, this confidence is the token's probability. For a sampled row, each of the two rounds gives
    1 / sum((ratio / winning ratio) ^ temperature), and the confidence is their product. That is the winner's share of
    softmax(score + temperature * Gumbel noise), so in both cases it says how far the scores may be off.
    """
    best, best_tokens = scores.max(1)
    probabilities = (best - log_normaliser(scores)).exp()
    if not params.temperature.any():
        return best_tokens, probabilities
    race = _race(scores - best[:, None], params)
    first, second = ((r / r.amax(1, keepdim=True)).pow(race.temperature[:, None]).sum(1) for r in race.ratios)
    greedy, confidences = race.temperature == 0, (1 / (first * second)).float()
    return torch.where(greedy, best_tokens, race.token), torch.where(greedy, probabilities, confidences)


class _Race(NamedTuple):
    token: Tensor  # [R]
    weight: Tensor  # [R], the token's
    total: Tensor  # [R], of all weights
    temperature: Tensor  # [R]
    ratios: tuple[Tensor, Tensor]  # mass / noise [R, blocks], then weight / noise in the winning block [R, BLOCK]


def _race(scores: Tensor, params: SamplingParams) -> _Race:
    """Filter `scores`, whose best in each row is 0, and run the two rounds."""
    device = scores.device
    temperature, top_p, min_p = upload(np.stack([params.temperature, params.top_p, params.min_p]), device)
    weights = (scores / temperature[:, None].float().clamp(min=1e-30)).exp()  # the best is 1
    if params.top_k.any():
        ranks = np.clip(params.top_k, 1, scores.shape[1]).astype(np.int64)
        floors = weights.topk(int(ranks.max())).values.gather(1, upload(ranks[:, None] - 1, device))
        weights = weights * (weights >= floors * upload(params.top_k[:, None] > 0, device))
    if (params.top_p < 1).any():
        ordered = weights.sort(descending=True).values  # one launch on a GPU, where a search would take thirty
        mass = ordered.cumsum(1, dtype=torch.float64)
        last = (mass < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
        weights = weights * (weights >= ordered.gather(1, last) * (top_p[:, None] < 1))
    weights = weights * (weights >= min_p[:, None].float())

    noise = upload(params.noise(scores.shape[1]), device)
    blocks = F.pad(weights, (0, -scores.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    masses = blocks.sum(2)
    block_ratios = masses / noise[:, BLOCK:]
    block = block_ratios.argmax(1)
    members = blocks.gather(1, block[:, None, None].expand(-1, 1, BLOCK))[:, 0]
    member_ratios = members / noise[:, :BLOCK]
    member = member_ratios.argmax(1)
    weight = members.gather(1, member[:, None])[:, 0]
    return _Race(block * BLOCK + member, weight, masses.sum(1), temperature, (block_ratios, member_ratios))
