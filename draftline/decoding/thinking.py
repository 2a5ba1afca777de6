"""Where a sequence stands in its reasoning. It follows from the tokens alone, so drafts, beams and preemption agree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from draftline.decoding.spelling import Spelling

# Qwen, SmolLM3, DeepSeek and most others; Gemma 4; Mistral; Seed-OSS; Command.
_MARKER_PAIRS = (
    ("<think>", "</think>"),
    ("<|channel>", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_PHRASES_OF_THINKERS = ("<think>", "</think>", "ai_setting=")  # the last is MiniMax M1's, which names no marker
_HARMONY_MARKS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")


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
        """Finds the markers of a transformers tokenizer. None unless each marker is one token."""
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


def spells_think(tokenizer: Any) -> bool:
    """Whether the model writes <think> in several ordinary tokens, as Granite 3.3 and Olmo 3 do."""
    template = str(tokenizer.chat_template or "")
    return Markers.find(tokenizer) is None and any(phrase in template for phrase in _PHRASES_OF_THINKERS)


def ends_between(tokenizer: Any, prompt: Sequence[int], opening: str, closing: str) -> bool:
    """Whether the last turn of `prompt` has the text `opening` with no `closing` after it."""
    spelling = Spelling.of(tokenizer)
    # The turn goes back to the last special token that is no part of the opening.
    turn = list(takewhile(lambda token: spelling.special.get(token, "") in opening, reversed(prompt)))[::-1]
    text = b"".join(spelling[token] for token in turn).decode(errors="replace")
    return text.rfind(opening) > text.rfind(closing)


def rules_before_answer(tokenizer: Any, prompt: Sequence[int], eos: Iterable[int], *, is_call: bool) -> str | None:
    """Lark rules that lead through the reasoning to a rule `answer`, for a model that has no `Markers`.

    None if the answer comes first. `is_call` says that `answer` is a tool grammar, which writes its own channel.
    """
    if spells_think(tokenizer) and ends_between(tokenizer, prompt, "<think>", "</think>"):
        return 'start: thought /\\n{1,2}/? answer\nthought[lazy]: /(?s:.*)/ "</think>"'
    marks = [tokenizer.backend_tokenizer.token_to_id(name) for name in _HARMONY_MARKS]
    if None in marks or next((token for token in reversed(prompt) if token in marks), None) != marks[0]:
        return None
    # In the harmony format, gpt-oss reasons in one message and answers in the next. The prompt has begun the first.
    start, channel, message, end = (f"<[{token}]>" for token in marks)
    thought = f"<[^{','.join(map(str, sorted({*marks, *eos})))}]>*"
    header = "" if is_call else f'{channel} "final" {message}'
    return f'start: ({channel} "analysis" {message} {thought} {end} {start} "assistant")? {header} answer'
