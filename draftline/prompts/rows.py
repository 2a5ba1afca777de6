"""A row on its way into the engine."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from draftline.configs import DecodingConfig, InputConfig
from draftline.decoding.types import Request, Result
from draftline.errors import RowError
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.chat.replies import ReplyParser
from draftline.prompts.encoder import PromptEncoder


@dataclass(slots=True)
class Row:
    """One prompt with all that it asks for, from a job's record or a call of `LLM`."""

    id: str
    origin: str
    """Where the user can find it, such as `a.jsonl line 3`. Empty where the caller holds the row itself."""
    decoding: DecodingConfig
    prompt: Any = None
    continuation: Any = None
    verbatim: bool = False
    """Text gets no chat template, whatever `input.chat` says."""
    error: RowError | None = None
    chat: ChatOptions = field(default_factory=ChatOptions)
    """The row's own, which go on top of the job's."""

    def failed(self, code: str, message: str, field: str | None = None) -> Result:
        return Result.failed(self.id, RowError(code, f"{self.origin}: {message}" if self.origin else message, field))


class Encoder(Protocol):
    """Turns rows into one model's requests. Making one refuses settings that no row could run under."""

    def checked(self, options: ChatOptions) -> ChatOptions:
        """Options that are meant for many rows, parsed. Raises `RowError` if the model could use them for none."""

    def encode(self, row: Row) -> Request | Result:
        """The row's request, or its result if it is already an error."""

    def finish(self, request: Request | None, result: Result) -> Result:
        """The engine's result with its chat columns. `request` is None for a row that never reached the engine."""


class RowEncoder:
    """The `Encoder` of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint, config: InputConfig) -> None:
        self._usual = PromptEncoder.of(checkpoint, config)
        self._verbatim = PromptEncoder.of(checkpoint, config, verbatim=True)
        self._replies = ReplyParser(checkpoint)

    def checked(self, options: ChatOptions) -> ChatOptions:
        return self._usual.checked(options)

    def encode(self, row: Row) -> Request | Result:
        if row.error:
            return row.failed(row.error.code, row.error.message, row.error.field)
        try:
            encoder = self._verbatim if row.verbatim else self._usual
            return encoder.request(row.id, row.prompt, row.decoding, row.continuation, row.chat)
        except RowError as error:
            return row.failed(error.code, error.message, error.field)

    def finish(self, request: Request | None, result: Result) -> Result:
        return result if request is None else self._replies.finish(request, result)
