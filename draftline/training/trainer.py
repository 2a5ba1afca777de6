"""Fitting a head to the backbone's next distribution and next hidden state."""

import math
import random
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.models.decoder import Decoder
from draftline.training.features import Features, FeatureStore
from draftline.training.head import TrainableHead

_BATCH_TOKENS = 768
_LEARNING_RATE = 2e-3  # for a width of 576; it falls with the root of the width
_WARM_UP = 0.1
_COMMON_TOKENS, _SEEN_TOKENS = 2048, 16384


class Trainer:
    def __init__(self, decoder: Decoder, store: FeatureStore) -> None:
        self._decoder, self._store = decoder, store
        device, architecture = decoder.kernels.device, decoder.architecture
        # BPE numbers tokens roughly by frequency, so the lowest ids cover what the examples happen to lack.
        seen = (token for token, _ in store.output_counts.most_common(_SEEN_TOKENS))
        self.draft_token_ids = torch.tensor(sorted({*range(min(_COMMON_TOKENS, architecture.vocab_size)), *seen}))
        self._lm_head = decoder.output_embedding()[self.draft_token_ids].to(device, torch.float32)
        self._lm_head *= architecture.logit_scale
        self._rotary = decoder.loader.rotary(architecture.trained_head_layer[0].rope)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.head = TrainableHead(architecture).to(device)
        self.head.norm.weight.data.copy_(decoder.norm.weight - architecture.norm_offset)

    def fit(self, examples: list[int], epochs: int, seconds: float, report: Callable[[float, float], None]) -> float:
        """Train until the epochs or the time run out, and return the epochs done. Reports (progress, loss)."""
        peak = _LEARNING_RATE * min(1, math.sqrt(576 / self._decoder.architecture.hidden_size))
        matrices = [parameter for parameter in self.head.parameters() if parameter.ndim == 2]
        vectors = [parameter for parameter in self.head.parameters() if parameter.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
        optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        shuffler, started, seen = random.Random(0), time.monotonic(), 0
        for batch in (b for _ in range(epochs) for b in self._batches(shuffler.sample(examples, len(examples)))):
            # Whichever limit is nearer drives the schedule, so a run that is cut short still anneals.
            progress = max((seen + len(batch) / 2) / (epochs * len(examples)), (time.monotonic() - started) / seconds)
            if progress >= 1:
                break
            for group in optimiser.param_groups:
                group["lr"] = peak * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
            predicted, target = self._predict(batch)
            loss = F.cross_entropy(predicted @ self._lm_head.T, (target @ self._lm_head.T).softmax(1))
            loss = loss + F.smooth_l1_loss(predicted, target)  # a chain feeds this output back in as a hidden state
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
            optimiser.step()
            seen += len(batch)
            report(progress, loss.item())
        return seen / len(examples)

    @torch.no_grad()
    def first_draft_accuracy(self, examples: list[int]) -> float:
        """How often the head's best token is the backbone's, over the whole vocabulary."""
        hits = []
        for batch in self._batches(examples):
            predicted, target = self._predict(batch)
            drafts = self.draft_token_ids[(predicted @ self._lm_head.T).argmax(1).cpu()]
            best = [self._decoder.logits(rows.to(self._decoder.kernels.dtype)).argmax(1) for rows in target.split(64)]
            hits.append(drafts == torch.cat(best).cpu())
        return torch.cat(hits).float().mean().item()

    def tensors(self) -> dict[str, Tensor]:
        """Matrices are rounded to bfloat16, which halves what a draft reads."""
        return {
            f"mtp.{name}": tensor.to("cpu", torch.bfloat16 if tensor.ndim == 2 else torch.float32)
            for name, tensor in self.head.state_dict().items()
        }

    def _batches(self, examples: list[int]) -> Iterator[list[Features]]:
        batch, tokens = [], 0
        for index in examples:
            batch.append(self._store[index])
            tokens += self._store.lengths[index]
            if tokens >= _BATCH_TOKENS or index == examples[-1]:
                yield batch
                batch, tokens = [], 0

    def _predict(self, batch: list[Features]) -> tuple[Tensor, Tensor]:
        """The head's outputs at generated tokens, and the backbone's hidden states there. Both are [rows, hidden]."""
        lengths = [len(features.tokens) - 1 for features in batch]
        generated = [torch.arange(n) >= n - features.outputs for n, features in zip(lengths, batch, strict=True)]
        wanted = torch.cat(generated).nonzero()[:, 0].to(self._lm_head.device)
        embedded = self._decoder.embed(torch.cat([features.tokens[1:] for features in batch])).float()
        previous = torch.cat([features.hidden[:-1] for features in batch])
        target = torch.cat([features.hidden[1:] for features in batch])[wanted]
        return self.head(embedded, previous, lengths, self._rotary, wanted), target
