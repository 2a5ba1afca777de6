"""Conversations and preference pairs, laid out as TRL's trainers take them."""

import contextlib
import hashlib
import json
import math
import sqlite3
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from draftline.engine.table import RESULT_COLUMNS
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.export.batch_lines import Line
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.input.rows import batch_call
from draftline.pipelines.steps.columns import StepColumns, with_earlier_steps
from draftline.pipelines.steps.expressions import ExpressionError, Expressions
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.parts import input_values
from draftline.prompts.arrow_records import without_padding
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.columns import cell, find_column
from draftline.prompts.conversation import Message, split_conversation

_READ = ["id", "index", "content", "reasoning", "tool_calls", "finish_reason", "prompt_messages"]
_RANKABLE = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
_WHY_LEFT_OUT = {
    "error": "error row(s)",
    "length": "reply(ies) that were cut off",
    "no messages": "reply(ies) whose prompt got no chat template",
    "no value": "reply(ies) for which --by is null",
    "no pair": "prompt(s) with only one reply, or whose replies tie",
    "repeat": "repeat(s)",
}


@dataclass
class _Reply:
    id: str
    prompt: list[Message]
    message: Message
    tools: Any
    values: list[float] = field(default_factory=list)
    """One for each exported row that judges it."""


class TrainingLines:
    def __init__(
        self, output: JobOutput, folder: OutputFolder, layout: str, *, reply: str | None, by: str | None, unique: bool
    ) -> None:
        """`reply` names the step that wrote the conversation, if `folder` only judged it."""
        manifest = folder.manifest
        if manifest.format_version == 1:
            raise RefusedError(f"{folder.location} is of format 1, which stores no messages; export it as jsonl")
        if reply is not None and reply not in (*manifest.path, manifest.name):
            steps = ", ".join(manifest.path) or "there is none"
            raise RefusedError(f"--reply must name a step that the exported rows came through ({steps})")
        if reply is None and manifest.path and manifest.config.decoding.strategy == "score":
            raise RefusedError(f"step {manifest.name} only scores; add --reply {manifest.path[-1]}, or choose a --step")
        self._folder, self._unique, self._schema = folder, unique, manifest.plan.columns()
        self._earlier = None if reply == manifest.name else reply
        self._author = output.step(self._earlier).manifest if self._earlier else manifest
        self._rank = self._ranking(by or "score") if layout == "preference" else None
        self.keys = ("id", "prompt", "chosen", "rejected") if self._rank else ("id", "messages")
        self._left_out: Counter[str] = Counter()

    def of(self, units: Sequence[Unit], *, flat: bool = False) -> Iterator[list[Line]]:
        """Each part's lines. `flat` gives tools and arguments as JSON text, since Arrow would merge their keys."""
        self._left_out.clear()
        with contextlib.closing(sqlite3.connect("")) as seen:  # a set that spills to a temporary file
            seen.execute("CREATE TABLE seen (digest BLOB PRIMARY KEY) WITHOUT ROWID")
            for unit in units:
                replies = self._replies(unit)
                lines = self._pairs(replies) if self._rank else map(_conversation, replies)
                kept = [line for line in lines if not self._unique or self._is_new(line, seen)]
                yield [_flat(line) for line in kept] if flat else kept

    def left_out(self) -> list[str]:
        return [f"Left out {count:,} {_WHY_LEFT_OUT[why]}" for why, count in self._left_out.items() if count]

    def _ranking(self, by: str) -> Expressions:
        manifest = self._folder.manifest
        schema = pa.schema([*RESULT_COLUMNS, ("input", pa.struct(self._schema))])
        if manifest.step:
            schema = StepColumns(manifest.step, manifest.path, self._schema).schema
        expressions = Expressions(
            {"_by": by}, with_earlier_steps(schema.empty_table(), manifest.path).schema, {"_by": "--by"}
        )
        kind = expressions.schema[0].type
        if not any(is_kind(kind) for is_kind in _RANKABLE):
            raise RefusedError(f"--by must give a number, but it gives {kind}; use TRY_CAST(... AS DOUBLE)")
        return expressions

    def _replies(self, unit: Unit) -> list[_Reply]:
        part = self._folder.read_part(unit)
        sound = part["error_code"].is_null()
        self._left_out["error"] += len(part) - (pc.sum(sound).as_py() or 0)
        part = part.filter(part["kept"] if self._folder.manifest.step else sound)
        written = pc.struct_field(part["input"], self._earlier) if self._earlier else part.select(_READ)
        replies: dict[tuple[str, int], _Reply | None] = {}
        for row, options, value in zip(written.to_pylist(), self._options(unit, part), self._values(part), strict=True):
            if (key := (row["id"], row["index"])) not in replies:
                replies[key] = self._reply(row, options)
            if (reply := replies[key]) and value is not None and not math.isnan(value):
                reply.values.append(value)
        return [reply for reply in replies.values() if reply]

    def _reply(self, row: dict[str, Any], options: ChatOptions) -> _Reply | None:
        if row["finish_reason"] == "length" or row["prompt_messages"] is None:
            self._left_out["length" if row["finish_reason"] == "length" else "no messages"] += 1
            return None
        prompt, message = split_conversation(row, continues=options.final_assistant == "continue")
        return _Reply(row["id"], prompt, message, options.tools)

    def _options(self, unit: Unit, part: pa.Table) -> list[ChatOptions]:
        """What each row's chat template was given besides its messages."""
        config = self._author.config
        shared, is_batch = ChatOptions.of(config.input), self._author.reads_batch(unit)
        column = config.input.tools_column and find_column(tuple(self._schema.names), (config.input.tools_column,))
        if not (is_batch or column):
            return [shared] * len(part)
        records = input_values(part["input"], self._schema)
        if is_batch:
            return [shared.under(batch_call(record, config.decoding).options) for record in records]
        return [shared.under(ChatOptions(tools=without_padding(cell(record, column)))) for record in records]

    def _values(self, part: pa.Table) -> list[float | None]:
        if self._rank is None:
            return [None] * len(part)
        try:
            values = self._rank.run(with_earlier_steps(part, self._folder.manifest.path))[0]
        except ExpressionError as error:
            raise DraftlineError(f"--by failed on a row ({error}); TRY_CAST gives null in place of an error") from None
        return list(values.cast(pa.float64(), safe=False).to_pylist())

    def _pairs(self, replies: Iterable[_Reply]) -> Iterator[Line]:
        """Each prompt's best and worst reply. Of equals, the first is taken."""
        prompts: dict[str, list[tuple[float, _Reply]]] = {}
        for reply in replies:
            self._left_out["no value"] += not reply.values
            if reply.values:
                prompts.setdefault(reply.id, []).append((statistics.mean(reply.values), reply))
        for ranked in prompts.values():
            (high, best), (low, worst) = (pick(ranked, key=lambda each: each[0]) for pick in (max, min))
            if high > low and best.message != worst.message:
                yield _line(best, prompt=best.prompt, chosen=[best.message], rejected=[worst.message])
            else:
                self._left_out["no pair"] += 1

    def _is_new(self, line: Line, seen: sqlite3.Connection) -> bool:
        digest = hashlib.sha256(json.dumps(line | {"id": None}, sort_keys=True).encode()).digest()[:16]
        is_new = seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (digest,)).rowcount == 1
        self._left_out["repeat"] += not is_new
        return is_new


def _conversation(reply: _Reply) -> Line:
    return _line(reply, messages=[*reply.prompt, reply.message])


def _line(reply: _Reply, **turns: list[Message]) -> Line:
    return {"id": reply.id, **turns} | ({"tools": reply.tools} if reply.tools else {})


def _flat(value: Any, key: str = "") -> Any:
    if key in ("tools", "arguments") and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        return {name: _flat(item, name) for name, item in value.items()}
    return [_flat(item) for item in value] if isinstance(value, list) else value
