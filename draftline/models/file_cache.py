"""Remembering, across processes and runs, what was slow to work out from files that have not changed since."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# File systems round their times, some to 2 seconds, so a newer file could change again and keep the same stamp.
_SETTLED_NS = 2 * 10**9

_in_process: dict[str, Any] = {}


def stamp(path: Path) -> tuple[str, int, int, int, int]:
    """What tells, without reading it, that a file is still the same. No copying tool can set the last value, ctime."""
    status = path.stat()
    return os.path.realpath(path), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def remembered(question: Any, paths: Iterable[Path], compute: Callable[[], T]) -> T:
    """The result of `compute`, which is called once for each `question` and state of the files.

    `question` names all else that the result depends on. Both must be JSON values. An exception is not remembered.
    """
    stamps = [stamp(path) for path in paths]
    if any(time.time_ns() - changed < _SETTLED_NS for *_, changed in stamps):
        return compute()
    key = hashlib.sha256(json.dumps([question, stamps]).encode()).hexdigest()
    if key not in _in_process:
        _in_process[key] = _stored(key, compute)
    return _in_process[key]


def _stored(key: str, compute: Callable[[], T]) -> T:
    """Read the entry, or compute and write it. A cache that cannot be used costs only time."""
    from filelock import FileLock
    from huggingface_hub import constants

    entry = Path(constants.HF_ASSETS_CACHE, "draftline", f"{key}.json")
    with ExitStack() as stack:
        with suppress(OSError):  # the lock lets one of a machine's actors read a large file for all of them
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
        with suppress(OSError, ValueError):  # an entry that was cut short is not JSON
            return json.loads(entry.read_bytes())["value"]
        value = compute()
        with suppress(OSError):
            entry.write_text(json.dumps({"value": value}))
        return value
