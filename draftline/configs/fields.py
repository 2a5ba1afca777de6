"""Types of value that several sections have."""

import json
import os
from typing import Annotated, Any

from pydantic import BeforeValidator


def as_stored(value: Any) -> Any:
    """Returns `value` as a manifest will hold it in JSON, so that a resume finds no change. Raises `ValueError`."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        raise ValueError("give only values that JSON can hold") from None


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _paths_as_text(value: Any) -> list[Any]:
    return [_path_as_text(path) for path in (value if isinstance(value, list | tuple) else [value])]


PathText = Annotated[str, BeforeValidator(_path_as_text)]
"""A path, given as text or as a `pathlib.Path`."""
Paths = Annotated[list[str], BeforeValidator(_paths_as_text)]
"""One path, or a list of them."""
