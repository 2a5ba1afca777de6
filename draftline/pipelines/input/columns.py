"""Which column plays which part, and templates over a row's columns."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftline.configs import InputConfig
from draftline.errors import RefusedError, RowError
from draftline.pipelines.input.text import fold

PROMPT_COLUMNS = ("messages", "prompt", "question", "instruction", "text")
ID_COLUMNS = ("id", "custom_id")
_WHOLE_ROW = "row"


def prompt_candidates(config: InputConfig) -> tuple[str, ...]:
    return (config.prompt_column,) if config.prompt_column else PROMPT_COLUMNS


def id_candidates(config: InputConfig) -> tuple[str, ...]:
    return (config.id_column,) if config.id_column else ID_COLUMNS


@lru_cache(maxsize=256)
def find_column(columns: tuple[str, ...], candidates: tuple[str, ...]) -> str | None:
    """The column named as the first candidate that has one, in any letter case."""
    for candidate in candidates:
        if candidate in columns:
            return candidate
        for column in columns:
            if fold(column) == fold(candidate):
                return column
    return None


def cell(values: Mapping[str, Any], name: str) -> Any:
    column = name if name in values else find_column(tuple(values), (name,))
    return None if column is None else values[column]


def id_text(value: Any) -> str | None:
    """An id as text, or None if it is empty or cannot be one."""
    if isinstance(value, float):  # pandas turns a column of integers with gaps into floats
        return None if value != value else str(int(value) if value.is_integer() else value)
    if value is None or isinstance(value, bool | list | dict):
        return None
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return text if text.strip() else None


def missing_column(what: str, columns: list[str], remedy: str) -> RefusedError:
    return RefusedError(f"{what}; the columns found are {', '.join(map(repr, columns[:50])) or 'none'}; {remedy}")


def check_prompt_source(config: InputConfig, columns: list[str]) -> None:
    """Refuse settings under which no row with these columns could have a prompt, or the continuation that they name."""
    named = config.continuation_column
    if named != InputConfig().continuation_column and not find_column(tuple(columns), (named,)):
        raise missing_column(f"no column is named {named!r}", columns, "correct input.continuation_column")
    if config.template is not None:
        for variable in Template(config.template).variables:
            if not find_column(tuple(columns), (variable,)):
                raise missing_column(f"input.template uses {variable!r}, which is no column", columns, "correct it")
    elif not find_column(tuple(columns), prompt_candidates(config)):
        names = " or ".join(map(repr, prompt_candidates(config)))
        raise missing_column(f"no column is named {names}", columns, "set input.prompt_column or input.template")


class _Missing(jinja2.StrictUndefined):
    """Fails when printed, so that no prompt says "None", but may be tested with `if`."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class Template:
    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(undefined=_Missing, keep_trailing_newline=True)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise RefusedError(f"input.template is not valid Jinja at line {error.lineno}: {error.message}") from None
        self._names = sorted(meta.find_undeclared_variables(environment.parse(source)))
        if not self._names:
            raise RefusedError("input.template uses no column; write a column's name in double braces: {{ question }}")
        self.variables = [name for name in self._names if name != _WHOLE_ROW]

    def render(self, values: Mapping[str, Any]) -> str:
        context = {_WHOLE_ROW: {name: value for name, value in values.items() if value is not None}}
        context |= {name: value for name in self._names if (value := cell(values, name)) is not None}
        try:
            return self._template.render(context)
        except Exception as error:  # an expression may raise anything
            raise RowError("invalid_row", f"input.template failed: {error}") from None
