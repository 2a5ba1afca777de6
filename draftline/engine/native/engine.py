"""The one step loop, shared by sampling, beams, scoring and speculation."""

import time
from collections import Counter
from dataclasses import dataclass
from itertools import chain

import torch

from draftline.configs import SpeculationConfig
from draftline.decoding.stops import Stops
from draftline.decoding.strategies import STRATEGIES, Strategy
from draftline.decoding.strategies.base import Successors
from draftline.decoding.types import Request, Result, Update
from draftline.engine.checks import RequestChecker
from draftline.engine.native.block_manager import BlockManager
from draftline.engine.native.drafters.economics import StepCost
from draftline.engine.native.drafters.mtp import MtpDrafter
from draftline.engine.native.drafters.speculator import DecodeRow, Speculator
from draftline.engine.native.images import ImageEmbedder
from draftline.engine.native.picking.picker import Picker, has_invariant_sampler
from draftline.engine.native.scheduler import Scheduler, TokenChunk
from draftline.errors import RowError
from draftline.models.checkpoint import Checkpoint
from draftline.models.runner import ForwardPass, ModelRunner

_COUNTERS = ("steps", "prompt_tokens", "generated_tokens", "drafted_tokens", "accepted_tokens", "verified_steps")
# On a CPU a step's time grows with its sequences, so one caller's hundreds would slow each token of the others.
_CPU_SEQUENCES_PER_CALLER = 64


@dataclass(frozen=True)
class EngineParts:
    """What `loading` prepares for an engine."""

    checkpoint: Checkpoint
    runner: ModelRunner
    speculation: SpeculationConfig
    cost: StepCost | None
    """None when speculation is off."""
    max_sequences: int
    prefill_tokens: int
    images: ImageEmbedder


class NativeEngine:
    def __init__(self, parts: EngineParts) -> None:
        self._parts = parts
        self._runner = runner = parts.runner
        self._picker = Picker(runner.logits, runner.decoder.architecture.vocab_size, runner.device)
        self._checker = RequestChecker(parts.checkpoint)
        kernels, invariant_sampler = runner.decoder.kernels, has_invariant_sampler(runner.device)
        self.kernel_path = f"native {kernels.describe()}{'' if invariant_sampler else ' pytorch-sampler'}"
        self.context_length = runner.decoder.max_length
        self.reproducible = kernels.reproducible and invariant_sampler
        self.reset()

    def reset(self) -> None:
        """Forgets all requests, cached prefixes, counts and acceptance statistics, as if just loaded."""
        parts = self._parts
        self._blocks = BlockManager(parts.runner.cache)
        per_caller = _CPU_SEQUENCES_PER_CALLER if parts.runner.device.type == "cpu" else parts.max_sequences
        self._scheduler = Scheduler(self._blocks, parts.max_sequences, parts.prefill_tokens, per_caller)
        mtp = MtpDrafter(parts.runner, parts.cost) if parts.runner.head and parts.cost else None
        self._speculator = Speculator(parts.speculation, parts.cost, mtp)
        parts.images.reset()
        self._counts = Counter(dict.fromkeys(_COUNTERS, 0))

    def prepare(self, request: Request) -> None:
        self._checker.prepare(request)

    def add(self, request: Request) -> None:
        try:
            matcher, stops = self._checker.matcher(request), Stops(request, self._parts.checkpoint)
            strategy = STRATEGIES[request.decoding.strategy](request, stops, matcher)
            if request.images:
                self._parts.images.add(request)
        except Exception as error:
            raise RowError.of(error) from error
        self._scheduler.add(strategy)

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
            with torch.inference_mode(), self._runner.decoder.kernels.stepping():
                return self._step() if self.busy else []
        except BaseException:
            self._blocks.clear()  # after Ctrl-C, say, pages may be published but unwritten
            raise

    def stats(self) -> dict[str, float]:
        scheduler, pages = self._scheduler, self._blocks.pages
        running = scheduler.running.values()
        return {
            **{name: self._counts[name] + sum(strategy.counts[name] for strategy in running) for name in _COUNTERS},
            "cached_prompt_tokens": scheduler.cached_prompt_tokens,
            "images_embedded": self._parts.images.tower_passes,
            "preemptions": scheduler.preemptions,
            "running_requests": len(running),
            "waiting_requests": len(scheduler.waiting),
            "pages_used": pages.size - pages.free,
            "pages_peak": self._blocks.pages_peak,
            "pages_total": pages.size,
        }

    def close(self) -> None:
        for name in [name for name in vars(self) if name.startswith("_")]:  # all that holds memory
            delattr(self, name)
        torch.cuda.empty_cache()

    def _step(self) -> list[Update]:
        chunks = self._scheduler.schedule()
        if not chunks:
            return [self._report(*self._scheduler.stuck())]
        if failures := self._parts.images.attach(chunks):
            # The schedule has offered these rows' pages to others, and they will never be written. Such a failure is
            # rare, since images are checked when they are read, so every other row simply computes its pages again.
            updates = [self._report(strategy, error) for strategy, error in failures.items()]
            self._blocks.clear()
            return updates
        self._blocks.begin_step()
        self._draft(chunks)
        errors: dict[Strategy, RowError] = {}
        result = self._run(chunks, errors)
        all_successors = [self._extend(chunk, errors) for chunk in chunks]
        self._runner.accept(result, [chunk.accepted for chunk in chunks])
        self._commit(chunks, all_successors)
        self._counts["steps"] += 1
        strategies = dict.fromkeys(chunk.strategy for chunk in chunks)
        return [self._report(s, errors.get(s)) for s in strategies if s in errors or s.deltas or not s.sequences]

    def _draft(self, chunks: list[TokenChunk]) -> None:
        if not (self._parts.cost or any(chunk.strategy.decoding.prompt_lookup_num_tokens for chunk in chunks)):
            return
        rows = [DecodeRow(c.strategy, c.sequence, c.span([])) for c in chunks if c.start == len(c.sequence.tokens) - 1]
        drafts = self._speculator.propose(rows, sum(chunk.end - chunk.start for chunk in chunks), self._blocks.grow)
        for chunk in chunks:
            chunk.drafts = drafts.get(chunk.sequence, [])

    def _run(self, chunks: list[TokenChunk], errors: dict[Strategy, RowError]) -> ForwardPass:
        """One packed pass, then the answers to every strategy's queries."""
        started = time.perf_counter()
        result = self._runner.forward([chunk.span(chunk.drafts) for chunk in chunks])
        asked = []
        for chunk, offset in zip(chunks, result.batch.offsets.tolist(), strict=False):
            if chunk.strategy in errors:  # each of its samples would fail alike, and perhaps slowly
                continue
            try:
                chunk.queries = chunk.strategy.ask(chunk.sequence, chunk.end, chunk.drafts)
            except Exception as error:
                errors[chunk.strategy] = RowError.of(error)
            for query in chunk.queries:
                asked.append((offset + query.position - chunk.start, query))
        requests = chain(self._scheduler.running, self._scheduler.waiting)
        first_tokens = (token for request in requests for token in request.prompt_token_ids[:1])
        self._runner.refine(result, (row for row, _ in asked), first_tokens)
        self._picker.answer(result.hidden, asked)
        if self._parts.cost and len(asked) == len(result.hidden):
            self._parts.cost.observe(len(asked), time.perf_counter() - started)
        return result

    def _extend(self, chunk: TokenChunk, errors: dict[Strategy, RowError]) -> Successors:
        if chunk.strategy in errors:
            return {}
        try:
            successors = chunk.strategy.extend(chunk.sequence, chunk.end, chunk.queries, chunk.drafts)
        except Exception as error:
            errors[chunk.strategy] = RowError.of(error)
            return {}
        if chunk.drafts and successors[chunk.sequence]:
            chunk.accepted = len(successors[chunk.sequence][0].tokens) - 1
        return successors

    def _commit(self, chunks: list[TokenChunk], all_successors: list[Successors]) -> None:
        """Keep what was verified, fork a parent with several children, and release one with none."""
        for chunk in chunks:
            self._blocks.advance(chunk.sequence, chunk.end + chunk.accepted)
        for chunk, successors in zip(chunks, all_successors, strict=True):
            for parent, extensions in successors.items():
                for extension in extensions[1:]:
                    child = parent.fork()
                    self._blocks.fork(parent, child)
                    child.extend(extension)
                    chunk.strategy.sequences.append(child)
                if extensions:
                    parent.extend(extensions[0])
                else:
                    chunk.strategy.sequences.remove(parent)
                    self._blocks.release(parent)
                    self._speculator.forget(parent)

    def _report(self, strategy: Strategy, error: RowError | None) -> Update:
        request, deltas = strategy.request, strategy.deltas
        strategy.deltas = []
        if strategy.sequences and not error:
            return Update(request, deltas)
        self.cancel(request)
        return Update(request, deltas, Result.failed(request.id, error) if error else strategy.result())
