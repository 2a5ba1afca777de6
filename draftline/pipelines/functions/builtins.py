"""The functions that every job has. Their docstrings also describe them to a model that is offered them as tools."""

import logging
from collections.abc import Callable
from typing import Any


def math_equal(reply: str, gold: str) -> bool:
    """Whether the final answer of a reply equals the gold answer."""
    from math_verify import parse, verify

    # math-verify's own time limits are off, because they turn a slow comparison into false.
    expected = parse(f"\\boxed{{{gold.strip()}}}", parsing_timeout=None)
    return bool(verify(expected, parse(reply, parsing_timeout=None), timeout_seconds=None))


def split_text(text: str, max_characters: int) -> list[str]:
    """Cuts a text into chunks at paragraphs, then sentences, then words. Joined, the chunks are the text."""
    from semantic_text_splitter import TextSplitter

    if max_characters < 1:
        raise ValueError("max_characters must be at least 1")
    return TextSplitter(max_characters, trim=False).chunks(text)


def _prepare_math() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its time limits are off
    math_equal("1", "1")


BUILT_IN: dict[str, Callable[..., Any]] = {"math_equal": math_equal, "split_text": split_text}
PREPARE: dict[str, Callable[[], object]] = {"math_equal": _prepare_math, "split_text": lambda: split_text("", 1)}
"""What a child does once before its first call of a function, such as importing a library."""
