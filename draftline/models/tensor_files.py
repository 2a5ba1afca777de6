"""The tensors in safetensors files, each read only when it is called for."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftline.errors import RefusedError

Readers = dict[str, Callable[[], Tensor]]

_LANGUAGE_MODEL = re.compile(r"^model\.language_model\.(model\.)?|^language_model\.model\.")


def open_tensors(paths: Iterable[Path]) -> Readers:
    readers: Readers = {}
    for path in paths:
        try:
            # A mapped file's pages would stay resident beside the weights that were converted from them.
            file = safe_open(path, framework="pt", device="cpu", backend="pread")
        except (SafetensorError, OSError) as error:
            raise RefusedError(f"cannot read the weights in {path}: {error}") from None
        names = file.keys()
        readers |= {name: partial(_read, file, name) for name in names}
    return readers


def text_model_name(name: str) -> str:
    """Multimodal checkpoints nest the language model one level deeper, in one of two ways."""
    return _LANGUAGE_MODEL.sub("model.", name).removeprefix("language_model.")


def _read(file: Any, name: str) -> Tensor:
    try:
        return file.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise RefusedError(f"cannot read the tensor {name}: {error}") from None
