"""Images in an export, laid out as TRL's trainers take them: a list of images, and a placeholder for each."""

import json
from collections.abc import Iterable

import pyarrow as pa

from draftline.images import as_data_url, plain_file
from draftline.pipelines.export.json_lines import MESSAGE_LISTS, Line
from draftline.pipelines.store.images import ImageStore
from draftline.prompts.chat.messages import parts_of
from draftline.prompts.conversation import image_paths

IMAGES = "images"
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
# `datasets` decodes a column as images only if the file's metadata says so.
_FEATURES = {"info": {"features": {IMAGES: {"feature": {"_type": "Image"}, "_type": "List"}}}}


def has_images(conversation: Line) -> bool:
    return any(image_paths(conversation.get(name, [])) for name in MESSAGE_LISTS)


def in_vision_layout(conversation: Line) -> Line:
    """With every content as parts, and the images' stored paths in `images`. A line with none has an empty list."""
    lists = {name: conversation[name] for name in MESSAGE_LISTS if name in conversation}
    paths = [path for messages in lists.values() for path in image_paths(messages)]
    return (
        conversation
        | {name: list(map(_with_placeholders, messages)) for name, messages in lists.items()}
        | {IMAGES: paths}
    )


def data_urls(store: ImageStore, paths: Iterable[str]) -> list[str]:
    return [as_data_url(*plain_file(store.read(path))) for path in paths]


def with_image_column(table: pa.Table, position: int, store: ImageStore, paths: list[list[str]]) -> pa.Table:
    """`paths` has an entry for each row. The files show any program what the model saw."""
    files = {}
    for path in {path for each in paths for path in each}:
        extension, data = plain_file(store.read(path))
        files[path] = {"bytes": data, "path": f"{path.partition('/')[2].partition('.')[0]}.{extension}"}
    column = pa.array([[files[path] for path in each] for each in paths], pa.list_(_IMAGE))
    return table.add_column(position, IMAGES, column).replace_schema_metadata({"huggingface": json.dumps(_FEATURES)})


def _with_placeholders(message: Line) -> Line:
    parts = parts_of(message | {"content": message.get("content") or ""})
    return message | {"content": [{"type": "image"} if part["type"] == "image" else part for part in parts]}
