"""Conversations and preference pairs, laid out as TRL's trainers take them."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from draftline.errors import RefusedError, RowError
from draftline.pipelines.export.json_lines import Line
from draftline.pipelines.export.line_store import content_digest
from draftline.pipelines.export.lineage import Lineage
from draftline.pipelines.export.options import ExportOptions
from draftline.pipelines.export.reply_forms import ReplyForms
from draftline.pipelines.export.row_values import RowValue, Scope
from draftline.pipelines.export.selection import CUT_OFF
from draftline.pipelines.store.manifest import Manifest
from draftline.pipelines.store.rows import UNFINISHED, candidate_ids, is_unfinished
from draftline.prompts.conversation import Message, image_paths, text_of, whole_conversation
from draftline.prompts.image_sources import with_images

_OF_A_REPLY = (
    *("id", "index", "text", "content", "reasoning", "tool_calls", "turns"),
    *("finish_reason", "prompt_messages", "prompt_options"),
)
# A shorter reply, such as a judge's one token, may occur in another text by chance.
_SHORTEST_QUOTE = 20


@dataclass
class Reply:
    id: str
    index: int
    row: int
    """The first of the exported rows that carry or judge it."""
    prompt: list[Message]
    turns: list[Message]
    """All that follows the prompt: the answer, and any calls and results before it."""
    options: dict[str, Any]
    """The `tools` and `chat_template_kwargs` that the template was given."""
    values: list[float] = field(default_factory=list)
    """Of `--by`, one for each of those rows."""


class TrainingLines:
    def __init__(
        self, manifest: Manifest, lineage: Lineage, scope: Scope, options: ExportOptions, left_out: Counter[str]
    ) -> None:
        """`manifest` is the exported step's. What gives no line is counted in `left_out`."""
        self._manifest, self._lineage, self._left_out = manifest, lineage, left_out
        self.step = lineage.reply_step(options.reply, pairs=options.format == "preference")
        self._rank = RowValue.number(scope, "--by", options.by) if options.by else None
        self._prompt = None if options.prompt is None else RowValue(scope, "--prompt", options.prompt)
        if self._prompt and not pa.types.is_string(self._prompt.type):
            raise RefusedError(f"--prompt must give text, but it gives {self._prompt.type}", "--prompt")
        self._forms = ReplyForms(options.replies)

    def of(self, rows: pa.Table, reply_part: pa.Table | None) -> list[tuple[Reply, Line]]:
        """The lines of one part's selected rows, each with its reply, which for a pair is the chosen one.

        `reply_part` has the replies' `prompt_options`, if `rows` lack them.
        """
        replies = self._replies(rows, reply_part)
        if self._rank:
            return list(self._pairs(replies))
        return [(reply, {"messages": reply.prompt + reply.turns, **reply.options}) for reply in replies]

    def has_siblings(self, part: pa.Table) -> bool:
        """Whether a prompt of this part got several replies."""
        return bool(pc.max(self._column(part, self.step, "index")).as_py())

    def _replies(self, rows: pa.Table, reply_part: pa.Table | None) -> list[Reply]:
        stored = {name: self._column(rows, self.step, name) for name in _OF_A_REPLY}
        if reply_part is not None:
            places = pc.index_in(candidate_ids(pa.table(stored)), candidate_ids(reply_part).combine_chunks())
            stored["prompt_options"] = reply_part["prompt_options"].take(places)
        if (writer := self._lineage.writer(self.step)) and writer.kind == "union":
            stored["step"] = self._column(rows, writer.name, "step")
        prompts = self._prompt.of(rows).fill_null("").to_pylist() if self._prompt else [None] * len(rows)
        values = self._rank.of(rows).cast(pa.float64(), safe=False).to_pylist() if self._rank else [None] * len(rows)
        unfinished = self._unfinished_before(rows)
        replies: dict[tuple[str, int], Reply | None] = {}
        for number, row in enumerate(pa.table(stored).to_pylist()):
            if (key := (row["id"], row["index"])) not in replies:
                replies[key] = self._reply(number, row, prompts[number], unfinished.get(number, []))
            if (reply := replies[key]) and (value := values[number]) is not None and not math.isnan(value):
                reply.values.append(value)
        return [reply for reply in replies.values() if reply]

    def _column(self, rows: pa.Table, step: str, name: str) -> pa.ChunkedArray:
        return rows[name] if step == self._manifest.name else pc.struct_field(rows["input"], [step, name])

    def _unfinished_before(self, rows: pa.Table) -> dict[int, list[str]]:
        """By row, the replies of earlier steps that were cut off."""
        found: dict[int, list[str]] = {}
        for step in self._manifest.path:
            cut_off = pc.indices_nonzero(is_unfinished(self._column(rows, step, "finish_reason")))
            for name in ("content", "text"):
                texts = self._column(rows, step, name).take(cut_off).to_pylist()
                for row, text in zip(cut_off.to_pylist(), texts, strict=True):
                    found.setdefault(row, []).append((text or "").strip())
        return found

    def _reply(self, number: int, row: dict[str, Any], new_prompt: str | None, unfinished: list[str]) -> Reply | None:
        if row["prompt_messages"] is None:
            return self._leave_out("row(s) with no stored conversation, which only --format jsonl or table can export")
        if row["finish_reason"] in UNFINISHED:
            return self._leave_out(CUT_OFF)
        given = json.loads(row["prompt_options"] or "{}")
        messages = whole_conversation(row)
        first_turn = len(messages) - (len(json.loads(row["turns"])) if row["turns"] else 1)
        prompt, turns = messages[:first_turn], messages[first_turn:]
        if new_prompt is not None:
            first = next((turn for turn in prompt if turn["role"] == "user"), None)
            if first is None or not new_prompt.strip():
                return self._leave_out("reply(ies) for which --prompt is empty, or that follow no user turn")
            images, first["content"] = image_paths([first]), new_prompt
            try:
                first |= with_images([first], images)[0] if images else {}
            except RowError:
                return self._leave_out("reply(ies) for which --prompt has another number of <image> than of images")
        if any(_holds(turn, text) for text in unfinished for turn in prompt):
            return self._leave_out("conversation(s) in which an earlier turn was cut off")
        options = {name: given[name] for name in ("tools", "chat_template_kwargs") if given.get(name)}
        return Reply(row["id"], row["index"], number, prompt, self._in_form(row, turns, options), options)

    def _in_form(self, row: dict[str, Any], turns: list[Message], options: dict[str, Any]) -> list[Message]:
        model = self._lineage.model(self.step, row.get("step"))
        if row["turns"]:
            return [
                self._forms.of(turn, None, model, options) if turn["role"] == "assistant" else turn for turn in turns
            ]
        answer, content, text = turns[0], row["content"] or "", row["text"] or ""
        if not row["tool_calls"] and text.strip() != content.strip() and text.rstrip().endswith(content.strip()):
            answer.setdefault("reasoning_content", "")  # the model opened its reasoning and closed it at once
        return [self._forms.of(answer, answer["content"].removesuffix(content) + text, model, options)]

    def _pairs(self, replies: list[Reply]) -> Iterator[tuple[Reply, Line]]:
        """Each prompt's best and worst reply. Of equals, the first is taken."""
        prompts: dict[str, list[tuple[float, Reply]]] = {}
        for reply in replies:
            if reply.values:
                prompts.setdefault(reply.id, []).append((statistics.mean(reply.values), reply))
            else:
                self._leave_out("reply(ies) for which --by is null")
        for ranked in prompts.values():
            (high, best), (low, worst) = (pick(ranked, key=lambda each: each[0]) for pick in (max, min))
            if len(ranked) == 1:
                self._leave_out("prompt(s) with only one reply")
            elif high > low and content_digest(best.turns) != content_digest(worst.turns):
                yield best, {"prompt": best.prompt, "chosen": best.turns, "rejected": worst.turns, **best.options}
            else:
                self._leave_out("prompt(s) whose replies tie or read the same")

    def _leave_out(self, what: str) -> Reply | None:
        self._left_out[what] += 1
        return None


def _holds(turn: Message, reply: str) -> bool:
    """Whether a turn of a prompt is, or quotes, an earlier step's reply."""
    content = text_of(turn).strip()
    if len(reply) >= _SHORTEST_QUOTE:
        return reply in content
    return content == reply and bool(reply or (turn["role"] == "assistant" and not turn.get("tool_calls")))
