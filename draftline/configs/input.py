"""Where a job's rows come from, and how each becomes a prompt."""

import os
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from draftline.configs.section import Section


class InputConfig(Section):
    paths: list[str] = Field(default_factory=list)
    format: Literal["auto", "parquet", "jsonl", "json", "csv", "tsv", "openai-batch"] = "auto"
    prompt_column: str | None = None
    id_column: str | None = None
    template: str | None = None
    system: str | None = None
    chat: bool | Literal["auto"] = "auto"
    continuation_column: str = "continuation"
    on_too_long: Literal["error", "truncate"] = "error"

    @field_validator("paths", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]

    @model_validator(mode="after")
    def _one_prompt_source(self) -> Self:
        if self.template is not None and self.prompt_column is not None:
            raise ValueError("give only one of prompt_column and template")
        return self
