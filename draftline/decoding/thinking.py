"""Where a sequence stands in its reasoning. It follows from the tokens alone, so drafts, beams and preemption agree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

# Qwen, SmolLM3, DeepSeek and most others; Gemma 4; Mistral; Seed-OSS; Command.
_MARKER_PAIRS = (
    ("<think>", "</think>"),
    ("<|channel>", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)


@dataclass(frozen=True)
class Markers:
    """The tokens that open and close a model's reasoning."""

    open_text: str
    close_text: str
    open: int
    close: int
    line_breaks: frozenset[int]
    """What a model writes between its reasoning and its answer."""
    turn_marks: frozenset[int]
    """The other special tokens. A marker before one of them belongs to an earlier turn."""

    @staticmethod
    @lru_cache(maxsize=4)
    def find(tokenizer: Any) -> "Markers | None":
        """From a transformers tokenizer in which each marker is one token."""
        backend, template = tokenizer.backend_tokenizer, str(tokenizer.chat_template or "")
        # A vocabulary may hold several pairs. The one that the chat template names is the one in use.
        for pair in sorted(_MARKER_PAIRS, key=lambda pair: pair[1] not in template):
            opening, closing = map(backend.token_to_id, pair)
            if opening is not None and closing is not None:
                spellings = ("\n", "\n\n", "Ċ", "ĊĊ", "<0x0A>")  # plain, byte-level and byte-fallback vocabularies
                breaks = {token for token in map(backend.token_to_id, spellings) if token is not None}
                special = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
                return Markers(*pair, opening, closing, frozenset(breaks), frozenset(special - {opening, closing}))
        return None

    def last_in_turn(self, prompt: Sequence[int]) -> int | None:
        """The last marker of the turn that `prompt` ends in."""
        for token in reversed(prompt):
            if token in (self.open, self.close):
                return token
            if token in self.turn_marks:
                break
        return None

    def left_open(self, prompt: Sequence[int]) -> bool:
        """Whether `prompt` ends inside the reasoning."""
        return self.last_in_turn(prompt) == self.open


class Thinking(NamedTuple):
    """A sequence's state. `Thinking(markers, markers.left_open(prompt))` is where its output starts."""

    markers: Markers
    inside: bool
    spent: int = 0
    """The tokens generated between markers, over all blocks."""

    def after(self, tokens: Iterable[int]) -> "Thinking":
        markers, inside, spent = self
        for token in tokens:
            if inside:
                inside = token != markers.close
                spent += inside
            else:
                inside = token == markers.open
        return Thinking(markers, inside, spent)

    def forced(self, budget: int | None) -> int | None:
        """The closing marker, if it must come next."""
        return self.markers.close if self.inside and budget is not None and self.spent >= budget else None


@dataclass(frozen=True)
class Channels:
    """The tokens of the harmony format, in which gpt-oss reasons in one message and answers in the next."""

    start: int
    channel: int
    message: int
    end: int

    @staticmethod
    @lru_cache(maxsize=4)
    def find(tokenizer: Any) -> "Channels | None":
        names = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
        tokens = [tokenizer.backend_tokenizer.token_to_id(name) for name in names]
        return None if None in tokens else Channels(*tokens)

    def awaits_channel(self, prompt: Sequence[int]) -> bool:
        """Whether `prompt` ends in a message's header, before its channel."""
        marks = (self.start, self.channel, self.message, self.end)
        return next((token for token in reversed(prompt) if token in marks), None) == self.start

    def lark(self, answer: str, eos: Iterable[int], *, with_header: bool) -> str:
        """A grammar for any reasoning and then the rule `answer`. `with_header` says that the rule writes its own."""
        start, channel, message, end = (f"<[{token}]>" for token in (self.start, self.channel, self.message, self.end))
        thought = f"<[^{','.join(map(str, sorted({self.end, *eos})))}]>*"
        reasoning = f'{channel} "analysis" {message} {thought} {end} {start} "assistant"'
        header = "" if with_header else f'{channel} "final" {message}'
        return f"start: ({reasoning})? {header} answer\nanswer: {answer}\n"
