"""A step's rows: the input's, or the candidates that an earlier step kept."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jinja2
import pyarrow as pa
import pyarrow.compute as pc

from draftline.configs.recipe import Step
from draftline.configs.step import StepRules
from draftline.errors import RowError, invalid_row
from draftline.pipelines.input.rows import RowReader, Source, SourceRows
from draftline.pipelines.steps.columns import carried_columns
from draftline.pipelines.store.parts import input_values
from draftline.prompts.columns import fold
from draftline.prompts.conversation import split_conversation
from draftline.prompts.layouts import RecordRules
from draftline.prompts.rows import Row
from draftline.prompts.template import Template

WHOLE = "*"
_OF_A_REPLY = {"content", "tool_calls", "prompt_messages"}
_NO_TEMPLATE = {"template": None}


@dataclass(frozen=True)
class UnitRows:
    """Some rows for the engine, each with its `input` and its source row's id."""

    rows: list[Row]
    inputs: pa.StructArray
    root_ids: pa.Array


def parent_columns(parent: StepRules) -> list[str]:
    """What `StepRows.from_parent` reads of the earlier step's part."""
    return [*carried_columns(parent), "input", "root_id", "kept"]


def child_schema(parent: StepRules, parent_input: pa.Schema, parent_output: pa.Schema) -> pa.Schema:
    """A later step's `input` holds the source row's columns, then one struct for each step on its path."""
    fields = [parent_output.field(name) for name in carried_columns(parent)]
    return parent_input.append(pa.field(parent.name, pa.struct(fields)))


def templates_of(step: Step) -> dict[str, str]:
    """The texts that `StepRows` renders, by the setting's name."""
    template, continuations = step.config.input.template, step.rules.continuations if step.rules else None
    texts = {} if template is None else {"template": template}
    return texts | {f"continuations[{number}]": text for number, text in enumerate(continuations or [])}


def fields_used(templates: Iterable[str]) -> dict[str, set[str]]:
    """For each name in the templates, the `b` of every `name.b`, and `WHOLE` if it is used in any other way."""
    used: dict[str, set[str]] = {}
    for tree in map(jinja2.Environment().parse, templates):
        fields = {id(node.node): node.attr for node in tree.find_all(jinja2.nodes.Getattr) if node.attr != "get"}
        for node in tree.find_all(jinja2.nodes.Name):
            used.setdefault(node.name, set()).add(fields.get(id(node), WHOLE))
    return used


class StepRows:
    def __init__(self, step: Step, schema: pa.Schema) -> None:
        """`schema` is that of the step's `input`."""
        self._step, self._schema = step, schema
        templates = {name: Template(text, name, needs_column=False) for name, text in templates_of(step).items()}
        self._template = templates.pop("template", None)
        self._continuations = list(templates.values())
        config, self._used = step.config, self._columns_used(step)
        if step.path and self._template:  # it may be the same for every row, and may continue a conversation
            self._reader = RowReader(config.model_copy(update={"input": config.input.model_copy(update=_NO_TEMPLATE)}))
            self._reader.rules = RecordRules(config.input, config.decoding, partial(self._prompt, self._template))
        else:
            self._reader = RowReader(config)

    def from_input(self, given: SourceRows) -> UnitRows:
        if self._step.rules and self._template and given.sources[0].format == "openai-batch":
            given = replace(given, sources=[replace(source, format="jsonl") for source in given.sources])
        rows, inputs = self._reader.read(given), given.inputs
        for row, values in zip(rows, self._values(inputs), strict=True) if self._continuations else ():
            self._continue(row, values)
        return UnitRows(rows, inputs, pa.array([row.id for row in rows], pa.string()))

    def from_parent(self, source: Source, part: pa.Table) -> UnitRows:
        """`source` is the file that the source rows came from."""
        kept, parent = part.filter(part["kept"]), self._step.path[-1]
        carried = [kept[field.name].combine_chunks() for field in self._schema.field(parent).type]
        columns = [
            *kept["input"].combine_chunks().flatten(),
            pa.StructArray.from_arrays(carried, self._schema.field(parent).type.names),
        ]
        fields = [field.remove_metadata() for field in self._schema]
        typed = [column.cast(field.type) for column, field in zip(columns, fields, strict=True)]
        inputs = pa.StructArray.from_arrays(typed, fields=fields)
        ids = pc.binary_join_element_wise(kept["id"], kept["index"].cast(pa.string()), "/").to_pylist()
        if self._template or source.format != "openai-batch":
            source = replace(source, format="dataset")
        rows, row_bytes = [], inputs.nbytes // max(1, len(inputs))
        for row_id, values in zip(ids, self._values(inputs), strict=True):
            row = Row(row_id, f"row {row_id!r}", self._step.config.decoding, nbytes=row_bytes)
            # A source row's own decoding settings are for the steps that read the input.
            self._reader.fill(row, values | {"decoding": None}, source)
            self._continue(row, values)
            rows.append(row)
        return UnitRows(rows, inputs, kept["root_id"].combine_chunks())

    @staticmethod
    def _columns_used(step: Step) -> dict[str, set[str]] | None:
        """By folded name. None if any column may be."""
        config, used = step.config.input, dict[str, set[str]]()
        for name, fields in fields_used(templates_of(step).values()).items():
            used.setdefault(fold(name), set()).update(fields)
        if config.template is None or "row" in used:
            return None
        if step.rules and step.rules.history:
            used.setdefault(fold(step.rules.history), set()).update(_OF_A_REPLY)
        named = (config.tools_column, config.chat_template_kwargs_column, config.continuation_column)
        return used | {fold(name): {WHOLE} for name in named if name}

    def _values(self, inputs: pa.StructArray) -> list[dict[str, Any]]:
        """Only what is used, since making Python objects of all the earlier steps' fields would be the largest cost."""
        if self._used is None:
            return input_values(inputs, self._schema)
        columns = {}
        for name, column in zip(self._schema.names, inputs.flatten(), strict=True):
            fields = self._used.get(fold(name))
            if fields and name in self._step.path and fields <= set(column.type.names):
                columns[name] = pa.StructArray.from_arrays([column.field(each) for each in fields], list(fields))
            elif fields:
                columns[name] = column
        if not columns:
            return [{}] * len(inputs)
        return input_values(pa.StructArray.from_arrays(list(columns.values()), list(columns)), self._schema)

    def _prompt(self, template: Template, values: Mapping[str, Any]) -> Any:
        text, rules = template.render(values), self._step.rules
        if not (rules and rules.history):
            return text
        if values[rules.history]["prompt_messages"] is None:
            raise invalid_row(f"step {rules.history} gave this row no chat template, so it has no history")
        continues = self._step.config.input.final_assistant == "continue"
        earlier, reply = split_conversation(values[rules.history] | {"reasoning": None}, continues=continues)
        if rules.system is not None and earlier[0]["role"] == "system":
            del earlier[0]  # the encoder puts this step's in its place
        return [*earlier, reply, {"role": "user", "content": text}]

    def _continue(self, row: Row, values: Mapping[str, Any]) -> None:
        if self._continuations and not row.error:
            try:
                row.continuation = [template.render(values) for template in self._continuations]
            except RowError as error:
                row.error = error
