"""Beam search with transformers' semantics."""

import math
from array import array
from typing import NamedTuple

import numpy as np

from draftline.decoding.matcher import Matcher
from draftline.decoding.query import Kind, Query
from draftline.decoding.sequence import Extension, Pick, Sequence
from draftline.decoding.stops import Stops
from draftline.decoding.strategies.base import Strategy, Successors
from draftline.decoding.types import FinishReason, Request, length_normalised
from draftline.errors import RowError


class _Finished(NamedTuple):
    score: float
    picks: list[Pick]
    reason: FinishReason


class BeamSearch(Strategy):
    """Beam search whose beams need not run in the same step.

    Each is parked with its answer until the last has one. So the scheduler may preempt any of them, and a search needs
    room for only one beam at a time.
    """

    def __init__(self, request: Request, stops: Stops, matcher: Matcher | None = None) -> None:
        super().__init__(request, stops, matcher)
        self._answers: dict[Sequence, Query] = {}
        self._finished: list[_Finished] = []
        # Enough that a full set of beams goes on even if every beam's best tokens are the EOS ids.
        self._considered = max(2, 1 + len(stops.eos)) * self.width

    @property
    def width(self) -> int:
        return self.decoding.num_beams

    def _ask(self, sequence: Sequence, end: int, drafts: list[int]) -> list[Query]:
        if end < len(sequence.tokens):
            return []
        query = self._next_token_query(Kind.BEST, sequence, [], sequence.matcher)
        query.width = self._considered
        return [query]

    def _extend(self, sequence: Sequence, answers: list[Query], drafts: list[int]) -> Successors:
        if answers[0].error:
            raise answers[0].error
        self._answers[sequence] = answers[0]
        sequence.parked = True
        if len(self._answers) < len(self.sequences):
            return {}
        successors, best_live = self._select()
        self._answers = {}
        if best_live is not None and self._can_improve(best_live, len(sequence.picks) + 1):
            return successors
        if not self._finished:
            raise RowError("no_token_allowed", "the bans and constraints together leave no beam that can go on")
        for index, finished in enumerate(self._finished[: self.decoding.n]):
            self._finish(index, finished.picks, finished.reason)
            self.counts["generated_tokens"] += len(finished.picks)
            self.counts["verified_steps"] += len(finished.picks)
        return {beam: [] for beam in successors}

    def _select(self) -> tuple[Successors, float | None]:
        """Rank all continuations of all beams. Gives the survivors, and the best one's summed log-probability."""
        beams = self.sequences
        totals = np.array([self._answers[beam].processed_logprobs[: self._considered] for beam in beams])
        totals += np.array([beam.processed_logprob for beam in beams])[:, None]
        best = np.argpartition(-totals, min(self._considered, totals.size) - 1, axis=None)[: self._considered]
        successors: Successors = {beam: [] for beam in beams}
        live: list[float] = []
        for rank, cell in enumerate(sorted(best.tolist(), key=lambda cell: (-totals.flat[cell], cell))):
            total = float(totals.flat[cell])
            if len(live) == self.width or total == -math.inf:
                break
            beam = beams[cell // totals.shape[1]]
            pick = self._answers[beam].pick(cell % totals.shape[1])
            reason = self.stops.finish_reason(beam.output + array("i", [pick.token]))
            if reason is None:
                successors[beam].append(Extension([pick.token], [pick]))
                live.append(total)
            elif rank < self.width:
                picks = [*beam.picks, pick]
                self._finished.append(_Finished(self._score(total, len(picks)), picks, reason))
        self._finished = sorted(self._finished, key=lambda finished: -finished.score)[: self.width]
        return successors, live[0] if live else None

    def _can_improve(self, best_live: float, length: int) -> bool:
        if len(self._finished) < self.width:
            return True
        if self.decoding.early_stopping is True:
            return False
        if self.decoding.early_stopping == "never" and self.decoding.length_penalty > 0:
            length = self.stops.max_tokens
        return self._score(best_live, length) > self._finished[-1].score

    def _score(self, total: float, length: int) -> float:
        return length_normalised(total, length, self.decoding.length_penalty)
