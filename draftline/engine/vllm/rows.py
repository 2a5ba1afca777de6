"""A request's candidates, built from vLLM's tokens by the rules that the native engine follows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from draftline.decoding.grammar import Matcher
from draftline.decoding.stops import Stops, TextStream
from draftline.decoding.types import Candidate, Delta, FinishReason, Request, Result, length_normalised
from draftline.engine.vllm.sampling import Submission, sampling_logprobs, to_sample, to_score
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


class Track:
    """One candidate. `submission` is what vLLM must do next for it, and None once it is whole."""

    def __init__(self, request: Request, index: int) -> None:
        self.request = request
        self.index = index
        self.submission: Submission | None = None
        self.tokens: list[Scored] = []
        self.prompt: list[Scored] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None

    def take(self, output: Output) -> None:
        """The answer to `to_score`, which comes whole."""
        positions = output.prompt + output.tokens
        prompt_positions = len(self.request.prompt_token_ids) - 1
        self.prompt, self.tokens = positions[:prompt_positions], positions[prompt_positions:] or positions
        self.submission = None

    def _score(self, continuation: list[int]) -> None:
        self.submission = to_score(self.request.prompt_token_ids + continuation, self.request.decoding.top_logprobs)


class ScoredTrack(Track):
    """A given continuation, or with an empty one the prompt itself."""

    def __init__(self, request: Request, index: int, continuation: list[int], stops: Stops) -> None:
        super().__init__(request, index)
        self.text = stops.decode(continuation or request.prompt_token_ids[1:])
        self.finish_reason = "scored"
        self._score(continuation)


class SampledTrack(Track):
    def __init__(self, request: Request, index: int, stops: Stops, max_tokens: int, matcher: Matcher | None) -> None:
        super().__init__(request, index)
        self.submission = to_sample(request, index, max_tokens=max_tokens, eos_token_ids=stops.eos)
        self._stops, self._matcher = stops, matcher
        self._token_ids: list[int] = []
        self._text_stream = TextStream(stops)
        self._decoded = self._streamed = 0

    def take(self, output: Output) -> None:
        if self.finish_reason:
            super().take(output)
            return
        self.prompt += output.prompt
        for scored in output.tokens:
            self.tokens.append(scored)
            self._token_ids.append(scored.token)
            if reason := self._stops.finish_reason(self._token_ids):
                self._finish(reason)
                return
        if output.finish_reason:
            self._finish("length" if output.finish_reason == "length" else "stop")

    def delta(self) -> Delta:
        """What has not been streamed yet. Under a grammar the tokens wait for their scores, and only text flows."""
        whole = self.submission is None
        if self.finish_reason:
            text = self._text_stream.finish(self.text) if whole else ""
        else:
            text = self._text_stream.push(self._token_ids[self._decoded :])
            self._decoded = len(self._token_ids)
        tokens = self.tokens[self._streamed :] if whole or not self.request.decoding.constrained else []
        self._streamed += len(tokens)
        reason = self.finish_reason if whole else None
        return Delta(self.index, text, **_columns(self.request, tokens), finish_reason=reason)

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason, self.text, self.submission = reason, self._stops.text(self._token_ids), None
        if self._matcher is None:
            return
        # When a grammar fails part-way, vLLM forces EOS and reports an ordinary stop.
        if self._matcher.count_allowed(self._token_ids) < len(self._token_ids):
            raise RowError("grammar_error", "the grammar failed before the output was complete; simplify it")
        # vLLM applies a grammar's mask before it reports logprobs, so they are not yet the model's own.
        self._score(self._token_ids)


class Row:
    def __init__(self, request: Request, checkpoint: Checkpoint, max_length: int, matcher: Matcher | None) -> None:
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
            self.tracks = [
                SampledTrack(request, index, stops, max_tokens, matcher) for index in range(request.decoding.n)
            ]
        self.in_flight: set[str] = set()

    def result(self) -> Result:
        request, decoding = self.request, self.request.decoding
        prompt = _columns(request, self.tracks[0].prompt) if decoding.prompt_logprobs else {}
        return Result(
            request.id,
            [_candidate(track, prompt.get("token_logprobs")) for track in self.tracks],
            prompt_token_ids=request.prompt_token_ids,
            prompt_top_token_ids=prompt.get("top_token_ids"),
            prompt_top_logprobs=prompt.get("top_logprobs"),
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            verified_steps=self.verified_steps,
        )


def _candidate(track: Track, prompt_logprobs: list[float] | None) -> Candidate:
    request, decoding = track.request, track.request.decoding
    columns = _columns(request, track.tokens)
    logprobs = columns["token_logprobs"]
    assert track.finish_reason
    return Candidate(
        id=request.id,
        index=track.index,
        text=track.text,
        sampling_logprobs=sampling_logprobs(decoding, logprobs) if decoding.strategy == "sample" else None,
        logprob=sum(logprobs),
        score=length_normalised(sum(logprobs), len(logprobs), decoding.length_penalty),
        finish_reason=track.finish_reason,
        prompt_token_ids=request.prompt_token_ids,
        prompt_logprobs=prompt_logprobs,
        **columns,
    )


def _columns(request: Request, positions: list[Scored]) -> dict[str, Any]:
    top = request.decoding.top_logprobs
    return {
        "token_ids": [position.token for position in positions],
        "token_logprobs": [position.logprob for position in positions],
        "top_token_ids": [position.top_tokens for position in positions] if top else None,
        "top_logprobs": [position.top_logprobs for position in positions] if top else None,
    }
