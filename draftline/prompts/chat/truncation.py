"""Shortening a conversation so that it stays well formed."""

import bisect
import math
from collections.abc import Callable
from typing import Any

from draftline.prompts.chat.messages import Message, parts_of, text_part
from draftline.prompts.tokenizing import last_tokens

Count = Callable[[list[Message]], float]
"""The tokens of a conversation's prompt. Infinite for one that is far too long."""


def truncated(messages: list[Message], allowed: int, count: Count, tokenizer: Any) -> list[Message] | None:
    """The system message and as much of the newest content as fits, or None if there is room for none.

    Whole exchanges go first, so the rest starts with a user's turn and no tool result loses its call. The newest
    exchange keeps all its images, and loses only text.
    """
    opening = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    system = messages[:opening]
    starts = [opening, *(at for at in range(opening + 1, len(messages)) if messages[at]["role"] == "user")]
    first_fit = bisect.bisect_left(starts, True, key=lambda start: count(system + messages[start:]) <= allowed)
    if first_fit < len(starts):
        return system + messages[starts[first_fit] :]

    newest = messages[starts[-1] :]
    markup = count(system + _newest_content(newest, 0, tokenizer)) if newest else math.inf
    budget = allowed - markup
    while budget >= 1:
        cut = _newest_content(newest, int(budget), tokenizer)
        if (length := count(system + cut)) <= allowed:
            return system + cut if any(message["content"] for message in cut) else None
        # Text may take more tokens in its place than by itself, as a quoted control token does.
        budget = budget // 2 if math.isinf(length) else budget * (allowed - markup) // (length - markup)
    return None


def _newest_content(messages: list[Message], budget: int, tokenizer: Any) -> list[Message]:
    kept = []
    for message in reversed(messages):
        parts: list[dict[str, Any]] = []
        for part in reversed(parts_of(message)):
            if part["type"] == "text":
                text, used = last_tokens(tokenizer, part["text"], budget) if budget else ("", 0)
                part, budget = text_part(text), budget - used
            parts.insert(0, part)
        kept.append({**message, "content": parts[0]["text"] if isinstance(message["content"], str) else parts})
    return kept[::-1]
