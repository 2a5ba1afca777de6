"""Input rows made from lists of values, in place of files."""

from typing import Any

from pydantic import Field, PositiveInt

from draftline.configs.section import Section


class SeedsConfig(Section):
    rows: PositiveInt | None = None
    columns: dict[str, Any] = Field(min_length=1)
