"""The description of one packed forward pass."""

from array import array
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftline.devices import upload
from draftline.models.rope import Rope
from draftline.models.vision.placement import SequenceImages


class Span(NamedTuple):
    """One sequence's share of a pass."""

    tokens: Sequence[int]
    start: int
    """The position of the first of `tokens`. Everything before it is in the cache."""
    block_table: "array[int]"
    """The sequence's pages of the KV cache, in order."""
    slot: int = 0
    """Where the sequence's recurrent state is, if the model has any."""
    drafts: int = 0
    """How many of the last tokens are unverified. The stored recurrent state stops before them."""
    images: SequenceImages | None = None


class BatchTensors(NamedTuple):
    """A batch's arrays on the model's device, as int32. T counts tokens and S sequences."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    rotary_rows: Tensor  # [T], each token's row of the table that `Batch.rotary` gives
    owners: Tensor  # [T], each token's sequence
    offsets: Tensor  # [S + 1], where each sequence's tokens begin
    slots: Tensor  # [S]
    drafts: Tensor  # [S]
    block_tables: Tensor  # [S, longest table], padded with 0


class Batch:
    """Spans packed end to end. The attributes are host arrays, shaped as in `BatchTensors`."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans = spans
        self.device = device
        tokens, starts, tables, slots, drafts, images = zip(*spans, strict=True)
        lengths, widths = (np.fromiter(map(len, column), np.int32, len(spans)) for column in (tokens, tables))
        self.offsets = np.concatenate([[0], lengths]).cumsum(dtype=np.int32)
        self.token_ids = np.fromiter(chain.from_iterable(tokens), np.int32)
        self.owners = np.repeat(np.arange(len(spans), dtype=np.int32), lengths)
        shifts = np.array(starts, np.int32) - self.offsets[:-1]
        self.positions = np.arange(len(self.owners), dtype=np.int32) + shifts[self.owners]
        self.slots, self.drafts = np.array(slots, np.int32), np.array(drafts, np.int32)
        filled = np.arange(widths.max()) < widths[:, None]
        self.block_tables: NDArray[np.int32] = np.zeros(filled.shape, np.int32)
        self.block_tables[filled] = np.frombuffer(b"".join(tables), np.int32)
        self.rotary_rows = self.positions
        self.image_embeddings: list[tuple[NDArray[np.int64], Tensor]] = []
        """Which of the T tokens are an image's placeholders, and what replaces their embeddings."""
        self._axes: NDArray[np.int32] | None = None
        self._rotary_tables: dict[Rope, Tensor] = {}
        if any(images):
            self._place_images()

    def rotary(self, table: Tensor, rope: Rope) -> Tensor:
        """The cosines and sines that `rotary_rows` points into: `table`, which is `rope`'s, or one for this batch.

        A token of an image may have three positions. It then takes each frequency from another row of `table`.
        """
        if self._axes is None:
            return table
        if rope not in self._rotary_tables:
            positions = self._axes[:, None, rope.axes].astype(np.int64, order="C")  # [T, 1, frequencies]
            rows = upload(positions, self.device)
            self._rotary_tables[rope] = table.gather(0, rows.expand(-1, 2, -1))
        return self._rotary_tables[rope]

    def _place_images(self) -> None:
        axes = self.positions[:, None].repeat(3, 1)  # [T, 3]
        for span, first in zip(self.spans, self.offsets.tolist(), strict=False):
            if span.images is None:
                continue
            count = len(span.tokens)
            axes[first : first + count] = span.images.rotary_positions(span.start, count)
            for positions, embeddings in span.images.embedded:
                low, high = positions.searchsorted([span.start, span.start + count]).tolist()
                if low < high:
                    self.image_embeddings.append((positions[low:high] - span.start + first, embeddings[low:high]))
        if (axes == axes[:, :1]).all():
            self.rotary_rows = axes[:, 0].copy()
        else:
            self.rotary_rows, self._axes = np.arange(len(axes), dtype=np.int32), axes

    def padded(self, size: int, spare: Span) -> "Batch":
        """Pads to `size` tokens and sequences: these, then copies of the one-token `spare`, then empty ones."""
        spares, empties = size - len(self.owners), len(self.owners) - len(self.spans)
        if not (spares or empties):
            return copy(self)
        return Batch([*self.spans, *[spare] * spares, *[spare._replace(tokens=[])] * empties], self.device)

    @cached_property
    def tensors(self) -> BatchTensors:
        arrays = [getattr(self, name) for name in BatchTensors._fields]
        packed = upload(np.concatenate([values.ravel() for values in arrays]), self.device)
        parts = packed.split([values.size for values in arrays])
        return BatchTensors(*(part.view(values.shape) for part, values in zip(parts, arrays, strict=True)))

    @cached_property
    def draft_rows(self) -> Tensor | None:
        """`draft_indices` on the device, if there are any."""
        return upload(self.draft_indices(), self.device) if self.drafts.any() else None

    def draft_indices(self) -> NDArray[np.int64]:
        """Which of the T tokens are drafts."""
        first_drafts = self.offsets[1:] - self.drafts
        return np.flatnonzero(np.arange(len(self.owners)) >= first_drafts[self.owners])

    def slot_mapping(self, page_size: int, back: int = 0) -> NDArray[np.int64]:
        """[T]: where the position `back` before each token is cached, counting through all pages."""
        pages, offsets = np.divmod(np.maximum(self.positions - back, 0), page_size)
        return self.block_tables[self.owners, pages].astype(np.int64) * page_size + offsets

    @cached_property
    def sharing_order(self) -> NDArray[np.int64]:
        """The tokens [T], ordered so that sequences with a common prefix of pages are neighbours."""
        tables = [span.block_table.tobytes() for span in self.spans]
        ranks = np.argsort(sorted(range(len(tables)), key=tables.__getitem__))
        return np.argsort(ranks[self.owners], kind="stable")
