"""A job's row on its way into the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from draftline.configs import DecodingConfig, InputConfig
from draftline.decoding.types import Request, Result
from draftline.engine.chat.options import ChatOptions
from draftline.engine.chat.replies import ReplyParser
from draftline.engine.prompts import PromptEncoder
from draftline.errors import RowError
from draftline.models.checkpoint import Checkpoint

_PIECE_TOKENS = 32  # a shorter common prefix saves too little to order rows by


@dataclass(slots=True)
class Row:
    id: str
    origin: str
    """Where the user can find it, such as `a.jsonl line 3`."""
    decoding: DecodingConfig
    prompt: Any = None
    continuation: Any = None
    verbatim: bool = False
    """Text gets no chat template, whatever `input.chat` says."""
    error: RowError | None = None
    chat: ChatOptions = field(default_factory=ChatOptions)
    """The row's own, which go on top of the job's."""
    request: Request | None = None
    """Set if the caller has encoded the row already."""
    nbytes: int = 0
    """The size of its input record."""

    def failed(self, code: str, message: str) -> Result:
        return Result.failed(self.id, RowError(code, f"{self.origin}: {message}"))


class RowEncoder:
    def __init__(self, checkpoint: Checkpoint, config: InputConfig) -> None:
        self._usual = PromptEncoder.of(checkpoint, config)
        self._verbatim = PromptEncoder.of(checkpoint, config, verbatim=True)
        self._replies = ReplyParser(checkpoint)

    def encode(self, row: Row) -> Request | Result:
        """The row's request, or its result if it is already an error."""
        if row.error:
            return row.failed(row.error.code, row.error.message)
        if row.request:
            return row.request
        try:
            encoder = self._verbatim if row.verbatim else self._usual
            return encoder.request(row.id, row.prompt, row.decoding, row.continuation, row.chat)
        except RowError as error:
            return row.failed(error.code, error.message)

    def finish(self, request: Request | None, result: Result) -> Result:
        """The engine's result with its chat columns. `request` is None for a row that never reached the engine."""
        return result if request is None else self._replies.finish(request, result)


def admission_order(requests: Sequence[Request]) -> list[Request]:
    """Requests that share a prefix side by side, and of such groups the one with the longest row first.

    Neighbours find each other's pages still cached, and no long row is left to run alone at the end.
    """
    nodes: dict[tuple[int, tuple[int, ...]], int] = {}  # a trie of whole pieces
    longest: dict[int, tuple[int, int]] = {}
    paths = []
    for number, request in enumerate(requests):
        tokens, path, node = request.prompt_token_ids, [], -1
        for end in range(_PIECE_TOKENS, len(tokens) + 1, _PIECE_TOKENS):
            node = nodes.setdefault((node, tuple(tokens[end - _PIECE_TOKENS : end])), len(nodes))
            path.append(node)
        path.append(-len(requests) + number)  # a leaf of its own, which keeps equals in input order
        length = (-request.decoding.max_tokens, -len(tokens))
        for node in path:
            longest[node] = min(longest.get(node, length), length)
        paths.append(path)
    keys = [[(longest[node], node) for node in path] for path in paths]
    return [requests[number] for number in sorted(range(len(requests)), key=keys.__getitem__)]
