"""The one step loop, shared by sampling, beams, scoring and speculation."""

import time
from collections import Counter
from dataclasses import dataclass

import torch

from draftline.configs import SpeculationConfig
from draftline.decoding.drafters.economics import StepCost
from draftline.decoding.drafters.mtp import MtpDrafter
from draftline.decoding.drafters.speculator import Row, Speculator
from draftline.decoding.grammar import Grammars
from draftline.decoding.picking.picker import Picker
from draftline.decoding.stops import Stops
from draftline.decoding.strategies import STRATEGIES, Strategy
from draftline.decoding.strategies.base import Outcome
from draftline.decoding.types import Request, Result, Update
from draftline.engine.checks import checked_matcher
from draftline.engine.native.cache import Cache
from draftline.engine.native.scheduler import Chunk, Scheduler
from draftline.errors import RowError
from draftline.models.batch import Batch, upload
from draftline.models.checkpoint import Checkpoint
from draftline.models.decoder import Decoder, Pass
from draftline.models.memory import Memory
from draftline.models.mtp import MtpHead

_COUNTERS = ("steps", "prompt_tokens", "generated_tokens", "drafted_tokens", "accepted_tokens", "verified_steps")


@dataclass(frozen=True)
class Parts:
    """What `loading` prepares for an engine."""

    checkpoint: Checkpoint
    decoder: Decoder
    head: MtpHead | None
    memory: Memory
    speculation: SpeculationConfig
    cost: StepCost | None
    """None when speculation is off."""
    max_sequences: int
    prefill_tokens: int


class NativeEngine:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._device = parts.decoder.kernels.device
        self._picker = Picker(parts.decoder.logits, parts.decoder.architecture.vocab_size, self._device)
        self._grammars = Grammars(parts.checkpoint)
        self.reset()

    def reset(self) -> None:
        """Back to how it was when loaded: no requests, cached prefixes, counts or acceptance statistics."""
        parts = self._parts
        self._cache = Cache(parts.memory, parts.decoder.kernels.page_size)
        self._scheduler = Scheduler(self._cache, parts.max_sequences, parts.prefill_tokens)
        mtp = MtpDrafter(parts.head, parts.memory, parts.cost, self._device) if parts.head and parts.cost else None
        self._speculator = Speculator(parts.speculation, parts.cost, mtp)
        self._counts = Counter(dict.fromkeys(_COUNTERS, 0))

    def add(self, request: Request) -> None:
        matcher = checked_matcher(request.decoding, self._parts.checkpoint, self._grammars)
        stops = Stops(request, self._parts.checkpoint)
        self._scheduler.add(STRATEGIES[request.decoding.strategy](request, stops, matcher))

    def cancel(self, request: Request) -> None:
        strategy = self._scheduler.remove(request)
        if strategy:
            self._counts.update(strategy.counts)
            for sequence in strategy.sequences:
                self._speculator.forget(sequence)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def step(self) -> list[Update]:
        try:
            with torch.inference_mode():
                return self._step() if self.busy else []
        except BaseException:
            self._cache.clear()  # after Ctrl-C, say, pages may be published but unwritten
            raise

    def stats(self) -> dict[str, float]:
        scheduler, pages = self._scheduler, self._cache.pages
        running = scheduler.running.values()
        return {
            **{name: self._counts[name] + sum(strategy.counts[name] for strategy in running) for name in _COUNTERS},
            "cached_prompt_tokens": scheduler.cached_prompt_tokens,
            "preemptions": scheduler.preemptions,
            "running_requests": len(running),
            "waiting_requests": len(scheduler.waiting),
            "pages_used": pages.size - pages.free,
            "pages_peak": self._cache.pages_peak,
            "pages_total": pages.size,
        }

    def close(self) -> None:
        self.__dict__.clear()
        torch.cuda.empty_cache()

    def _step(self) -> list[Update]:
        chunks = list(self._scheduler.schedule().values())
        if not chunks:
            oldest = next(iter(self._scheduler.running.values()))
            return [self._report(oldest, self._scheduler.too_large(max(len(s.tokens) for s in oldest.sequences)))]
        self._cache.begin_step()
        self._draft(chunks)
        errors: dict[Strategy, RowError] = {}
        batch, result = self._run(chunks, errors)
        outcomes = [self._extend(chunk, errors) for chunk in chunks]
        self._settle(chunks, batch, result)
        self._commit(chunks, outcomes)
        self._counts["steps"] += 1
        strategies = dict.fromkeys(chunk.strategy for chunk in chunks)
        return [self._report(s, errors.get(s)) for s in strategies if s in errors or s.deltas or not s.sequences]

    def _draft(self, chunks: list[Chunk]) -> None:
        rows = [Row(c.strategy, c.sequence, c.span([])) for c in chunks if c.start == len(c.sequence.tokens) - 1]
        drafts = self._speculator.propose(rows, sum(chunk.end - chunk.start for chunk in chunks), self._cache.grow)
        for chunk in chunks:
            chunk.drafts = drafts.get(chunk.sequence, [])

    def _run(self, chunks: list[Chunk], errors: dict[Strategy, RowError]) -> tuple[Batch, Pass]:
        """One packed pass, then the answers to every strategy's queries."""
        started = time.perf_counter()
        batch = Batch([chunk.span(chunk.drafts) for chunk in chunks], self._device)
        result = self._parts.decoder.forward(batch, self._parts.memory)
        asked = []
        for chunk, offset in zip(chunks, batch.offsets.tolist(), strict=False):
            try:
                chunk.queries = chunk.strategy.ask(chunk.sequence, chunk.end, chunk.drafts)
            except RowError as error:
                errors[chunk.strategy] = error
            asked += [(offset + query.position - chunk.start, query) for query in chunk.queries]
        self._picker.answer(result.hidden, asked)
        if self._parts.cost and len(asked) == len(batch.owners):
            self._parts.cost.observe(len(asked), time.perf_counter() - started)
        return batch, result

    def _extend(self, chunk: Chunk, errors: dict[Strategy, RowError]) -> Outcome:
        if chunk.strategy in errors:
            return {}
        try:
            outcome = chunk.strategy.extend(chunk.sequence, chunk.end, chunk.queries, chunk.drafts)
        except RowError as error:
            errors[chunk.strategy] = error
            return {}
        if chunk.drafts and outcome[chunk.sequence]:
            chunk.accepted = len(outcome[chunk.sequence][0].tokens) - 1
        return outcome

    def _settle(self, chunks: list[Chunk], batch: Batch, result: Pass) -> None:
        """Bring the recurrent state and the MTP head's cache up to the verified tokens."""
        decoder, head, memory = self._parts.decoder, self._parts.head, self._parts.memory

        def verified(drafts_only: bool) -> tuple[torch.Tensor, Batch]:
            rows: list[int] = []
            spans = []
            for chunk, span, offset in zip(chunks, batch.spans, batch.offsets.tolist(), strict=False):
                known = chunk.end - chunk.start
                first, last = known if drafts_only else 0, known + chunk.accepted
                if first < last:
                    rows += range(offset + first, offset + last)
                    spans.append(span._replace(tokens=span.tokens[first:last], start=span.start + first, drafts=0))
            return upload(rows, self._device), Batch(spans, self._device)

        if result.recurrent_inputs and any(chunk.accepted for chunk in chunks):
            decoder.accept_drafts(result, *verified(drafts_only=True), memory)
        if head and batch.drafts.any():
            rows, kept = verified(drafts_only=False)
            head.absorb(kept, result.hidden[rows], memory)
        elif head:
            head.absorb(batch, result.hidden, memory)

    def _commit(self, chunks: list[Chunk], outcomes: list[Outcome]) -> None:
        """Keep what was verified, fork a parent with several children, and release one with none."""
        for chunk in chunks:
            self._cache.advance(chunk.sequence, chunk.end + chunk.accepted)
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            for parent, extensions in outcome.items():
                for extension in extensions[1:]:
                    child = parent.fork()
                    self._cache.fork(parent, child)
                    child.extend(extension)
                    chunk.strategy.sequences.append(child)
                if extensions:
                    parent.extend(extensions[0])
                else:
                    chunk.strategy.sequences.remove(parent)
                    self._cache.release(parent)
                    self._speculator.forget(parent)

    def _report(self, strategy: Strategy, error: RowError | None) -> Update:
        request, deltas = strategy.request, strategy.deltas
        strategy.deltas = []
        if strategy.sequences and not error:
            return Update(request, deltas)
        self.cancel(request)
        return Update(request, deltas, Result.failed(request.id, error) if error else strategy.result())
