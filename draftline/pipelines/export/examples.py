"""The rows that the report shows in full."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from draftline.errors import DraftlineError
from draftline.images import thumbnail
from draftline.pipelines.export.figures import Place
from draftline.pipelines.export.json_lines import python_values
from draftline.pipelines.export.lineage import Lineage
from draftline.pipelines.export.row_values import RowValue, Scope
from draftline.pipelines.export.selection import is_condition
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.images import ImageStore
from draftline.pipelines.store.rows import FIXED_COLUMNS
from draftline.prompts.conversation import image_paths, text_of

# Columns of some kinds of step, which are too long for a heading or are shown elsewhere.
_NOT_IN_HEADING = ("embedding", "item", "duplicate_of", "duplicate_of_index", "contaminated_by", "contaminated_text")
_MOST_THUMBNAILS, _THUMBNAIL_PIXELS = 4, 160
_TOKEN_LISTS = (
    *("token_ids", "token_logprobs", "sampling_logprobs", "prompt_token_ids", "prompt_logprobs"),
    *("top_token_ids", "top_logprobs"),
)


@dataclass(frozen=True)
class Example:
    row: dict[str, Any]
    """The stored columns."""
    values: dict[str, Any]
    """The step's own columns, and the value of `--by`."""
    turns: list[tuple[str, str]]
    """The conversation as roles and texts. A row with no reply has its input's columns."""
    compared: str
    """The text that `dedup` or `decontaminate` looked at."""
    failed_keep: bool = False
    """Whether its `drop_reason` is a condition of `keep`."""
    thumbnails: Sequence[str] = ()
    """Of the prompt's first images, as data URLs."""

    @property
    def question(self) -> str:
        """The last thing that the model was asked."""
        return next((text for role, text in reversed(self.turns) if role in ("user", "input")), "")


class Examples:
    def __init__(
        self, folder: OutputFolder, lineage: Lineage, scope: Scope, by: RowValue | None, images: ImageStore
    ) -> None:
        manifest = folder.manifest
        self._folder, self._by, self._images = folder, by, images
        self._own = [name for name in scope.stored.names if name not in (*FIXED_COLUMNS, *_NOT_IN_HEADING)]
        # A step that only scores is shown with the reply that it scored.
        writer, writers = lineage.writer(manifest.name), lineage.writers()
        self._earlier = writers[-1] if writer and writers and writer.name not in writers else None
        self._compared = None
        if manifest.kind in ("dedup", "decontaminate") and (text := getattr(manifest.step, "text", None)):
            with contextlib.suppress(DraftlineError):  # it calls a function that the report was not given
                self._compared = RowValue(scope, "text", text)

    def read(self, units: Sequence[Unit], places: Mapping[str, list[Place]]) -> dict[str, list[Example]]:
        """Reads each part that is needed once."""
        wanted = {place for some in places.values() for place in some}
        found: dict[Place, Example] = {}
        for unit in units:
            if rows := [place.row for place in wanted if place.part == unit.number]:
                part = self._folder.read_part(unit)
                found |= {Place(unit.number, row): self._example(unit, part, row) for row in rows}
        return {title: [found[place] for place in some] for title, some in places.items()}

    def _example(self, unit: Unit, part: pa.Table, number: int) -> Example:
        one = part.slice(number, 1)
        row = {name: python_values(one[name])[0] for name in one.column_names if name not in _TOKEN_LISTS}
        if row["error_code"]:
            return Example(row, {}, [], "")
        values = {self._by.text: _value(self._by, part, number)} if self._by else {}
        values |= {name: row[name] for name in self._own}
        values = {name: value for name, value in values.items() if value is not None}
        reply = row["input"][self._earlier] if self._earlier else row
        turns = self._prompt(unit, reply, row) + _reply_turns(reply)
        compared = _value(self._compared, part, number) if self._compared else turns[-1][1]
        failed_keep = not row["kept"] and is_condition(self._folder.manifest, row["drop_reason"])
        return Example(row, values, turns, str(compared), failed_keep, self._thumbnails(reply))

    def _thumbnails(self, reply: dict[str, Any]) -> list[str]:
        paths = image_paths(json.loads(reply["prompt_messages"] or "[]"))[:_MOST_THUMBNAILS]
        return [thumbnail(data, _THUMBNAIL_PIXELS) for path in paths if (data := self._images.find(path))]

    def _prompt(self, unit: Unit, reply: dict[str, Any], row: dict[str, Any]) -> list[tuple[str, str]]:
        if reply["prompt_messages"]:
            return [turn for message in json.loads(reply["prompt_messages"]) for turn in _message_turns(message)]
        manifest, record = self._folder.manifest, row["input"] or {}
        column = manifest.plan.files[unit.file].prompt_column
        if manifest.input.template is None and isinstance(record.get(column), str):
            return [("input", record[column])]
        cells = (
            f"{name}: {value}" for name, value in record.items() if name not in manifest.path and value is not None
        )
        return [("input", "\n".join(cells))]


def _value(value: RowValue, part: pa.Table, number: int) -> Any:
    """Of one row. A window sees the row's siblings, so they are evaluated with it."""
    siblings = pc.equal(part["root_id"], part["root_id"][number]).to_numpy()
    return python_values(value.of(part.filter(siblings)).slice(int(siblings[:number].sum()), 1))[0]


def _reply_turns(reply: dict[str, Any]) -> list[tuple[str, str]]:
    if reply["turns"]:
        return [turn for message in json.loads(reply["turns"]) for turn in _message_turns(message)]
    if reply["content"] is None and "item" in reply:
        return [("item", str(reply["item"]))]
    message = {"role": "assistant", "reasoning_content": reply["reasoning"]}
    return _message_turns(message | {"content": reply["content"], "tool_calls": reply["tool_calls"]})


def _message_turns(message: dict[str, Any]) -> list[tuple[str, str]]:
    calls = [call.get("function", call) for call in message.get("tool_calls") or []]
    turns = [("reasoning", message.get("reasoning_content")), (message["role"], text_of(message))]
    turns += [("call", f"{call.get('name')}({call.get('arguments', '')})") for call in calls]
    return [(role, str(text)) for role, text in turns if text]
