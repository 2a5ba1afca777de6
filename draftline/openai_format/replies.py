"""Writing a completions or chat reply, whole or as a stream of chunks."""

import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from draftline.decoding.types import Candidate, Delta, Result, length_normalised
from draftline.openai_format.logprobs import (
    Position,
    TextCursor,
    chat_logprobs,
    completions_logprobs,
    finite,
    positions,
    prompt_offsets,
)
from draftline.openai_format.requests import Call
from draftline.openai_format.vocabulary import Vocabulary


class Reply:
    """The answer to one call. `vocabulary` is read only if the call asks for logprobs or `echo`.

    `key` and `created` default to a fresh id and the present time.
    """

    def __init__(
        self, call: Call, model: str, vocabulary: Vocabulary, *, key: str | None = None, created: int | None = None
    ) -> None:
        self._call = call
        self._vocabulary = vocabulary
        self._header = {
            "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{key or uuid.uuid4().hex}",
            "created": int(time.time()) if created is None else created,
            "model": model,
            "seed": call.decoding.seed,
        }
        self._streamed: dict[int, _Choice] = {}

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        """The whole reply, from one successful result for each of the call's prompts."""
        choices = [choice for row, result in enumerate(results) for choice in self._choices(row, result, "message")]
        kind = "chat.completion" if self._call.chat else "text_completion"
        return {**self._header, "object": kind, "choices": choices, "usage": self._usage(results)}

    def delta_chunks(self, row: int, prompt_token_ids: list[int], deltas: Sequence[Delta]) -> list[dict[str, Any]]:
        """The chunks for the next deltas of one candidate of prompt number `row`."""
        index = row * self._call.decoding.n + deltas[0].index
        opening = []
        if index not in self._streamed:
            self._streamed[index] = _Choice(self._call, self._vocabulary, row, index, prompt_token_ids)
            opening = self._opening(index)
        return [*opening, self._chunk([self._streamed[index].extend(deltas)])]

    def result_chunks(self, row: int, result: Result) -> list[dict[str, Any]]:
        """The chunks of a prompt that gave no deltas."""
        choices = self._choices(row, result, "delta")
        return [chunk for choice in choices for chunk in (*self._opening(choice["index"]), self._chunk([choice]))]

    def usage_chunk(self, results: Iterable[Result]) -> dict[str, Any]:
        return self._chunk([]) | {"usage": self._usage(results)}

    def _choices(self, row: int, result: Result, key: str) -> list[dict[str, Any]]:
        first = row * len(result.candidates)
        choices = []
        for candidate in result.candidates:
            choice = _Choice(self._call, self._vocabulary, row, first + candidate.index, candidate.prompt_token_ids)
            choices.append(choice.whole(result, candidate, key))
        return choices

    def _opening(self, index: int) -> list[dict[str, Any]]:
        """A chat choice opens with its role alone: the `openai` client counts a first chunk's logprobs twice."""
        delta = {"role": "assistant", "content": "", "refusal": None}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, "token_ids": []}
        return [self._chunk([choice])] if self._call.chat else []

    def _chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._call.chat else "text_completion"
        chunk = {**self._header, "object": kind, "choices": choices}
        return chunk | {"usage": None} if self._call.include_usage else chunk

    def _usage(self, results: Iterable[Result]) -> dict[str, int]:
        prompt = completion = 0
        for result in results:
            prompt += len(result.candidates[0].prompt_token_ids)
            if not self._call.scores_prompt:
                completion += sum(len(candidate.token_ids) for candidate in result.candidates)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class _Choice:
    """Writes one choice, at once or piece by piece."""

    def __init__(self, call: Call, vocabulary: Vocabulary, row: int, index: int, prompt_token_ids: list[int]) -> None:
        self._call = call
        self._vocabulary = vocabulary
        self._index = index
        self._prompt_token_ids = prompt_token_ids
        prompt = call.prompts[row] if call.echo else ""
        self._echo = prompt if isinstance(prompt, str) else vocabulary.decode(prompt)
        self._cursor = TextCursor(vocabulary, len(self._echo))
        self._started = False
        self._token_logprobs: list[float] = []

    def whole(self, result: Result, candidate: Candidate, key: str) -> dict[str, Any]:
        if self._call.scores_prompt:
            text, generated, prompt_logprobs = "", [], candidate.token_logprobs
            prompt_top = (candidate.top_token_ids, candidate.top_logprobs)
        else:
            text, generated, prompt_logprobs = (
                candidate.text,
                self._positions(candidate),
                candidate.prompt_logprobs or [],
            )
            prompt_top = (result.prompt_top_token_ids, result.prompt_top_logprobs)
        echoed = []
        if self._call.echo and self._call.logprobs is not None:
            first, *rest = self._prompt_token_ids
            echoed = [Position(first, None, None), *positions(rest, prompt_logprobs, *prompt_top, self._call.logprobs)]
        choice = self._piece(key, text, echoed, generated) | _ending(candidate.finish_reason, candidate.score)
        if self._call.prompt_logprobs:
            choice["prompt_logprobs"] = [finite(logprob) for logprob in prompt_logprobs]
        return choice

    def extend(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        generated = [position for delta in deltas for position in self._positions(delta)]
        choice = self._piece("delta", "".join(delta.text for delta in deltas), [], generated)
        self._token_logprobs += [logprob for delta in deltas for logprob in delta.token_logprobs]
        if (reason := deltas[-1].finish_reason) is None:
            return choice
        logprob, length = sum(self._token_logprobs), len(self._token_logprobs)
        return choice | _ending(reason, length_normalised(logprob, length, self._call.decoding.length_penalty))

    def _positions(self, part: Candidate | Delta) -> list[Position]:
        count = self._call.logprobs or 0
        return positions(part.token_ids, part.token_logprobs, part.top_token_ids, part.top_logprobs, count)

    def _piece(self, key: str, text: str, echoed: list[Position], generated: list[Position]) -> dict[str, Any]:
        first, self._started = not self._started, True
        tokens = [position.token for position in generated]
        choice: dict[str, Any] = {"index": self._index, "logprobs": None, "finish_reason": None, "token_ids": tokens}
        if self._call.chat:
            choice[key] = (
                {"role": "assistant", "content": text, "refusal": None} if key == "message" else {"content": text}
            )
        else:
            choice["text"] = self._echo + text if first else text
        if self._call.logprobs is not None and self._call.chat:
            choice["logprobs"] = chat_logprobs(generated, self._vocabulary)
        elif self._call.logprobs is not None:
            offsets = prompt_offsets(self._prompt_token_ids, self._echo, self._vocabulary) if echoed else []
            offsets += self._cursor.advance(tokens)
            choice["logprobs"] = completions_logprobs(echoed + generated, offsets, self._vocabulary)
        return choice


def _ending(reason: str, score: float) -> dict[str, Any]:
    return {"finish_reason": "stop" if reason == "stop" else "length", "score": finite(score)}
