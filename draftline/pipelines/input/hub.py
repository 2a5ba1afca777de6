"""Datasets on the Hugging Face hub, as `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from draftline.console import first_line
from draftline.errors import RefusedError
from draftline.pipelines.store.locations import Location, StorageError

_PREFIX = "hf://"
# A revision with slashes is percent-encoded, but for the hub's own kinds of reference.
_DATASET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(/.*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubLocation(Location):
    """Only ever read. Each process finds its own token where huggingface_hub keeps it."""

    def __str__(self) -> str:
        return f"{_PREFIX}{self.path}"

    def sibling(self, path: str) -> "HubLocation":
        return HubLocation(path)

    @property
    def fs(self) -> Any:
        from huggingface_hub import HfFileSystem

        return HfFileSystem()

    @contextlib.contextmanager
    def explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (isinstance(error, OSError) or is_hub_error(error)):
                raise
            remedy = "check the name, the revision, the network and, for a private or gated dataset, HF_TOKEN"
            cause = re.sub(r"\?\S+", "", first_line(error))  # a download's address is signed
            raise StorageError(f"cannot {action} {self}: {cause}; {remedy}") from None


def is_hub_error(error: Exception) -> bool:
    return type(error).__module__.startswith(("huggingface_hub", "httpx"))


def locate(given: str) -> Location:
    """Where an entry of `input.paths` is."""
    return HubLocation(pinned(given).removeprefix(_PREFIX)) if given.startswith(_PREFIX) else Location.parse(given)


def pinned(given: str, earlier: str | None = None) -> str:
    """`given` at one commit: its own, else that of `earlier` in the same dataset, else its branch's latest."""
    if not given.startswith(_PREFIX):
        return given
    if not (match := _DATASET.fullmatch(given)):
        raise RefusedError("write a dataset on the hub as hf://datasets/OWNER/NAME, then any @REVISION and /PATH")
    dataset, revision, below = match.groups()
    if not _COMMIT.fullmatch(revision or ""):
        before = _DATASET.fullmatch(earlier or "")
        revision = before[2] if before and before[1] == dataset else _latest_commit(dataset, revision)
    return f"{_PREFIX}datasets/{dataset}@{revision}{(below or '').rstrip('/')}"


def _latest_commit(dataset: str, revision: str | None) -> str | None:
    from huggingface_hub import HfApi

    with HubLocation(f"datasets/{dataset}").explained("read"):
        return HfApi().dataset_info(dataset, revision=revision and unquote(revision), timeout=30).sha
