"""A job's images. Each is stored once, under its digest, however many rows and steps show it."""

import hashlib
import re
from dataclasses import dataclass

from draftline.images import FORMATS, STORE_FOLDER
from draftline.pipelines.store.locations import Location, StorageError

_STORED_PATH = re.compile(rf"{STORE_FOLDER}/[0-9a-f]{{64}}\.({'|'.join(FORMATS.values())})")


def is_stored_path(path: str) -> bool:
    """Whether `path` has the form in which a job's rows name their images."""
    return bool(_STORED_PATH.fullmatch(path))


@dataclass(frozen=True)
class ImageStore:
    output: Location
    """The job's folder. For a recipe, that is the one above its steps'."""

    def add(self, name: str, data: bytes) -> str:
        """Stores a file under `Image.name`, and returns its path."""
        path = f"{STORE_FOLDER}/{name}"
        if self.find(path) is None:
            (self.output / path).write(data)
        return path

    def find(self, path: str) -> bytes | None:
        """None if there is no such file, or if it is damaged."""
        data = (self.output / path).read() if is_stored_path(path) else None
        return data if data and hashlib.sha256(data).hexdigest() in path else None

    def read(self, path: str) -> bytes:
        if (data := self.find(path)) is None:
            raise StorageError(
                f"the image {self.output / path} is missing or damaged; keep {STORE_FOLDER}/ with the job's folder, "
                "or run the job again in a new folder with --reuse"
            )
        return data
