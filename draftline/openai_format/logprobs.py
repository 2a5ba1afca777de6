"""OpenAI's two shapes for logprobs."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple

from draftline.openai_format.vocabulary import Vocabulary

_LOWEST = -9999.0


class Position(NamedTuple):
    token: int
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    best: list[tuple[int, float]] | None
    """The model's best tokens here. None when they were asked for but not recorded."""


def finite(logprob: float) -> float:
    """Replaces minus infinity, which JSON lacks, by -9999.0, as OpenAI does."""
    return logprob if logprob > float("-inf") else _LOWEST


def positions(
    tokens: Sequence[int],
    logprobs: Sequence[float],
    top_tokens: Sequence[Sequence[int]] | None,
    top_logprobs: Sequence[Sequence[float]] | None,
    count: int,
) -> list[Position]:
    def best(at: int) -> list[tuple[int, float]] | None:
        if not top_tokens or not top_logprobs:
            return None if count else []
        return list(zip(top_tokens[at][:count], map(finite, top_logprobs[at][:count]), strict=True))

    return [Position(token, finite(logprobs[at]), best(at)) for at, token in enumerate(tokens)]


def chat_logprobs(scored: list[Position], vocabulary: Vocabulary) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": vocabulary.name_of(token), "logprob": logprob, "bytes": list(vocabulary.bytes_of(token))}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in best or []]}
        for token, logprob, best in scored
    ]
    return {"content": content, "refusal": None}


def completions_logprobs(scored: list[Position], offsets: list[int], vocabulary: Vocabulary) -> dict[str, Any]:
    def alternatives(position: Position) -> dict[str, float] | None:
        if position.logprob is None or position.best is None:
            return None
        named: dict[str, float] = {}
        for token, logprob in [*position.best, (position.token, position.logprob)]:
            named.setdefault(vocabulary.name_of(token), logprob)  # of two tokens spelt alike, the likelier
        return named

    return {
        "tokens": [vocabulary.name_of(position.token) for position in scored],
        "token_logprobs": [position.logprob for position in scored],
        "top_logprobs": [alternatives(position) for position in scored],
        "text_offset": offsets,
    }


class TextCursor:
    """Finds the character at which each token of a growing text starts."""

    def __init__(self, vocabulary: Vocabulary, start: int = 0) -> None:
        self.offset = start
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self.offset)
            self.offset += len(self._decoder.decode(self._vocabulary.bytes_of(token)))
        return offsets


def prompt_offsets(tokens: Sequence[int], text: str, vocabulary: Vocabulary) -> list[int]:
    """Offsets into `text`, which lacks any BOS or space that the tokenizer put in front."""
    cursor = TextCursor(vocabulary)
    offsets = cursor.advance(tokens)
    added = max(0, cursor.offset - len(text))
    return [max(0, offset - added) for offset in offsets]
