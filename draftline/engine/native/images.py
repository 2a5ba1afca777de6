"""The native engine's images: the tower runs when a step first reaches one, and its output is kept for a while."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftline.decoding.strategies import Strategy
from draftline.decoding.types import Request
from draftline.engine.native.scheduler import TokenChunk
from draftline.errors import RowError, invalid_row
from draftline.images import Image
from draftline.models.checkpoint import Checkpoint
from draftline.models.decoder import Decoder
from draftline.models.vision.placement import SequenceImages, three_axes
from draftline.models.vision.processors import PROCESSORS, marker_token

if TYPE_CHECKING:
    from draftline.models.vision.towers import Tower

_KEPT_BYTES = 64 * 2**20  # for rows that share an image but not the text before it, and for preempted rows


class ImageEmbedder:
    def __init__(self, checkpoint: Checkpoint, decoder: Decoder) -> None:
        self._checkpoint, self._decoder = checkpoint, decoder
        self._kept: OrderedDict[str, Tensor] = OrderedDict()
        self._axes: WeakKeyDictionary[Request, NDArray[np.int32] | None] = WeakKeyDictionary()
        self.tower_passes = 0

    @property
    def has_tower(self) -> bool:
        """Whether the checkpoint holds a tower of a family that this engine runs."""
        processor = PROCESSORS.get(self._checkpoint.config.get("model_type", ""))
        return bool(processor and self._decoder.loader.weights.holds(processor.tower_prefix))

    @cached_property
    def tower(self) -> "Tower":
        """The vision tower. It is loaded when first used, so that a job without images pays nothing for it."""
        from draftline.models.vision.towers import TOWERS

        kind = TOWERS[self._checkpoint.config["model_type"]]
        return kind(self._checkpoint, self._decoder.loader.weights, self._decoder.kernels)

    def reset(self) -> None:
        self._kept.clear()
        self.tower_passes = 0

    def add(self, request: Request) -> None:
        """Prepares a request that has images. Raises `RowError` or `RefusedError` if the model cannot read them."""
        if not self.has_tower:
            raise invalid_row(
                f"the native engine has no vision tower for {self._checkpoint.model.name}; it reads images with "
                "Idefics3 (SmolVLM) and Qwen3.5, and engine.backend: vllm reads them with other models",
                "image",
            )
        grids = [(placed.start, *placed.grid) for placed in request.images]
        self._axes[request] = three_axes(grids) if self.tower.has_three_axes else None

    def attach(self, chunks: Sequence[TokenChunk]) -> dict[Strategy, RowError]:
        """Gives each chunk the images of its sequence. Returns the rows for which the tower failed."""
        failures, in_use = {}, set()
        for chunk in chunks:
            request = chunk.strategy.request
            if not request.images:
                continue
            chunk.images = SequenceImages(self._axes[request])
            for placed in request.images:
                if placed.start < chunk.end and chunk.start < placed.end:
                    tokens = np.array(request.prompt_token_ids[placed.start : placed.end])
                    positions = placed.start + np.flatnonzero(tokens == marker_token(self._checkpoint))
                    try:
                        chunk.images.embedded.append((positions, self._embeddings(placed.image, len(positions))))
                    except Exception as error:
                        failures[chunk.strategy] = _failure(error)
                    in_use.add(placed.image.name)
        if in_use:
            self._evict(len(in_use))
        return failures

    def _embeddings(self, image: Image, placeholders: int) -> Tensor:
        if image.name not in self._kept:
            self._kept[image.name] = self.tower.embed(image).clone()  # the tower's result may lie in a larger buffer
            self.tower_passes += 1
        self._kept.move_to_end(image.name)
        if (made := len(self._kept[image.name])) != placeholders:
            message = f"the tower made {made} embeddings for {placeholders} tokens; check model.image_options"
            raise RowError("engine_error", message)
        return self._kept[image.name]

    def _evict(self, in_use: int) -> None:
        """Drops the oldest, but none of this step's: an image that spans several steps is embedded once."""
        size = sum(embeddings.nbytes for embeddings in self._kept.values())
        while size > _KEPT_BYTES and len(self._kept) > in_use:
            size -= self._kept.popitem(last=False)[1].nbytes


def _failure(error: Exception) -> RowError:
    if isinstance(error, torch.OutOfMemoryError):
        remedy = "lower the image's size in model.image_options, or lower engine.kv_cache_gib"
        return RowError("request_too_large", f"the vision tower ran out of memory; {remedy}", "image")
    return RowError.of(error)
