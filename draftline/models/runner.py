"""Everything that runs on the device goes through one `ModelRunner`: steps, drafts, step timing and head training."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from draftline.devices import upload
from draftline.models.batch import Batch, Span
from draftline.models.buckets import Buckets
from draftline.models.decoder import Decoder
from draftline.models.first_tokens import FirstTokens
from draftline.models.kv_cache import CacheLayout, KVCache
from draftline.models.mtp import MtpHead


class ForwardPass(NamedTuple):
    batch: Batch
    hidden: Tensor  # [T, hidden], after the final norm
    draft_inputs: list[Tensor]  # for each delta-net layer, [drafts, ...]


def cache_layout(decoder: Decoder, head: MtpHead | None) -> CacheLayout:
    architecture = decoder.architecture
    return CacheLayout(decoder.kernels, architecture.layers, head.specs if head else (), architecture.hidden_size)


class ModelRunner:
    def __init__(self, decoder: Decoder, head: MtpHead | None, pages: int, slots: int, bucket_tokens: int = 0) -> None:
        """Steps of up to `bucket_tokens` are padded to `buckets`, which can then be captured as CUDA graphs."""
        self.decoder, self.head = decoder, head
        self.device = decoder.kernels.device
        self.cache = KVCache(cache_layout(decoder, head), pages, slots, scratch=bucket_tokens > 0)
        self.buckets = Buckets(decoder, self.cache, bucket_tokens) if bucket_tokens else None
        self._first_tokens = FirstTokens(decoder) if decoder.kernels.int8 else None

    @classmethod
    def for_one_sequence(cls, decoder: Decoder, length: int) -> "ModelRunner":
        """A runner with just the cache for one new sequence, which `own_span` addresses."""
        return cls(decoder, None, pages=-(-length // decoder.kernels.page_size), slots=0)

    def own_span(self, tokens: Sequence[int], start: int = 0) -> Span:
        return Span(tokens, start, array("i", range(self.cache.pages)), self.cache.blank_slot)

    def forward(self, spans: Sequence[Span]) -> ForwardPass:
        """The result is good until the next call."""
        batch = Batch(spans, self.device)
        if self.buckets and self.buckets.holds(batch):
            return ForwardPass(batch, *self.buckets.forward(batch))
        return ForwardPass(batch, *self.decoder.forward(batch, self.cache))

    def refine(self, result: ForwardPass, rows: Iterable[int], upcoming: Iterable[int]) -> None:
        """Call before taking the logits of `rows`. `upcoming` are the first tokens of other requests."""
        if self._first_tokens:
            batch = result.batch
            for row in set(np.flatnonzero(batch.positions == 0).tolist()).intersection(rows):
                if any(row in image_rows for image_rows, _ in batch.image_embeddings):
                    continue  # its state does not follow from its token
                result.hidden[row] = self._first_tokens.hidden(int(batch.token_ids[row]), upcoming)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden)

    def accept(self, result: ForwardPass, accepted: Sequence[int]) -> None:
        """Bring the recurrent state and the MTP head's cache up to each span's `accepted` drafts."""
        batch = result.batch
        if result.draft_inputs and any(accepted):
            firsts = (np.cumsum(batch.drafts) - batch.drafts).tolist()
            rows = [first + draft for first, count in zip(firsts, accepted, strict=True) for draft in range(count)]
            spans = [
                _part(span, len(span.tokens) - span.drafts, count)
                for span, count in zip(batch.spans, accepted, strict=True)
                if count
            ]
            kept = Batch(spans, self.device)
            self.decoder.accept_drafts(result.draft_inputs, upload(rows, self.device), kept, self.cache)
        if self.head and batch.drafts.any():
            counts = (np.diff(batch.offsets) - batch.drafts + accepted).tolist()
            rows = [first + row for first, n in zip(batch.offsets.tolist(), counts, strict=False) for row in range(n)]
            kept = Batch([_part(span, 0, n) for span, n in zip(batch.spans, counts, strict=True)], self.device)
            self.head.absorb(kept, result.hidden[upload(rows, self.device)], self.cache)
        elif self.head:
            self.head.absorb(batch, result.hidden, self.cache)

    def draft(self, spans: Sequence[Span], inputs: Tensor | None, depth: int) -> tuple[Tensor, Tensor]:
        """One link of the MTP head's chains, as in `MtpHead.draft`. The first link has no `inputs`."""
        assert self.head
        batch = Batch(spans, self.device)
        inputs = self.head.first_inputs(batch, self.cache) if inputs is None else inputs
        return self.head.draft(batch, inputs, depth, self.cache)


def _part(span: Span, first: int, count: int) -> Span:
    return span._replace(tokens=span.tokens[first : first + count], start=span.start + first, drafts=0)
