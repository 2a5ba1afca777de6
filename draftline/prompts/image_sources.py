"""The ways in which a row names an image, and where a column's images go in a prompt."""

import base64
import binascii
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from draftline.errors import RowError, invalid_row, shortened
from draftline.images import Image, check_bytes

IMAGE_MARKER = "<image>"
"""Stands for an image in a text, as in LLaVA's datasets."""
IMAGE_PARTS = ("image", "image_url", "input_image")
"""The types of content part that hold one: transformers', and those of OpenAI's two APIs."""
_SOURCE_KEYS = ("image", "image_url", "bytes", "base64", "url", "path")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
# How the files of each format that is read begin in base64. Other text is a path.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|UklGR|R0lGOD|Qk|SUkq|TU0A)[A-Za-z0-9+/=\s]{40,}")


class ImageReader:
    """Reads an image that a row holds itself. It opens no file and no URL, so any caller's rows are safe with it."""

    def read(self, given: Any) -> Image:
        """Reads an image from a content part, a `datasets` struct, a PIL image, bytes or text. Raises `RowError`."""
        import PIL.Image

        source = source_of(given)
        if isinstance(source, Image):
            return source
        if isinstance(source, PIL.Image.Image):
            return self._keep(Image.from_pil(source))
        if (data := inline_bytes(source)) is not None:
            return self._keep(Image.of(data))
        if source is None:
            raise invalid_row("an image part holds no image, and no column gives one for it", "image")
        if not isinstance(source, str | os.PathLike):
            raise invalid_row(f"an image cannot be read from a value of the type {type(source).__name__}", "image")
        return self._read_named(os.fspath(source))

    def read_part(self, part: Mapping[str, Any]) -> dict[str, Any]:
        """Converts any image part to our one form. OpenAI's `detail` stays, for a model behind a URL."""
        nested = part.get("image_url")
        detail = (nested if isinstance(nested, Mapping) else part).get("detail")
        return image_part(self.read(part)) | ({"detail": detail} if isinstance(detail, str) else {})

    def read_all(self, prompt: Any) -> Any:
        """Returns `prompt` with an `Image` in each image part. Raises `RowError`."""
        if not has_images(prompt):
            return prompt
        messages = list(map(with_image_parts, prompt))
        for at, message in enumerate(messages):
            if parts := _parts(message):
                read = [self.read_part(part) if is_image_part(part) else part for part in parts]
                messages[at] = {**message, "content": read}
        return messages

    def _keep(self, image: Image) -> Image:
        return image

    def _read_named(self, name: str) -> Image:
        """Reads the image at a path or a URL."""
        raise invalid_row("an image must be given as a data URL here: data:image/png;base64,...", "image")


class LocalImageReader(ImageReader):
    """A reader that also opens this machine's files. It is for `LLM`, whose caller could open them itself."""

    def _read_named(self, name: str) -> Image:
        if is_url(name):
            raise invalid_row("LLM fetches no URL; give the image itself, or the path of its file", "image")
        return Image.of(read_file(Path(name.removeprefix("file://")).expanduser()))


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise missing_image(path)
        check_bytes(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise invalid_row(f"cannot read the image {shortened(path, 200)}: {error.strerror}", "image") from None


def missing_image(path: object) -> RowError:
    return invalid_row(f"there is no image file at {shortened(path, 200)}", "image")


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def source_of(given: Any) -> Any:
    """What a content part or a struct holds. None for a placeholder, as TRL writes them."""
    while isinstance(given, Mapping):
        given = next((given[key] for key in _SOURCE_KEYS if not _is_blank(given.get(key))), None)
    return given


def inline_bytes(source: Any) -> bytes | None:
    """The file that `source` holds as bytes, as a data URL or in bare base64. None for anything else."""
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not isinstance(source, str):
        return None
    if prefix := _DATA_URL.match(source):
        source = source[prefix.end() :]
    elif source[:5].lower() == "data:":
        raise invalid_row("an image's data URL must be in base64: data:image/png;base64,...", "image")
    elif not _BARE_BASE64.fullmatch(source):
        return None
    check_bytes(len(source) * 3 // 4 - 2)
    try:
        return base64.b64decode("".join(source.split()) + "==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise invalid_row("the image is not valid base64", "image") from None


def image_part(image: Any) -> dict[str, Any]:
    return {"type": "image", "image": image}


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def has_images(prompt: Any) -> bool:
    if not isinstance(prompt, list | tuple) or not prompt or not isinstance(prompt[0], Mapping):
        return False
    messages = (message for message in prompt if isinstance(message, Mapping))
    return any(_is_filled(message.get("images")) or any(map(is_image_part, _parts(message))) for message in messages)


def with_image_parts(message: Any) -> Any:
    """Moves the images that Ollama lists beside a message's content into the content, before its text."""
    if not isinstance(message, Mapping) or not (images := images_of(message.get("images"))):
        return message
    content = message.get("content")
    rest = _parts(message) or ([{"type": "text", "text": content}] if content else [])
    others = {key: value for key, value in message.items() if key != "images"}
    return {**others, "content": [*map(image_part, images), *rest]}


def images_of(cell: Any) -> list[Any]:
    """The images in a cell: none, one, a list, or the JSON text of a list, as a CSV cell holds it."""
    if isinstance(cell, str) and re.match(r'\s*\[\s*["{\]]', cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise invalid_row('a list of images must be valid JSON, as in ["a.png", "b.png"]', "image") from None
    if isinstance(cell, list | tuple):
        return list(cell)
    return [] if _is_blank(source_of(cell)) else [cell.strip() if isinstance(cell, str) else cell]


def with_images(messages: list[Any], images: list[Any]) -> list[Any]:
    """Puts a column's images where the messages have placeholders, or else before the first user's text.

    A placeholder is `<image>` in a text or an image part that holds nothing. A single one takes all the images.
    """
    split = [_with_placeholders(message) for message in messages]
    places = sum(_is_placeholder(part) for message in split for part in _parts(message))
    if not places:
        return _before_first_question(messages, images) if images else messages
    if places != len(images) and not (places == 1 and images):
        raise invalid_row(f"the prompt has {places} place(s) for an image, but the row has {len(images)}", "image")
    groups = iter([images] if places == 1 else [[image] for image in images])

    def filled(parts: list[Any]) -> Iterator[Any]:
        for part in parts:
            yield from map(image_part, next(groups)) if _is_placeholder(part) else [part]

    return [{**each, "content": list(filled(_parts(each)))} if _parts(each) else each for each in split]


def _with_placeholders(message: Any) -> Any:
    """Replaces each `<image>` in a message's text by an empty image part. A model's own reply is left as it is."""
    if not isinstance(message, Mapping) or message.get("role") == "assistant":
        return message
    content = message.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else _parts(message)
    split: list[Any] = []
    for part in parts:
        text = part.get("text") if isinstance(part, Mapping) and not is_image_part(part) else None
        if not isinstance(text, str) or IMAGE_MARKER not in text:
            split.append(part)
            continue
        for piece in filter(None, re.split(f"({IMAGE_MARKER})", text)):
            split.append({"type": "image"} if piece == IMAGE_MARKER else {"type": "text", "text": piece})
    return message if split == parts else {**message, "content": split}


def _before_first_question(messages: list[Any], images: list[Any]) -> list[Any]:
    for at, message in enumerate(messages):
        if isinstance(message, Mapping) and message.get("role") == "user":
            shown = with_image_parts({**with_image_parts(message), "images": images})
            return [*messages[:at], shown, *messages[at + 1 :]]
    raise invalid_row("the row has images, but its messages have no user's turn to show them in", "image")


def _is_placeholder(part: Any) -> bool:
    return is_image_part(part) and source_of(part) is None


def _parts(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(content) if isinstance(content, list | tuple) else []


def _is_filled(value: Any) -> bool:
    return not _is_blank(value) and not (isinstance(value, list | tuple) and not value)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | bytes) and (not value or value.isspace()))
