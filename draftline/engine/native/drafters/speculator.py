"""Chooses each row's drafter and draft length, down to zero.

It maximises expected accepted tokens - price * added seconds, where price is the engine's recent tokens a second.
Drafts are admitted in order of their chance of being accepted, for as long as that sum grows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from draftline.configs import SpeculationConfig
from draftline.decoding.sequence import Sequence
from draftline.decoding.strategies import Strategy
from draftline.engine.native.drafters.economics import Rate, StepCost
from draftline.engine.native.drafters.lookup import MATCH_PRIORS, SuffixIndex, match_class
from draftline.engine.native.drafters.mtp import MtpDrafter
from draftline.engine.native.drafters.proposal import Draft, Proposal
from draftline.models.batch import Span

_ADAPTIVE_DRAFTS, _FIXED_DRAFTS = 15, 4
_SUREST_DRAFT = 0.98
_HEAD_TRIAL_STEPS = 32  # a head that does not pay is still tried on one row this often, in case the text changes


def most_drafts(config: SpeculationConfig) -> int:
    """For one row in one step, unless the row asks for more."""
    return config.max_draft_tokens or (_ADAPTIVE_DRAFTS if config.adaptive else _FIXED_DRAFTS)


class DecodeRow(NamedTuple):
    """A sequence that is about to run its newest token, in `span`."""

    strategy: Strategy
    sequence: Sequence
    span: Span


@dataclass
class _History:
    index: SuffixIndex = field(default_factory=SuffixIndex)
    proposals: list[Proposal] = field(default_factory=list)


class Speculator:
    def __init__(self, config: SpeculationConfig, cost: StepCost | None, mtp: MtpDrafter | None) -> None:
        """`cost` is None when speculation is off; a row may still ask for lookup by `prompt_lookup_num_tokens`."""
        self._config, self._cost, self._mtp = config, cost, mtp
        self._most = most_drafts(config)
        self._lookup_rates = {greedy: [Rate(prior) for prior in MATCH_PRIORS] for greedy in (False, True)}
        self._histories: dict[Sequence, _History] = {}
        self._speed_up = Rate(1.0, memory=64)
        """Recent tokens a second, over those of steps without drafts."""
        self._steps_without_head = _HEAD_TRIAL_STEPS

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)

    def propose(
        self, rows: list[DecodeRow], step_tokens: int, grow: Callable[[Sequence, int], bool]
    ) -> dict[Sequence, list[int]]:
        """Drafts for a step that already holds `step_tokens`. `grow(sequence, length)` tries to reserve cache."""
        if not rows:
            return {}
        price = token_price = 0.0  # what a second, and verifying one more draft, cost in tokens
        if self._cost:
            plain, now, longer = self._cost([len(rows), step_tokens, step_tokens + 2]).tolist()
            price = self._speed_up.value * len(rows) / plain
            token_price = price * (longer - now) / 2
        is_full = self._config.adaptive and token_price > _SUREST_DRAFT  # then even looking for drafts is a loss
        drafting = (row for row in rows if not is_full or row.strategy.decoding.prompt_lookup_num_tokens)
        opened = {proposal: row for row in drafting if (proposal := self._open(row))}
        for proposal, row in opened.items():
            if self._config.method != "mtp" or row.strategy.decoding.prompt_lookup_num_tokens:
                self._look_up(proposal, token_price)
        links = self._draft_with_head(opened, token_price, grow) if self._mtp and opened else 0.0
        drafts = {}
        for proposal, count in self._admit(list(opened), step_tokens, price, len(rows), links).items():
            strategy, sequence, _ = opened[proposal]
            tokens = proposal.tokens[:count]
            del tokens[next((at for at, token in enumerate(tokens) if token in strategy.stops.eos), count) :]
            if tokens and sequence.matcher:
                del tokens[sequence.matcher.count_allowed(tokens) :]
            if tokens and grow(sequence, proposal.position + len(tokens)):
                drafts[sequence] = tokens
        return drafts

    def _open(self, row: DecodeRow) -> Proposal | None:
        """Learn from the row's last proposals, and start an empty one if it may have drafts."""
        strategy, sequence, _ = row
        forced = strategy.decoding.prompt_lookup_num_tokens
        # A caller's processor may keep state, so it sees rejected drafts only if speculation was asked for by name.
        unasked = self._config.method == "auto" and strategy.request.logits_processor
        room = min(strategy.draft_room(sequence), forced or self._most)
        if room < 1 or not (forced or (self._cost and not unasked)):
            return None
        history = self._histories.get(sequence) or self._histories.setdefault(sequence, _History())
        for earlier in history.proposals:
            earlier.judge(sequence.tokens)
        fixed = bool(forced) or not self._config.adaptive
        key = strategy.noise_key(sequence)
        history.proposals = [Proposal(sequence, strategy.decoding, key, room, fixed, len(sequence.tokens))]
        return history.proposals[0]

    def _look_up(self, proposal: Proposal, token_price: float) -> None:
        tokens = proposal.sequence.tokens
        length, source = self._histories[proposal.sequence].index.longest_match(tokens)
        rates, period = self._lookup_rates[proposal.greedy], len(tokens) - source
        for ahead in range(proposal.room if length else 0):  # a copy that reaches the end goes round again
            proposal.append(Draft(tokens[source + ahead % period], rates[match_class(length + ahead)]))
            if proposal.reach < token_price and not proposal.fixed:
                break

    def _draft_with_head(
        self, opened: dict[Proposal, DecodeRow], token_price: float, grow: Callable[[Sequence, int], bool]
    ) -> float:
        """Give the head the rows where it should beat lookup. Returns the time spent, in plain steps."""
        assert self._mtp
        mtp = self._mtp
        # The accepted tokens that a link must be expected to bring, to pay for running and verifying it.
        break_even = token_price + self._speed_up.value * mtp.relative_cost.value

        def goes_on(proposal: Proposal) -> bool:
            pays = proposal.fixed or proposal.reach * mtp.typical[proposal.greedy].value > break_even
            drafted = len(proposal.tokens)
            return pays and drafted < proposal.room and grow(proposal.sequence, proposal.position + drafted + 1)

        chains = {}
        self._steps_without_head += 1
        for lookup, row in list(opened.items()):
            # A chain takes lookup's drafts wherever they are likelier, so lookup alone can only save the links' time.
            promising = not lookup.fixed and lookup.tokens and lookup.survival[0] >= mtp.typical[lookup.greedy].value
            if promising or row.strategy.decoding.prompt_lookup_num_tokens:
                continue
            chain = Proposal(lookup.sequence, lookup.decoding, lookup.key, lookup.room, lookup.fixed, lookup.position)
            if goes_on(chain) or self._steps_without_head > _HEAD_TRIAL_STEPS:
                self._steps_without_head = 0
                history = self._histories[row.sequence]
                history.proposals.append(chain)
                chain.index = history.index if self._config.method == "auto" else None
                chains[chain] = row.span
                opened[chain] = opened.pop(lookup)
        mtp.extend(chains, goes_on)
        return mtp.relative_cost.value * sum(len(chain.tokens) for chain in chains) / len(opened)

    def _admit(
        self, proposals: list[Proposal], step_tokens: int, price: float, rows: int, spent: float
    ) -> dict[Proposal, int]:
        """How many of each proposal's drafts to verify."""
        counts = {proposal: len(proposal.tokens) if proposal.fixed else 0 for proposal in proposals}
        chances = [(chance, proposal) for proposal in proposals if not proposal.fixed for chance in proposal.survival]
        if not self._cost:
            return counts
        chances.sort(key=lambda each: -each[0])
        expected = np.cumsum([0, *(chance for chance, _ in chances)])
        added = self._cost(step_tokens + sum(counts.values()) + np.arange(len(expected)))
        added -= added[0]
        best = int(np.argmax(expected - price * added))
        for _, proposal in chances[:best]:
            counts[proposal] += 1
        # speed-up += rate * (tokens - speed-up * time), for a row's tokens and the time in plain steps. It settles
        # at the ratio of their means, which a mean of their ratios would overstate.
        tokens, time = 1 + expected[best] / rows, 1 + spent + added[best] / float(self._cost(rows))
        self._speed_up.observe(max(self._speed_up.value * (1 - time) + tokens, 0.5))
        return counts
