"""The text that stands for a prompt when rows are compared."""

import json
from collections.abc import Mapping
from typing import Any

import jinja2


def user_text(prompt: Any) -> str | None:
    """A prompt's own text, or the user's turns of a conversation. None if it has neither, as with token ids."""
    if not isinstance(prompt, list):
        return str(prompt) if isinstance(prompt, str | int | float) else None
    turns = [turn.get("content") for turn in prompt if isinstance(turn, Mapping) and turn.get("role") == "user"]
    parts = [part for turn in turns for part in (turn if isinstance(turn, list) else [turn])]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    return "\n\n".join(text for text in texts if isinstance(text, str)) or None


def whole_prompt(prompt: Any) -> str | None:
    """A text that is equal only for equal prompts."""
    return prompt if prompt is None or isinstance(prompt, str) else json.dumps(prompt, sort_keys=True, default=repr)


def without_wording(template: str) -> str:
    """The template with one word for each run of its own text, which would otherwise make all prompts alike."""
    tokens = enumerate(jinja2.Environment().lex(template))
    return "".join(f" text{number} " if kind == "data" else text for number, (_, kind, text) in tokens)
