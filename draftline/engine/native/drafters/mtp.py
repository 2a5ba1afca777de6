"""Chains of drafts from the MTP head, batched over rows at different positions."""

import time
from collections.abc import Callable

import torch

from draftline.devices import upload
from draftline.engine.native.drafters.economics import Rate, StepCost
from draftline.engine.native.drafters.proposal import Proposal
from draftline.engine.native.picking.picker import sampler_for
from draftline.models.batch import Span
from draftline.models.runner import ModelRunner

_BINS = 10


class MtpDrafter:
    def __init__(self, runner: ModelRunner, cost: StepCost) -> None:
        assert runner.head
        self._runner, self._cost, self._token_ids = runner, cost, runner.head.draft_token_ids
        self._sampler = sampler_for(runner.device)
        # Acceptance by the head's own confidence, and on average. Sampled rows accept less, so they are kept apart.
        self._rates = {greedy: [Rate((bin + 0.5) / _BINS) for bin in range(_BINS)] for greedy in (False, True)}
        self.typical = {greedy: Rate(0.6, memory=64) for greedy in (False, True)}
        self.relative_cost = Rate(0.05, memory=32)
        """One link of a chain, as a share of a backbone step over the same rows."""

    def extend(self, rows: dict[Proposal, Span], goes_on: Callable[[Proposal], bool]) -> None:
        """Chain drafts onto each proposal, from its newest token's span, while `goes_on` says so."""
        proposals = list(rows)
        inputs, depth = None, 0
        while proposals:
            started = time.perf_counter()
            logits, inputs = self._runner.draft([rows[proposal] for proposal in proposals], inputs, depth)
            best, choices = logits.max(1)
            confidences = (best - self._sampler.log_normaliser(logits)).exp().nan_to_num()
            drafted = torch.stack([choices.double(), confidences.double()], dim=1).tolist()
            for proposal, (choice, confidence) in zip(proposals, drafted, strict=True):
                token = self._token_ids[int(choice)]
                rate = self._rates[proposal.greedy][min(int(confidence * _BINS), _BINS - 1)]
                proposal.append(token, rate)
                self.typical[proposal.greedy].observe(rate.value)
                rows[proposal] = rows[proposal]._replace(tokens=[token], start=rows[proposal].start + 1)
            self.relative_cost.observe(min(1, (time.perf_counter() - started) / float(self._cost(len(proposals)))))
            kept = [row for row, proposal in enumerate(proposals) if goes_on(proposal)]
            proposals = [proposals[row] for row in kept]
            inputs, depth = inputs[:, upload(kept, self._runner.device)], depth + 1
