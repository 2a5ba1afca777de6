"""From the rows that a step reads to its prompts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jinja2
import pyarrow as pa
import pyarrow.compute as pc

from draftline.configs import DecodingConfig, InputConfig
from draftline.errors import RowError, invalid_row
from draftline.openai_format import batch_call
from draftline.pipelines.generation.images import read_images
from draftline.pipelines.input.source import SourceFile, SourceRows
from draftline.pipelines.input.source_rows import BATCH
from draftline.prompts.arrow_records import record_values
from draftline.prompts.columns import find_column, fold, image_columns, missing_column
from draftline.prompts.conversation import Message, whole_conversation
from draftline.prompts.layouts import RecordRules
from draftline.prompts.rows import Row
from draftline.prompts.template import Template

_WHOLE = "*"
_OF_A_CONVERSATION = {"id", "index", "content", "tool_calls", "turns", "prompt_messages", "prompt_options"}


class Prompting:
    """A prompt is made from the source record as its file has it, and from the steps on the row's path."""

    def __init__(
        self,
        config: InputConfig,
        decoding: DecodingConfig,
        path: Sequence[str] = (),
        *,
        depth: int = 0,
        continuations: Sequence[str] = (),
        history: str | None = None,
        replaces_system: bool = False,
    ) -> None:
        self._config, self._decoding, self._path, self._depth = config, decoding, path, depth
        self._history, self._replaces_system = history, replaces_system
        texts = {f"continuations[{number}]": text for number, text in enumerate(continuations)}
        self._templates = {name: Template(text, name, needs_column=False) for name, text in texts.items()}
        self._continuations = list(self._templates.values())
        render = None
        if config.template is not None:
            texts["template"] = config.template
            self._templates["template"] = Template(config.template, "template", needs_column=False)
            render = partial(self._prompt, self._templates["template"])
        self._rules = RecordRules(config, decoding, render)
        self._fields = {name: _fields_used(text) for name, text in texts.items()}

    def check(self, inputs: pa.Schema) -> None:
        """Refuses a template that names what its rows will not have."""
        # Rows may be asked the same if each has its image, or follows an earlier step, as in a conversation.
        if self._config.template is not None and not (self._depth or image_columns(self._config, inputs.names)):
            Template(self._config.template, "template")
        for name, template in self._templates.items():
            for variable in template.variables:
                if not find_column(tuple(inputs.names), (variable,)):
                    what = f"{name} uses {variable!r}, which is no column and no step on its path"
                    raise missing_column(what, inputs.names, "correct it")
            for step in self._path:
                known = inputs.field(step).type.names
                if unknown := sorted(self._fields[name].get(fold(step), set()) - {_WHOLE, *known}):
                    raise missing_column(f"{name} uses {step}.{unknown[0]}, which that step lacks", known, "correct it")

    def rows(self, ids: Sequence[str], given: pa.Table, source: SourceRows, images: Sequence[str] = ()) -> list[Row]:
        """A row with each of `ids`, for each of the `given` rows, all of which descend from rows of `source`.

        `images` names the columns whose images the prompts get.
        """
        roots = pc.index_in(given["root_id"], source.ids).to_pylist() if self._path else range(len(given))
        records, rows = source.records(), []
        for row_id, root, steps in zip(ids, roots, self._step_values(given), strict=True):
            origin = f"row {row_id!r}" if self._depth else source.origins[root]
            if error := source.errors[root]:
                rows.append(Row(row_id, origin, self._decoding, error=invalid_row(error)))
                continue
            record = records[root] or {}
            rows.append(self.row(row_id, origin, {**record, **steps} if steps else record, source.files[root], images))
        read_images(rows, source.image_readers(roots))
        return rows

    def row(
        self, row_id: str, origin: str, values: Mapping[str, Any], file: SourceFile, images: Sequence[str] = ()
    ) -> Row:
        try:
            if file.format == BATCH and "template" not in self._templates:
                call = batch_call(values, self._decoding)
                prompt, verbatim = call.prompts[0], not call.chat
                row = Row(row_id, origin, call.decoding, prompt, call.continuation, verbatim, chat=call.options)
            else:
                # A source row's own decoding settings are for the steps that generate from it directly.
                own = {**values, "decoding": None} if self._depth else values
                row = self._rules.fields(
                    own,
                    file.prompt_column,
                    from_arrow=file.from_arrow,
                    id=row_id,
                    origin=origin,
                    image_columns=images,
                )
            if self._continuations and not row.error:
                row.continuation = [template.render(values) for template in self._continuations]
        except RowError as error:
            return Row(row_id, origin, self._decoding, error=error)
        return row

    def _step_values(self, given: pa.Table) -> Iterable[Mapping[str, Any] | None]:
        """Each row's values of the earlier steps, but only those used: making them all would be the largest cost."""
        columns = {}
        for step in self._path:
            used = set(_OF_A_CONVERSATION if step == self._history else ())
            for fields in self._fields.values():
                used |= fields.get(fold(step), set()) | ({_WHOLE} if "row" in fields else set())
            whole = pc.struct_field(given["input"], step).combine_chunks()
            if names := [name for name in whole.type.names if name in used or _WHOLE in used]:
                columns[step] = pa.StructArray.from_arrays([whole.field(name) for name in names], names)
        if not columns:
            return [None] * len(given)
        return record_values(pa.StructArray.from_arrays(list(columns.values()), list(columns)))

    def _prompt(self, template: Template, values: Mapping[str, Any]) -> Any:
        text = template.render(values)
        if not self._history:
            return text
        if values[self._history].get("prompt_messages") is None:
            raise invalid_row(f"step {self._history} gave this row no chat template, so it has no history")
        earlier = _without_reasoning(values[self._history])
        if self._replaces_system and earlier[0]["role"] == "system":
            del earlier[0]  # the encoder puts this step's in its place
        return [*earlier, {"role": "user", "content": text}]


def _without_reasoning(candidate: Mapping[str, Any]) -> list[Message]:
    """A candidate's conversation, as a later turn sees it. A turn whose calls stand in its text keeps all of that."""
    if candidate["turns"]:
        turns = json.loads(candidate["turns"])
        turns = [{key: value for key, value in turn.items() if key != "reasoning_content"} for turn in turns]
        if candidate["content"]:  # the answer may be stored as it was written, with its reasoning
            turns[-1]["content"] = candidate["content"]
        candidate = {**candidate, "turns": json.dumps(turns)}
    return whole_conversation({**candidate, "reasoning": None})


def _fields_used(template: str) -> dict[str, set[str]]:
    """For each folded name in the template, the `b` of every `name.b`, and `_WHOLE` if it is used in any other way."""
    tree, used = jinja2.Environment().parse(template), dict[str, set[str]]()
    fields = {id(node.node): node.attr for node in tree.find_all(jinja2.nodes.Getattr) if node.attr != "get"}
    for node in tree.find_all(jinja2.nodes.Name):
        used.setdefault(fold(node.name), set()).add(fields.get(id(node), _WHOLE))
    return used
