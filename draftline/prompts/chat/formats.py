"""How each family writes its reasoning and its tool calls, as fields of transformers' response templates."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from draftline.decoding.spelling import Spelling
from draftline.decoding.thinking import Markers

Field = dict[str, Any]

# JSON with no marker of its own, though Llama 3 may put its tag first.
BARE_CALLS: Field = {"open_pattern": r'(?:<\|python_tag\|>\s*)?(?=\[?\{\s*"(?:name|type)")', "content": "json"}
_AS_FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True)
class JsonCalls:
    """Calls written as `{"name": ..., "arguments": ...}`, which a grammar can enforce."""

    open: str = ""
    close: str = ""
    as_list: bool = False
    arguments_key: str = "arguments"

    @property
    def field(self) -> Field:
        if not self.open:
            return BARE_CALLS
        return {"open": self.open, "content": "json"} | ({"close": self.close} if self.close else {})


_XML_CALLS: Field = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close": "</tool_call>",
    "content": "xml-inline",
    # One line break on each side of a value is markup. Any other space, such as an indent, is the value's.
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": _AS_FUNCTION,
}
_GEMMA_CALLS: Field = {
    "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
    "close": "<tool_call|>",
    "content": "json",
    "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    "transform": _AS_FUNCTION,
}
# By a phrase of the chat template, which a fine-tune keeps or replaces together with the format. The first found wins.
_CALLS_BY_PHRASE: dict[str, JsonCalls | Field] = {
    "<parameter=": _XML_CALLS,  # Qwen3.5, Qwen3-Coder
    "<|tool_call>": _GEMMA_CALLS,
    "<|tool_call|>": JsonCalls("<|tool_call|>", as_list=True),  # Granite 3
    "<tool_call>": JsonCalls("<tool_call>", "</tool_call>"),  # SmolLM3, Qwen2.5, Qwen3, Granite 4
    "ipython": JsonCalls(arguments_key="parameters"),  # Llama 3
}
_GEMMA_CHANNEL = "<|channel>"
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")


class ReplyFormat:
    """One model's format: our fields for its chat template, and any response template that its tokenizer ships."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        source = str(tokenizer.chat_template or "")
        self.markers = Markers.find(tokenizer) if source else None
        self.reasoning = _reasoning(self.markers, source)
        known = next((calls for phrase, calls in _CALLS_BY_PHRASE.items() if phrase in source), None)
        self.calls = known.field if isinstance(known, JsonCalls) else known
        self.forced = known if isinstance(known, JsonCalls) else JsonCalls(as_list=True)
        """How a call that `tool_choice` demands is written. A plain JSON list serves where we know no such form."""
        self.shipped = _shipped(tokenizer)

    def special_delimiters(self) -> frozenset[int]:
        """The special tokens that the parser must see, though `text` omits them."""
        fields = [self.reasoning, self.calls, self.forced.field, self.shipped and self.shipped["fields"]]
        patterns = json.dumps(fields, ensure_ascii=False).replace('\\"', '"').replace("\\", "")
        return frozenset(token for token, name in Spelling.of(self.tokenizer).special.items() if name in patterns)

    def opening_of(self, prompt: Sequence[int]) -> str:
        """The marker that opens the reasoning, if `prompt` ends inside it."""
        if self.markers:
            opening = self.markers.open_text + ("thought\n" if self.markers.open_text == _GEMMA_CHANNEL else "")
            return opening if self.markers.left_open(prompt) else ""
        if self.reasoning is None:
            return ""
        spelling, opening, closing = Spelling.of(self.tokenizer), self.reasoning["open"], self.reasoning["close"]
        turn = list(takewhile(lambda token: token not in spelling.special, reversed(prompt)))[::-1]
        text = b"".join(spelling[token] for token in turn).decode(errors="replace")
        return str(opening) if text.rfind(opening) > text.rfind(closing) else ""


def _shipped(tokenizer: Any) -> dict[str, Any] | None:
    """The tokenizer's response template, with its reasoning field under our name for it."""
    if not (template := getattr(tokenizer, "response_template", None)):
        return None
    from transformers.utils.chat_parsing import ResponseParser

    try:
        ResponseParser(template, prefix="")
    except ValueError:  # written for a later transformers
        return None
    fields = {"reasoning" if name in _REASONING_NAMES else name: spec for name, spec in template["fields"].items()}
    return {**template, "fields": fields}


def _reasoning(markers: Markers | None, chat_template: str) -> Field | None:
    if markers is None:  # Granite 3.3 and Olmo 3 spell theirs in ordinary tokens
        return {"open": "<think>", "close": "</think>"} if "<think>" in chat_template else None
    if markers.open_text == _GEMMA_CHANNEL:  # the channel's name follows, unless a budget has cut it short
        return {"open_pattern": r"<\|channel>(?:thought)?(?:\n|(?=<channel\|>))", "close": markers.close_text}
    return {"open": markers.open_text, "close": markers.close_text}
