"""What shapes a conversation's prompt besides its messages."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from draftline.configs import InputConfig
from draftline.errors import RowError

_VALUES = {"final_assistant": ("reply", "drop", "continue"), "special_tokens": ("text", "parse")}
# `apply_chat_template` takes these itself, so as template arguments they would replace the template or its input.
_RESERVED_KWARGS = frozenset(
    {
        *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations"),
        *("max_length", "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors"),
        *("self", "tokenize", "tokenizer_kwargs", "tools", "truncation"),
    }
)


@dataclass(frozen=True)
class ChatOptions:
    """A job's, a row's or a request's options. None is unset. The first two may be JSON text, as in a CSV cell."""

    tools: Any = None
    chat_template_kwargs: Any = None
    final_assistant: str | None = None
    special_tokens: str | None = None
    tool_choice: str | Mapping[str, str] | None = None
    """`auto`, `none`, `required`, or `{"name": ...}` for one of the tools."""

    @classmethod
    def of(cls, config: InputConfig) -> "ChatOptions":
        return cls(**{each.name: getattr(config, each.name, None) for each in fields(cls)})

    def under(self, own: "ChatOptions") -> "ChatOptions":
        """These options with a row's own on top, parsed and checked. Raises `RowError`."""
        base, own = self.checked(), own.checked()
        given = {name: value for name, value in vars(own).items() if value is not None}
        kwargs = (base.chat_template_kwargs or {}) | (own.chat_template_kwargs or {})
        return replace(base, **given | {"chat_template_kwargs": kwargs})

    def checked(self) -> "ChatOptions":
        for name, values in _VALUES.items():
            if getattr(self, name) not in (None, *values):
                raise invalid(f"{name} must be one of {', '.join(values)}", name)
        return replace(self, tools=_tools(self.tools), chat_template_kwargs=_kwargs(self.chat_template_kwargs))


def invalid(message: str, field: str | None = None) -> RowError:
    return RowError("invalid_row", message, field)


def definition(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tool's name, description and parameters. Datasets have them both bare and under `function`."""
    inner = tool.get("function")
    return inner if isinstance(inner, Mapping) else tool


def _tools(given: Any) -> list[dict[str, Any]] | None:
    tools = _parsed(given, "tools")
    if tools is None:
        return None
    if isinstance(tools, Mapping):
        tools = [tools]
    if not isinstance(tools, list | tuple):
        raise invalid("tools must be a list of tool definitions", "tools")
    tools = [_parsed(tool, "tools") for tool in tools]
    for number, tool in enumerate(tools, 1):
        if not isinstance(tool, Mapping) or not isinstance(definition(tool).get("name"), str):
            example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise invalid(f"tools: entry {number} has no name; write it as {example}", "tools")
    return [dict(tool) for tool in tools]


def _kwargs(given: Any) -> dict[str, Any] | None:
    field = "chat_template_kwargs"
    kwargs = _parsed(given, field)
    if kwargs is None:
        return None
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise invalid(f'{field} must be an object such as {{"enable_thinking": false}}', field)
    if reserved := sorted(_RESERVED_KWARGS & kwargs.keys()):
        raise invalid(f"{field} cannot set {reserved[0]}, which is not an argument of the template", field)
    return {key: value for key, value in kwargs.items() if value is not None}


def _parsed(value: Any, field: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise invalid(f"{field} is not valid JSON: {error}", field) from None
