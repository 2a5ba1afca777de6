"""`kind: dedup`: drop each row that copies an earlier one."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from draftline.configs.step import Sql, StepConfig
from draftline.errors import RefusedError, invalid_row
from draftline.pipelines.curation.blocks import for_decision, read_verdicts, with_verdicts
from draftline.pipelines.curation.duplicates import VERDICT, find_duplicates
from draftline.pipelines.curation.matchers import Exact, MinHash
from draftline.pipelines.curation.neighbours import find_neighbours
from draftline.pipelines.curation.prompt_text import text_for_minhash, user_text, whole_prompt, without_wording
from draftline.pipelines.curation.words import SCHEME
from draftline.pipelines.functions import Functions
from draftline.pipelines.input.source import Survey, Unit
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.embed import Embed
from draftline.pipelines.steps.expressions.arrow_types import is_list
from draftline.pipelines.steps.part import Part, WholeSet
from draftline.pipelines.steps.values import Text, Value, check_prompts
from draftline.pipelines.steps.verdicts import dropping, failing

_UNUSED_KEYS = {
    "minhash": {"vector"},
    "exact": {"vector", "threshold", "ngram", "numbers_must_match"},
    "embedding": {"ngram"},
}


class DedupConfig(StepConfig):
    text: Sql | None = None
    method: Literal["minhash", "exact", "embedding"] = "minhash"
    threshold: float = Field(0.8, ge=0.05, le=1)
    ngram: int = Field(5, ge=1, le=64)
    numbers_must_match: bool = True
    vector: Sql | None = None

    @model_validator(mode="after")
    def _keys_suit_the_method(self) -> Self:
        if unused := _UNUSED_KEYS[self.method] & self.model_dump(exclude_defaults=True).keys():
            raise ValueError(f"{min(unused)} has no effect with method: {self.method}; remove it, or change the method")
        return self


class Dedup(Step[DedupConfig]):
    Config = DedupConfig
    whole_set = True
    drop_reason = "duplicate"
    verdict_columns = VERDICT.names

    @classmethod
    def unused_keys(cls, stored: Mapping[str, Any]) -> Collection[str]:
        return _UNUSED_KEYS[stored["method"]]

    def fingerprint(self) -> dict[str, Any]:
        return {"word_scheme": SCHEME}

    def check_input(self, survey: Survey) -> Sequence[str]:
        return () if self.config.method == "embedding" else check_prompts(self, self.config.text, survey)

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        self._text: Text | None = None
        config, prompts = self.config, self.settings.input
        if config.method == "embedding":
            self._bind_vector(scope, functions)
        elif config.method == "exact":
            self._text = Text(self, config.text, scope, functions, whole_prompt)
        else:
            if prompts.template is not None:
                prompts = prompts.model_copy(update={"template": without_wording(prompts.template)})
            self._text = Text(self, config.text, scope, functions, text_for_minhash, prompts)
        return list(VERDICT)

    def prepare(self, whole: WholeSet) -> None:
        config, read = self.config, partial(self._values, whole)
        if config.method == "embedding":
            find_neighbours(whole, read, config.threshold)
        elif config.method == "exact":
            find_duplicates(whole, read, Exact())
        else:
            find_duplicates(whole, read, MinHash(config.threshold, config.ngram, config.numbers_must_match))

    def transform(self, part: Part) -> pa.Table:
        rows = with_verdicts(self.parent.read(part), read_verdicts(part.scratch, part.unit), VERDICT.names)
        return dropping(rows, rows["duplicate_of"].is_valid(), self.drop_reason)

    def _bind_vector(self, scope: pa.Schema, functions: Functions) -> None:
        """Unset, `vector` comes from the last `embed` step, and the numbers to match come from that step's text."""
        config = self.config
        embed = next((step for step in reversed(self.ancestors) if isinstance(step, Embed)), None)
        if not (sql := config.vector or (embed and f'input."{embed.name}".embedding')):
            raise RefusedError("method: embedding needs a step of kind: embed before it, or a vector", "vector")
        self._vector = Value("vector", sql, scope, functions, _is_vector, "a list of numbers")
        if config.numbers_must_match and config.text:
            self._text = Text(self, config.text, scope, functions, user_text)
        elif config.numbers_must_match and embed and embed.maker is self.maker:
            self._text = Text(self, embed.config.text, scope, functions, user_text)

    def _values(self, whole: WholeSet, unit: Unit) -> pa.Table:
        rows = self.parent.read(part := whole.part(unit))
        rows, texts = self._text.of(self, rows, part) if self._text else (rows, pa.repeat("", len(rows)))
        if self.config.method != "embedding":
            return for_decision(rows, text=texts)
        rows, vectors = self._vector.of(self, rows)
        vectors = vectors.cast(pa.list_(pa.float32()), safe=False)
        error = invalid_row("it is null, empty or all zeros, or holds a value that is not a finite number")
        return for_decision(failing(rows, ~_has_direction(vectors), error, "vector"), text=texts, vector=vectors)


def _is_vector(kind: Any) -> bool:
    return is_list(kind) and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))


def _has_direction(vectors: pa.ChunkedArray) -> Any:
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    sizes = np.abs(pc.list_flatten(vectors).to_numpy())  # a null becomes NaN
    sums = np.bincount(np.repeat(np.arange(len(lengths)), lengths), sizes, len(lengths))
    return np.isfinite(sums) & (sums > 0)
