"""What goes into an engine and what comes out."""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from draftline.configs import DecodingConfig
from draftline.errors import RowError
from draftline.images import Image

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length", "scored", "max_turns"]
LogitsProcessor = Callable[[list[int], "Tensor"], "Tensor"]
StopCondition = Callable[[list[int]], bool]


class ToolCall(TypedDict):
    name: str
    arguments: str
    """JSON text."""


class _Matrix:
    """An optional field that reads as a list of lists, but may hold an array until it is first read.

    As Python objects, 1,000 top tokens at every position take nine times the memory.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, holder: object, owner: type | None = None) -> Any:
        if holder is None:
            return None  # the field's default
        if hasattr(value := vars(holder)[self._name], "tolist"):
            value = vars(holder)[self._name] = value.tolist()
        return value

    def __set__(self, holder: object, value: Any) -> None:
        vars(holder)[self._name] = value


@dataclass(frozen=True)
class Conversation:
    """What the chat template was given."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "forced"] = "auto"
    """Under `none` nothing in the reply counts as a call. Under `forced` a grammar has made it one."""
    chat_template_kwargs: dict[str, Any] | None = None
    continues: bool = False
    """Whether the reply goes on writing the last message, which is then the assistant's."""


@dataclass(frozen=True)
class PromptImage:
    """An image, and the tokens from `start` to `end` of a prompt, which stand for it."""

    image: Image
    start: int
    end: int
    grid: tuple[int, int]
    """The rows and columns that the model cuts it into."""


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
    conversation: Conversation | None = None
    notes: tuple[str, ...] = ()
    """Warnings about the prompt, worded alike for every row so that a run can give each once."""
    indices: tuple[int, ...] | None = None
    """Which samples to draw, if not the first `decoding.n`. It has `decoding.n` entries, ascending."""
    caller: Hashable = None
    """Who asked. The native engine gives each caller an equal share of its batch, and runs a caller's rows in order."""
    images: tuple[PromptImage, ...] = ()

    @property
    def sample_indices(self) -> Sequence[int]:
        return self.indices or range(self.decoding.n)

    @property
    def prompt_messages(self) -> str | None:
        """The messages given to the chat template, as JSON text."""
        if self.conversation is None:
            return None
        return json.dumps(self.conversation.messages, ensure_ascii=False, default=str)

    @property
    def prompt_options(self) -> str | None:
        """What else the chat template was given, as a JSON object. None if it was given only messages."""
        if (given := self.conversation) is None:
            return None
        options = {
            "tools": given.tools,
            "tool_choice": None if given.tool_choice == "auto" else given.tool_choice,
            "chat_template_kwargs": given.chat_template_kwargs,
            "continue_final_message": given.continues,
        }
        options = {key: value for key, value in options.items() if value}
        return json.dumps(options, ensure_ascii=False, default=str) if options else None


@dataclass(frozen=True)
class Candidate:
    """One output row. The attributes are the output's columns.

    From a model behind a URL, token ids, log-probabilities and the score are None unless its server gave them.
    """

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
    top_token_ids: _Matrix = _Matrix()
    top_logprobs: _Matrix = _Matrix()
    reasoning: str | None = None
    content: str | None = None
    """The answer, without thinking or tool calls. Left out, it is `text`."""
    tool_calls: list[ToolCall] | None = None
    turns: str | None = None
    """Where tools ran: every message after the prompt, as JSON text."""
    message: dict[str, Any] | None = None
    """The turn as a server gave it, with the ids and signatures that it wants back later. It is not a column."""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    """Left out, these two are counted from the token ids. Scored tokens are not generated, and do not count."""

    def __post_init__(self) -> None:
        if self.prompt_tokens is None and self.prompt_token_ids is not None:
            object.__setattr__(self, "prompt_tokens", len(self.prompt_token_ids))
        if self.completion_tokens is None and self.token_ids is not None:
            object.__setattr__(self, "completion_tokens", 0 if self.finish_reason == "scored" else len(self.token_ids))
        if self.content is None:
            object.__setattr__(self, "content", self.text)


@dataclass(frozen=True)
class Result:
    """A request's candidates in `index` order, or its error."""

    id: str
    candidates: list[Candidate] = field(default_factory=list)
    error_code: str | None = None
    error_message: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    # With both `prompt_logprobs` and `top_logprobs`: entry j-1 holds the best tokens for prompt position j.
    prompt_top_token_ids: _Matrix = _Matrix()
    prompt_top_logprobs: _Matrix = _Matrix()
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    verified_steps: int = 0
    """How many times a candidate was extended: generated tokens over this is tokens per step."""
    error_field: str | None = None
    """The setting or input at fault, where one is."""
    prompt_messages: str | None = None
    """The messages given to the chat template, as JSON text."""
    prompt_options: str | None = None
    """Its tools and arguments, as a JSON object."""
    notes: tuple[str, ...] = ()

    @property
    def error(self) -> str | None:
        return None if self.error_code is None else f"{self.error_code}: {self.error_message}"

    @classmethod
    def failed(cls, row_id: str, error: RowError) -> "Result":
        return cls(row_id, error_code=error.code, error_message=error.message, error_field=error.field)


@dataclass(frozen=True)
class Delta:
    """The next piece of a streamed candidate. The pieces join to the candidate, field by field."""

    index: int
    text: str
    token_ids: list[int]
    token_logprobs: list[float]
    top_token_ids: _Matrix = _Matrix()
    top_logprobs: _Matrix = _Matrix()
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Update:
    """What one step added to a request. Its last update carries the result.

    Only a streamed sampling request gets deltas: beams and scores are not known until they are whole.
    """

    request: Request
    deltas: list[Delta] = field(default_factory=list)
    result: Result | None = None


def length_normalised(logprob: float, length: int, length_penalty: float) -> float:
    return float(logprob / max(length, 1) ** length_penalty)
