"""A stored candidate as chat messages."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]


def split_conversation(candidate: Mapping[str, Any], *, continues: bool) -> tuple[list[Message], Message]:
    """The prompt's messages, and the reply as one more. With `continues`, it completes a final assistant turn."""
    prompt: list[Message] = json.loads(candidate["prompt_messages"])
    reply: Message = {"role": "assistant", "content": ""}
    if continues and prompt[-1]["role"] == "assistant":
        reply = prompt.pop()
    reply["content"] += candidate.get("content") or ""
    if candidate.get("reasoning"):
        reply["reasoning_content"] = candidate["reasoning"]  # the key that chat templates read
    if candidate.get("tool_calls"):
        reply["tool_calls"] = [{"type": "function", "function": _function(call)} for call in candidate["tool_calls"]]
    return prompt, reply


def _function(call: Mapping[str, str]) -> dict[str, Any]:
    """Chat templates take the arguments as an object."""
    with contextlib.suppress(ValueError):
        return {"name": call["name"], "arguments": json.loads(call["arguments"])}
    return dict(call)
