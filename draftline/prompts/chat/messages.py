"""Messages as datasets and clients write them, in the form that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from draftline.errors import invalid_row, shortened
from draftline.images import Image
from draftline.prompts.chat.options import definition, within_limit
from draftline.prompts.image_sources import IMAGE_PARTS, ImageReader, is_image_part, with_image_parts
from draftline.prompts.shapes import plain

Message = dict[str, Any]
"""Once cleaned, its `content` is text, unless it has an image: then it is a list of `text` and `image` parts."""

FINAL_ASSISTANT_CHOICES = (
    "to drop (remove that turn, as for a reference answer), continue (go on writing it) or reply (answer after it)"
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")


def clean_messages(given: list[Any], *, system: str | None, final_assistant: str | None) -> list[Message]:
    """The messages as a template reads them. `system` opens a conversation that has none. Raises `RowError`."""
    within_limit("messages", given)
    messages = [_clean(number, message) for number, message in enumerate(given, 1)]
    if final_assistant is None and messages[-1]["role"] == "assistant":
        problem = f"the messages end with an assistant turn; set final_assistant {FINAL_ASSISTANT_CHOICES}"
        raise invalid_row(problem, "final_assistant")
    if final_assistant == "drop" and messages[-1]["role"] == "assistant":
        messages.pop()
        if not messages:
            raise invalid_row("final_assistant: drop leaves no message", "messages")
    if not any(message["content"] for message in messages):
        raise invalid_row("every message is empty", "messages")
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def images_in(messages: list[Message]) -> list[Image]:
    """The images of cleaned messages, in order."""
    return [part["image"] for message in messages for part in parts_of(message) if part["type"] == "image"]


def parts_of(message: Message) -> list[dict[str, Any]]:
    """A cleaned message's content as parts."""
    content = message["content"]
    return content if isinstance(content, list) else [text_part(content)]


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def as_openai(messages: list[Message]) -> list[Message]:
    """Cleaned messages with each image as OpenAI's part, whose `url` is still the `Image`, to keep them small."""

    def sent(part: dict[str, Any]) -> dict[str, Any]:
        if "image" not in part:
            return part
        detail = {"detail": part["detail"]} if "detail" in part else {}
        return {"type": "image_url", "image_url": {"url": part["image"], **detail}}

    return [{**each, "content": list(map(sent, parts_of(each)))} if images_in([each]) else each for each in messages]


def _clean(number: int, message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise invalid_row(f"message {number} has no role", "messages")
    cleaned = {key: value for key, value in with_image_parts(message).items() if value is not None}
    if cleaned["role"] == "developer":  # OpenAI's newer name, which templates do not know
        cleaned["role"] = "system"
    if call := cleaned.pop("function_call", None):  # OpenAI's older form of one call
        cleaned.setdefault("tool_calls", [{"type": "function", "function": call}])
    if calls := _tool_calls(number, cleaned.pop("tool_calls", [])):
        cleaned["tool_calls"] = calls
    if "reasoning" in cleaned:  # as our own replies have it
        cleaned.setdefault("reasoning_content", cleaned["reasoning"])
    content = plain(cleaned.get("content", "" if calls or "reasoning_content" in cleaned else None))
    if isinstance(content, list):
        parts = [_read_part(number, part, cleaned["role"]) for part in content]
        if thoughts := [text for kind, text in parts if kind in _REASONING_PARTS]:
            cleaned["reasoning_content"] = "\n\n".join(thoughts)
        shown = [(kind, value) for kind, value in parts if kind not in _REASONING_PARTS]
        if any(kind == "image" for kind, _ in shown):
            if cleaned["role"] == "assistant":
                raise invalid_row(f"message {number} is the assistant's, so it can have no image", "image")
            content = [value if kind == "image" else text_part(value) for kind, value in shown]
            return {**cleaned, "content": content}
        content = "".join(text for _, text in shown)
    if not isinstance(content, str):
        raise invalid_row(f"message {number} has no text content", "messages")
    return {**cleaned, "content": content}


def _read_part(number: int, part: Any, role: str) -> tuple[str, Any]:
    """A content part's type and text, which datasets keep under several names. An image gives its whole part."""
    if is_image_part(part):
        return "image", ImageReader().read_part(part)
    if not isinstance(part, Mapping):
        part = {"text": part}
    kind = part.get("type") or "text"
    known = (*_TEXT_PARTS, *_REASONING_PARTS) if role == "assistant" else _TEXT_PARTS
    if kind not in known:
        problem = f"has a content part of the type {shortened(kind, 40)!r}, which cannot be read"
        raise invalid_row(f"message {number} {problem}; its parts may be {', '.join(known + IMAGE_PARTS)}", "messages")
    text = next((part[key] for key in (kind, "text", "value", "content") if part.get(key) is not None), None)
    if kind in _REASONING_PARTS and isinstance(text, list):  # Mistral nests text parts in a thinking part
        text = "".join(_read_part(number, each, "user")[1] for each in text if not is_image_part(each))
    if not isinstance(text, str):
        raise invalid_row(f"message {number} has a {kind} part that holds no text", "messages")
    return kind, text


def _tool_calls(number: int, given: Any) -> list[dict[str, Any]]:
    """Returns a message's calls with their arguments parsed.

    OpenAI writes arguments as JSON text, which a template would quote again.
    """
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
