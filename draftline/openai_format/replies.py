"""Writing a completions or chat reply, whole or as a stream of chunks."""

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from draftline.decoding.types import Candidate, Delta, Request, Result, length_normalised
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
from draftline.prompts.chat.replies import ReplyParser, ReplyParts, ReplyStream
from draftline.prompts.conversation import call_id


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
        self._parser: ReplyParser | None = None
        self._requests: Mapping[int, Request] = {}

    def parse_with(self, parser: ReplyParser, requests: Mapping[int, Request]) -> None:
        """Sets the parser for results and deltas that come straight from an engine.

        A job's stored candidates already have their parts.
        """
        if self._call.chat:
            self._parser, self._requests = parser, requests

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
            stream = self._parser.stream(self._requests[row]) if self._parser else None
            self._streamed[index] = self._choice(row, self._call.row_ids[row], index, prompt_token_ids, stream)
            opening = self._opening(index)
        return [*opening, self._chunk([self._streamed[index].extend(deltas)])]

    def result_chunks(self, row: int, result: Result) -> list[dict[str, Any]]:
        """The chunks of a prompt that gave no deltas."""
        choices = self._choices(row, result, "delta")
        return [chunk for choice in choices for chunk in (*self._opening(choice["index"]), self._chunk([choice]))]

    def usage_chunk(self, results: Iterable[Result]) -> dict[str, Any]:
        return self._chunk([]) | {"usage": self._usage(results)}

    def _choices(self, row: int, result: Result, key: str) -> list[dict[str, Any]]:
        if self._parser and row in self._requests:
            result = self._parser.finish(self._requests[row], result)
        first = row * len(result.candidates)
        return [
            self._choice(row, result.id, first + each.index, each.prompt_token_ids).whole(result, each, key)
            for each in result.candidates
        ]

    def _choice(
        self, row: int, row_id: str, index: int, prompt: list[int], stream: ReplyStream | None = None
    ) -> "_Choice":
        # What decides a reply's tokens also decides its calls' ids, so that a replay gives the same ones.
        message = _Message(self._call, key=(self._call.decoding.seed, row_id, index, prompt))
        return _Choice(self._call, self._vocabulary, row, index, prompt, message, stream)

    def _opening(self, index: int) -> list[dict[str, Any]]:
        """The chunk that opens a chat choice.

        It has only the role, since the `openai` client counts a first chunk's logprobs twice.
        """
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


class _Message:
    """Writes a chat choice's message, or its deltas."""

    def __init__(self, call: Call, key: tuple[Any, ...]) -> None:
        self._most_calls = 1 if call.options.parallel_tool_calls is False else None
        self._key = key
        self.calls = 0

    def whole(self, parts: ReplyParts) -> dict[str, Any]:
        calls = self._calls(parts)
        content = parts.content or (None if calls or parts.reasoning else "")
        message = {"role": "assistant", "content": content, "refusal": None, "reasoning": parts.reasoning or None}
        return {**message, "tool_calls": calls} if calls else message

    def delta(self, parts: ReplyParts) -> dict[str, Any]:
        sent = self.calls
        calls = [{"index": index, **call} for index, call in enumerate(self._calls(parts), sent)]
        more = {"reasoning": parts.reasoning, "tool_calls": calls}
        return {"content": parts.content} | {name: value for name, value in more.items() if value}

    def _calls(self, parts: ReplyParts) -> list[dict[str, Any]]:
        calls = []
        for function in parts.tool_calls:
            if self.calls != self._most_calls:
                calls.append({"id": call_id(*self._key, self.calls), "type": "function", "function": dict(function)})
                self.calls += 1
        return calls


class _Choice:
    """Writes one choice, at once or piece by piece."""

    def __init__(
        self,
        call: Call,
        vocabulary: Vocabulary,
        row: int,
        index: int,
        prompt_token_ids: list[int],
        message: _Message,
        stream: ReplyStream | None,
    ) -> None:
        self._call = call
        self._message = message
        self._stream = stream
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
            parts, generated, prompt_logprobs = ReplyParts(), [], candidate.token_logprobs
            prompt_top = (candidate.top_token_ids, candidate.top_logprobs)
        else:
            parts, generated, prompt_logprobs = (
                self._parts(candidate),
                self._positions(candidate),
                candidate.prompt_logprobs or [],
            )
            prompt_top = (result.prompt_top_token_ids, result.prompt_top_logprobs)
        echoed = []
        if self._call.echo and self._call.logprobs is not None:
            first, *rest = self._prompt_token_ids
            echoed = [Position(first, None, None), *positions(rest, prompt_logprobs, *prompt_top, self._call.logprobs)]
        choice = self._piece(key, parts, echoed, generated) | self._ending(candidate.finish_reason, candidate.score)
        if self._call.prompt_logprobs:
            choice["prompt_logprobs"] = [finite(logprob) for logprob in prompt_logprobs]
        return choice

    def extend(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        generated = [position for delta in deltas for position in self._positions(delta)]
        reason = deltas[-1].finish_reason
        if self._stream:
            parts = self._stream.push([position.token for position in generated], reason)
        else:
            parts = ReplyParts(content="".join(delta.text for delta in deltas))
        choice = self._piece("delta", parts, [], generated)
        self._token_logprobs += [logprob for delta in deltas for logprob in delta.token_logprobs]
        if reason is None:
            return choice
        logprob, length = sum(self._token_logprobs), len(self._token_logprobs)
        return choice | self._ending(reason, length_normalised(logprob, length, self._call.decoding.length_penalty))

    def _parts(self, candidate: Candidate) -> ReplyParts:
        if not self._call.chat:
            return ReplyParts(content=candidate.text)
        return ReplyParts(candidate.reasoning or "", candidate.content or "", candidate.tool_calls or [])

    def _ending(self, reason: str, score: float) -> dict[str, Any]:
        stopped = "tool_calls" if self._message.calls else "stop"
        return {"finish_reason": stopped if reason == "stop" else "length", "score": finite(score)}

    def _positions(self, part: Candidate | Delta) -> list[Position]:
        count = self._call.logprobs or 0
        return positions(part.token_ids, part.token_logprobs, part.top_token_ids, part.top_logprobs, count)

    def _piece(self, key: str, parts: ReplyParts, echoed: list[Position], generated: list[Position]) -> dict[str, Any]:
        first, self._started = not self._started, True
        tokens = [position.token for position in generated]
        choice: dict[str, Any] = {"index": self._index, "logprobs": None, "finish_reason": None, "token_ids": tokens}
        if self._call.chat:
            choice[key] = self._message.whole(parts) if key == "message" else self._message.delta(parts)
        else:
            choice["text"] = self._echo + parts.content if first else parts.content
        if self._call.logprobs is not None and self._call.chat:
            choice["logprobs"] = chat_logprobs(generated, self._vocabulary)
        elif self._call.logprobs is not None:
            offsets = prompt_offsets(self._prompt_token_ids, self._echo, self._vocabulary) if echoed else []
            offsets += self._cursor.advance(tokens)
            choice["logprobs"] = completions_logprobs(echoed + generated, offsets, self._vocabulary)
        return choice
