"""A candidate in the making."""

from array import array
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from draftline.decoding.matcher import Matcher
from draftline.decoding.types import PromptImage


class Pick(NamedTuple):
    """One position's token and its scores."""

    token: int
    logprob: float
    processed_logprob: float
    """After the logit processors: what a sample was drawn with, or what a beam adds to its score."""
    top_token_ids: Any = ()
    top_logprobs: Any = ()
    """Both from `compact_top`, where the row asks for them."""


def compact_top(tokens: Any, logprobs: Any) -> tuple[Any, ...]:
    """A position's best tokens as arrays of their own, which take a ninth of the memory of lists."""
    return (np.array(tokens, np.int32), np.array(logprobs, np.float32)) if len(tokens) else ()


@dataclass(slots=True)
class Extension:
    """A child of a sequence: its new tokens, and the picks that it gains."""

    tokens: list[int]
    picks: list[Pick]
    index: int = 0


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: "array[int]"
    """The prompt, then the output."""
    prompt_length: int
    matcher: Matcher | None = None
    index: int = 0
    picks: list[Pick] = field(default_factory=list)
    processed_logprob: float = 0.0
    parked: bool = False
    """A beam that has had its turn and waits for its siblings."""
    images: tuple[PromptImage, ...] = ()

    @property
    def output(self) -> "array[int]":
        return self.tokens[self.prompt_length :]

    def fork(self) -> "Sequence":
        return replace(self, tokens=self.tokens[:], picks=self.picks[:], matcher=self.matcher and self.matcher.copy())

    def extend(self, extension: Extension) -> None:
        self.tokens.extend(extension.tokens)
        self.picks += extension.picks
        self.processed_logprob += sum(pick.processed_logprob for pick in extension.picks)
        self.index = extension.index
        self.parked = False
        if self.matcher:
            self.matcher.consume(extension.tokens)
