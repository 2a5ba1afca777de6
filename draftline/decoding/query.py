"""What a strategy asks of one position's logits, and what it gets back."""

from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from draftline.decoding.sequence import Pick
from draftline.decoding.types import Request
from draftline.errors import RowError


class Kind(IntEnum):
    SCORE = 0
    SAMPLE = 1
    BEST = 2


@dataclass(slots=True)
class Query:
    kind: Kind
    request: Request
    position: int
    """Whose logits: those that predict the token after it."""
    target: int = 0
    """SCORE: the token to score."""
    key: int = 0
    """SAMPLE: the candidate's noise key."""
    width: int = 1
    """BEST: how many tokens to return."""
    context: "array[int] | None" = None
    """The tokens up to `position`, if the request has processors that read them."""
    banned: frozenset[int] = frozenset()
    allowed: bytes | None = None
    """A grammar's bit mask."""
    forced: int | None = None
    """The one token that may come next, whatever the processors say. Its processed log-probability is 0."""

    # The answer, best token first.
    tokens: list[float] = field(init=False)
    logprobs: list[float] = field(init=False)
    processed_logprobs: list[float] = field(init=False)
    top: tuple[Any, ...] = field(init=False)
    error: RowError | None = None

    def pick(self, rank: int = 0) -> Pick:
        """Returns the token of that rank, or raises the query's error.

        So an error at a rejected draft is never seen.
        """
        if self.error:
            raise self.error
        return Pick(int(self.tokens[rank]), self.logprobs[rank], self.processed_logprobs[rank], *self.top)
