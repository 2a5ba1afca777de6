"""The three shapes of a prompt: text, a list of token ids, or a conversation."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from draftline.errors import invalid_row


def shaped(prompt: Any, *, chat: bool) -> Any:
    """Returns the prompt in one of the three shapes. With `chat`, text becomes a user's message. Raises `RowError`."""
    prompt = plain(prompt)
    if is_missing(prompt):
        raise invalid_row("the prompt is null" if prompt is None else "the prompt is empty", "prompt")
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if chat else prompt
    if is_conversation(prompt):
        return prompt
    if is_token_list(prompt):
        return [int(token) for token in prompt]
    raise invalid_row("the prompt must be text, a list of chat messages or a list of token ids", "prompt")


def plain(value: Any) -> Any:
    """Turns an array, a tensor or a tuple into a list, and returns any other value as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | list) else value


def is_missing(prompt: Any) -> bool:
    return prompt is None or (isinstance(prompt, str | list) and not prompt)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def is_token_list(value: Any) -> bool:
    return isinstance(value, list) and all(
        issubclass(kind, Integral) and kind is not bool for kind in {*map(type, value)}
    )
