"""Independent samples, greedy ones included, with or without drafts."""

from collections import defaultdict
from functools import cached_property

from draftline.decoding.candidates import top_columns
from draftline.decoding.noise import candidate_key
from draftline.decoding.query import Kind, Query
from draftline.decoding.sequence import Extension, Sequence
from draftline.decoding.stops import TextStream
from draftline.decoding.strategies.base import Strategy, Successors
from draftline.decoding.types import Delta


class Sampling(Strategy):
    @property
    def width(self) -> int:
        return self.decoding.n - len(self._candidates)

    def draft_room(self, sequence: Sequence) -> int:
        if not sequence.picks:
            return 0
        return self.stops.max_tokens - len(sequence.picks) - 1

    def noise_key(self, sequence: Sequence) -> int:
        return self._keys[sequence.index]

    @cached_property
    def _keys(self) -> list[int]:
        return [candidate_key(self.decoding.seed, self.request.id, index) for index in self.request.sample_indices]

    @cached_property
    def _streams(self) -> dict[int, TextStream]:
        return defaultdict(lambda: TextStream(self.stops))

    def _ask(self, sequence: Sequence, end: int, drafts: list[int]) -> list[Query]:
        if end < len(sequence.tokens):
            return []
        if sequence.picks and not drafts:
            query = self._next_token_query(Kind.SAMPLE, sequence, drafts, sequence.matcher)
            query.key = self._keys[sequence.index]
            return [query]
        queries = []
        for index in [sequence.index] if sequence.picks else range(self.decoding.n):
            matcher = sequence.matcher and (sequence.matcher.copy() if drafts else sequence.matcher)
            for count in range(len(drafts) + 1):
                if matcher and count:
                    matcher.consume(drafts[count - 1 : count])
                queries.append(self._next_token_query(Kind.SAMPLE, sequence, drafts[:count], matcher))
                queries[-1].key = self._keys[index]
        return queries

    def _extend(self, sequence: Sequence, answers: list[Query], drafts: list[int]) -> Successors:
        if sequence.picks:
            child = self._verify(sequence, sequence.index, answers, drafts)
            return {sequence: [child] if child else []}
        children = [self._verify(sequence, index, [answer], []) for index, answer in enumerate(answers)]
        return {sequence: [child for child in children if child]}

    def _verify(self, sequence: Sequence, index: int, answers: list[Query], drafts: list[int]) -> Extension | None:
        """Take the sampler's tokens for as long as the drafts foresaw them. None if the candidate ends."""
        output, picks, reason = sequence.output, [], None
        for answer, draft in zip(answers, [*drafts, None], strict=True):
            pick = answer.pick()
            picks.append(pick)
            output.append(pick.token)
            reason = self.stops.finish_reason(output)
            self.counts["accepted_tokens"] += pick.token == draft
            if reason or pick.token != draft:
                break
        self.counts["generated_tokens"] += len(picks)
        self.counts["drafted_tokens"] += len(drafts)
        self.counts["verified_steps"] += 1
        tokens = [pick.token for pick in picks]
        candidate = self._finish(self.request.sample_indices[index], sequence.picks + picks, reason) if reason else None
        if self.request.stream:
            stream = self._streams[index]
            text = stream.finish(candidate.text) if candidate else stream.push(tokens)
            top = top_columns(self.decoding, picks)
            self.deltas.append(Delta(index, text, tokens, [pick.logprob for pick in picks], *top, reason))
        return None if reason else Extension(tokens, picks, index)
