"""What a record's columns ask for: its prompt, settings and tools. Jobs and `LLM` share these rules."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from draftline.configs import DecodingConfig, InputConfig
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.prompts.arrow_records import as_records, record_values, without_padding
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.columns import (
    CONVERSATION_COLUMNS,
    ID_COLUMNS,
    PROMPT_COLUMNS,
    cell,
    context_candidates,
    find_column,
    fold,
    id_text,
    missing_column,
)

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_LONGEST_CACHED_OVERRIDE = 2**16


@dataclass
class Fields:
    decoding: DecodingConfig
    prompt: Any = None
    continuation: Any = None
    chat: ChatOptions = field(default_factory=ChatOptions)
    error: RowError | None = None
    id: str | None = None
    """Set by `read_table`, if the table has an id column."""


class RecordRules:
    """`render` makes the prompt from the whole record, in place of a prompt column."""

    def __init__(
        self, config: InputConfig, decoding: DecodingConfig, render: Callable[[Mapping[str, Any]], str] | None = None
    ) -> None:
        self._config, self._decoding, self._render = config, decoding, render
        self._cached_override = lru_cache(maxsize=1024)(self._override)

    def fields(self, record: Mapping[str, Any], prompt_column: str | None, *, from_arrow: bool) -> Fields:
        def value(column: str | None) -> Any:
            return without_padding(cell(record, column)) if from_arrow else cell(record, column)

        config, fields = self._config, Fields(self._decoding)
        fields.chat = ChatOptions(value(config.tools_column), value(config.chat_template_kwargs_column))
        try:
            fields.decoding = self.decoding(value("decoding"))
            fields.prompt = self._render(record) if self._render else self._prompt(value, prompt_column)
            if fields.decoding.strategy == "score":
                fields.continuation = value(config.continuation_column)
        except RowError as error:
            fields.error = error
        return fields

    def decoding(self, overrides: Any) -> DecodingConfig:
        """The job's settings under a value of the `decoding` column. Raises `RowError`."""
        if overrides is None or overrides == "":
            return self._decoding
        text = overrides if isinstance(overrides, str) else json.dumps(overrides, default=str)
        return self._cached_override(text) if len(text) <= _LONGEST_CACHED_OVERRIDE else self._override(text)

    def _override(self, text: str) -> DecodingConfig:
        overrides = _parse_json(text, "decoding")
        if not isinstance(overrides, dict):
            raise invalid_row('the decoding column must hold an object such as {"max_tokens": 64}', "decoding")
        if isinstance(bias := overrides.get("logit_bias"), dict):  # JSON made from Parquet keeps the padding
            overrides["logit_bias"] = without_padding(bias)
        try:
            return self._decoding.override(overrides)
        except RefusedError as error:
            raise invalid_row(f"decoding: {error}", error.field) from None

    def _prompt(self, value: Callable[[str], Any], column: str | None) -> Any:
        if column is None:
            raise invalid_row("the file has no prompt column", "prompt")
        prompt = as_prompt(value(column), column)
        if fold(column) == "conversations" and isinstance(prompt, list) and _is_text(system := value("system")):
            has_own = any(isinstance(turn, Mapping) and turn.get("role") == "system" for turn in prompt)
            prompt = prompt if has_own else [{"role": "system", "content": system}, *prompt]
        for name in context_candidates(self._config, column):
            context = value(name)
            if isinstance(context, list | dict | bytes) and context:
                raise invalid_row(
                    f"the {name} column is not text; use input.template, or input.context_column: null", name
                )
            if _is_text(prompt) and context not in (None, [], {}) and str(context).strip():
                return f"{prompt}\n\n{context}"
        return prompt


def as_prompt(given: Any, column: str) -> Any:
    """A prompt cell, with any conversation in it as chat messages. Raises `RowError`."""
    if isinstance(given, str) and fold(column) in CONVERSATION_COLUMNS and given.lstrip().startswith("["):
        given = _parse_json(given, fold(column))  # how a CSV cell holds a conversation
    if isinstance(given, list) and given and isinstance(given[0], Mapping):
        return [_as_message(turn) for turn in given]
    return given


def ends_with_assistant(prompt: Any) -> bool:
    last = prompt[-1] if isinstance(prompt, list) and prompt else None
    return isinstance(last, Mapping) and last.get("role") == "assistant"


def final_assistant_warning(rows: int, setting: str = "input.final_assistant") -> str:
    return (
        f"{rows:,} row(s) end with an assistant turn, so the model sees that answer and writes another after it. "
        f"Set {setting} to drop (remove the turn), continue (go on writing it) or reply (as now)"
    )


def read_table(table: Any, decoding: DecodingConfig) -> list[Fields] | None:
    """The rows of a pandas or Polars frame, a Hugging Face dataset or an Arrow table. None for anything else."""
    records = _records_of(table)
    if not records:
        return None if records is None else []
    columns = tuple(dict.fromkeys(name for record in records for name in record))
    prompt_column, id_column = find_column(columns, PROMPT_COLUMNS), find_column(columns, ID_COLUMNS)
    if prompt_column is None:
        names = " or ".join(map(repr, PROMPT_COLUMNS))
        raise missing_column(f"no column is named {names}", list(columns), "rename one, or pass that column alone")
    rules, rows = RecordRules(InputConfig(), decoding), []
    for record in records:
        fields = rules.fields(record, prompt_column, from_arrow=True)
        fields.id = id_text(cell(record, id_column))
        if id_column and fields.id is None:
            fields.error = invalid_row(f"its {id_column} is empty, or is neither text nor a number", "id")
        rows.append(fields)
    return rows


def _records_of(table: Any) -> list[dict[str, Any]] | None:
    def is_a(library: str, *classes: str) -> bool:
        """The caller has imported the library if this is one of its objects."""
        return library in sys.modules and isinstance(table, tuple(getattr(sys.modules[library], c) for c in classes))

    if is_a("datasets", "DatasetDict", "IterableDatasetDict"):
        raise RefusedError(f"the dataset has splits ({', '.join(map(str, table))}); pass one of them")
    if is_a("datasets", "Dataset", "IterableDataset"):
        return list(table.with_format(None))
    if is_a("pandas", "DataFrame"):
        if table.columns.has_duplicates:
            raise RefusedError("the frame has two columns of the same name; rename one")
        if table.index.name is not None and table.index.name not in table.columns:
            table = table.reset_index()
        return _plain(table.astype(object).where(table.notna(), None).rename(columns=str).to_dict("records"))
    if is_a("polars", "DataFrame"):
        return list(table.to_dicts())
    if is_a("pyarrow", "Table", "RecordBatch"):
        return [record or {} for record in record_values(as_records(sys.modules["pyarrow"].table(table)))]
    return None


def _plain(value: Any) -> Any:
    """With NumPy's arrays and numbers as Python's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _as_message(turn: Any) -> Any:
    """ShareGPT writes a turn as `from` and `value`."""
    if not isinstance(turn, Mapping) or turn.get("role") is not None or not isinstance(turn.get("from"), str):
        return turn
    speaker, said = fold(turn["from"]), turn.get("value")
    if speaker == "function_call":
        calls = _parse_json(said, "conversations") if isinstance(said, str) else said
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": said}


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _parse_json(text: str, column: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid_row(f"the {column} column is not valid JSON: {error}", column) from None
