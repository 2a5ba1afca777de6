"""`kind: explode`: one candidate for each element of a list."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from draftline.configs.limits import LIMITS
from draftline.configs.step import Sql, StepConfig
from draftline.errors import invalid_row
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.expressions.arrow_types import is_list
from draftline.pipelines.steps.part import Part
from draftline.pipelines.steps.values import Value
from draftline.pipelines.steps.verdicts import dropping, with_failures
from draftline.pipelines.store.rows import filled, row_schema

_USUAL_ITEMS = 8


class ExplodeConfig(StepConfig):
    items: Sql
    max_items: int = Field(256, ge=1, le=LIMITS["n"].value)


class Explode(Step[ExplodeConfig]):
    Config = ExplodeConfig
    branches = True
    drop_reason = "no_items"

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        wanted = """a list, such as from_json(content, '["VARCHAR"]') or string_split(content, chr(10))"""
        self._items = Value("items", self.config.items, scope, functions, is_list, wanted)
        return [pa.field("item", self._items.type.value_type)]

    def fan_out(self) -> tuple[int, int]:
        usual = min(_USUAL_ITEMS, self.config.max_items)
        return usual, usual

    def transform(self, part: Part) -> pa.Table:
        rows, values = self._items.of(self, self.parent.read(part))
        lists, most = values.combine_chunks(), self.config.max_items
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        too_long = {
            row: invalid_row(f"the list has {lengths[row]:,} elements, more than max_items ({most:,})")
            for row in np.flatnonzero(lengths > most).tolist()
        }
        rows = with_failures(rows, too_long, "items")
        # A row that has no element to give still gives one dropped row, so that it is accounted for.
        has_items = (lengths > 0) & (lengths <= most)
        counts = np.where(has_items, lengths, 1)
        owners = np.repeat(np.arange(len(rows)), counts)
        is_item = has_items[owners]
        items = lists.filter(has_items).flatten().take(pa.array(np.cumsum(is_item) - 1, mask=~is_item))
        columns = {name: rows[name].take(owners) for name in ("input", "root_id", "error_code", "error_message")}
        columns["id"] = self.parent.child_ids(rows).take(owners)
        columns["index"] = pa.array(np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners], pa.int32())
        columns["finish_reason"] = pc.if_else(columns["error_code"].is_valid(), "error", None)
        if items.type == pa.string():  # so that later steps, such as dedup, take it as the row's text
            columns["text"] = columns["content"] = items
        table = filled(columns, row_schema(self.inputs)).append_column("item", items)
        return dropping(table, ~is_item, self.drop_reason)
