"""Decides what runs in a step: first come, first served, and the youngest are preempted when the pool is full."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from draftline.decoding.picking.query import Query
from draftline.decoding.sequence import Sequence
from draftline.decoding.strategies import Strategy
from draftline.decoding.types import Request
from draftline.engine.native.block_manager import Allocation, BlockManager
from draftline.errors import RowError
from draftline.models.batch import Span


@dataclass(slots=True)
class Chunk:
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

    def span(self, drafts: list[int]) -> Span:
        tokens = [*self.sequence.tokens[self.start : self.end], *drafts]
        return Span(tokens, self.start, self.allocation.block_table, max(self.allocation.slot, 0), len(drafts))


class Scheduler:
    """The first sequence in line may take the whole pool, so every step makes progress or fails that one request."""

    def __init__(self, blocks: BlockManager, max_sequences: int, prefill_tokens: int) -> None:
        self.running: dict[Request, Strategy] = {}
        self.waiting: dict[Request, Strategy] = {}
        self.preemptions = 0
        self.cached_prompt_tokens = 0
        self._blocks = blocks
        self._max_sequences = max_sequences
        self._prefill_tokens = prefill_tokens

    def add(self, strategy: Strategy) -> None:
        if strategy.width > self._max_sequences:
            raise RowError(
                "request_too_large",
                f"the row needs {strategy.width} sequences at once, but engine.max_sequences is {self._max_sequences}",
            )
        if strategy.prompt_length > self._blocks.pages.size * self._blocks.page_size:
            raise self.too_large(strategy.prompt_length)
        self.waiting[strategy.request] = strategy

    def remove(self, request: Request) -> Strategy | None:
        strategy = self.running.pop(request, None) or self.waiting.pop(request, None)
        for sequence in strategy.sequences if strategy else ():
            self._blocks.release(sequence)
        return strategy

    def too_large(self, tokens: int) -> RowError:
        capacity = self._blocks.pages.size * self._blocks.page_size
        return RowError(
            "request_too_large",
            f"the row needs {tokens} tokens of KV cache, but the pool holds {capacity}; raise engine.kv_cache_gib",
        )

    def schedule(self) -> dict[Sequence, Chunk]:
        """The step's chunks, with their cache reserved. Empty if the oldest request cannot fit even alone."""
        chunks: dict[Sequence, Chunk] = {}
        budget, crowded = self._prefill_tokens, False
        for strategy in self._in_line():
            admitted = strategy.request in self.running
            if not admitted and (crowded or budget <= 0):
                break
            for sequence in strategy.sequences:
                allocation = self._blocks.allocations.get(sequence)
                decoding = allocation is not None and allocation.length == len(sequence.tokens) - 1
                if sequence.parked or (budget <= 0 and not decoding) or (crowded and allocation is None):
                    continue
                preemptions = self.preemptions
                allocation = self._reserve(strategy, sequence, chunks)
                crowded |= allocation is None or self.preemptions > preemptions
                if allocation is None and not chunks:
                    self.running[strategy.request] = self.waiting.pop(strategy.request, strategy)
                    return chunks
                if allocation is None:
                    continue
                end = min(len(sequence.tokens), allocation.length + max(budget, 1))
                if allocation.length < allocation.snapshot_at:
                    end = min(end, allocation.snapshot_at)
                budget -= 0 if decoding else end - allocation.length
                self._blocks.publish(sequence, end)
                chunks[sequence] = Chunk(strategy, sequence, allocation, allocation.length, end)
                if not admitted:
                    self.running[strategy.request] = self.waiting.pop(strategy.request)
                    self.cached_prompt_tokens += allocation.length
                    strategy.counts["prompt_tokens"] = strategy.prompt_length
        return chunks

    def _in_line(self) -> Iterator[Strategy]:
        """The running requests, then waiting ones for as long as they are admitted and have seats."""
        yield from list(self.running.values())
        seats = self._max_sequences - sum(strategy.width for strategy in self.running.values())
        while self.waiting:
            strategy = next(iter(self.waiting.values()))
            seats -= strategy.width
            if seats < 0:
                return
            yield strategy
            if strategy.request in self.waiting:
                return

    def _reserve(self, strategy: Strategy, sequence: Sequence, chunks: dict[Sequence, Chunk]) -> Allocation | None:
        blocks = self._blocks
        if sequence in blocks.allocations:
            while not blocks.reserve(sequence, len(sequence.tokens)):
                if not self._preempt(strategy, sequence, chunks):
                    return None
        else:
            # Leave room for what is running to grow, or a start would soon be undone by a preemption.
            headroom = (len(chunks) + strategy.width) // 2 if chunks else 0
            while not blocks.start(sequence, strategy.first_wanted(sequence), headroom):
                if chunks or not self._preempt(strategy, sequence, chunks):
                    return None
        return blocks.allocations[sequence]

    def _preempt(self, strategy: Strategy, sequence: Sequence, chunks: dict[Sequence, Chunk]) -> bool:
        """Free the youngest sequence that is no older than `strategy` and not in this step. It is recomputed later."""
        for other in reversed(self.running.values()):
            for victim in reversed(other.sequences):
                if victim is not sequence and victim in self._blocks.allocations and victim not in chunks:
                    self._blocks.release(victim)
                    self.preemptions += 1
                    return True
            if other is strategy:
                break
        return False
