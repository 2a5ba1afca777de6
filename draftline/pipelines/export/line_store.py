"""An export's lines, held on disk until all are known.

How the first line is written depends on the last: whether ids need an index, which columns there are, and their types.
"""

import hashlib
import json
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from draftline.errors import RefusedError
from draftline.pipelines.export.images import IMAGES, data_urls, has_images, in_vision_layout, with_image_column
from draftline.pipelines.export.json_lines import MESSAGE_LISTS, TEMPLATE_OPTIONS, Line, encode, python_values
from draftline.pipelines.export.scratch import scratch_database, writing_scratch
from draftline.pipelines.store.images import ImageStore
from draftline.pipelines.store.rows import candidate_ids

_PLAIN_MESSAGE = pa.struct({"role": pa.string(), "content": pa.string()})
_LINES_WITH_IMAGES_AT_A_TIME = 32
_CALL_IDS = ("id", "tool_call_id")


class Lines(NamedTuple):
    """The lines that one part gives."""

    keys: pa.Table
    """`id`, `index` and `root_id`."""
    conversations: list[Line]
    columns: dict[str, pa.ChunkedArray]
    """The user's own."""
    has_siblings: bool
    """Whether several lines can have one id. If any part's can, all ids end in their index."""

    def take(self, rows: np.ndarray) -> "Lines":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return Lines(self.keys.take(rows), [self.conversations[row] for row in rows], columns, self.has_siblings)


class LineStore:
    def __init__(self, folder: Path, parts: Iterable[Lines], images: ImageStore, *, unique: bool) -> None:
        """Reads all of `parts`. With `unique`, a line that repeats an earlier one is dropped."""
        self._path, self._count = folder / "lines", 0
        self._names: set[str] = set()
        self._plain_messages = True
        self._has_siblings = self._has_images = False
        self._images = images
        with writing_scratch(), self._path.open("wb") as file:
            for lines in parts:
                self._survey(lines)
                pickle.dump(lines, file)
        self._wanted = self._first_of_each() if unique else np.ones(self._count, bool)
        self.repeats = self._count - int(self._wanted.sum())

    def lines(self) -> Iterator[Line]:
        for part in self._parts():
            columns = {name: python_values(column) for name, column in part.columns.items()}
            for row, (line_id, conversation) in enumerate(
                zip(self._ids(part).to_pylist(), part.conversations, strict=True)
            ):
                conversation = self._filled(conversation)
                if self._has_images:
                    conversation[IMAGES] = data_urls(self._images, conversation[IMAGES])
                yield {"id": line_id, **conversation, **{name: each[row] for name, each in columns.items()}}

    def tables(self) -> Iterator[tuple[pa.Table, pa.ChunkedArray]]:
        """Each part's lines as a table, with their source rows' ids."""
        names = [name for name in (*MESSAGE_LISTS, *TEMPLATE_OPTIONS) if name in self._names]
        for part in self._parts():
            conversations = list(map(self._filled, part.conversations))
            columns = {name: self._column(name, [each.get(name) for each in conversations]) for name in names}
            table = pa.table({"id": self._ids(part), **columns, **part.columns})
            if self._has_images:
                table = with_image_column(table, 1 + len(names), self._images, [each[IMAGES] for each in conversations])
            yield table, part.keys["root_id"]

    def _survey(self, lines: Lines) -> None:
        self._count += len(lines.conversations)
        self._has_siblings |= lines.has_siblings
        for conversation in lines.conversations:
            self._names.update(conversation)
            messages = (message for name in MESSAGE_LISTS for message in conversation.get(name, []))
            self._plain_messages = self._plain_messages and all(map(_is_plain, messages))
            self._has_images = self._has_images or (not self._plain_messages and has_images(conversation))
        if self._has_images and IMAGES in map(str.lower, lines.columns):
            raise RefusedError(f"--column {IMAGES}: the export has a column of that name; choose another", "--column")

    def _stored(self) -> Iterator[tuple[int, Lines]]:
        """Each part's lines, after the number of its first."""
        with self._path.open("rb") as file:
            start = 0
            while file.peek(1):
                yield start, (lines := pickle.load(file))
                start += len(lines.conversations)

    def _parts(self) -> Iterator[Lines]:
        for start, lines in self._stored():
            rows = np.flatnonzero(self._wanted[start : start + len(lines.conversations)])
            pieces = 1 + len(rows) // _LINES_WITH_IMAGES_AT_A_TIME if self._has_images else 1
            yield from map(lines.take, np.array_split(rows, pieces))

    def _first_of_each(self) -> np.ndarray:
        """For each line, whether it is the first with its conversation or, if it has none, with its columns."""
        wanted = np.zeros(self._count, bool)
        with scratch_database() as database:
            database.execute("CREATE TABLE digests (number BIGINT, digest BLOB)")
            for start, lines in self._stored():
                values = (
                    lines.conversations
                    if self._names
                    else zip(*map(python_values, lines.columns.values()), strict=True)
                )
                digests = pa.array(map(content_digest, values), pa.binary())
                numbers = np.arange(start, start + len(digests))
                database.from_arrow(pa.table({"number": numbers, "digest": digests})).insert_into("digests")
            for batch in database.sql("SELECT min(number) FROM digests GROUP BY digest").to_arrow_reader():
                wanted[batch[0].to_numpy()] = True
        return wanted

    def _ids(self, lines: Lines) -> pa.ChunkedArray:
        return candidate_ids(lines.keys) if self._has_siblings else lines.keys["id"]

    def _filled(self, conversation: Line) -> Line:
        """TRL unpacks `chat_template_kwargs`, so once one line has them, no line's may be null."""
        if self._has_images:
            conversation = in_vision_layout(conversation)
        if "chat_template_kwargs" in self._names:
            return conversation | {"chat_template_kwargs": conversation.get("chat_template_kwargs", {})}
        return conversation

    def _column(self, name: str, values: list[Any]) -> pa.Array:
        """Objects get Arrow's JSON type. A struct would pad each with the others' keys, which templates then show."""
        if name in MESSAGE_LISTS and self._plain_messages:
            return pa.array(values, pa.list_(_PLAIN_MESSAGE))
        if name == "chat_template_kwargs":
            return pa.array(map(_json_text, values), pa.json_())
        texts = [value and list(map(_json_text, value)) for value in values]
        return pa.array(texts, pa.list_(pa.string())).cast(pa.list_(pa.json_()))


def content_digest(value: Any) -> bytes:
    """The same for two conversations or messages that differ only in the ids of their calls."""
    return hashlib.blake2b(encode({"": _without_call_ids(value)}), digest_size=16).digest()


def _without_call_ids(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_call_ids, value))
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if key not in _CALL_IDS}
    return {
        key: _without_call_ids(item) if key in (*MESSAGE_LISTS, "tool_calls") else item for key, item in kept.items()
    }


def _is_plain(message: Line) -> bool:
    return message.keys() == {"role", "content"} and isinstance(message["content"], str)


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
