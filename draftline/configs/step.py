"""One step of a recipe."""

import re
from typing import Any, ClassVar, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from draftline.configs.limits import LIMITS
from draftline.configs.model import ModelConfig
from draftline.configs.section import Section

INPUT = "input"
"""The `from` of a step whose rows are the job's own input."""
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_RESERVED_NAMES = (INPUT, "row")


class UntilConfig(Section):
    kept: PositiveInt
    max_n: int = Field(ge=1, le=LIMITS["n"].value)

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.kept > self.max_n:
            raise ValueError(f"kept ({self.kept}) cannot exceed max_n ({self.max_n})")
        return self


class StepRules(Section):
    """What a step adds to an ordinary job. Its manifest stores these."""

    aliases: ClassVar[dict[str, str]] = {"from": "parent"}

    name: str
    parent: str | None = None
    template: str | None = None
    system: str | None = None
    history: str | None = None
    continuations: list[str] | None = Field(None, min_length=1)
    columns: dict[str, str] = Field(default_factory=dict)
    keep: str | None = None
    until: UntilConfig | None = None

    @field_validator("name")
    @classmethod
    def _plain_name(cls, name: str) -> str:
        if name.lower() in _RESERVED_NAMES:
            raise ValueError(f"{name!r} has a meaning of its own; choose another name")
        return _identifier(name)

    @field_validator("keep", mode="before")
    @classmethod
    def _keep_as_text(cls, value: Any) -> Any:
        return _as_text(value)

    @field_validator("continuations", mode="before")
    @classmethod
    def _continuations_as_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [str(each) if type(each) is int else each for each in value]
        return [value] if isinstance(value, str) else value

    @field_validator("columns", mode="before")
    @classmethod
    def _named_expressions(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {} if value is None else value
        return {_identifier(str(name)): _as_text(expression) for name, expression in value.items()}


class StepConfig(StepRules):
    """The sections stay raw here, since each holds only the keys that override the top-level one."""

    model: ModelConfig | None = None
    decoding: dict[str, Any] | None = None
    speculation: dict[str, Any] | None = None
    engine: dict[str, Any] | None = None
    cluster: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def rules(self, parent: str) -> StepRules:
        return StepRules(**{name: getattr(self, name) for name in StepRules.model_fields} | {"parent": parent})

    @field_validator("model", mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


def _identifier(name: str) -> str:
    if not _IDENTIFIER.fullmatch(name):
        raise ValueError(f"{name[:80]!r} is not a plain name; use letters, digits and _, starting with a letter")
    return name


def _as_text(expression: Any) -> Any:
    """YAML reads `keep: true` and `weight: 2` as values, and both are SQL too."""
    return str(expression) if isinstance(expression, bool | int | float) else expression
