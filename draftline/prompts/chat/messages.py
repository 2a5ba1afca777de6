"""Messages as datasets and clients write them, in the form that chat templates read."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from draftline.errors import invalid_row
from draftline.prompts.chat.options import definition, within_limit

Message = dict[str, Any]


def clean_messages(given: list[Any], *, system: str | None, final_assistant: str | None) -> list[Message]:
    """Raises `RowError`. `system` opens a conversation that has no system message of its own."""
    within_limit("messages", given)
    messages = [_clean(number, message) for number, message in enumerate(given, 1)]
    if final_assistant == "drop" and messages[-1]["role"] == "assistant":
        messages.pop()
        if not messages:
            raise invalid_row("final_assistant: drop leaves no message", "messages")
    if not any(message["content"] for message in messages):
        raise invalid_row("every message is empty", "messages")
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def plain(value: Any) -> Any:
    """Arrays, tensors and tuples as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | list) else value


def _clean(number: int, message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise invalid_row(f"message {number} has no role", "messages")
    cleaned = {key: value for key, value in message.items() if value is not None}
    if cleaned["role"] == "developer":  # OpenAI's newer name, which templates do not know
        cleaned["role"] = "system"
    if calls := _tool_calls(number, cleaned.pop("tool_calls", [])):
        cleaned["tool_calls"] = calls
    if "reasoning" in cleaned:  # as our own replies have it
        cleaned.setdefault("reasoning_content", cleaned["reasoning"])
    content = plain(cleaned.get("content", "" if calls or "reasoning_content" in cleaned else None))
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise invalid_row(f"message {number} has a content part that is not text", "messages")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise invalid_row(f"message {number} has no text content", "messages")
    return {**cleaned, "content": content}


def _tool_calls(number: int, given: Any) -> list[dict[str, Any]]:
    """OpenAI writes arguments as JSON text. Templates take them parsed, and would quote the text again."""
    calls = _from_json(number, "tool_calls", plain(given), empty=[])
    if not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        raise invalid_row(f"message {number}: tool_calls must be a list of calls", "messages")
    cleaned = []
    for call in calls:
        function = dict(definition(call))
        if "arguments" in function:
            function["arguments"] = _from_json(number, "a tool call's arguments", function["arguments"], empty={})
        cleaned.append(function if definition(call) is call else {**call, "function": function})
    return cleaned


def _from_json(number: int, what: str, value: Any, *, empty: Any) -> Any:
    if not isinstance(value, str):
        return empty if value is None else value
    try:
        parsed = json.loads(value) if value.strip() else empty
    except (ValueError, RecursionError) as error:
        raise invalid_row(f"message {number}: the JSON of {what} is not valid: {error}", "messages") from None
    within_limit("messages", [parsed])
    return parsed
