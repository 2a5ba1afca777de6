"""`kind: decontaminate`: drop each row that contains much of a test item."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, field_validator

from draftline.actors.model import Loader
from draftline.configs.step import Sql, StepConfig
from draftline.pipelines.curation.benchmarks import Benchmark, read_benchmarks
from draftline.pipelines.curation.overlap import ItemIndex
from draftline.pipelines.curation.prompt_text import user_text
from draftline.pipelines.curation.words import SCHEME
from draftline.pipelines.functions import Functions
from draftline.pipelines.input.source import Survey
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.part import Part
from draftline.pipelines.steps.values import Text, check_prompts
from draftline.pipelines.steps.verdicts import dropping

_COLUMNS = pa.schema({"contaminated_by": pa.string(), "contaminated_text": pa.string(), "overlap": pa.float64()})
_CHARACTERS_SHOWN = 2000


class DecontaminateConfig(StepConfig):
    overrides = ("against",)  # the files are known by their items, in the fingerprint, so they may move

    text: Sql | None = None
    against: list[str] = Field(min_length=1)
    column: str | None = None
    ngram: int = Field(8, ge=1, le=64)
    min_overlap: float = Field(0.5, ge=0, le=1)

    @field_validator("against", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        paths = value if isinstance(value, list | tuple) else [value]
        return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]


class Decontaminate(Step[DecontaminateConfig]):
    """A row's verdict depends on no other row. The driver reads the test items, and they travel with the step."""

    Config = DecontaminateConfig
    drop_reason = "contaminated"
    verdict_columns = _COLUMNS.names

    @cached_property
    def _benchmarks(self) -> list[Benchmark]:
        return read_benchmarks(self.config.against, self.config.column)

    def check(self, loader: Loader) -> None:
        super().check(loader)
        self.fingerprint()  # reads the files

    def fingerprint(self) -> dict[str, Any]:
        against = [{"name": each.name, "items": len(each.items), "digest": each.digest} for each in self._benchmarks]
        return {"word_scheme": SCHEME, "against": against}

    def check_input(self, survey: Survey) -> Sequence[str]:
        return check_prompts(self, self.config.text, survey)

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        self._text = Text(self, self.config.text, scope, functions, user_text)
        return list(_COLUMNS)

    def load(self, device: str) -> None:
        self._items = pa.concat_tables(each.items for each in self._benchmarks).combine_chunks()
        self._index = ItemIndex.build(self._items["text"].to_pylist(), self.config.ngram)

    def transform(self, part: Part) -> pa.Table:
        rows, texts = self._text.of(self, self.parent.read(part), part)
        failed = rows["error_code"].is_valid().to_numpy()
        items, overlaps = self._index.closest(texts.fill_null("").to_pylist())
        is_clean = failed | (items < 0) | (overlaps < self.config.min_overlap)
        found = self._items.take(pa.array(items, mask=is_clean))
        shown = pc.utf8_slice_codeunits(found["text"], 0, _CHARACTERS_SHOWN)
        for field, column in zip(_COLUMNS, (found["name"], shown, pa.array(overlaps, mask=failed)), strict=True):
            rows = rows.append_column(field, column)
        return dropping(rows, ~is_clean, self.drop_reason)
