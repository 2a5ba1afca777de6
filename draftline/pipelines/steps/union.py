"""`kind: union`: the candidates of several steps, side by side under one id."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from draftline.configs.step import INPUT, StepConfig
from draftline.errors import RefusedError
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.base import Step
from draftline.pipelines.steps.part import Part
from draftline.pipelines.store.rows import filled, input_type, row_schema

if TYPE_CHECKING:
    from draftline.pipelines.config import JobConfig


class UnionConfig(StepConfig):
    source: list[str] = Field(alias="from", min_length=2)  # type: ignore[assignment]


class Union(Step[UnionConfig]):
    """Its path ends where its members part ways. The columns that they added after that become its own."""

    Config = UnionConfig

    def __init__(self, config: UnionConfig, job: "JobConfig", earlier: Mapping[str, Step[Any]]) -> None:
        super().__init__(config, job, earlier)
        if len(set(config.source)) < len(config.source):
            raise RefusedError("from names a step twice", "from")
        origins = {None if member.maker.name == INPUT else member.maker.parent.maker for member in self.sources}
        if len(origins) > 1 or None in origins:
            message = "from must name steps whose candidates were made from the same rows; give those steps one `from`"
            raise RefusedError(message, "from")
        shared = [step for step in self.sources[0].ancestors if all(step in each.ancestors for each in self.sources)]
        self.parent = next(step for step in reversed(shared) if step.maker in origins)

    def source_names(self, earlier: Mapping[str, Step[Any]]) -> Sequence[str]:
        return self.config.source

    @property
    def maker(self) -> Step[Any]:
        return self

    @property
    def depth(self) -> int:
        return self.sources[0].depth

    def fan_out(self) -> tuple[int, int]:
        kept = sum(member.maker.fan_out()[1] for member in self.sources)
        return kept, kept

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        fields = {"step": pa.field("step", pa.string())}
        for member in self.sources:
            for name, step in self._columns_of(member).items():
                field = step.own_columns.field(name)
                if fields.setdefault(name.lower(), field) != field:
                    other = fields[name.lower()]
                    clash = f"{name} of step {step.name} is {field.type}, and {other.name} of another is {other.type}"
                    raise RefusedError(f"the column {clash}; rename one, or cast it")
        self._schema = pa.schema([*row_schema(self.inputs), *fields.values()])
        return list(fields.values())

    def transform(self, part: Part) -> pa.Table:
        table = pa.concat_tables(self._rows_of(member, part) for member in self.sources)
        ids = self.parent.child_ids(self.parent.read(part, replies=False)).combine_chunks()
        owners = pc.index_in(table["id"], ids).to_numpy()
        order = owners.argsort(kind="stable")
        indices = np.arange(len(order)) - np.searchsorted(owners[order], owners[order])
        return table.take(order).set_column(
            self._schema.get_field_index("index"), "index", pa.array(indices, pa.int32())
        )

    def _columns_of(self, member: Step[Any]) -> dict[str, Step[Any]]:
        """The columns that the member's rows gained after this step's path, each with the last step that gave it."""
        steps = [*member.ancestors, member][len(self.ancestors) :]
        return {name: step for step in steps for name in step.own_columns.names}

    def _rows_of(self, member: Step[Any], part: Part) -> pa.Table:
        rows = member.read(part)
        columns = {name: rows[name] for name in rows.column_names}
        for name, step in self._columns_of(member).items():
            columns[name] = pc.struct_field(rows["input"], [step.name, name])
        columns["input"] = rows["input"].cast(input_type(self.inputs))  # leaves out the structs of the later steps
        columns["step"] = pa.repeat(member.name, len(rows))
        return filled(columns, self._schema)
