"""A stored candidate as chat messages."""

import contextlib
import hashlib
import json
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from draftline.prompts.image_sources import IMAGE_MARKER

Message = dict[str, Any]

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9


def call_id(*key: Any) -> str:
    """A tool call's id, which follows from `key` alone. Mistral's templates take only nine letters and digits."""
    digest = hashlib.sha256(json.dumps(key).encode()).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:_ID_LENGTH])


def image_paths(messages: Iterable[Message]) -> list[str]:
    """Where the images of stored messages lie, below their job's folder."""
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part["image"] for content in contents for part in content if part["type"] == "image"]


def text_of(message: Message) -> str:
    """A stored message's content, with `<image>` for each image."""
    content = message.get("content") or ""
    return "".join(part.get("text", IMAGE_MARKER) for part in content) if isinstance(content, list) else str(content)


def whole_conversation(candidate: Mapping[str, Any]) -> list[Message]:
    """The prompt's messages and every turn after them: the reply, or all of a run of tools."""
    continues = bool(json.loads(candidate.get("prompt_options") or "{}").get("continue_final_message"))
    if not candidate.get("turns"):
        prompt, reply = split_conversation(candidate, continues=continues)
        return [*prompt, reply]
    return with_turns(json.loads(candidate["prompt_messages"]), json.loads(candidate["turns"]), continues=continues)


def split_conversation(candidate: Mapping[str, Any], *, continues: bool) -> tuple[list[Message], Message]:
    """The prompt's messages, and the reply as one more. With `continues`, it completes a final assistant turn."""
    # The prompt is part of the key, so that the calls of two turns never share an id.
    reply = assistant_turn(candidate, candidate.get("id"), candidate.get("index"), candidate["prompt_messages"])
    *prompt, reply = with_turns(json.loads(candidate["prompt_messages"]), [reply], continues=continues)
    return prompt, reply


def with_turns(prompt: Sequence[Message], turns: Sequence[Message], *, continues: bool) -> list[Message]:
    """The prompt's messages and then `turns`. With `continues`, the first of them completes a final assistant turn."""
    if not (continues and prompt[-1]["role"] == "assistant"):
        return [*prompt, *turns]
    completed = prompt[-1] | turns[0] | {"content": prompt[-1]["content"] + (turns[0].get("content") or "")}
    return [*prompt[:-1], completed, *turns[1:]]


def assistant_turn(candidate: Mapping[str, Any], *key: Any) -> Message:
    """A reply's parts as one message. The ids of its calls follow from `key` and their numbers."""
    turn: Message = {"role": "assistant", "content": candidate.get("content") or ""}
    if candidate.get("reasoning"):
        turn["reasoning_content"] = candidate["reasoning"]  # the key that chat templates read
    if candidate.get("tool_calls"):
        turn["tool_calls"] = [
            {"id": call_id(*key, number), "type": "function", "function": _function(call)}
            for number, call in enumerate(candidate["tool_calls"])
        ]
    return turn


def _function(call: Mapping[str, str]) -> dict[str, Any]:
    """Chat templates take the arguments as an object."""
    with contextlib.suppress(ValueError):
        return {"name": call["name"], "arguments": json.loads(call["arguments"])}
    return dict(call)
