"""Datasets on the Hugging Face hub, as `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from draftline.console import first_line
from draftline.errors import RefusedError
from draftline.pipelines.store.locations import Location, StorageError
from draftline.pipelines.store.outages import PASSING_STATUSES, Service

_PREFIX = "hf://"


def _may_pass(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status in PASSING_STATUSES if status else type(error).__module__.startswith("httpx")


_HUB = Service("the hub", _may_pass)


class HubLocation(Location):
    """Only ever read. Each process finds its own token where huggingface_hub keeps it."""

    def __str__(self) -> str:
        return f"{_PREFIX}{self.path}"

    @property
    def service(self) -> Service:
        return _HUB

    @property
    def fs(self) -> Any:
        from huggingface_hub import HfFileSystem

        return HfFileSystem()

    @contextlib.contextmanager
    def explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (isinstance(error, OSError) or type(error).__module__.startswith(("huggingface_hub", "httpx"))):
                raise
            remedy = "check the name, the revision, the network and, for a private or gated dataset, HF_TOKEN"
            cause = re.sub(r"\?\S+", "", first_line(error))  # a download's address is signed
            raise StorageError(f"cannot {action} {self}: {cause}; {remedy}") from None


def locate(given: str, earlier: str | None = None) -> Location:
    """Where a path is. A hub dataset is at the commit that it names, else that of `earlier`, else its latest."""
    if not given.startswith(_PREFIX):
        return Location.parse(given)
    from huggingface_hub import HfApi

    uri = _parse(given)
    if not re.fullmatch(r"[0-9a-f]{40}", uri.revision or ""):
        if earlier and earlier.startswith(_PREFIX) and _parse(earlier).id == uri.id:
            commit = _parse(earlier).revision
        else:
            dataset = HubLocation(f"datasets/{uri.id}")
            commit = dataset.attempt("read", HfApi().dataset_info, uri.id, revision=uri.revision, timeout=30).sha
        uri = replace(uri, revision=commit)
    return HubLocation(uri.to_uri().removeprefix(_PREFIX))


def _parse(given: str) -> Any:
    from huggingface_hub import parse_hf_uri

    with contextlib.suppress(ValueError):
        if (uri := parse_hf_uri(given)).type == "dataset":
            return uri
    raise RefusedError("write a dataset on the hub as hf://datasets/OWNER/NAME, then any @REVISION and /PATH")
