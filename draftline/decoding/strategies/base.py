"""What all strategies share: the prompt's scores, the processors' inputs and the result."""

from abc import ABC, abstractmethod
from array import array
from collections import Counter

from draftline.decoding.candidates import build_candidate, top_columns
from draftline.decoding.matcher import Matcher
from draftline.decoding.processors import reads_context
from draftline.decoding.query import Kind, Query
from draftline.decoding.sequence import Extension, Pick, Sequence
from draftline.decoding.stops import Stops
from draftline.decoding.types import Candidate, Delta, FinishReason, Request, Result
from draftline.errors import RowError

Successors = dict[Sequence, list[Extension]]
"""Each listed sequence is replaced by its extensions: none ends it, and several fork it."""


class Strategy(ABC):
    """One request's decoding. It starts as one sequence, so all candidates share the prompt's prefill."""

    def __init__(self, request: Request, stops: Stops, matcher: Matcher | None = None) -> None:
        self.request = request
        self.decoding = request.decoding
        self.stops = stops
        self.prompt_length = len(request.prompt_token_ids)
        tokens = array("i", request.prompt_token_ids)
        self.sequences = [Sequence(tokens, self.prompt_length, matcher, images=request.images)]
        self.deltas: list[Delta] = []
        self.counts: Counter[str] = Counter()
        self._candidates: list[Candidate] = []
        self._reads_context = reads_context(request)
        self._prompt_picks: list[Pick] = []
        self._scored_prompt = self.prompt_length - 1 if self.decoding.prompt_logprobs else 0

    @property
    @abstractmethod
    def width(self) -> int:
        """The most sequences that it may still have at once."""

    @abstractmethod
    def _ask(self, sequence: Sequence, end: int, drafts: list[int]) -> list[Query]:
        """Queries for the output, given logits up to position `end` (exclusive) and then at each draft."""

    @abstractmethod
    def _extend(self, sequence: Sequence, answers: list[Query], drafts: list[int]) -> Successors: ...

    def draft_room(self, sequence: Sequence) -> int:
        """How many drafts could be of use."""
        return 0

    def noise_key(self, sequence: Sequence) -> int:
        """The key of the noise behind the sequence's next tokens, so that a drafter can use the same."""
        return 0

    def first_wanted(self, sequence: Sequence) -> int:
        """The first position whose logits are still needed. A prefix hit must stop short of it."""
        if len(self._prompt_picks) < self._scored_prompt:
            return len(self._prompt_picks)
        return self.prompt_length - 1 + len(sequence.picks)

    def ask(self, sequence: Sequence, end: int, drafts: list[int]) -> list[Query]:
        """What to ask of a pass that takes `sequence` up to `end` tokens and then over `drafts`."""
        if len(self._prompt_picks) == self._scored_prompt and end >= self.prompt_length:
            return self._ask(sequence, end, drafts)
        queries = [
            Query(Kind.SCORE, self.request, position, target=sequence.tokens[position + 1])
            for position in range(len(self._prompt_picks), min(end, self._scored_prompt))
        ]
        return queries + self._ask(sequence, end, drafts) if end >= self.prompt_length else queries

    def extend(self, sequence: Sequence, end: int, answers: list[Query], drafts: list[int]) -> Successors:
        if len(self._prompt_picks) < self._scored_prompt:
            for_prompt = sum(answer.position < self.prompt_length - 1 for answer in answers)
            self._prompt_picks += [answer.pick() for answer in answers[:for_prompt]]
            answers = answers[for_prompt:]
        if end <= self.prompt_length - 1 + len(sequence.picks):  # still reading the prompt, or catching up
            return {}
        return self._extend(sequence, answers, drafts)

    def result(self) -> Result:
        top = top_columns(self.decoding, self._prompt_picks) if self.decoding.prompt_logprobs else (None, None)
        return Result(
            self.request.id,
            sorted(self._candidates, key=lambda candidate: candidate.index),
            prompt_token_ids=self.request.prompt_token_ids,
            prompt_top_token_ids=top[0],
            prompt_top_logprobs=top[1],
            drafted_tokens=self.counts["drafted_tokens"],
            accepted_tokens=self.counts["accepted_tokens"],
            verified_steps=self.counts["verified_steps"],
        )

    def _next_token_query(self, kind: Kind, sequence: Sequence, drafts: list[int], matcher: Matcher | None) -> Query:
        """A query for the token after `sequence` and `drafts`, where the grammar stands at `matcher`."""
        query = Query(kind, self.request, len(sequence.tokens) - 1 + len(drafts))
        if self._reads_context:
            query.context = sequence.tokens + array("i", drafts)
        too_short = len(sequence.picks) + len(drafts) < self.decoding.min_tokens
        if matcher:
            query.forced = matcher.forced
            try:
                query.allowed = matcher.mask()
            except RowError as error:
                if not drafts:
                    raise
                query.error = error  # it counts only if the drafts before it are accepted
            too_short = matcher.owes_answer or (too_short and not matcher.exhausted)
        if too_short:
            query.banned = self.stops.eos
        return query

    def _finish(self, index: int, picks: list[Pick], reason: FinishReason) -> Candidate:
        candidate = build_candidate(self.request, self.stops, index, picks, reason, prompt_picks=self._prompt_picks)
        self._candidates.append(candidate)
        return candidate
