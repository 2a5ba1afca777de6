"""Passes of a few fixed sizes over fixed buffers, so that each can be captured once as a CUDA graph and replayed.

A bucket of size B always has B tokens and B sequences. Each spare token is a sequence of its own, on the cache's
scratch page and slot, and the sequences left over are empty. So one graph serves any mix of next tokens, drafts and
short prompts.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from draftline.devices import upload
from draftline.errors import DraftlineError
from draftline.models.architecture import DeltaNetSpec
from draftline.models.batch import Batch, BatchTensors, Span
from draftline.models.decoder import Decoder
from draftline.models.kv_cache import KVCache

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896)
MOST_TOKENS = 1024
"""A larger step keeps the GPU busy for longer than the host takes to launch it."""
_VECTORS = BatchTensors._fields[:-1]  # all but the block tables


class Buckets:
    def __init__(self, decoder: Decoder, cache: KVCache, most_tokens: int) -> None:
        """`cache` must have its scratch page and slot."""
        self.sizes = [*(size for size in _SIZES if size < most_tokens), most_tokens]
        self._decoder, self._cache = decoder, cache
        self._replays: dict[int, Callable[[], None]] = {}
        architecture, device = decoder.architecture, decoder.kernels.device
        integers = partial(torch.zeros, dtype=torch.int32, device=device)
        floats = partial(torch.zeros, dtype=decoder.kernels.dtype, device=device)
        self._vectors = integers(len(_VECTORS) + 1, most_tokens + 1)  # the last one holds the draft rows
        self._block_tables = integers(most_tokens, -(-decoder.max_length // cache.page_size))
        self._hidden = floats(most_tokens, architecture.hidden_size)
        mixers = [layer.mixer for layer in architecture.layers if isinstance(layer.mixer, DeltaNetSpec)]
        self._draft_inputs = [floats(most_tokens, mixer.projected_width) for mixer in mixers]

    def holds(self, batch: Batch) -> bool:
        if batch.image_embeddings:  # a graph embeds token ids and nothing else
            return False
        return len(batch.owners) <= self.sizes[-1] and batch.block_tables.shape[1] <= self._block_tables.shape[1]

    def forward(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """As `Decoder.forward`. The next pass overwrites the results."""
        count, drafts = len(batch.owners), int(batch.drafts.sum())
        size = self.sizes[bisect_left(self.sizes, count)]
        padded = self._load(batch, size)
        if size in self._replays:
            self._replays[size]()
        else:
            self._run(padded)
        return self._hidden[:count], [inputs[:drafts] for inputs in self._draft_inputs] if drafts else []

    @torch.inference_mode()
    def capture(self) -> None:
        """Capture every bucket, while the cache is still unused. Raises, and keeps none, if a replay is wrong."""
        pool, replays = torch.cuda.graph_pool_handle(), {}
        # PyTorch's default stream for captures is on whichever GPU captured first in this process.
        stream = torch.cuda.Stream(self._decoder.kernels.device)
        for size in reversed(self.sizes):  # the smaller ones then fit in the memory that the largest took
            padded = self._load(self._trial(1), size)
            self._run(padded)  # kernels are compiled at their first launch, which a capture does not allow
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self._run(padded)

            trial = self._trial(size)
            padded, count = self._load(trial, size), len(trial.owners)
            graph.replay()
            replayed = [output[:count].clone() for output in (self._hidden, *self._draft_inputs)]
            self._run(padded)
            for output, before in zip((self._hidden, *self._draft_inputs), replayed, strict=True):
                if not torch.equal(output[:count], before):
                    raise DraftlineError(f"the replay of a step of {size} tokens differs from an eager pass")
            replays[size] = graph.replay
        self._replays = replays

    def _load(self, batch: Batch, size: int) -> Batch:
        """Pad `batch` into the buffers. Gives the padded batch, whose tensors are views of them."""
        spare = Span([0], 0, array("i", [self._cache.scratch_page]), self._cache.scratch_slot)
        padded = batch.padded(size, spare)
        vectors = np.zeros(self._vectors.shape, np.int32)
        arrays = [*(getattr(padded, name) for name in _VECTORS), batch.draft_indices()]
        for vector, values in zip(vectors, arrays, strict=True):
            vector[: len(values)] = values
        self._vectors.copy_(upload(vectors, batch.device))
        # What earlier steps left further along a table is past the sequence's end, and never read.
        self._block_tables[:size, : padded.block_tables.shape[1]] = upload(padded.block_tables, batch.device)
        views = (self._vectors[index, : size + (name == "offsets")] for index, name in enumerate(_VECTORS))
        padded.tensors = BatchTensors._make([*views, self._block_tables[:size]])
        padded.draft_rows = self._vectors[-1, :size]
        return padded

    def _run(self, padded: Batch) -> None:
        hidden, draft_inputs = self._decoder.forward(padded, self._cache)
        for buffer, result in zip((self._hidden, *self._draft_inputs), (hidden, *draft_inputs), strict=True):
            buffer[: len(result)] = result

    def _trial(self, tokens: int) -> Batch:
        """Short sequences of random tokens. All count as drafts, so running them twice gives the same result."""
        cache, length = self._cache, min(3, self._cache.page_size, self._decoder.max_length)
        ids = np.random.default_rng(tokens).integers(self._decoder.architecture.vocab_size, size=tokens).tolist()
        parts = [ids[start : start + length] for start in range(0, tokens, length)][: cache.pages]
        spans = [Span(part, 0, array("i", [page]), cache.blank_slot, len(part)) for page, part in enumerate(parts)]
        return Batch(spans, self._decoder.kernels.device)
