"""Which of a table's columns plays which part."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from draftline.configs import InputConfig
from draftline.errors import RefusedError, shortened

PROMPT_COLUMNS = ("messages", "prompt", "question", "instruction", "text", "conversations")
CONVERSATION_COLUMNS = ("messages", "conversations")
CONTEXT_COLUMNS = ("input", "context")  # as Alpaca and Dolly name it
SYSTEM_COLUMNS = ("system", "system_prompt")
HISTORY_COLUMNS = ("history",)
IMAGE_COLUMNS = ("image", "images")
ID_COLUMNS = ("id", "custom_id")


def fold(name: str) -> str:
    """A column's name with letter case and padding set aside."""
    return name.strip().casefold()


def prompt_candidates(config: InputConfig) -> tuple[str, ...]:
    return (config.prompt_column,) if config.prompt_column else PROMPT_COLUMNS


def id_candidates(config: InputConfig) -> tuple[str, ...]:
    return (config.id_column,) if config.id_column else ID_COLUMNS


def context_candidates(config: InputConfig, prompt_column: str | None) -> tuple[str, ...]:
    """The names that a context column may have.

    A user who names the prompt column gets that column alone, unless they name a context too.
    """
    if config.context_column != "auto":
        return (config.context_column,) if config.context_column and prompt_column else ()
    return CONTEXT_COLUMNS if not config.prompt_column and fold(prompt_column or "") == "instruction" else ()


def system_candidates(config: InputConfig, prompt_column: str | None) -> tuple[str, ...]:
    return _beside_prompt(config.system_column, SYSTEM_COLUMNS, prompt_column)


def history_candidates(config: InputConfig, prompt_column: str | None) -> tuple[str, ...]:
    return _beside_prompt(config.history_column, HISTORY_COLUMNS, prompt_column)


def image_candidates(config: InputConfig) -> tuple[str, ...]:
    named = config.image_column
    return IMAGE_COLUMNS if named == "auto" else (named,) if named else ()


def image_columns(config: InputConfig, columns: Iterable[str]) -> list[str]:
    """Those of `columns` that hold the rows' images."""
    names = tuple(columns)
    return [found for candidate in image_candidates(config) if (found := find_column(names, (candidate,)))]


def _beside_prompt(named: str | None, usual: tuple[str, ...], prompt_column: str | None) -> tuple[str, ...]:
    """The names that a system or history column may have.

    The usual names count only beside a prompt column, since a template says for itself which columns it uses.
    """
    if named != "auto":
        return (named,) if named else ()
    return usual if prompt_column and fold(prompt_column) not in usual else ()


@lru_cache(maxsize=256)
def find_column(columns: tuple[str, ...], candidates: tuple[str, ...]) -> str | None:
    """The column named as the first candidate that has one, in any letter case.

    An exact name wins. Raises `RefusedError` if there is none and several columns match.
    """
    for candidate in candidates:
        if candidate in columns:
            return candidate
        matches = list(dict.fromkeys(column for column in columns if fold(column) == fold(candidate)))
        if len(matches) > 1:
            first, second, name = (repr(shortened(each, 60)) for each in (*matches[:2], candidate))
            raise RefusedError(f"{name} is ambiguous: it matches the columns {first} and {second}; rename one of them")
        if matches:
            return matches[0]
    return None


def cell(values: Mapping[str, Any], name: str | None) -> Any:
    """Returns a row's value in a column, or None if it is missing, null or NaN, which is how pandas writes a gap."""
    column = name if name is None or name in values else find_column(tuple(values), (name,))
    return None if column is None or is_null(values[column]) else values[column]


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def id_text(value: Any) -> str | None:
    """An id as text, or None if it is empty or cannot be one."""
    if is_null(value) or isinstance(value, bool | list | dict):
        return None
    if isinstance(value, float):  # pandas turns a column of integers with gaps into floats
        return str(int(value) if value.is_integer() else value)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return text if text.strip() else None


def missing_column(what: str, columns: list[str], remedy: str) -> RefusedError:
    found = ", ".join(repr(shortened(column, 60)) for column in columns[:50])
    return RefusedError(f"{what}; the columns found are {found or 'none'}; {remedy}")
