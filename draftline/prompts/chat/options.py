"""What shapes a conversation's prompt besides its messages."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from draftline.configs import InputConfig
from draftline.configs.limits import check_limit
from draftline.errors import RefusedError, RowError, invalid_row, shortened

_VALUES = {"final_assistant": ("reply", "drop", "continue"), "special_tokens": ("text", "parse")}
# `apply_chat_template` takes these itself, so as template arguments they would replace the template or its input.
_RESERVED_KWARGS = frozenset(
    {
        *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations"),
        *("max_length", "messages", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors"),
        *("self", "strftime_fields", "strftime_now", "tokenize", "tokenizer_kwargs", "tools", "truncation"),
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
    parallel_tool_calls: bool | None = None
    date: datetime.date | None = None
    """The date that the template prints. Unset, it is today's in UTC."""
    reasoning_effort: str | None = None
    """OpenAI's level of thinking, which becomes whichever arguments the model's template has for that."""
    default_final_assistant: str | None = None
    """Stands in where nothing sets `final_assistant`. An OpenAI request has `reply`, which is what it means there."""

    @classmethod
    def of(cls, config: InputConfig) -> "ChatOptions":
        given = (config.tools, config.chat_template_kwargs, config.final_assistant, config.special_tokens)
        return cls(*given, date=config.date)

    @property
    def choice(self) -> Literal["auto", "none", "forced"]:
        if self.tool_choice in (None, "auto"):
            return "auto"
        return "none" if self.tool_choice == "none" else "forced"

    @property
    def shown_tools(self) -> list[dict[str, Any]] | None:
        """The tools that the prompt shows. A model that may call no tool is told of none."""
        return self.tools if self.tools and self.choice != "none" else None

    def continues(self, messages: list[dict[str, Any]]) -> bool:
        """Whether the reply goes on writing the last of these messages."""
        return self.final_assistant == "continue" and messages[-1]["role"] == "assistant"

    def with_arguments(self, arguments: Mapping[str, Any]) -> "ChatOptions":
        """These options with more template arguments. One that is given already keeps its value."""
        return replace(self, chat_template_kwargs={**arguments, **(self.chat_template_kwargs or {})})

    def under(self, own: "ChatOptions") -> "ChatOptions":
        """These options with a row's own on top, which are parsed and checked. Raises `RowError`."""
        own = own.checked()
        given = {name: value for name, value in vars(own).items() if value is not None}
        given["chat_template_kwargs"] = (self.chat_template_kwargs or {}) | (own.chat_template_kwargs or {})
        given["final_assistant"] = own.final_assistant or self.final_assistant or own.default_final_assistant
        return replace(self, **given)

    def checked(self) -> "ChatOptions":
        for name, values in _VALUES.items():
            if getattr(self, name) not in (None, *values):
                raise invalid_row(f"{name} must be one of {', '.join(values)}", name)
        tools = _tools(self.tools)
        if self.choice == "forced" and not tools:
            raise invalid_row("tool_choice asks for a call, but no tools are given", "tool_choice")
        names = [definition(tool)["name"] for tool in tools or []]
        if isinstance(self.tool_choice, Mapping) and (name := self.tool_choice["name"]) not in names:
            raise invalid_row(f"tool_choice names {shortened(name, 80)!r}, which is not among the tools", "tool_choice")
        return replace(self, tools=tools, chat_template_kwargs=_kwargs(self.chat_template_kwargs))


NO_OPTIONS = ChatOptions()


def within_limit(field: str, value: Any) -> None:
    try:
        check_limit(field, value)
    except RefusedError as error:
        raise RowError.invalid(error) from None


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
        raise invalid_row("tools must be a list of tool definitions", "tools")
    tools = [_parsed(tool, "tools") if isinstance(tool, str) else tool for tool in tools]
    for number, tool in enumerate(tools, 1):
        if not isinstance(tool, Mapping) or not isinstance(definition(tool).get("name"), str):
            example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise invalid_row(f"tools: entry {number} has no name; write it as {example}", "tools")
    return [dict(tool) for tool in tools]


def _kwargs(given: Any) -> dict[str, Any] | None:
    field = "chat_template_kwargs"
    kwargs = _parsed(given, field)
    if kwargs is None:
        return None
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise invalid_row(f'{field} must be an object such as {{"enable_thinking": false}}', field)
    if reserved := sorted(_RESERVED_KWARGS & kwargs.keys()):
        raise invalid_row(f"{field} cannot set {reserved[0]}, which is not an argument of the template", field)
    return {key: value for key, value in kwargs.items() if value is not None}


def _parsed(value: Any, field: str) -> Any:
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError) as error:
            raise invalid_row(f"{field} is not valid JSON: {error}", field) from None
    within_limit(field, value)
    return value
