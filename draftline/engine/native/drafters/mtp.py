"""Chains of drafts from the MTP head, batched over rows at different positions.

A row's noise is known in advance, so the head's scores go through the row's own sampler: its noise, temperature and
filters. A perfect head is then always right, where its best token would be right only as often as that is sampled.
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from draftline.devices import upload
from draftline.engine.native.drafters.choice import DraftChooser
from draftline.engine.native.drafters.economics import Rate, StepCost
from draftline.engine.native.drafters.proposal import Proposal
from draftline.engine.native.picking.picker import sampler_for, sampling_params
from draftline.models.batch import Span
from draftline.models.runner import ModelRunner


class MtpDrafter:
    def __init__(self, runner: ModelRunner, cost: StepCost) -> None:
        assert runner.head
        self._runner, self._cost, self._token_ids = runner, cost, runner.head.draft_token_ids
        self._vocab_size = runner.decoder.architecture.vocab_size
        self._sampler = sampler_for(runner.device)
        # Sampled rows accept less than greedy ones, so their rates are kept apart.
        self._choosers = {greedy: DraftChooser() for greedy in (False, True)}
        self._temperature = runner.head.draft_temperature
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
            for proposal, (token, confidence) in zip(proposals, self._sample(logits, proposals), strict=True):
                span = rows[proposal]
                self._choosers[proposal.greedy].extend(proposal, token, confidence)
                self.typical[proposal.greedy].observe(proposal.contenders[-1][0].rate.value)
                rows[proposal] = span._replace(tokens=proposal.tokens[-1:], start=span.start + 1)
            self.relative_cost.observe(min(1, (time.perf_counter() - started) / float(self._cost(len(proposals)))))
            kept = [row for row, proposal in enumerate(proposals) if goes_on(proposal)]
            proposals = [proposals[row] for row in kept]
            inputs, depth = inputs[:, upload(kept, self._runner.device)], depth + 1

    def _sample(self, logits: Tensor, proposals: list[Proposal]) -> list[tuple[int, float]]:
        """Each proposal's next draft, and the head's confidence in it."""
        scores = logits
        if self._token_ids is not None:  # the noise goes by token id
            scores = logits.new_full((len(logits), self._vocab_size), -torch.inf)
            scores.index_copy_(1, self._token_ids, logits)
        params = sampling_params(
            [proposal.decoding for proposal in proposals],
            [proposal.key for proposal in proposals],
            [proposal.position + len(proposal.tokens) - proposal.sequence.prompt_length for proposal in proposals],
        )
        params = params._replace(temperature=params.temperature * self._temperature)
        tokens, confidences = self._sampler.draft(scores, params)
        drafted = torch.stack([tokens.double(), confidences.nan_to_num(posinf=0).double()], dim=1).tolist()
        return [(int(token), confidence) for token, confidence in drafted]
