"""The keyed sampler in PyTorch, for any device. It never waits for the device. `noise` defines the algorithm."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from draftline.decoding.noise import BLOCK
from draftline.models.batch import upload


class Draws(NamedTuple):
    """Each row's settings and noise, on the host."""

    temperature: NDArray[np.float64]  # [R], 0 for greedy
    top_k: NDArray[np.float64]  # [R], 0 for all
    top_p: NDArray[np.float64]  # [R]
    min_p: NDArray[np.float64]  # [R]
    noise: NDArray[np.float64]  # [R, BLOCK + blocks], or [R, 0] if all are greedy


def log_normaliser(logits: Tensor) -> Tensor:
    return logits.logsumexp(1)


def sample(scores: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """Tokens [R] and their log-probabilities as sampled: NaN where no token is possible. Filters keep ties."""
    device = scores.device
    best, best_tokens = scores.max(1)
    failed = torch.where(best.isfinite(), 0.0, torch.nan)
    if not draws.noise.size:
        return best_tokens, failed
    temperature, top_p, min_p = upload(np.stack([draws.temperature, draws.top_p, draws.min_p]), device)
    weights = ((scores - best[:, None]) / temperature[:, None].float().clamp(min=1e-30)).exp()  # the best is 1
    if draws.top_k.any():
        ranks = np.clip(draws.top_k, 1, scores.shape[1]).astype(np.int64)
        floors = weights.topk(int(ranks.max())).values.gather(1, upload(ranks[:, None] - 1, device))
        weights = weights * (weights >= floors * upload(draws.top_k[:, None] > 0, device))
    if (draws.top_p < 1).any():
        ordered = weights.sort(descending=True).values  # one launch on a GPU, where a search would take thirty
        mass = ordered.cumsum(1, dtype=torch.float64)
        last = (mass < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
        weights = weights * (weights >= ordered.gather(1, last) * (top_p[:, None] < 1))
    weights = weights * (weights >= min_p[:, None].float())

    noise = upload(draws.noise, device)
    blocks = F.pad(weights, (0, -scores.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    masses = blocks.sum(2)
    block = (masses / noise[:, BLOCK:]).argmax(1)
    members = blocks.gather(1, block[:, None, None].expand(-1, 1, BLOCK))[:, 0]
    member = (members / noise[:, :BLOCK]).argmax(1)
    logprobs = (members.gather(1, member[:, None])[:, 0] / masses.sum(1)).log()
    greedy = temperature == 0
    return torch.where(greedy, best_tokens, block * BLOCK + member), logprobs.masked_fill(greedy, 0) + failed
