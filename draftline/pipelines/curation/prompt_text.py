"""The text that stands for a prompt when rows are compared."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jinja2

from draftline.errors import invalid_row
from draftline.prompts.image_sources import has_images


def user_text(prompt: Any) -> str | None:
    """A prompt's own text, or the user's turns of a conversation. None if it has neither, as with token ids."""
    if not isinstance(prompt, list):
        return str(prompt) if isinstance(prompt, str | int | float) else None
    turns = [turn.get("content") for turn in prompt if isinstance(turn, Mapping) and turn.get("role") == "user"]
    parts = [part for turn in turns for part in (turn if isinstance(turn, list) else [turn])]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    return "\n\n".join(text for text in texts if isinstance(text, str)) or None


def text_for_encoder(prompt: Any) -> str | None:
    """`user_text`, for a model that would miss a prompt's images. Raises `RowError` if there are any."""
    refuse_images(prompt)
    return user_text(prompt)


def refuse_images(prompt: Any) -> None:
    if has_images(prompt):
        raise invalid_row("the row has images, which this model is not shown; set the step's text to read only text")


def text_for_minhash(prompt: Any) -> str | None:
    """`user_text`. A prompt with images becomes a digest, so that one question about two images is no duplicate."""
    return hashlib.sha256(whole_prompt(prompt).encode()).hexdigest() if has_images(prompt) else user_text(prompt)


def whole_prompt(prompt: Any) -> str:
    """A text that is equal only for equal prompts. An image stands in it as the digest of its file."""
    if prompt is None:
        raise invalid_row("the prompt is null")
    return prompt if isinstance(prompt, str) else json.dumps(prompt, sort_keys=True, default=str)


def without_wording(template: str) -> str:
    """The template with one word for each run of its own text, which would otherwise make all prompts alike."""
    tokens = enumerate(jinja2.Environment().lex(template))
    return "".join(f" text{number} " if kind == "data" else text for number, (_, kind, text) in tokens)
