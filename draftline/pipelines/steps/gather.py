"""`kind: gather`: one row for each row of an earlier step, with aggregates over its descendants."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftline.configs.step import INPUT, StepConfig
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.base import Step, step_named
from draftline.pipelines.steps.expressions import Aggregates
from draftline.pipelines.steps.expressions.arrow_types import empty_table
from draftline.pipelines.steps.part import Part
from draftline.pipelines.steps.verdicts import dropping, with_earlier_steps, with_failures
from draftline.pipelines.store.rows import row_schema

if TYPE_CHECKING:
    from draftline.pipelines.config import JobConfig


class GatherConfig(StepConfig):
    by: str


class Gather(Step[GatherConfig]):
    """Its rows are those of `by`, with their ids and replies, so the steps after `by` are no longer on its path."""

    Config = GatherConfig

    def __init__(self, config: GatherConfig, job: "JobConfig", earlier: Mapping[str, Step[Any]]) -> None:
        super().__init__(config, job, earlier)
        self._line = [*self.parent.ancestors, self.parent]
        self.parent = step_named(config.by, {step.name: step for step in self._line}, "by")

    @property
    def row_columns(self) -> Mapping[str, str]:
        return {}

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        columns = self.config.columns
        scope = self._scope_of_descendants(empty_table(row_schema(self.sources[0].inputs_handed_on))).schema
        labels = {name: f"columns.{name}" for name in columns}
        self._sql = Aggregates(columns, scope, labels, functions) if columns else None
        return list(self._sql.schema) if self._sql else []

    def transform(self, part: Part) -> pa.Table:
        rows, descendants = (_sound(step.read(part)) for step in (self.parent, self.sources[0]))
        if self.parent.name == INPUT:
            keys = descendants["root_id"]
        else:
            ancestors = pc.struct_field(descendants["input"], self.parent.name)
            keys = self.parent.child_ids(pa.table({key: pc.struct_field(ancestors, key) for key in ("id", "index")}))
        groups = pc.index_in(keys, self.parent.child_ids(rows).combine_chunks()).to_numpy()
        if self._sql:
            values, failures = self._sql.evaluate(self._scope_of_descendants(descendants), groups, len(rows))
            rows = with_failures(rows, failures, "columns")
            for field, column in zip(values.schema, values.columns, strict=True):
                rows = rows.append_column(field, column)
        if self.config.keep is not None:
            return rows
        is_empty = np.bincount(groups, minlength=len(rows)) == 0
        return dropping(rows, is_empty, "no_descendants")

    def _scope_of_descendants(self, rows: pa.Table) -> pa.Table:
        return with_earlier_steps(rows, [step.name for step in self._line[1:]])


def _sound(rows: pa.Table) -> pa.Table:
    """Without the input's error rows, which the first step has accounted for."""
    return rows.filter(pc.is_null(rows["error_code"]))
