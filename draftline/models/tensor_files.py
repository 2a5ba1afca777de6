"""The tensors in safetensors files, each read only when it is called for."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftline.errors import RefusedError

Readers = dict[str, Callable[[], Tensor]]

_LANGUAGE_MODEL = re.compile(r"^model\.(language_model\.(model\.)?|text_model\.)|^language_model\.model\.")


def open_tensors(paths: Iterable[Path]) -> Readers:
    readers: Readers = {}
    for path in paths:
        try:
            opened = path.stat()
            # A mapped file's pages would stay resident beside the weights that were converted from them.
            file = safe_open(path, framework="pt", device="cpu", backend="pread")
        except (SafetensorError, OSError) as error:
            raise RefusedError(f"cannot read the weights in {path}: {error}") from None
        names = file.keys()
        readers |= {name: partial(_read, file, name, path, opened) for name in names}
    return readers


def text_model_name(name: str) -> str:
    """A tensor's name as a text model has it.

    Multimodal checkpoints nest the language model one level deeper, under one of several names.
    """
    return _LANGUAGE_MODEL.sub("model.", name).removeprefix("language_model.")


def _read(file: Any, name: str, path: Path, opened: os.stat_result) -> Tensor:
    try:
        tensor = file.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise RefusedError(f"cannot read the tensor {name}: {error}") from None
    # An open file keeps its bytes when it is deleted or replaced, but not when it is overwritten in place.
    with suppress(OSError):
        now = path.stat()
        if now.st_ino == opened.st_ino and now.st_mtime_ns != opened.st_mtime_ns:
            raise RefusedError(
                f"{path} was overwritten while the model was in use; run from a copy that stays as it is"
            )
    return tensor
