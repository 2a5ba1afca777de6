"""How each family of models writes its tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from draftline.decoding.types import ToolCall
from draftline.prompts.chat.call_readers import (
    Reader,
    either,
    json_calls,
    named_json_calls,
    tagged_calls,
    template_calls,
)

Field = dict[str, Any]
"""A region of a reply, as transformers' response templates describe it."""

NAME = "{name}"


@dataclass(frozen=True)
class CallLayout:
    """The text around calls whose arguments are JSON. Only such calls can be enforced by a grammar.

    Two calls read: marker, start, head, arguments, tail, separator, head, arguments, tail, end.
    """

    markers: tuple[str, ...] = ()
    """What opens the calls. The first is the one that the chat template asks for."""
    start: str = ""
    head: str = '{"name": "{name}", "arguments": '
    tail: str = "}"
    separator: str | None = None
    """None if a turn can hold only one call."""
    end: str = ""
    answer_start: str = ""
    """What opens an answer that is no call."""

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Writes `calls` as the model would."""
        written = (self.head.replace(NAME, escaped(call["name"])) + call["arguments"] + self.tail for call in calls)
        return "".join([*self.markers[:1], self.start, (self.separator or "\n").join(written), self.end])


@dataclass(frozen=True)
class CallFormat:
    """Where a family's calls stand in a reply, and how they are read."""

    region: Field
    read: Reader
    layout: CallLayout | None = None
    inner_markers: tuple[str, ...] = ()
    """The markers inside a call. They may be special tokens, which a reply's text would omit."""
    shows_end: bool = True
    """Whether a call is seen to be whole without its closing marker."""
    bare: bool = False
    """Whether there is no marker, so that only a tool's name tells a call from an answer in JSON."""

    @classmethod
    def of_field(cls, field: Mapping[str, Any]) -> "CallFormat":
        """Reads the format from the `tool_calls` field of a response template."""
        return cls(dict(field), template_calls(field), shows_end=field.get("content") == "json")


def escaped(name: str) -> str:
    """A tool's name as it stands between the quotes of a JSON string."""
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _any_of(*markers: str) -> str:
    return f"(?:{'|'.join(map(re.escape, markers))})"


def _region(markers: Sequence[str], first: str, close: str = "") -> Field:
    """Describes the region that `markers` open.

    They count only before the pattern `first`, so that a marker named in prose swallows no later call.
    """
    return {"open_pattern": rf"{_any_of(*markers)}(?=\s*{first})"} | ({"close": close} if close else {})


def _json(layout: CallLayout, close: str = "") -> CallFormat:
    return CallFormat(_region(layout.markers, r"[\[{]", close), json_calls(_any_of(*layout.markers)), layout)


def _xml(marker: str, close: str, padding: str) -> CallFormat:
    head = rf"{_any_of(marker)}?\s*<function=(?P<name>[^>\n]+)>"
    argument = rf"<parameter=(?P<key>[^>\n]+)>{padding}(?P<value>.*?){padding}</parameter>"
    return CallFormat(_region([marker], "<function=", close), tagged_calls(head, argument, "</function>"))


def _listed(*markers: str, close: str = "") -> CallLayout:
    return CallLayout(markers, start="[", separator=", ", end=f"]{close}")


_HERMES = _json(
    CallLayout(("<tool_call>",), "\n", tail="}\n</tool_call>", separator="\n<tool_call>\n"), close="</tool_call>"
)
# Granite 3.1's template asks for <|tool_call|>, but its weights spell out <tool_call>.
_GRANITE_3 = _json(_listed("<|tool_call|>", "<tool_call>"), close="</tool_call>")
_NEMOTRON = _json(_listed("<TOOLCALL>", close="</TOOLCALL>"), close="</TOOLCALL>")
_MINIMAX_M1 = _json(CallLayout(("<tool_calls>",), "\n", separator="\n", end="\n</tool_calls>"), close="</tool_calls>")
_LLAMA_3 = CallFormat(
    {"open_pattern": r'(?:<\|python_tag\|>\s*)?(?=\[?\{\s*"(?:name|type)")'},
    json_calls(r"<\|python_tag\|>|;"),
    CallLayout(head='{"name": "{name}", "parameters": '),
    bare=True,
)
PLAIN_LIST = replace(_LLAMA_3, layout=_listed())
"""How a model is made to write a forced call, if its own format is not JSON."""

# Mistral's older models write one JSON list. The newer write each call's name, perhaps an id, and its arguments.
_MISTRAL_LIST = CallFormat(
    {"open": "[TOOL_CALLS]"},
    either(
        json_calls(r"\[TOOL_CALLS\]"),
        named_json_calls(r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[{]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"),
    ),
    _listed("[TOOL_CALLS]"),
    inner_markers=("[CALL_ID]", "[ARGS]"),
)
_MISTRAL_NAMED = replace(
    _MISTRAL_LIST, layout=CallLayout(("[TOOL_CALLS]",), head="{name}[ARGS]", tail="", separator="[TOOL_CALLS]")
)
_GLM = CallFormat(
    _region(["<tool_call>"], r"[^\s<]+\s*</?(?:arg_key|tool_call)>", "</tool_call>"),
    tagged_calls(
        r"<tool_call>\s*(?P<name>[^\s<]+)",
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        r"\Z",
    ),
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    shows_end=False,
)
_MINIMAX_M2 = CallFormat(
    _region(["<minimax:tool_call>"], "<invoke", "</minimax:tool_call>"),
    tagged_calls(
        r'(?:<minimax:tool_call>)?\s*<invoke name="(?P<name>[^"\n]+)">',
        r'<parameter name="(?P<key>[^"\n]+)">(?P<value>.*?)</parameter>',
        "</invoke>",
    ),
)
_GEMMA_4 = CallFormat.of_field(
    {
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
)

# In the harmony format, a reply is a run of messages. A header names each one's channel, and a call's header also
# names its recipient, before the channel or after it. The prompt has already begun the first header.
HARMONY_START = r"(?:<\|start\|>assistant)?"
HARMONY_HEADER_REST = r"(?:[^<\n]|<\|channel\|>|<\|constrain\|>){0,200}"
_HARMONY_CALL = (
    rf"(?:{HARMONY_START}<\|channel\|>\w+|<\|start\|>assistant|\A) ?to=(?:functions\.)?(?P<name>[^\s<]+)"
    rf"{HARMONY_HEADER_REST}<\|message\|>"
)
HARMONY = CallFormat(
    {"open_pattern": _HARMONY_CALL, "close": ["<|call|>", "<|end|>"]},
    named_json_calls(_HARMONY_CALL),
    CallLayout(
        ("<|channel|>",),
        head="commentary to=functions.{name} <|constrain|>json<|message|>",
        tail="",
        answer_start="<|channel|>final<|message|>",
    ),
)

# A fine-tune keeps or replaces its chat template together with the format, so a phrase of the template tells which
# it is. The first found wins.
_BY_PHRASE = {
    "<|channel|>": HARMONY,  # gpt-oss
    "<seed:tool_call>": _xml("<seed:tool_call>", "</seed:tool_call>", padding=""),
    "<minimax:tool_call>": _MINIMAX_M2,
    "<arg_key>": _GLM,
    # Qwen3.5, Qwen3-Coder, Nemotron 3. One line break on each side of a value is markup, and an indent is not.
    "<parameter=": _xml("<tool_call>", "</tool_call>", padding=r"\n?"),
    "<|tool_call>": _GEMMA_4,
    "<|tool_call|>": _GRANITE_3,
    "<TOOLCALL>": _NEMOTRON,
    "[ARGS]": _MISTRAL_NAMED,
    "[TOOL_CALLS]": _MISTRAL_LIST,
    "<tool_call>": _HERMES,  # SmolLM3, Qwen2.5, Qwen3, Granite 4
    "<tool_calls>": _MINIMAX_M1,
    "ipython": _LLAMA_3,
}


def call_format_of(chat_template: str) -> CallFormat | None:
    """The format of the model that has this chat template, if it is a known one."""
    return next((calls for phrase, calls in _BY_PHRASE.items() if phrase in chat_template), None)
