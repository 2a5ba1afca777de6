"""Input rows made from lists of values, in place of files."""

from typing import Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from draftline.configs.fields import Paths, as_stored
from draftline.configs.section import Section


class SeedColumn(Section):
    """The values of one column: listed here, or taken from a column of some files."""

    values: list[Any] | None = Field(None, min_length=1)
    weights: list[NonNegativeFloat] | None = None
    """How often each of `values` is drawn, relative to the others."""
    paths: Paths = Field(default_factory=list)
    column: str | None = None
    """Of the files. Unset, it is found as a prompt column is."""

    @field_validator("values")
    @classmethod
    def _as_stored(cls, value: Any) -> Any:
        return as_stored(value)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.values is None) == (not self.paths):
            raise ValueError("give either values or paths")
        if self.column and not self.paths:
            raise ValueError("column names a column of the files in paths; give paths, or remove it")
        if self.weights is not None and len(self.weights) != len(self.values or ()):
            raise ValueError("give values, and one weight for each of them")
        if self.weights is not None and not 0 < sum(self.weights) < float("inf"):
            raise ValueError("the weights must add up to a finite number above 0")
        return self


class SeedsConfig(Section):
    rows: PositiveInt | None = None
    """How many rows to draw. Unset, there is a row for every combination of values."""
    seed: int | None = None
    """Of the draws. Unset, it is `decoding.seed`."""
    columns: dict[str, SeedColumn] = Field(min_length=1)

    @field_validator("columns", mode="before")
    @classmethod
    def _lists_are_values(cls, columns: Any) -> Any:
        if not isinstance(columns, dict):
            return columns
        for name, given in columns.items():
            if not isinstance(given, list | tuple | dict | SeedColumn):
                raise ValueError(f"write the values of {name} as a list, such as [tides, moss], or give its paths")
        return {name: {"values": each} if isinstance(each, list | tuple) else each for name, each in columns.items()}

    @model_validator(mode="after")
    def _weights_need_rows(self) -> Self:
        if self.rows is None and any(column.weights for column in self.columns.values()):
            raise ValueError("weights need rows, the number of rows to draw; without it, each combination comes once")
        return self
