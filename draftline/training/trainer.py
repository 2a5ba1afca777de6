"""Fitting a head, along its own chains of drafts, to the backbone's next distribution."""

import math
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.models.decoder import Decoder
from draftline.training.features import Features, FeatureStore
from draftline.training.head import Chains, TrainableHead
from draftline.training.muon import Muon

_BATCH_TOKENS = 2048
_FEWEST_STEPS = 16  # in an epoch: a small set gets smaller batches
_LEARNING_RATE = 4e-3  # for a width of 576; it falls with the root of the width
_WARM_UP = 0.05
_LINKS, _LINK_SHARE = 4, 0.7  # of the chains that are still right, this share goes on to the next link
_FEATURE_WEIGHT = 0.3
_COMMON_TOKENS, _SEEN_TOKENS = 2048, 16384
_DRAFT_TEMPERATURES = (0.0, 0.4, 0.6, 0.7, 0.8, 0.9, 1.0)


class _Batch(NamedTuple):
    """Pieces packed end to end, with a row for each token that the head reads."""

    chains: Chains
    """One from each row whose next token was generated."""
    hidden: Tensor  # [rows, hidden]: the backbone's, which a chain's output in that row should equal
    next_tokens: Tensor  # [rows]


class Trainer:
    def __init__(self, decoder: Decoder, store: FeatureStore) -> None:
        self._decoder, self._store = decoder, store
        self._device, architecture = decoder.kernels.device, decoder.architecture
        # BPE numbers tokens roughly by frequency, so the lowest ids cover what the examples happen to lack.
        seen = (token for token, count in store.output_counts.most_common(_SEEN_TOKENS) if count > 1)
        self.draft_token_ids = torch.tensor(sorted({*range(min(_COMMON_TOKENS, architecture.vocab_size)), *seen}))
        self._dtype = _product_dtype(self._device)
        lm_head = decoder.output_embedding()[self.draft_token_ids].float() * architecture.logit_scale
        self._lm_head = lm_head.to(self._device, self._dtype)
        self._rotary = decoder.loader.rotary(architecture.trained_head_layer[0].rope)
        self._generator = torch.Generator(self._device).manual_seed(0)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.head = TrainableHead(architecture).to(self._device)
        self.head.norm.weight.data.copy_(decoder.norm.weight - architecture.norm_offset)

    def fit(self, pieces: list[int], epochs: int, seconds: float, report: Callable[[float, float], None]) -> float:
        """Train until the epochs or the time run out, and return the epochs done. Reports (progress, loss)."""
        peak = _LEARNING_RATE * min(1, math.sqrt(576 / self._decoder.architecture.hidden_size))
        muon = Muon((parameter for parameter in self.head.parameters() if parameter.ndim == 2), self._dtype)
        vectors = [parameter for parameter in self.head.parameters() if parameter.ndim == 1]
        adam = torch.optim.Adam(vectors, betas=(0.9, 0.95), fused=True)
        shuffler, started, seen = random.Random(0), time.monotonic(), 0
        for group in (g for _ in range(epochs) for g in self._groups(shuffler.sample(pieces, len(pieces)))):
            # Whichever limit is nearer drives the schedule, so a run that is cut short still anneals.
            progress = max((seen + len(group) / 2) / (epochs * len(pieces)), (time.monotonic() - started) / seconds)
            if progress >= 1:
                break
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                loss = self._loss(self._batch(group))
            self.head.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
            adam.param_groups[0]["lr"] = rate = peak * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
            adam.step()
            muon.step(rate)
            seen += len(group)
            report(progress, loss.item())
        return seen / len(pieces)

    @torch.no_grad()
    def first_draft_accuracy(self, pieces: list[int]) -> float:
        """How often the head's best token is the backbone's, over the whole vocabulary."""
        hits = []
        for chains, hidden, _ in map(self._batch, self._groups(pieces)):
            drafts = self.draft_token_ids[self._logits(chains.outputs).argmax(1).cpu()]
            targets = hidden[chains.rows].to(self._decoder.kernels.dtype)
            hits.append(drafts == torch.cat([self._decoder.logits(rows).argmax(1) for rows in targets.split(64)]).cpu())
        return torch.cat(hits).float().mean().item()

    @torch.no_grad()
    def best_draft_temperature(self, pieces: list[int], temperature: float) -> float:
        """The share of `temperature` at which the head's sample most often equals the backbone's, given one noise."""
        hits = torch.zeros(len(_DRAFT_TEMPERATURES))
        for chains, hidden, _ in map(self._batch, self._groups(pieces)):
            logits = self._logits(chains.outputs)
            noise = -temperature * torch.empty_like(logits).exponential_(generator=self._generator).log()
            sampled = (self._logits(hidden[chains.rows]) + noise).argmax(1)
            drafts = torch.stack([(logits + share * noise).argmax(1) for share in _DRAFT_TEMPERATURES])
            hits += (drafts == sampled).sum(1).cpu()
        return _DRAFT_TEMPERATURES[int(hits.argmax())]

    def tensors(self) -> dict[str, Tensor]:
        """Matrices are rounded to bfloat16, which halves what a draft reads."""
        return {
            f"mtp.{name}": tensor.to("cpu", torch.bfloat16 if tensor.ndim == 2 else torch.float32)
            for name, tensor in self.head.state_dict().items()
        }

    def _loss(self, batch: _Batch) -> Tensor:
        """The mean loss over the links of the batch's chains.

        In the engine a link matters only if the drafts before it were right. So a chain goes on with about the chance
        that its draft is the real next token: min(1, head's probability / backbone's).
        """
        chains, token_ids = batch.chains, self.draft_token_ids.to(self._device)
        first_rows, wanted = chains.rows, self._logits(batch.hidden[chains.rows]).softmax(1)
        total, links = batch.hidden.new_zeros(()), 0
        for link in range(_LINKS):
            target = wanted[torch.searchsorted(first_rows, chains.rows)] if link else wanted
            logprobs = self._logits(chains.outputs).log_softmax(1)  # [chains, draft tokens]
            # The next link takes this output in place of a hidden state, so it should resemble one.
            features = F.smooth_l1_loss(chains.outputs.float(), batch.hidden[chains.rows], reduction="none").mean(1)
            total, links = total - (target * logprobs).sum() + _FEATURE_WEIGHT * features.sum(), links + len(target)

            tokens = batch.next_tokens[chains.rows]
            columns = torch.searchsorted(token_ids, tokens).clamp(max=len(token_ids) - 1)[:, None]
            ratios = (logprobs.detach().gather(1, columns).exp() / target.gather(1, columns))[:, 0]
            chances = _LINK_SHARE * ratios.clamp(max=1) * (token_ids[columns[:, 0]] == tokens)
            kept = torch.rand(len(chances), generator=self._generator, device=self._device) < chances
            if link + 1 == _LINKS or not chains.advance(kept):
                break
        return total / links

    def _logits(self, hidden: Tensor) -> Tensor:
        """[rows, draft tokens], in float32."""
        return F.linear(hidden.to(self._dtype), self._lm_head).float()

    def _groups(self, pieces: list[int]) -> Iterator[list[Features]]:
        """The pieces of each batch."""
        group: list[Features] = []
        for index in pieces:
            group.append(self._store[index])
            full = sum(piece.outputs for piece in group) >= _BATCH_TOKENS or len(group) >= len(pieces) / _FEWEST_STEPS
            if full or index == pieces[-1]:
                yield group
                group = []

    def _batch(self, group: list[Features]) -> _Batch:
        lengths = [len(piece.hidden) - 1 for piece in group]
        generated = [torch.arange(n) >= n - piece.outputs for n, piece in zip(lengths, group, strict=True)]
        starts = torch.cat(generated).nonzero()[:, 0].to(self._device)
        embedded = self._decoder.embed(torch.cat([piece.tokens[1:-1] for piece in group])).float()
        previous = torch.cat([piece.hidden[:-1] for piece in group])
        chains = Chains(self.head, embedded, previous, lengths, self._rotary, starts)
        hidden = torch.cat([piece.hidden[1:] for piece in group])
        return _Batch(chains, hidden, torch.cat([piece.tokens[2:] for piece in group]))


def _product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it. The weights stay in float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    from draftline.models.kernels.cpu.processor import BFLOAT16_DOT

    return torch.bfloat16 if BFLOAT16_DOT else torch.float32
