"""What all settings sections share: aliases, strict keys and readable refusals."""

import difflib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from draftline.errors import RefusedError


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    aliases: ClassVar[dict[str, str]] = {}

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validate `values`, or raise one `RefusedError` that names every wrong key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise RefusedError("; ".join(_describe(problem) for problem in error.errors())) from None

    @classmethod
    def resolve_aliases(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        resolved: dict[str, Any] = {}
        for given, value in values.items():
            key = cls.aliases.get(given, given)
            if key in resolved and resolved[key] != value:
                raise RefusedError(f"{key} is given twice, once by its alias; keep one")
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
        known = [*cls.model_fields, *cls.aliases]
        for key in values:
            if key not in known:
                nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0.5)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown setting {key!r} ({hint})")
        return values


def _describe(problem: Mapping[str, Any]) -> str:
    # The rejected value is left out, since it may be a secret.
    where = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{where}: {message}" if where else message
