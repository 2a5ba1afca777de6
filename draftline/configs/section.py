"""What all settings sections share: aliases, strict keys and readable refusals."""

import difflib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from draftline.errors import RefusedError, shortened

_PROBLEMS_SHOWN = 3
_LONGEST_KEY_SHOWN = 60


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), serialize_by_alias=True
    )

    aliases: ClassVar[dict[str, str]] = {}
    removed: ClassVar[dict[str, str]] = {}
    """Keys that an earlier release had, each with what to do instead."""

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validate `values`, or raise one `RefusedError` that names the first wrong keys."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)
            described = [shortened(_describe(problem)) for problem in problems[:_PROBLEMS_SHOWN]]
            if len(problems) > _PROBLEMS_SHOWN:
                described.append(f"and {len(problems) - _PROBLEMS_SHOWN:,} more")
            raise RefusedError("; ".join(described), _field_of(problems[0], cls)) from None

    @classmethod
    def resolve_aliases(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        resolved: dict[str, Any] = {}
        for given, value in values.items():
            key = cls.aliases.get(given, given)
            if key in resolved and resolved[key] != value:
                raise RefusedError(f"{key} is given twice, once by its alias; keep one", key)
            resolved[key] = value
        return resolved

    @classmethod
    def _rewrite(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A section's chance to expand shorthand before its keys are checked."""
        return values

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if values is None:  # a YAML heading with nothing under it
            values = {}
        if not isinstance(values, Mapping):
            return values
        values = cls._rewrite(cls.resolve_aliases(values))
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        known = [*keys, *cls.aliases]
        for key in values:
            if key in cls.removed:
                raise RefusedError(f"the setting {key} no longer exists; {cls.removed[key]}", key)
            if key not in known:
                shown = shortened(key, _LONGEST_KEY_SHOWN)
                nearest = difflib.get_close_matches(shown, known, n=1, cutoff=0.5)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(keys)}"
                raise RefusedError(f"unknown setting {shown!r} ({hint})", shown)
        return values


def _field_of(problem: Mapping[str, Any], section: Any) -> str | None:
    """The dotted setting at fault. Pydantic's place goes on into the value, and stops short of a validator's key."""
    names = []
    for part in problem["loc"]:
        if not (field := getattr(section, "model_fields", {}).get(part)):
            break
        names.append(part)
        section = field.annotation
    own = getattr(problem.get("ctx", {}).get("error"), "field", None)
    return ".".join([*names, own] if own and own not in names[-1:] else names) or None


def _describe(problem: Mapping[str, Any]) -> str:
    # The rejected value is left out, since it may be a secret.
    where = ".".join(shortened(part, _LONGEST_KEY_SHOWN) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{where}: {message}" if where else message
