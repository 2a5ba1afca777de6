"""Where one model's reasoning, answer and tool calls stand in its replies."""

import json
import re
from collections.abc import Sequence
from typing import Any

from draftline.decoding.spelling import Spelling
from draftline.decoding.thinking import Markers, ends_between, spells_think
from draftline.prompts.chat.call_formats import (
    HARMONY,
    HARMONY_HEADER_REST,
    HARMONY_START,
    PLAIN_LIST,
    CallFormat,
    CallLayout,
    Field,
    call_format_of,
)

_GEMMA_CHANNEL = "<|channel>"
_HARMONY_ANALYSIS = "<|channel|>analysis<|message|>"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""What templates call a message's reasoning."""
# What surrounds an answer and is no part of it, by a phrase of the chat template.
_MARKUP_BY_PHRASE = {
    "<|channel|>": "|".join(
        [
            r"<\|end\|>",
            rf"{HARMONY_START}<\|channel\|>{HARMONY_HEADER_REST}(?:<\|message\|>|\Z)",
            rf"<\|start\|>{HARMONY_HEADER_REST}(?:<\|message\|>|\Z)",  # \Z is for a header that was cut off
        ]
    ),
    "<response></response>": "</?response>",  # Granite 3.3
    "<|START_RESPONSE|>": r"<\|START_RESPONSE\|>|<\|END_RESPONSE\|>",  # Command
}


class ReplyFormat:
    """One model's format, from its chat template, its vocabulary and any response template that its tokenizer ships."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        source = str(tokenizer.chat_template or "")
        known = call_format_of(source)
        self.has_channels = known is HARMONY
        self.markers = Markers.find(tokenizer) if source else None
        self.reasoning = self._reasoning()
        markup = next((pattern for phrase, pattern in _MARKUP_BY_PHRASE.items() if phrase in source), None)
        self.markup: Field | None = {"close_pattern": markup} if markup else None
        """The content as a region that each piece of markup closes, which is how the parser leaves that out."""
        self.shipped = _shipped(tokenizer)
        shipped_calls = self.shipped and self.shipped["fields"].get("tool_calls")
        self.calls = CallFormat.of_field(shipped_calls) if shipped_calls else known
        self.forced = known if known and known.layout else PLAIN_LIST
        """The format of calls that a grammar writes: the model's own if that is JSON."""

    @property
    def layout(self) -> CallLayout:
        """The text around the calls that a grammar writes."""
        assert self.forced.layout
        return self.forced.layout

    def special_delimiters(self) -> frozenset[int]:
        """The special tokens that the parser must see, though `text` omits them."""
        calls = [(each.region, each.inner_markers) for each in (self.calls, self.forced) if each]
        fields = [self.reasoning, self.markup, calls, self.shipped and self.shipped["fields"]]
        patterns = json.dumps(fields, ensure_ascii=False).replace('\\"', '"').replace("\\", "")
        return frozenset(token for token, name in Spelling.of(self.tokenizer).special.items() if name in patterns)

    def opening_of(self, prompt: Sequence[int]) -> str:
        """The marker that opens the reasoning, if `prompt` ends inside it."""
        if self.markers:
            opening = self.markers.open_text + ("thought\n" if self.markers.open_text == _GEMMA_CHANNEL else "")
            return opening if self.markers.left_open(prompt) else ""
        if self.reasoning is None:
            return ""
        opening = self.reasoning.get("open", _HARMONY_ANALYSIS)
        return str(opening) if ends_between(self.tokenizer, prompt, opening, self.reasoning["close"]) else ""

    def _reasoning(self) -> Field | None:
        if self.has_channels:
            return {"open_pattern": HARMONY_START + re.escape(_HARMONY_ANALYSIS), "close": "<|end|>"}
        if (markers := self.markers) is None:
            return {"open": "<think>", "close": "</think>"} if spells_think(self.tokenizer) else None
        if markers.open_text == _GEMMA_CHANNEL:  # the channel's name follows, unless a budget has cut it short
            return {"open_pattern": r"<\|channel>(?:thought)?(?:\n|(?=<channel\|>))", "close": markers.close_text}
        return {"open": markers.open_text, "close": markers.close_text}


def _shipped(tokenizer: Any) -> dict[str, Any] | None:
    """The tokenizer's response template, with its reasoning field under our name for it."""
    if not (template := getattr(tokenizer, "response_template", None)):
        return None
    from transformers.utils.chat_parsing import ResponseParser

    try:
        ResponseParser(template, prefix="")
    except ValueError:  # written for a later transformers
        return None
    fields = {"reasoning" if name in REASONING_KEYS else name: spec for name, spec in template["fields"].items()}
    return {**template, "fields": fields}
