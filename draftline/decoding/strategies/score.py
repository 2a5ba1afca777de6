"""Scoring given continuations, or else the prompt itself."""

from draftline.decoding.matcher import Matcher
from draftline.decoding.query import Kind, Query
from draftline.decoding.sequence import Extension, Sequence
from draftline.decoding.stops import Stops
from draftline.decoding.strategies.base import Strategy, Successors
from draftline.decoding.types import Request


class Scoring(Strategy):
    def __init__(self, request: Request, stops: Stops, matcher: Matcher | None = None) -> None:
        super().__init__(request, stops)
        self._continuations = request.continuations or []
        if not self._continuations:
            self._scored_prompt = self.prompt_length - 1

    @property
    def width(self) -> int:
        return max(1, len(self._continuations) - len(self._candidates))

    def _ask(self, sequence: Sequence, end: int, drafts: list[int]) -> list[Query]:
        last = self.prompt_length - 1
        if not sequence.picks:  # the prompt's last position scores every continuation's first token
            return [Query(Kind.SCORE, self.request, last, target=tokens[0]) for tokens in self._continuations]
        tokens = self._continuations[sequence.index]
        return [
            Query(Kind.SCORE, self.request, position, target=tokens[position - last])
            for position in range(last + len(sequence.picks), end)
        ]

    def _extend(self, sequence: Sequence, answers: list[Query], drafts: list[int]) -> Successors:
        if not self._continuations:
            self._finish(0, self._prompt_picks, "scored")
            return {sequence: []}
        picks = [answer.pick() for answer in answers]
        if sequence.picks:
            children = [Extension([], picks, sequence.index)]
        else:  # a continuation's last token predicts nothing, so it is never run
            children = [Extension(self._continuations[index][:-1], [pick], index) for index, pick in enumerate(picks)]
        unfinished = []
        for child in children:
            if len(sequence.picks) + len(child.picks) == len(self._continuations[child.index]):
                self._finish(child.index, sequence.picks + child.picks, "scored")
            else:
                unfinished.append(child)
        return {sequence: unfinished}
