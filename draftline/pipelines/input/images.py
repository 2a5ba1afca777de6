"""The images that a job's rows name: finding them, within the folder that is allowed, and storing each once."""

import hashlib
import os
import posixpath
import re
import time
import urllib.request
from dataclasses import dataclass, replace
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import pyarrow as pa
import pyarrow.compute as pc
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from draftline.configs import InputConfig
from draftline.errors import RefusedError, RowError, invalid_row, shortened
from draftline.images import Image, check_bytes, file_name
from draftline.pipelines.input.hub import locate
from draftline.pipelines.store.images import ImageStore
from draftline.pipelines.store.locations import Location, StorageError
from draftline.pipelines.store.outages import PASSING_STATUSES
from draftline.prompts.columns import (
    CONVERSATION_COLUMNS,
    HISTORY_COLUMNS,
    fold,
    image_candidates,
    prompt_candidates,
)
from draftline.prompts.image_sources import ImageReader, inline_bytes, is_url, missing_image, read_file

FETCH_TIMEOUT_S = 30
_FETCH_ATTEMPTS = 3
_FETCHED_BYTES_AT_ONCE = 2**16
_IMAGE_KEYS = ("image", "images", "image_url", "url", "base64")
_DATA_URL_IN_JSON = re.compile(r'(?<=[^\\]")data:image/[^",]*,[A-Za-z0-9+/=]*(?=")')


@dataclass(frozen=True)
class JobImages:
    """Where a job's images come from and go to. Every process has a copy."""

    config: InputConfig
    folder: Location | None = None
    """The inputs' common folder, if the rows come from files."""
    root: Location | None = None
    """No path may lead outside it."""
    store: ImageStore | None = None
    seen: Location | None = None
    """Records which image each path or URL gave, so that it is read once and every step sees the same."""

    @classmethod
    def of(cls, config: InputConfig, folder: Location | None = None) -> "JobImages":
        root = locate(config.image_root) if config.image_root else folder
        if config.image_root and root and not root.is_remote and not os.path.isdir(root.path):
            raise RefusedError(f"input.image_root, {root}, is not a folder; check the path", "image_root")
        return cls(config, folder, root)

    def kept_in(self, store: ImageStore | None, staging: Location | None) -> "JobImages":
        return replace(self, store=store, seen=staging / "images-seen" if staging else None)

    def reader(self, file_name: str) -> ImageReader:
        """For the rows of the input file of that name."""
        return _Reader(self, self.folder / posixpath.dirname(file_name) if self.folder else self.root)

    def without_bytes(self, inputs: pa.StructArray) -> pa.StructArray:
        """The `input` column with its inline images moved to the store, since every candidate repeats that column."""
        config, columns = self.config, inputs.flatten()
        of_images = set(map(fold, image_candidates(config)))
        of_messages = {*map(fold, prompt_candidates(config)), *CONVERSATION_COLUMNS, *HISTORY_COLUMNS, "body"}
        is_changed = False
        for at, field in enumerate(inputs.type if self.store else ()):
            name = fold(field.name)
            if name in of_images or (name in of_messages and _may_hold_images(columns[at])):
                values = [self._moved(value, name in of_images) for value in columns[at].to_pylist()]
                columns[at], is_changed = pa.array(values, field.type), True
        return (
            pa.StructArray.from_arrays(columns, fields=list(inputs.type), mask=inputs.is_null())
            if is_changed
            else inputs
        )

    def _moved(self, value: Any, is_image: bool) -> Any:
        if isinstance(value, list):
            return [self._moved(item, is_image) for item in value]
        if isinstance(value, dict) and isinstance(value.get("bytes"), bytes) and "path" in value:
            stored = self._stored_path(value["bytes"])
            return value | {"bytes": None, "path": value["path"] or stored} if stored else value
        if isinstance(value, dict):
            return {key: self._moved(item, key in _IMAGE_KEYS) for key, item in value.items()}
        if is_image and (stored := self._stored_path(value)):
            return stored
        if isinstance(value, str) and value.startswith(("[", "{")):  # JSON text, as a Batch request's body is
            return _DATA_URL_IN_JSON.sub(lambda url: self._stored_path(url[0]) or url[0], value)
        return value

    def _stored_path(self, value: Any) -> str | None:
        """None unless `value` holds an image. A bad one stays where it is, and its row reports it."""
        assert self.store
        try:
            data = inline_bytes(value)
            return None if data is None else self.store.add(file_name(data), data)
        except RowError:
            return None


class _Reader(ImageReader):
    def __init__(self, job: JobImages, folder: Location | None) -> None:
        self._job, self._folder = job, folder

    def _keep(self, image: Image) -> Image:
        if not (store := self._job.store):
            return image
        return replace(image, read=partial(store.read, store.add(image.name, image.read())))

    def _read_named(self, name: str) -> Image:
        store, seen = self._job.store, self._job.seen
        if store and (data := store.find(name)):  # as in the conversation that an earlier step had
            return self._keep(Image.of(data))
        if is_url(name) and not self._job.config.fetch_images:
            raise invalid_row("the image is a URL; to have the job fetch it, set input.fetch_images: true", "image")
        place = name if is_url(name) else self._allowed(name)
        load = partial(_fetch, place) if isinstance(place, str) else partial(_read_stored, place)
        if not (store and seen):
            return replace(Image.of(load()), read=load)
        record = seen / hashlib.sha256(str(place).encode(errors="backslashreplace")).hexdigest()
        if data := store.find((record.read() or b"").decode()):
            return self._keep(Image.of(data))
        image = self._keep(Image.of(load()))
        record.write(str(image).encode())
        return image

    def _allowed(self, name: str) -> Location:
        """Where a path leads, once links and `..` are followed."""
        root, folder = self._job.root, self._folder
        if root is None or folder is None:
            raise invalid_row("the image is a path; set input.image_root to the folder that holds it", "image")
        if "\0" in name:
            raise missing_image(repr(name))
        if "://" in name and not name.startswith("file://"):
            scheme, _, path = name.partition("://")
            is_same_service = str(root).startswith(f"{scheme}://")
        else:
            path = posixpath.join(folder.path, name.removeprefix("file://"))
            is_same_service = folder.service is root.service
        resolve = posixpath.normpath if root.is_remote else os.path.realpath
        if not (is_same_service and f"{resolve(path)}/".startswith(f"{resolve(root.path).rstrip('/')}/")):
            problem = f"the image {shortened(name, 100)} lies outside {shortened(root, 150)}"
            raise invalid_row(f"{problem}; set input.image_root to a folder that holds it", "image")
        return root.sibling(resolve(path))


def _may_hold_images(column: pa.Array) -> bool:
    """A quick look, which spares a column of text any further work."""
    if column.type in (pa.string(), pa.large_string()):
        return bool(pc.any(pc.match_substring(column, '"data:image/')).as_py())
    return any(f"{key}: " in str(column.type) for key in _IMAGE_KEYS)


def _read_stored(place: Location) -> bytes:
    if not place.is_remote:
        return read_file(Path(place.path))
    try:
        if not place.exists():
            raise missing_image(place)
        check_bytes(place.attempt("read", place.fs.size, place.path) or 0)
        return place.read() or b""
    except StorageError as error:
        raise invalid_row(str(error), "image") from None


def _fetch(url: str) -> bytes:
    try:
        return _download(url)
    except (OSError, ValueError, HTTPException) as error:
        # The rest of a URL may hold a password or a signature, and so may the text of a `ValueError`.
        cause = shortened(error, 150) if isinstance(error, OSError) else type(error).__name__
        host = urlsplit(url).hostname if isinstance(error, OSError) else "its URL"
        raise invalid_row(f"cannot fetch the image from {host}: {cause}", "image") from None


def _may_pass(error: BaseException) -> bool:
    return getattr(error, "code", None) in PASSING_STATUSES or isinstance(error, ConnectionError | HTTPException)


@retry(
    retry=retry_if_exception(_may_pass), stop=stop_after_attempt(_FETCH_ATTEMPTS), wait=wait_exponential(), reraise=True
)
def _download(url: str) -> bytes:
    opener = urllib.request.OpenerDirector()  # with no handler for ftp: or file:, so that no redirect leads there
    for handler in ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPDefaultError", "HTTPRedirect"):
        opener.add_handler(getattr(urllib.request, f"{handler}Handler")())
    opener.add_handler(urllib.request.HTTPErrorProcessor())
    data, deadline = bytearray(), time.monotonic() + FETCH_TIMEOUT_S
    with opener.open(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=FETCH_TIMEOUT_S) as reply:
        while piece := reply.read1(_FETCHED_BYTES_AT_ONCE):
            data += piece
            check_bytes(len(data))
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took over {FETCH_TIMEOUT_S} seconds")
    return bytes(data)
