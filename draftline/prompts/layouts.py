"""How a record's columns become a row: its prompt, settings and tools. Jobs and `LLM` share these rules."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from draftline.configs import DecodingConfig, InputConfig
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.prompts.arrow_records import without_padding
from draftline.prompts.chat.messages import FINAL_ASSISTANT_CHOICES
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.columns import (
    CONVERSATION_COLUMNS,
    cell,
    context_candidates,
    fold,
    history_candidates,
    system_candidates,
)
from draftline.prompts.image_sources import IMAGE_MARKER, images_of, with_images
from draftline.prompts.rows import Row
from draftline.prompts.shapes import is_conversation, is_missing

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_LONGEST_CACHED_OVERRIDE = 2**16

Cells = Callable[[str | None], Any]
"""Gives a record's value in the named column, or None."""


class RecordRules:
    """Turns records into rows. `render` makes the prompt from the whole record, in place of a prompt column."""

    def __init__(
        self, config: InputConfig, decoding: DecodingConfig, render: Callable[[Mapping[str, Any]], str] | None = None
    ) -> None:
        self._config, self._decoding, self._render = config, decoding, render
        self._cached_override = lru_cache(maxsize=1024)(self._override)

    def fields(
        self,
        record: Mapping[str, Any],
        prompt_column: str | None,
        *,
        from_arrow: bool,
        id: str = "",
        origin: str = "",
        image_columns: Sequence[str] = (),
    ) -> Row:
        """The record's row. A record that cannot be used gives a row with an `error`.

        The images of `image_columns` are put in the prompt as the record names them, for an `ImageReader` to read.
        """

        def value(column: str | None) -> Any:
            return without_padding(cell(record, column)) if from_arrow else cell(record, column)

        config, row = self._config, Row(id, origin, self._decoding)
        try:
            row.chat = ChatOptions(value(config.tools_column), value(config.chat_template_kwargs_column))
            row.decoding = self.decoding(value("decoding"))
            if self._render:
                prompt = self._render(without_padding(record) if from_arrow else record)
            else:
                prompt = self._read_prompt(value, prompt_column)
            row.prompt = self._with_earlier_turns(prompt, value, None if self._render else prompt_column)
            if image_columns:
                row.prompt = self._with_images(row.prompt, value, image_columns)
            if row.decoding.strategy == "score":
                row.continuation = value(config.continuation_column)
        except (RowError, RefusedError) as error:
            row.error = RowError.of(error)
        return row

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

    def _read_prompt(self, value: Cells, column: str | None) -> Any:
        if column is None:
            raise invalid_row("the file has no prompt column", "prompt")
        prompt = as_prompt(value(column), column)
        name, context = _first_filled(value, context_candidates(self._config, column))
        return prompt if name is None else _with_context(prompt, context, name)

    def _with_earlier_turns(self, prompt: Any, value: Cells, prompt_column: str | None) -> Any:
        """The prompt after the record's own system message and history, if it has either."""
        if is_missing(prompt):
            return prompt  # the encoder says what is wrong with it
        column, history = _first_filled(value, history_candidates(self._config, prompt_column))
        if column and (earlier := _history_messages(history, column)):
            messages = self._as_conversation(prompt, column, "history_column")
            opening = 1 if _has_system(messages) else 0
            prompt = [*messages[:opening], *earlier, *messages[opening:]]
        column, system = _first_filled(value, system_candidates(self._config, prompt_column))
        if column:
            prompt = _with_system(self._as_conversation(prompt, column, "system_column"), system, column)
        return prompt

    def _with_images(self, prompt: Any, value: Cells, columns: Sequence[str]) -> Any:
        filled = [images for column in columns if (images := images_of(value(column)))]
        if len(filled) > 1 and filled[0] != filled[1]:
            raise invalid_row(f"both {' and '.join(columns)} hold images; name one in input.image_column", "image")
        if prompt is None or prompt == [] or not (filled or is_conversation(prompt) or IMAGE_MARKER in str(prompt)):
            return prompt
        return with_images(self._as_conversation(prompt, columns[0], "image_column"), filled[0] if filled else [])

    def _as_conversation(self, prompt: Any, column: str, setting: str) -> list[Any]:
        if is_conversation(prompt):
            return list(prompt)
        if isinstance(prompt, str) and self._config.chat is not False:
            return [{"role": "user", "content": prompt}]
        raise _unusable(column, "needs the chat template, which this prompt does not get", setting)


def as_prompt(given: Any, column: str) -> Any:
    """A prompt cell, with any conversation in it as chat messages. Raises `RowError`."""
    if isinstance(given, str) and fold(column) in CONVERSATION_COLUMNS and given.lstrip().startswith("["):
        given = _parse_json(given, fold(column))  # how a CSV cell holds a conversation
    return [_sharegpt_message(turn) for turn in given] if is_conversation(given) else given


def ends_with_assistant(prompt: Any) -> bool:
    last = prompt[-1] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(last, Mapping) and last.get("role") == "assistant"


def final_assistant_refusal(rows: int, setting: str = "input.final_assistant") -> RefusedError:
    """The refusal of that many rows that end with an assistant turn, when nothing says what to do with the turn."""
    return RefusedError(f"{rows:,} row(s) end with an assistant turn; set {setting} {FINAL_ASSISTANT_CHOICES}", setting)


def _with_context(instruction: Any, context: Any, column: str) -> Any:
    """Puts the text that an instruction is about after it and a blank line, as Alpaca and Dolly do."""
    if isinstance(context, list | dict | bytes):
        raise _unusable(column, "is not text", "context_column")
    if isinstance(instruction, list) and instruction:
        raise _unusable(column, "can only follow a prompt that is text", "context_column")
    return f"{instruction}\n\n{context}" if isinstance(instruction, str) and instruction.strip() else instruction


def _sharegpt_message(turn: Any) -> Any:
    """Converts a ShareGPT turn, which has `from` and `value`, to a message. Any other turn is returned as it is."""
    if not isinstance(turn, Mapping) or turn.get("role") is not None or not isinstance(turn.get("from"), str):
        return turn
    speaker, said = fold(turn["from"]), turn.get("value")
    if speaker == "function_call":
        calls = _parse_json(said, "conversations") if isinstance(said, str) else said
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": said}


def _history_messages(history: Any, column: str) -> list[Any]:
    """Converts Alpaca's history, which is pairs of a question and its answer, to messages. It reads messages too."""
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = _parse_json(history, column)
    if is_conversation(history):
        return [_sharegpt_message(turn) for turn in history]
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise _unusable(column, "holds neither [question, answer] pairs nor messages", "history_column")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]


def _with_system(messages: list[Any], system: Any, column: str) -> list[Any]:
    """Opens a conversation with the system column's text, unless it has a system message of its own."""
    if not isinstance(system, str):
        raise _unusable(column, "is not text", "system_column")
    return messages if _has_system(messages) else [{"role": "system", "content": system}, *messages]


def _has_system(messages: list[Any]) -> bool:
    return isinstance(messages[0], Mapping) and messages[0].get("role") in ("system", "developer")


def _first_filled(value: Cells, columns: tuple[str, ...]) -> tuple[str | None, Any]:
    """The name and value of the first of these columns that is not blank in this record."""
    for column in columns:
        found = value(column)
        if found not in (None, [], {}, b"") and not (isinstance(found, str) and not found.strip()):
            return column, found
    return None, None


def _unusable(column: str, problem: str, setting: str) -> RowError:
    return invalid_row(f"the {column} column {problem}; to ignore it, remove it or set input.{setting}: null", column)


def _parse_json(text: str, column: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid_row(f"the {column} column is not valid JSON: {error}", column) from None
