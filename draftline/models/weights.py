"""Named tensors, read one at a time and checked against the shapes that the config implies."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from torch import Tensor

from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.models.dequantization import QuantizedFormat
from draftline.models.lora import check_lora, merge_lora
from draftline.models.tensor_files import open_tensors, text_model_name


def check_weights(checkpoint: Checkpoint) -> None:
    """Refuse a quantised format or an adapter that cannot be loaded. The model's weights need not be downloaded."""
    QuantizedFormat.parse(checkpoint.text_config)
    if checkpoint.adapter:
        check_lora(checkpoint.adapter)


class Weights:
    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._readers = {text_model_name(name): read for name, read in readers.items()}
        self._unread = set(self._readers)

    @classmethod
    def open(cls, checkpoint: Checkpoint) -> "Weights":
        """The checkpoint's tensors, decoded if they are quantised, with its adapter merged in."""
        check_weights(checkpoint)
        readers = {text_model_name(name): read for name, read in open_tensors(checkpoint.weight_files).items()}
        if quantized := QuantizedFormat.parse(checkpoint.text_config):
            readers = quantized.decoded(readers)
        return cls(merge_lora(readers, checkpoint.adapter) if checkpoint.adapter else readers)

    @classmethod
    def from_files(cls, paths: Iterable[Path]) -> "Weights":
        return cls(open_tensors(paths))

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def holds(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._readers)

    def get(self, name: str, *shape: int) -> Tensor:
        """A new CPU tensor, which the caller may keep or change: as stored, or in float32 if decoded or merged."""
        if name not in self._readers:
            raise RefusedError(f"the checkpoint lacks the tensor {name}")
        tensor = self._readers[name]()
        if tensor.shape != shape:
            raise RefusedError(
                f"the tensor {name} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        if tensor.element_size() == 1:
            raise RefusedError(
                f"the tensor {name} is quantised to {tensor.dtype}, but the checkpoint lacks its scale or a "
                "quantization_config"
            )
        self._unread.discard(name)
        return tensor

    def refuse_unread(self, prefix: str) -> None:
        """A tensor that nothing used means an option that we would silently get wrong."""
        unread = sorted(name for name in self._unread if name.startswith(prefix) and not name.endswith("inv_freq"))
        if unread:
            raise RefusedError(f"the native engine has no use for the checkpoint's tensor {unread[0]}")
