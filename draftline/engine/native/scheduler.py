"""Decides what runs in a step.

Sequences are put in order of priority: callers take turns, and each caller's rows keep their order. The first
`max_sequences` of them run, and the last are preempted when the pool is full.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from draftline.decoding.query import Query
from draftline.decoding.sequence import Sequence
from draftline.decoding.strategies import Strategy
from draftline.decoding.types import Request
from draftline.engine.native.block_manager import Allocation, BlockManager
from draftline.errors import RowError
from draftline.models.batch import Span
from draftline.models.vision.placement import SequenceImages


@dataclass(slots=True)
class TokenChunk:
    """Tokens `start` to `end` of a sequence, then its drafts."""

    strategy: Strategy
    sequence: Sequence
    allocation: Allocation
    start: int
    end: int
    drafts: list[int] = field(default_factory=list)
    queries: list[Query] = field(default_factory=list)
    accepted: int = 0
    """How many drafts stay in the cache."""
    images: SequenceImages | None = None

    def span(self, drafts: list[int]) -> Span:
        tokens = [*self.sequence.tokens[self.start : self.end], *drafts]
        allocation = self.allocation
        return Span(tokens, self.start, allocation.block_table, max(allocation.slot, 0), len(drafts), self.images)


class _Entry(NamedTuple):
    """A sequence in the order of priority."""

    rank: int
    """How many of its caller's sequences come before it."""
    strategy: Strategy
    sequence: Sequence


class _PrefillBudget:
    """A step's prompt tokens. Up to half are kept for callers' first prompts that are short, which then need not wait
    for a long one. Long ones go in order, so that each can reuse the prefix of the one before.
    """

    def __init__(self, tokens: int, starting: list[_Entry]) -> None:
        self._left = tokens
        firsts = (entry.sequence for entry in starting if entry.rank == 0)
        self._short = {sequence for sequence in firsts if len(sequence.tokens) <= tokens // 2}
        self._kept = min(sum(len(sequence.tokens) for sequence in self._short), tokens // 2)

    def available(self, sequence: Sequence) -> int:
        return self._left - (0 if sequence in self._short else self._kept)

    def spend(self, sequence: Sequence, tokens: int) -> None:
        self._left -= tokens
        if sequence in self._short:
            self._kept = max(self._kept - len(sequence.tokens), 0)


class Scheduler:
    """Chooses the chunks of each step.

    The first sequence may take the whole pool, so every step makes progress or fails that one request.
    """

    def __init__(self, blocks: BlockManager, max_sequences: int, prefill_tokens: int, per_caller: int) -> None:
        """`per_caller` is the most sequences that one caller runs while there are others."""
        self.running: dict[Request, Strategy] = {}
        self.waiting: dict[Request, Strategy] = {}
        self.preemptions = 0
        self.cached_prompt_tokens = 0
        self._by_caller: dict[Hashable, dict[Request, Strategy]] = {}
        self._blocks = blocks
        self._max_sequences = max_sequences
        self._prefill_tokens = prefill_tokens
        self._per_caller = per_caller

    def add(self, strategy: Strategy) -> None:
        request = strategy.request
        if strategy.width > self._max_sequences:
            raise RowError(
                "request_too_large",
                f"the row needs {strategy.width} sequences at once, but engine.max_sequences is {self._max_sequences}",
                {"sample": "n", "beam": "num_beams", "score": "continuation"}[request.decoding.strategy],
            )
        if strategy.prompt_length > self._blocks.pages.size * self._blocks.page_size:
            raise self._too_large(strategy.prompt_length)
        self.waiting[request] = self._by_caller.setdefault(request.caller, {})[request] = strategy

    def remove(self, request: Request) -> Strategy | None:
        strategy = self.running.pop(request, None) or self.waiting.pop(request, None)
        if strategy is None:
            return None
        del self._by_caller[request.caller][request]
        if not self._by_caller[request.caller]:
            del self._by_caller[request.caller]
        for sequence in strategy.sequences:
            self._blocks.release(sequence)
        return strategy

    def schedule(self) -> list[TokenChunk]:
        """The step's chunks, with their cache reserved. If there are none, see `stuck`."""
        ranked = self._by_priority()
        limit = self._per_caller if len(self._by_caller) > 1 else self._max_sequences
        runnable = [entry for entry in ranked if entry.rank < limit and not entry.sequence.parked]
        admitted = runnable[: self._max_sequences]
        victims = [entry for entry in ranked if entry.sequence in self._blocks.allocations]  # taken from the end
        starting = [entry for entry in admitted if entry.sequence not in self._blocks.allocations]
        self._make_room(starting, victims)
        budget = _PrefillBudget(self._prefill_tokens, starting)
        chunks: list[TokenChunk] = []
        if self._continue_running(admitted, victims, budget, chunks):
            self._start_waiting(starting, budget, chunks)
        return chunks or self._run_alone(admitted[0], victims)

    def stuck(self) -> tuple[Strategy, RowError]:
        """Returns the request that does not fit even alone, and its error. Call it after an empty schedule."""
        first = next(entry for entry in self._by_priority() if not entry.sequence.parked)
        return first.strategy, self._too_large(len(first.sequence.tokens))

    def _by_priority(self) -> list[_Entry]:
        """The sequences that each caller would run if it were alone, in order of priority."""
        ranked: list[_Entry] = []
        for strategies in self._by_caller.values():
            filled = 0
            for strategy in strategies.values():
                width, sequences = strategy.width, strategy.sequences
                if filled + width > self._max_sequences:
                    break
                if len(sequences) > 1:
                    sequences = sorted(sequences, key=attrgetter("parked"))
                for rank, sequence in enumerate(sequences, filled):
                    ranked.append(_Entry(rank, strategy, sequence))
                filled += width
        return sorted(ranked, key=attrgetter("rank"))  # stable, so the older caller wins a tie

    def _continue_running(
        self, admitted: list[_Entry], victims: list[_Entry], budget: _PrefillBudget, chunks: list[TokenChunk]
    ) -> bool:
        """Schedule the sequences that are in the cache. False if the pool ran out."""
        blocks, has_room = self._blocks, True
        for entry in admitted:
            sequence = entry.sequence
            allocation = blocks.allocations.get(sequence)
            if allocation is None or (allocation.length < len(sequence.tokens) - 1 and budget.available(sequence) <= 0):
                continue
            while not blocks.reserve(sequence, len(sequence.tokens)):
                if victims[-1] is entry:
                    return False
                self._preempt(victims.pop())
                has_room = False
            chunks.append(self._chunk(entry, budget, decoding=allocation.length == len(sequence.tokens) - 1))
        return has_room

    def _start_waiting(self, starting: list[_Entry], budget: _PrefillBudget, chunks: list[TokenChunk]) -> None:
        """Schedule new and preempted sequences, until one does not fit."""
        for entry in starting:
            _, strategy, sequence = entry
            if budget.available(sequence) <= 0:
                continue
            if not self._blocks.start(sequence, strategy.first_wanted(sequence), _headroom(len(chunks), strategy)):
                return
            chunks.append(self._chunk(entry, budget))

    def _make_room(self, starting: list[_Entry], victims: list[_Entry]) -> None:
        """Preempt what ranks behind the sequences that wait, so that no caller keeps a full pool to itself."""
        blocks, pages = self._blocks, 0
        for slots, (rank, strategy, sequence) in enumerate(starting, 1):
            pages += -(-len(sequence.tokens) // blocks.page_size)
            while victims and victims[-1].rank > rank:
                has_slots = blocks.slots.free >= slots or not blocks.slots.size
                if has_slots and blocks.pages.free >= pages + _headroom(len(victims) + slots - 1, strategy):
                    break
                self._preempt(victims.pop())

    def _run_alone(self, entry: _Entry, victims: list[_Entry]) -> list[TokenChunk]:
        """Nothing could run, so the first sequence takes what it needs from any other."""
        blocks, (_, strategy, sequence) = self._blocks, entry
        others = [victim for victim in victims if victim is not entry]
        while not (
            blocks.reserve(sequence, len(sequence.tokens))
            if sequence in blocks.allocations
            else blocks.start(sequence, strategy.first_wanted(sequence), 0)
        ):
            if not others:
                return []
            self._preempt(others.pop())
        return [self._chunk(entry, _PrefillBudget(self._prefill_tokens, []))]

    def _chunk(self, entry: _Entry, budget: _PrefillBudget, *, decoding: bool = False) -> TokenChunk:
        _, strategy, sequence = entry
        allocation, end = self._blocks.allocations[sequence], len(sequence.tokens)
        if not decoding:
            end = min(end, allocation.length + budget.available(sequence))
            if allocation.length < allocation.snapshot_at:
                end = min(end, allocation.snapshot_at)
            # A prompt forks into all its samples, so a short one with many costs more than its tokens.
            budget.spend(sequence, max(end - allocation.length, 0 if sequence.picks else strategy.width))
        self._blocks.publish(sequence, end)
        if self.waiting.pop(strategy.request, None):
            self.running[strategy.request] = strategy
            self.cached_prompt_tokens += allocation.length
            strategy.counts["prompt_tokens"] = strategy.prompt_length
        return TokenChunk(strategy, sequence, allocation, allocation.length, end)

    def _preempt(self, victim: _Entry) -> None:
        """Frees a sequence's cache. Its tokens stay, and are recomputed when it runs again."""
        self._blocks.release(victim.sequence)
        self.preemptions += 1

    def _too_large(self, tokens: int) -> RowError:
        capacity = self._blocks.pages.size * self._blocks.page_size
        return RowError(
            "request_too_large",
            f"the row needs {tokens} tokens of KV cache, but the pool holds {capacity}; raise engine.kv_cache_gib",
        )


def _headroom(running: int, strategy: Strategy) -> int:
    """Pages left for what is running to grow, or a start would soon be undone by a preemption."""
    return (running + strategy.width) // 2 if running else 0
