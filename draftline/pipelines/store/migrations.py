"""Reading the manifests and parts of earlier formats as today's."""

import json
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from draftline.engine.table import RESULT_COLUMNS
from draftline.errors import RowError
from draftline.pipelines.input.plan import Plan, Unit
from draftline.pipelines.store.parts import FORMAT_VERSION, input_values
from draftline.pipelines.store.rows import CARRIED_COLUMNS, filled, input_type, row_schema, with_plain_verdicts
from draftline.prompts.arrow_records import without_padding
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.columns import cell

if TYPE_CHECKING:
    from draftline.pipelines.store.manifest import Manifest

_REMOVED_SETTINGS = (("input", "truncation"), ("decoding", "constrain_reasoning"))
_NEW_COLUMNS = ("turns", "prompt_tokens", "completion_tokens", "prompt_options", "drop_reason")


def migrate_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored manifest with today's keys. `format_version` stays, and says what the folder was written as."""
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    settings, path = {name: dict(section) for name, section in stored["settings"].items()}, stored.get("path", [])
    removed = {f"{name}.{key}": settings[name].pop(key) for name, key in _REMOVED_SETTINGS if key in settings[name]}
    if stored["format_version"] == 1:
        removed["decoding.constrain_reasoning"] = True
    settings["model"]["adapter_any_base"] = True  # no base was checked
    settings["input"]["date"] = stored["created_at"][:10]
    # `true` was the default, and was dropped where the backend could not keep it.
    is_reproducible = settings["engine"].pop("reproducible", True)
    settings["engine"]["reproducible"] = "auto" if is_reproducible else False
    if step := stored.get("step"):
        columns = {_own_name(name): text for name, text in step["columns"].items()}
        own = {key: value for key, value in step.items() if key != "parent"}
        step = own | {"kind": "generate", "sources": [step["parent"]], "columns": columns}
    plan = Plan.model_validate(stored["plan"])
    inputs = [field.with_type(_carried_type(field.type)) if field.name in path else field for field in plan.columns()]
    return stored | {
        "settings": settings,
        "removed_settings": removed,
        "reproducible": is_reproducible and settings["engine"]["backend"] == "native",
        "plan": plan.with_columns(pa.schema(inputs)),
        "step": step,
        "depth": len(path),
    }


def migrate_part(part: pa.Table, manifest: "Manifest", unit: Unit) -> pa.Table:
    """A whole part of format 1 or 2, with today's columns."""
    part, inputs = part.rename_columns(list(map(_own_name, part.column_names))), manifest.plan.columns()
    if not manifest.step:
        part = with_plain_verdicts(part)
    columns = {name: part[name] for name in part.column_names}
    columns["input"] = _migrated_input(part["input"].combine_chunks(), inputs, manifest.path)
    columns.setdefault("content", part["text"])
    columns["prompt_tokens"] = pc.list_value_length(part["prompt_token_ids"])
    is_scored = pc.equal(part["finish_reason"], "scored")
    columns["completion_tokens"] = pc.if_else(is_scored, 0, pc.list_value_length(part["token_ids"]))
    columns["drop_reason"] = pc.if_else(part["kept"], None, part["error_code"].fill_null("keep"))
    if "prompt_messages" in columns:
        rows = zip(part["prompt_messages"].to_pylist(), input_values(columns["input"], inputs), strict=True)
        options = [messages and _prompt_options(messages, record, manifest, unit) for messages, record in rows]
        columns["prompt_options"] = pa.array(options, pa.string())
    own = [part.field(name) for name in (manifest.step.columns if manifest.step else ())]
    return filled(columns, pa.schema([*row_schema(inputs), *own, ("kept", pa.bool_()), ("drop_reason", pa.string())]))


def _own_name(name: str) -> str:
    """A user's column whose name is now one of ours gets `own_` before it."""
    return f"own_{name}" if name.lower() in _NEW_COLUMNS else name


def _carried_type(stored: pa.StructType) -> pa.StructType:
    own = [field.with_name(_own_name(field.name)) for field in stored]
    return pa.struct([*map(RESULT_COLUMNS.field, CARRIED_COLUMNS), *(f for f in own if f.name not in CARRIED_COLUMNS)])


def _migrated_input(stored: pa.StructArray, inputs: pa.Schema, path: tuple[str, ...]) -> pa.StructArray:
    columns = dict(zip(stored.type.names, stored.flatten(), strict=True))
    for step in path:
        renamed = pa.StructArray.from_arrays(columns[step].flatten(), list(map(_own_name, columns[step].type.names)))
        columns[step] = renamed.cast(inputs.field(step).type)  # the fields that it lacks become null
    fields = list(input_type(inputs))
    arrays = [columns[field.name].cast(field.type) for field in fields]
    return pa.StructArray.from_arrays(arrays, fields=fields, mask=stored.is_null())


def _prompt_options(messages: str, record: dict[str, Any], manifest: "Manifest", unit: Unit) -> str | None:
    """What the chat template was given, worked out from the job's settings and the row's own columns."""
    config = manifest.input
    body = (record.get("body") or {}) if manifest.reads_batch(unit) else {}
    tools, arguments = (
        without_padding(body.get(key) or cell(record, column))
        for key, column in (
            ("tools", config.tools_column),
            ("chat_template_kwargs", config.chat_template_kwargs_column),
        )
    )
    try:
        given = ChatOptions.of(config).under(ChatOptions(tools, arguments))
    except RowError:
        return None
    continues = body.get("continue_final_message", config.final_assistant == "continue")
    options = {
        "tools": given.tools,
        "tool_choice": "none" if body.get("tool_choice") == "none" else None,
        "chat_template_kwargs": given.chat_template_kwargs,
        "continue_final_message": continues and json.loads(messages)[-1]["role"] == "assistant",
    }
    options = {key: value for key, value in options.items() if value}
    return json.dumps(options, ensure_ascii=False, default=str) if options else None
