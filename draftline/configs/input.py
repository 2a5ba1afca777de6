"""Where a job's rows come from, and how each becomes a prompt."""

import datetime
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from draftline.configs.fields import Paths, PathText, as_stored
from draftline.configs.section import Section
from draftline.configs.seeds import SeedsConfig


class InputConfig(Section):
    removed: ClassVar[dict[str, str]] = {
        "truncation": "remove it. on_too_long: truncate drops a conversation's oldest content, and keeps its markup"
    }

    paths: Paths = Field(default_factory=list)
    seeds: SeedsConfig | None = None
    format: Literal["auto", "parquet", "arrow", "jsonl", "json", "csv", "tsv", "xlsx", "openai-batch"] = "auto"
    encoding: str = "auto"
    delimiter: str = "auto"
    quotes: bool | Literal["auto"] = "auto"
    """Whether quotes enclose a table's cells. `auto` says yes, but refuses a cell that would swallow whole rows."""
    sheet: str | None = None
    prompt_column: str | None = None
    context_column: str | None = "auto"
    """Joined to the prompt after a blank line. `auto` is `input` or `context`, beside an `instruction` column."""
    system_column: str | None = "auto"
    """A row's own system message. `auto` is `system` or `system_prompt`, beside a prompt column."""
    history_column: str | None = "auto"
    """The turns that come before a row's prompt. `auto` is `history`, beside a prompt column."""
    image_column: str | None = "auto"
    """`auto` is `image` or `images`. Null ignores them."""
    image_root: PathText | None = None
    """The folder that every image's path must lie in. Unset, it is the inputs' common folder."""
    fetch_images: bool = False
    """Whether a job may download the images that its rows give as URLs."""
    id_column: str | None = None
    template: str | None = None
    system: str | None = None
    chat: bool | Literal["auto"] = "auto"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    chat_template_kwargs_column: str | None = "chat_template_kwargs"
    date: datetime.date | None = None
    """The date that chat templates print. Unset, it is the UTC day on which the job began."""
    tools: list[dict[str, Any]] | None = None
    tools_column: str | None = "tools"
    final_assistant: Literal["reply", "drop", "continue"] | None = None
    special_tokens: Literal["text", "parse"] = "text"
    continuation_column: str = "continuation"
    on_too_long: Literal["error", "truncate"] = "error"

    @field_validator("encoding", mode="before")
    @classmethod
    def _known_encoding(cls, value: Any) -> Any:
        name = "auto" if value is None else str(value)  # YAML reads the code page 1250 as a number
        try:
            return name if name == "auto" or "a".encode(name) else value
        except (LookupError, ValueError):
            raise ValueError("unknown encoding; give one such as utf-8, cp1250 or shift_jis") from None

    @field_validator("delimiter", mode="before")
    @classmethod
    def _one_character(cls, value: Any) -> Any:
        value = "auto" if value is None else "\t" if value in ("tab", "\\t") else value
        if value != "auto" and not (isinstance(value, str) and len(value) == 1 and value not in '"\r\n'):
            raise ValueError("give one character other than a quote or a line break, or `tab`")
        return value

    @field_validator("sheet", mode="before")
    @classmethod
    def _sheet_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int) else value

    @field_validator("chat_template_kwargs", "tools")
    @classmethod
    def _as_stored(cls, value: Any) -> Any:
        return as_stored(value)

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _null_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_validator(mode="after")
    def _one_prompt_source(self) -> Self:
        if self.template is not None and self.prompt_column is not None:
            raise ValueError("give only one of prompt_column and template")
        return self
