"""The tensors that hold what a model remembers of its sequences. Who owns which page is the engine's business."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftline.models.architecture import AttentionSpec, LayerSpec
from draftline.models.kernels import Kernels

LayerCache = tuple[Tensor, ...]
"""Attention has (keys and values,) by page, and a delta-net has (convolution history, state) by slot."""


class _Block(NamedTuple):
    """One layer's part of a page, or of a recurrent-state slot."""

    paged: bool
    shape: tuple[int, ...]
    dtype: torch.dtype


class CacheLayout:
    """The MTP head's tensors use the backbone's page numbers, so forks and prefix hits cover the head as well."""

    def __init__(
        self, kernels: Kernels, layers: Sequence[LayerSpec], head_layers: Sequence[LayerSpec] = (), hidden_size: int = 0
    ) -> None:
        self.kernels = kernels
        self.layers = [self._blocks(layer) for layer in layers]
        self.head_layers = [self._blocks(layer) for layer in head_layers]
        self.head_inputs = [(_Block(True, (kernels.page_size, hidden_size), kernels.dtype),)] * len(head_layers)
        self.counts = Counter(block for layer in self.layers + self.head_layers + self.head_inputs for block in layer)
        self.page_bytes, self.slot_bytes = self._bytes(paged=True), self._bytes(paged=False)

    def _blocks(self, layer: LayerSpec) -> tuple[_Block, ...]:
        mixer = layer.mixer
        if isinstance(mixer, AttentionSpec):
            return (_Block(True, self.kernels.page_shape(mixer), self.kernels.cache_dtype),)
        history, state = (mixer.conv_kernel - 1, mixer.channels), (mixer.value_heads, mixer.key_dim, mixer.value_dim)
        return _Block(False, history, torch.float32), _Block(False, state, torch.float32)

    def _bytes(self, paged: bool) -> int:
        chosen = (block for block in self.counts.elements() if block.paged == paged)
        return sum(math.prod(block.shape) * block.dtype.itemsize for block in chosen)


class KVCache:
    def __init__(self, layout: CacheLayout, pages: int, slots: int, scratch: bool = False) -> None:
        self.pages, self.slots, self.page_size = pages, slots, layout.kernels.page_size
        self.blank_slot = slots
        """Always zero: a new sequence's state starts as a copy of it."""
        self.scratch_page, self.scratch_slot = pages, slots + 1
        """Where the tokens that pad a bucket write. They exist only with `scratch`."""
        self._kernels = layout.kernels
        sizes = {True: pages + scratch, False: slots + 1 + scratch}
        # Layers of one shape share a tensor [layers, pages or slots, ...], so that one call copies a page of them all.
        self._tensors = {
            block: self._kernels.allocate((count, sizes[block.paged], *block.shape), block.dtype)
            for block, count in layout.counts.items()
        }
        for block, tensor in self._tensors.items():
            if not block.paged:
                tensor[:, self.blank_slot :] = 0
        unused = {block: iter(tensor.unbind()) for block, tensor in self._tensors.items()}

        def take(layers: Sequence[tuple[_Block, ...]]) -> list[LayerCache]:
            return [tuple(next(unused[block]) for block in layer) for layer in layers]

        self.layers, self.head_layers = take(layout.layers), take(layout.head_layers)
        self.head_inputs = [inputs.flatten(0, 1) for (inputs,) in take(layout.head_inputs)]
        """For each head layer, [pages * page_size, hidden]: at each position, what it takes for the next token."""

    def copy(self, pages: list[tuple[int, int]], slots: list[tuple[int, int]]) -> None:
        """Apply (source, destination) copies."""
        for block, tensor in self._tensors.items():
            if copies := pages if block.paged else slots:
                self._kernels.copy_blocks(tensor, copies)

    def fill(self, value: float, *, paged: bool) -> None:
        """Set every page, or every slot."""
        for block, tensor in self._tensors.items():
            if block.paged == paged:
                tensor.fill_(value)
