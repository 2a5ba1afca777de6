"""Named tensors, read one at a time and checked against the shapes that the config implies."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint


class Weights:
    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        # Multimodal checkpoints nest the language model one level deeper. Their vision weights are never read.
        self._readers = {name.replace("model.language_model.", "model.", 1): read for name, read in readers.items()}
        self._unread = set(self._readers)

    @classmethod
    def open(cls, checkpoint: Checkpoint) -> "Weights":
        return cls.from_files(checkpoint.weight_files)

    @classmethod
    def from_files(cls, paths: Iterable[Path]) -> "Weights":
        readers: dict[str, Callable[[], Tensor]] = {}
        for path in paths:
            try:
                file = safe_open(path, framework="pt", device="cpu")
            except (SafetensorError, OSError) as error:
                raise RefusedError(f"cannot read the weights in {path}: {error}") from None
            names = file.keys()
            readers |= {name: partial(file.get_tensor, name) for name in names}
        return cls(readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def get(self, name: str, *shape: int) -> Tensor:
        """The tensor in its stored dtype, on the CPU."""
        if name not in self._readers:
            raise RefusedError(f"the checkpoint lacks the tensor {name}")
        tensor = self._readers[name]()
        if tensor.shape != shape:
            raise RefusedError(
                f"the tensor {name} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        self._unread.discard(name)
        return tensor

    def refuse_unread(self, prefix: str) -> None:
        """A tensor that nothing used means an option that we would silently get wrong."""
        unread = sorted(name for name in self._unread if name.startswith(prefix) and not name.endswith("inv_freq"))
        if unread:
            raise RefusedError(f"the native engine has no use for the checkpoint's tensor {unread[0]}")
