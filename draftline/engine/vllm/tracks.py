"""A request's candidates, built from vLLM's tokens by the rules that the native engine follows."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from draftline.decoding.candidates import build_candidate, top_columns
from draftline.decoding.matcher import Matcher
from draftline.decoding.sequence import Pick, compact_top
from draftline.decoding.stops import Stops, TextStream
from draftline.decoding.types import Candidate, Delta, FinishReason, Request, Result
from draftline.engine.checks import numerical_error
from draftline.engine.vllm.sampling import Submission, knows_sampling_logprobs, to_sample, to_score
from draftline.errors import RowError
from draftline.models.checkpoint import Checkpoint


class Scored(NamedTuple):
    token: int
    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True)
class Output:
    """What one step of vLLM added to one submission. The draft counts come with its last output."""

    tokens: list[Scored]
    prompt: list[Scored]
    finish_reason: str | None
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int


class Guide(NamedTuple):
    """A grammar or a thinking budget: as we check it, and as vLLM's `StructuredOutputsParams`."""

    matcher: Matcher
    constraint: dict[str, Any] | None


class Track:
    """One candidate. `submission` is what vLLM must do next for it, and None once it is whole."""

    def __init__(self, request: Request, index: int, stops: Stops) -> None:
        self.request = request
        self.index = index
        self._stops = stops
        self.submission: Submission | None = None
        self.tokens: list[Pick] = []
        self.prompt: list[Pick] = []
        self.finish_reason: FinishReason | None = None

    def take(self, output: Output) -> None:
        """The answer to `to_score`, which comes whole."""
        assert self.submission
        # vLLM may have given an image more tokens than our prompt has for it. Only a continuation is scored then.
        positions = self._picks((output.prompt + output.tokens)[-len(self.submission.tokens) :])
        prompt_positions = len(self.request.prompt_token_ids) - 1
        self.prompt, self.tokens = positions[:prompt_positions], positions[prompt_positions:] or positions
        self.submission = None

    def candidate(self, prompt: list[Pick]) -> Candidate:
        assert self.finish_reason
        return build_candidate(
            self.request,
            self._stops,
            self.index,
            self.tokens,
            self.finish_reason,
            prompt_picks=prompt,
            knows_sampling=knows_sampling_logprobs(self.request.decoding),
        )

    def _picks(self, positions: list[Scored]) -> list[Pick]:
        if any(math.isnan(position.logprob) for position in positions):  # vLLM samples token 0, and reports no error
            raise numerical_error()
        greedy = self.request.decoding.temperature == 0
        return [
            Pick(token, logprob, 0.0 if greedy else logprob, *compact_top(best, scores))
            for token, logprob, best, scores in positions
        ]

    def _score(self, continuation: list[int]) -> None:
        request = self.request
        self.submission = to_score(
            request.prompt_token_ids + continuation, request.decoding.top_logprobs, request.images
        )


class ScoredTrack(Track):
    """A given continuation, or with an empty one the prompt itself."""

    def __init__(self, request: Request, index: int, continuation: list[int], stops: Stops) -> None:
        super().__init__(request, index, stops)
        self.finish_reason = "scored"
        self._score(continuation)


class SampledTrack(Track):
    def __init__(self, request: Request, index: int, stops: Stops, max_tokens: int, guide: Guide | None) -> None:
        super().__init__(request, index, stops)
        self._matcher: Matcher | None = guide.matcher if guide else None
        constraint = guide.constraint if guide else None
        self.submission = to_sample(
            request, index, max_tokens=max_tokens, eos_token_ids=stops.eos, constraint=constraint
        )
        self._token_ids: list[int] = []
        self._text_stream = TextStream(stops)
        self._decoded = self._streamed = 0

    def take(self, output: Output) -> None:
        if self.finish_reason:
            super().take(output)
            return
        self.prompt += self._picks(output.prompt)
        for pick in self._picks(output.tokens):
            self.tokens.append(pick)
            self._token_ids.append(pick.token)
            if reason := self._stops.finish_reason(self._token_ids):
                self._finish(reason)
                return
        if output.finish_reason:
            self._finish("length" if output.finish_reason == "length" else "stop")

    def delta(self) -> Delta:
        """What has not been streamed yet. Under a grammar the tokens wait for their scores, and only text flows."""
        whole = self.submission is None
        if self.finish_reason:
            text = self._text_stream.finish(self._stops.text(self._token_ids)) if whole else ""
        else:
            text = self._text_stream.push(self._token_ids[self._decoded :])
            self._decoded = len(self._token_ids)
        tokens = self.tokens[self._streamed :] if whole or self._matcher is None else []
        self._streamed += len(tokens)
        reason = self.finish_reason if whole else None
        top = top_columns(self.request.decoding, tokens)
        return Delta(self.index, text, [pick.token for pick in tokens], [pick.logprob for pick in tokens], *top, reason)

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason, self.submission = reason, None
        if self._matcher is None:
            return
        # When a grammar fails part-way, vLLM forces EOS and reports an ordinary stop.
        if self._matcher.count_allowed(self._token_ids) < len(self._token_ids):
            raise RowError("grammar_error", "the grammar failed before the output was complete; simplify it")
        # vLLM applies a grammar's mask before it reports logprobs, so they are not yet the model's own.
        self._score(self._token_ids)


class Tracks:
    """All of one request's candidates."""

    def __init__(self, request: Request, checkpoint: Checkpoint, max_length: int, guide: Guide | None) -> None:
        self.request = request
        self.started = False
        self.drafted_tokens = self.accepted_tokens = self.verified_steps = 0
        self.tracks: list[Track]
        stops = Stops(request, checkpoint)
        if request.decoding.strategy == "score":
            continuations = request.continuations or [[]]
            self.tracks = [ScoredTrack(request, *entry, stops) for entry in enumerate(continuations)]
        else:
            max_tokens = min(stops.max_tokens, max_length - len(request.prompt_token_ids))
            self.tracks = [SampledTrack(request, index, stops, max_tokens, guide) for index in request.sample_indices]
        self.in_flight: set[str] = set()

    def result(self) -> Result:
        request, prompt = self.request, self.tracks[0].prompt
        top = top_columns(request.decoding, prompt) if request.decoding.prompt_logprobs else (None, None)
        return Result(
            request.id,
            [track.candidate(prompt) for track in self.tracks],
            prompt_token_ids=request.prompt_token_ids,
            prompt_top_token_ids=top[0],
            prompt_top_logprobs=top[1],
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            verified_steps=self.verified_steps,
        )
