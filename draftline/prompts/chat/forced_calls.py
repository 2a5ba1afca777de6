"""The grammar behind `tool_choice: required` and a named tool."""

import json
from collections.abc import Mapping
from typing import Any

from draftline.configs import DecodingConfig
from draftline.decoding.grammar import json_rule
from draftline.decoding.spelling import Spelling
from draftline.errors import RefusedError, invalid_row
from draftline.prompts.chat.formats import ReplyFormat
from draftline.prompts.chat.options import ChatOptions, definition

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def forcing_call(decoding: DecodingConfig, options: ChatOptions, reply_format: ReplyFormat) -> DecodingConfig:
    """`decoding`, under which the answer can only be calls whose arguments fit their tools. Raises `RowError`."""
    named = options.tool_choice["name"] if isinstance(options.tool_choice, Mapping) else None
    tools = [tool for tool in map(definition, options.tools) if named in (None, tool["name"])]
    several = named is None and options.parallel_tool_calls is not False
    style = reply_format.forced
    added = {name: token for token, name in Spelling.of(reply_format.tokenizer).added.items()}
    opening, closing = (f"<[{added[mark]}]>" if mark in added else _text(mark) for mark in (style.open, style.close))
    if style.as_list:
        start = f'{opening} "[" call {_repeated(", ", "call") if several else ""} "]"'
    elif style.close:
        more = _repeated("\n", "block") if several else ""
        start = f'block {more}\nblock: {opening} "\\n" call "\\n" {closing}'
    else:
        start = "call"
    try:
        calls = [_call(number, tool, style.arguments_key) for number, tool in enumerate(tools)]
        choices = " | ".join(f"call_{number}" for number in range(len(tools)))
        return decoding.with_tool_grammar("\n".join([f"start: {start}", f"call: {choices}", *calls]))
    except RefusedError as error:
        raise invalid_row(str(error), "tool_choice" if error.field == "tool_choice" else "tools") from None


def _call(number: int, tool: Mapping[str, Any], arguments_key: str) -> str:
    """Each tool's schema stands alone, so that its references resolve."""
    parameters = tool.get("parameters") or _NO_ARGUMENTS
    if not isinstance(parameters, Mapping):
        raise RefusedError("tools: a tool's parameters must be a JSON schema")
    head = f'{{"name": {json.dumps(tool["name"], ensure_ascii=False)}, "{arguments_key}": '
    schema = json_rule({"type": "object", **parameters})
    return f'call_{number}: {_text(head)} arguments_{number} "}}"\narguments_{number}: {schema}'


def _repeated(separator: str, rule: str) -> str:
    return f"({_text(separator)} {rule})*"


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False) if literal else ""
