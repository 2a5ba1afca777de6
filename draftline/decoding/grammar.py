"""Structured output: `json_schema`, `regex` and `choices` as token masks, by llguidance."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from draftline.configs import DecodingConfig
from draftline.console import first_line
from draftline.errors import RefusedError, RowError
from draftline.models.checkpoint import Checkpoint

# Unbounded whitespace lets a model loop until max_tokens. It is confined to the separators, because older
# llguidance lets a `whitespace_pattern` repeat. These also override a schema's own `x-guidance`.
_JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": r",[\x20\x0A]{0,16}",
    "key_separator": ": ?",
    "lenient": False,
}


def grammar_of(decoding: DecodingConfig) -> str | None:
    """The constraint in llguidance's form, if there is one. Raises `RefusedError` for a bad one."""
    if decoding.json_schema is not None:
        return _checked("json_schema", json.dumps(decoding.json_schema, default=str))
    if decoding.regex is not None:
        return _checked("regex", decoding.regex)
    if decoding.choices is not None:
        return _checked("choices", " | ".join(json.dumps(choice, ensure_ascii=False) for choice in decoding.choices))
    return None


@lru_cache(maxsize=256)
def _checked(setting: str, source: str) -> str:
    try:
        if setting == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(source, overrides=_JSON_OPTIONS)
        elif setting == "regex":
            grammar = LLMatcher.grammar_from_regex(source)
        else:
            grammar = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {source}")
        problem = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        problem = str(error)
    if problem:
        raise RefusedError(f"{setting} cannot be used: {' '.join(problem.split())[:500]}")
    return grammar


class Matcher:
    """Where one sequence stands in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def consume(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))

    def count_allowed(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` could come next, in order."""
        return self._matcher.validate_tokens(list(tokens))

    @property
    def exhausted(self) -> bool:
        """Whether only EOS can follow."""
        return self._matcher.is_stopped()

    def mask(self) -> bytes:
        """A bit for each token, lowest first, set if it may come next."""
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # its mask would allow EOS, and the row would pass for valid
            raise RowError("grammar_error", first_line(self._matcher.get_error()))
        return bits


class Grammars:
    """Compiles each grammar once for a model's vocabulary."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._compile = lru_cache(maxsize=64)(lambda grammar: LLMatcher(self._tokenizer, grammar, log_level=0))

    def start(self, decoding: DecodingConfig) -> Matcher | None:
        grammar = grammar_of(decoding)
        return None if grammar is None else Matcher(self._compile(grammar)).copy()

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        checkpoint = self._checkpoint
        try:
            return LLTokenizer(
                checkpoint.tokenizer.backend_tokenizer.to_str(),
                n_vocab=max(checkpoint.vocab_size, len(checkpoint.tokenizer)),
                eos_token=sorted(checkpoint.eos_token_ids),
            )
        except ValueError as error:
            raise RefusedError(f"structured output does not support this model's tokenizer: {error}") from None
