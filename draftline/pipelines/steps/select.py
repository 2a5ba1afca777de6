"""`kind: select`: rank all rows, and keep the best."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from draftline.configs.step import Sql, StepConfig
from draftline.pipelines.curation.blocks import MAX_ROWS, for_decision, read_verdicts, with_verdicts
from draftline.pipelines.curation.ranking import rank_rows
from draftline.pipelines.functions import Functions
from draftline.pipelines.input.source import Unit
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.part import Part, WholeSet
from draftline.pipelines.steps.values import Value
from draftline.pipelines.steps.verdicts import dropping


class SelectConfig(StepConfig):
    by: Sql
    top: int | None = Field(None, ge=1, le=MAX_ROWS)
    fraction: float | None = Field(None, gt=0, le=1)
    per: Sql | None = None

    @model_validator(mode="after")
    def _one_quota(self) -> Self:
        if (self.top is None) == (self.fraction is None):
            raise ValueError("give either top, a number of rows, or fraction, a share such as 0.5")
        return self


class Select(Step[SelectConfig]):
    Config = SelectConfig
    whole_set = True
    drop_reason = "not_selected"
    verdict_columns = ("rank",)

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        # Text is refused because '9' would rank above '10'.
        wanted = "a number, a time or true or false (text can be cast, as in TRY_CAST(grade AS DOUBLE))"
        self._by = Value("by", self.config.by, scope, functions, _has_order, wanted)
        self._per = Value("per", self.config.per or "true", scope, functions, _is_anything, "")
        return [pa.field("rank", pa.int64())]

    def prepare(self, whole: WholeSet) -> None:
        rank_rows(whole, partial(self._values, whole), self.config.top, self.config.fraction)

    def transform(self, part: Part) -> pa.Table:
        verdicts = read_verdicts(part.scratch, part.unit)
        rows = with_verdicts(self.parent.read(part), verdicts, ["rank"])
        return dropping(rows, pc.invert(verdicts["selected"].fill_null(False)), self.drop_reason)

    def _values(self, whole: WholeSet, unit: Unit) -> pa.Table:
        rows, by = self._by.of(self, self.parent.read(whole.part(unit)))
        rows, per = self._per.of(self, rows)
        return for_decision(rows, by=by, per=per)


def _has_order(kind: pa.DataType) -> bool:
    types = pa.types
    return any(test(kind) for test in (types.is_integer, types.is_floating, types.is_boolean, types.is_temporal))


def _is_anything(_: pa.DataType) -> bool:
    return True
