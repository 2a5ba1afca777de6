"""The tensors that hold what a model remembers of its sequences. Who owns which page is the engine's business."""

import math

import torch

from draftline.models.architecture import Architecture
from draftline.models.kernels import Kernels

_Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Memory:
    """Every tensor is [layers, pages or slots, ...].

    The MTP head's tensors use the backbone's page numbers, so forks and prefix hits cover the head as well.
    """

    def __init__(self, architecture: Architecture, kernels: Kernels, head_layers: int, pages: int, slots: int) -> None:
        def allocate(layout: _Layout, blocks: int) -> dict[str, torch.Tensor]:
            return {
                name: kernels.allocate((layers, blocks, *shape), dtype)
                for name, ((layers, *shape), dtype) in layout.items()
            }

        self._kernels = kernels
        self._paged = allocate(_page_layout(architecture, kernels, head_layers), pages)
        self._slotted = allocate(_slot_layout(architecture), slots + 1)
        self.pages, self.slots = pages, slots
        self.blank_slot = slots
        """Always zero: a new sequence's state starts as a copy of it."""
        for tensor in self._slotted.values():
            tensor[:, self.blank_slot] = 0
        self.kv = self._paged["kv"].unbind()
        self.head_kv = self._paged["head_kv"].unbind()
        self.head_inputs = self._paged["head_inputs"]
        """[head layers, pages, page_size, hidden]: at each position, what a head layer takes for the next token."""
        self.recurrent = list(zip(self._slotted.get("history", ()), self._slotted.get("state", ()), strict=True))
        """For each delta-net layer: its convolution history and its state."""

    def copy(self, pages: list[tuple[int, int]], slots: list[tuple[int, int]]) -> None:
        """Apply (source, destination) copies."""
        for tensors, copies in ((self._paged, pages), (self._slotted, slots)):
            for tensor in tensors.values():
                if copies and len(tensor):
                    self._kernels.copy_blocks(tensor, copies)


def page_bytes(architecture: Architecture, kernels: Kernels, head_layers: int) -> int:
    return _bytes(_page_layout(architecture, kernels, head_layers))


def slot_bytes(architecture: Architecture) -> int:
    return _bytes(_slot_layout(architecture))


def _bytes(layout: _Layout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


def _page_layout(architecture: Architecture, kernels: Kernels, head_layers: int) -> _Layout:
    page = kernels.page_shape(architecture.kv_heads, architecture.head_dim)
    return {
        "kv": ((architecture.recurrent.count(False), *page), kernels.dtype),
        "head_kv": ((head_layers, *page), kernels.dtype),
        "head_inputs": ((head_layers, kernels.page_size, architecture.hidden_size), kernels.dtype),
    }


def _slot_layout(architecture: Architecture) -> _Layout:
    layers, shape = architecture.recurrent.count(True), architecture.delta_net
    if shape is None:
        return {}
    return {
        "history": ((layers, shape.conv_kernel - 1, shape.channels), torch.float32),
        "state": ((layers, shape.value_heads, shape.key_dim, shape.value_dim), torch.float32),
    }
