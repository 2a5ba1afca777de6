"""The description of one packed forward pass."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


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


class BatchTensors(NamedTuple):
    """A batch's arrays on the model's device, as int32. T counts tokens and S sequences."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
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
        lengths = [len(span.tokens) for span in spans]
        self.offsets = np.cumsum([0, *lengths], dtype=np.int32)
        self.token_ids = np.array([token for span in spans for token in span.tokens], np.int32)
        self.owners = np.repeat(np.arange(len(spans), dtype=np.int32), lengths)
        shifts = np.array([span.start for span in spans], np.int32) - self.offsets[:-1]
        self.positions = np.arange(len(self.owners), dtype=np.int32) + shifts[self.owners]
        self.slots = np.array([span.slot for span in spans], np.int32)
        self.drafts = np.array([span.drafts for span in spans], np.int32)
        self.block_tables = np.zeros((len(spans), max(len(span.block_table) for span in spans)), np.int32)
        for table, span in zip(self.block_tables, spans, strict=True):
            table[: len(span.block_table)] = span.block_table

    @cached_property
    def tensors(self) -> BatchTensors:
        arrays = [getattr(self, name) for name in BatchTensors._fields]
        packed = upload(np.concatenate([values.ravel() for values in arrays]), self.device)
        parts = packed.split([values.size for values in arrays])
        return BatchTensors(*(part.view(values.shape) for part, values in zip(parts, arrays, strict=True)))

    @cached_property
    def draft_rows(self) -> Tensor:
        """Which of the T tokens are drafts, on the device."""
        first_drafts = self.offsets[1:] - self.drafts
        return upload(np.flatnonzero(np.arange(len(self.owners)) >= first_drafts[self.owners]), self.device)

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


def upload(values: NDArray[np.generic] | Sequence[int], device: torch.device) -> Tensor:
    """Host values on `device`, without waiting for the work queued there. A list becomes int64."""
    host = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
    tensor = torch.from_numpy(host)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
