"""The settings that every kind of step has."""

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator

from draftline.configs.section import Section
from draftline.errors import RefusedError

INPUT = "input"
"""The `from` of a step whose rows are the job's own input."""
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")


def _as_text(expression: Any) -> Any:
    """Turns a number or a boolean into text.

    YAML reads `keep: true` and `weight: 2` as values, and both are SQL too.
    """
    return str(expression) if isinstance(expression, bool | int | float) else expression


Sql = Annotated[str, BeforeValidator(_as_text)]


class StepConfig(Section):
    overrides: ClassVar[tuple[str, ...]] = ()
    """The keys that override a top-level section. The manifest stores the resolved sections in their place."""

    name: str
    kind: str = "generate"
    source: str | None = Field(None, alias="from")
    columns: dict[str, Sql] = Field(default_factory=dict)
    keep: Sql | None = None

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        return _identifier(name)

    @field_validator("columns", mode="before")
    @classmethod
    def _plain_column_names(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {} if value is None else value
        return {_identifier(str(name)): expression for name, expression in value.items()}

    @field_validator("source", mode="before")
    @classmethod
    def _one_source(cls, value: Any) -> Any:
        if isinstance(value, list) and cls.model_fields["source"].annotation == str | None:
            raise ValueError("give one step's name; to read several, put a step of kind: union before this one")
        return value


@contextlib.contextmanager
def naming_step(name: str) -> Iterator[None]:
    """Says which step a refusal is about. A plain job's one step has no name."""
    try:
        yield
    except RefusedError as refusal:
        raise RefusedError(f"step {name}: {refusal}" if name else str(refusal), refusal.field) from None


def _identifier(name: str) -> str:
    if not _IDENTIFIER.fullmatch(name):
        raise ValueError(f"{name[:80]!r} is not a plain name; use letters, digits and _, starting with a letter")
    return name
