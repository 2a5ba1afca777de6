"""Reading tool calls out of the text that a model wrote for them.

A reader takes that text, from its opening marker on, and each offered tool's schema by name. It gives the calls
that are well formed, up to the first that is not, and the text that is left.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from draftline.decoding.types import ToolCall
from draftline.prompts.chat.options import definition

Schemas = Mapping[str, Any]
Reader = Callable[[str, Schemas], tuple[list[ToolCall], str]]
# Takes a place in the text. Gives the calls that begin there and where they end, or raises one of `_MALFORMED`.
_Step = Callable[[str, int, Schemas], tuple[list[Any], int]]

_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_JSON = json.JSONDecoder()
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def json_calls(before: str) -> Reader:
    """Makes a reader for `{"name": ..., "arguments": ...}`, alone or in lists.

    The pattern `before` may precede each.
    """
    gap = re.compile(rf"\s*(?:{before})?\s*")

    def step(text: str, start: int, schemas: Schemas) -> tuple[list[Any], int]:
        value, end = _JSON.raw_decode(text, _match(gap, text, start).end())
        return value if isinstance(value, list) else [value], end

    return _repeating(step)


def named_json_calls(head: str) -> Reader:
    """Makes a reader for a pattern with the group `name`, followed by the arguments as JSON."""
    pattern = re.compile(rf"\s*{head}\s*")

    def step(text: str, start: int, schemas: Schemas) -> tuple[list[Any], int]:
        found = _match(pattern, text, start)
        arguments, end = _JSON.raw_decode(text, found.end())
        return [{"name": found["name"], "arguments": arguments}], end

    return _repeating(step)


def tagged_calls(head: str, argument: str, tail: str) -> Reader:
    """Makes a reader for `head` with the group `name`, an `argument` with `key` and `value` for each, and `tail`."""
    opening, pair, closing = (re.compile(rf"\s*{pattern}", re.DOTALL) for pattern in (head, argument, tail))

    def step(text: str, start: int, schemas: Schemas) -> tuple[list[Any], int]:
        found = _match(opening, text, start)
        name, end, arguments = found["name"], found.end(), {}
        while written := pair.match(text, end):
            arguments[written["key"]] = _typed(written["value"], written["key"], schemas.get(name))
            end = written.end()
        return [{"name": name, "arguments": arguments}], _match(closing, text, end).end()

    return _repeating(step)


def template_calls(field: Mapping[str, Any]) -> Reader:
    """Makes a reader for a field of one of transformers' response templates."""
    template = {"start_anchor_pattern": r"\A", "fields": {"calls": {**field, "repeats": False}}}

    def step(text: str, start: int, schemas: Schemas) -> tuple[list[Any], int]:
        from transformers.utils.chat_parsing import parse_response

        tools: list[Any] = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        found = parse_response(text[start:], template, prefix="", tools=tools)["calls"]
        return found if isinstance(found, list) else [found], len(text)

    return _repeating(step)


def either(first: Reader, second: Reader) -> Reader:
    """Makes a reader for a family that has two forms behind one marker."""

    def read(text: str, schemas: Schemas) -> tuple[list[ToolCall], str]:
        calls, rest = first(text, schemas)
        return (calls, rest) if calls else second(text, schemas)

    return read


def _repeating(step: _Step) -> Reader:
    def read(text: str, schemas: Schemas) -> tuple[list[ToolCall], str]:
        calls: list[ToolCall] = []
        start = 0
        with contextlib.suppress(*_MALFORMED):
            while start < len(text):
                found, end = step(text, start, schemas)
                calls += [_tool_call(definition(call)) for call in found]
                start = end
        return calls, text[start:]

    return read


def _match(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if (found := pattern.match(text, start)) is None:
        raise ValueError("not a call")
    return found


def _tool_call(call: Mapping[str, Any]) -> ToolCall:
    name, arguments = call["name"], call.get("arguments", call.get("parameters"))
    if arguments is None and call.keys() == {"name"}:
        arguments = {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, Mapping)):
        raise ValueError("not a call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # an escape may have spelled a lone surrogate, which cannot be stored
    return ToolCall(name=name, arguments=text)


def _typed(text: str, key: str, parameters: Any) -> Any:
    """An argument's value. Tags put no quotes around a string, so only the tool's schema tells "2" from 2."""
    properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
    if not isinstance(properties, Mapping) or key not in properties:
        return text
    types = _types(properties[key], parameters)
    if types == {"string"}:
        return text
    value = _literal(text)
    kind = _TYPE_NAMES.get(type(value))
    allowed = kind in types or (kind == "integer" and "number" in types)
    return value if kind and (allowed or "string" not in types) else text


def _literal(text: str) -> Any:
    """Parses `text` as JSON, or else as Python, which is how some templates write `True`, `None` and lists."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, MemoryError):
        return ast.literal_eval(text.strip())
    return text


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that `schema` names. Empty if it names none."""
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    types |= {_TYPE_NAMES.get(type(value), "string") for value in values}
    branches = [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]
    if found := re.fullmatch(r"#/(\$defs|definitions)/(.+)", schema.get("$ref", "")):
        branches.append(root.get(found[1], {}).get(found[2]))
    return types.union(*(_types(branch, root) for branch in branches), ["null"] if schema.get("nullable") else [])
