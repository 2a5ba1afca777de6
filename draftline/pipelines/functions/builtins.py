"""The functions that every job has. Their docstrings also describe them to a model that is offered them as tools."""

from collections.abc import Callable
from typing import Any

from draftline.pipelines.functions.sandbox import Limits, ProgramResult, check_sandbox, run_program


def math_equal(reply: str, gold: str) -> bool:
    """Whether the final answer of a reply equals the gold answer."""
    from draftline.pipelines.functions.maths import answers_match  # it imports SymPy, which takes a second

    return answers_match(reply, gold)


def split_text(text: str, max_characters: int) -> list[str]:
    """Cuts a text into chunks at paragraphs, then sentences, then words. Joined, the chunks are the text."""
    from semantic_text_splitter import TextSplitter

    if max_characters < 1:
        raise ValueError("max_characters must be at least 1")
    return TextSplitter(max_characters, trim=False).chunks(text)


def run_python(code: str) -> ProgramResult:
    """Runs a Python program and gives what it printed. `ok` is true if it ran to its end without an error."""
    return run_program(code, Limits())


BUILT_IN: dict[str, Callable[..., Any]] = {"math_equal": math_equal, "split_text": split_text, "run_python": run_python}
PREPARE: dict[str, Callable[[], object]] = {
    "math_equal": lambda: math_equal("1", "1"),
    "split_text": lambda: split_text("", 1),
    "run_python": check_sandbox,
}
"""What a child does once before its first call of a function, such as importing a library."""
