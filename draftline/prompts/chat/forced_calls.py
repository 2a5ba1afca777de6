"""The grammars behind `tool_choice: required`, a named tool, `strict: true`, and tools beside a constraint."""

import json
import re
from collections.abc import Mapping
from typing import Any

from draftline.configs import DecodingConfig
from draftline.decoding.grammar import constraint_rule, json_rule
from draftline.decoding.spelling import Spelling
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.prompts.chat.call_formats import NAME, CallLayout, escaped
from draftline.prompts.chat.formats import ReplyFormat
from draftline.prompts.chat.options import ChatOptions, definition

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_MARKER = re.compile(r"(<[^<>]+>|\[[A-Z_]+\])")


def with_forced_call(decoding: DecodingConfig, options: ChatOptions, reply_format: ReplyFormat) -> DecodingConfig:
    """Adds a grammar under which the reply can only be calls whose arguments fit their tools. Raises `RowError`."""
    named = options.tool_choice["name"] if isinstance(options.tool_choice, Mapping) else None
    tools = [tool for tool in map(definition, options.tools) if named in (None, tool["name"])]
    lark = _Lark(reply_format)
    try:
        calls = lark.calls(tools, several=named is None and options.parallel_tool_calls is not False)
        return decoding.with_tool_grammar(f"start: {lark.literal(''.join(lark.layout.markers[:1]))} calls\n{calls}")
    except RefusedError as error:
        raise invalid_row(str(error), "tool_choice" if error.field == "tool_choice" else "tools") from None


def is_strict(tool: Mapping[str, Any]) -> bool:
    return definition(tool).get("strict") is True


def with_optional_calls(decoding: DecodingConfig, options: ChatOptions, reply_format: ReplyFormat) -> DecodingConfig:
    """Adds a grammar under which the model chooses whether to answer or to call. Raises `RowError`.

    A call must fit its tool if that is strict, and an answer must fit the row's constraint if there is one.
    """
    if decoding.ignore_eos:
        raise invalid_row("a tool with strict: true cannot be enforced with ignore_eos; leave one out", "tools")
    tools = [
        definition(tool) if is_strict(tool) else {**definition(tool), "parameters": True} for tool in options.tools
    ]
    lark = _Lark(reply_format)
    try:
        answer = constraint_rule(decoding)
    except RefusedError as error:
        raise RowError.invalid(error) from None
    try:
        calls = lark.calls(tools, several=options.parallel_tool_calls is not False)
        start = lark.answer_or_calls(answer) if answer else lark.text_or_calls()
        return decoding.with_tool_grammar(f"{start}\n{calls}")
    except RefusedError as error:
        raise invalid_row(str(error), "tools") from None


class _Lark:
    """Writes the rules for one model's calls, in llguidance's Lark syntax."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.layout: CallLayout = reply_format.layout
        self._tokens = {name: token for token, name in Spelling.of(reply_format.tokenizer).added.items()}

    def literal(self, text: str, name: str = "") -> str:
        """Writes `text`, with each marker that is one token as that token. A tool's `name` is always ordinary text."""
        pieces, pending = [], ""
        for piece in _MARKER.split(text):
            if piece in self._tokens and _MARKER.fullmatch(piece):
                pieces += [_quoted(pending), f"<[{self._tokens[piece]}]>"]
                pending = ""
            else:
                pending += piece.replace(NAME, escaped(name))
        return " ".join([*pieces, _quoted(pending)]).strip()

    def calls(self, tools: list[Mapping[str, Any]], *, several: bool) -> str:
        """The rule `calls`, for what follows the opening marker. Raises `RefusedError`."""
        layout = self.layout
        more = f"({self.literal(layout.separator)} call)*" if several and layout.separator else ""
        rules = [
            f"calls: {self.literal(layout.start)} call {more} {self.literal(layout.end)}",
            f"call: {' | '.join(f'call_{number}' for number in range(len(tools)))}",
        ]
        for number, tool in enumerate(tools):
            head = self.literal(layout.head, tool["name"])
            rules.append(f"call_{number}: {head} arguments_{number} {self.literal(layout.tail)}")
            rules.append(f"arguments_{number}: {json_rule(_schema(tool))}")  # alone, so that its references resolve
        return "\n".join(rules)

    def answer_or_calls(self, answer: str) -> str:
        """The rule `start`, for either `calls` or an answer that fits the rule body `answer`."""
        layout = self.layout
        openings = " | ".join(map(self.literal, layout.markers))
        return f"start: {self.literal(layout.answer_start)} answer | ({openings}) calls\nanswer: {answer}"

    def text_or_calls(self) -> str:
        """The rule `start`, for free text that turns into `calls` at an opening marker."""
        markers, text = self.layout.markers, "TEXT: /(?s:.*)/"
        if header := self.layout.answer_start:
            return f"start: {self.literal(header)} TEXT | {self.literal(markers[0])} calls\n{text}"
        # The parser reads text, so a marker that is spelled in ordinary tokens must begin the calls too.
        spelled = f"spelled[lazy]: TEXT ({' | '.join(map(_quoted, markers))})"
        openings = ["spelled", *(f"TEXT <[{self._tokens[marker]}]>" for marker in markers if marker in self._tokens)]
        return f"start: TEXT | ({' | '.join(openings)}) calls\n{spelled}\n{text}"


def _schema(tool: Mapping[str, Any]) -> dict[str, Any]:
    parameters = tool.get("parameters") or _NO_ARGUMENTS
    if parameters is True:  # the schema that allows anything
        parameters = {}
    if not isinstance(parameters, Mapping):
        raise RefusedError("tools: a tool's parameters must be a JSON schema")
    return {"type": "object", **parameters}


def _quoted(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False) if literal else ""
