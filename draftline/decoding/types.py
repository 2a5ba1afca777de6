"""What goes into an engine and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from draftline.configs import DecodingConfig
from draftline.errors import RowError

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length", "scored"]
LogitsProcessor = Callable[[list[int], "Tensor"], "Tensor"]
StopCondition = Callable[[list[int]], bool]


@dataclass(frozen=True, eq=False)
class Request:
    """One input row. It is its own handle: requests compare by identity, so ids may repeat."""

    id: str
    prompt_token_ids: list[int]
    decoding: DecodingConfig
    continuations: list[list[int]] | None = None
    stream: bool = False
    logits_processor: LogitsProcessor | None = None
    stop_condition: StopCondition | None = None


@dataclass(frozen=True)
class Candidate:
    """One output row. The attributes are the output's columns."""

    id: str
    index: int
    text: str
    token_ids: list[int]
    token_logprobs: list[float]
    sampling_logprobs: list[float] | None
    logprob: float
    score: float
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None = None
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None


@dataclass(frozen=True)
class Result:
    """A request's candidates in `index` order, or its error."""

    id: str
    candidates: list[Candidate] = field(default_factory=list)
    error_code: str | None = None
    error_message: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    # With both `prompt_logprobs` and `top_logprobs`: entry j-1 holds the best tokens for prompt position j.
    prompt_top_token_ids: list[list[int]] | None = None
    prompt_top_logprobs: list[list[float]] | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    verified_steps: int = 0
    """How many times a candidate was extended: generated tokens over this is tokens per step."""

    @property
    def error(self) -> str | None:
        return None if self.error_code is None else f"{self.error_code}: {self.error_message}"

    @classmethod
    def failed(cls, row_id: str, error: RowError) -> "Result":
        return cls(row_id, error_code=error.code, error_message=error.message)


@dataclass(frozen=True)
class Delta:
    """The next piece of a streamed candidate. The pieces join to the candidate, field by field."""

    index: int
    text: str
    token_ids: list[int]
    token_logprobs: list[float]
    top_token_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Update:
    """News of one request. Its last update carries the result.

    Only a streamed sampling request gets deltas: beams and scores are not known until they are whole.
    """

    request: Request
    deltas: list[Delta] = field(default_factory=list)
    result: Result | None = None


def length_normalised(logprob: float, length: int, length_penalty: float) -> float:
    return float(logprob / max(length, 1) ** length_penalty)
