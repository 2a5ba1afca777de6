"""The vision towers: transformers' own modules, with this checkpoint's weights.

A tower runs on one tile or one image at a time, so an image's embeddings do not depend on what else is in a step.
"""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import GELUTanh
from transformers.initialization import no_init_weights

from draftline.images import Image
from draftline.models.checkpoint import Checkpoint
from draftline.models.kernels import Kernels
from draftline.models.vision.cpu_modules import CPU_ATTENTION, PackedLinear, TanhGelu
from draftline.models.vision.processors import image_processor
from draftline.models.weights import Weights


class Tower(ABC):
    has_three_axes = False
    """Whether the language model gives an image's tokens rotary positions of time, row and column."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, kernels: Kernels) -> None:
        processor = image_processor(checkpoint)
        assert processor
        self._processor, self._weights, self._kernels = processor, weights, kernels
        self._on_cpu_kernels = kernels.device.type == "cpu" and kernels.reproducible
        config = transformers.AutoConfig.for_model(**deepcopy(checkpoint.config))
        config.vision_config._attn_implementation = CPU_ATTENTION if self._on_cpu_kernels else "sdpa"
        with no_init_weights():
            self._build(config)

    def embed(self, image: Image) -> Tensor:
        """[the image's placeholder tokens, hidden]. Raises `RowError` if its file cannot be read."""
        pixels, grid = self._processor.tower_inputs(image)
        return self._forward(pixels.to(self._kernels.device, self._kernels.dtype), grid)

    @abstractmethod
    def _build(self, config: Any) -> None: ...

    @abstractmethod
    def _forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor: ...

    def _loaded(self, module: nn.Module, prefix: str) -> nn.Module:
        """Loads the tensors below `prefix` into `module`. Its matrices are never quantised to int8."""
        kernels = self._kernels

        def stored(name: str, like: Tensor) -> Tensor:
            return self._weights.get(f"{prefix}.{name}", *like.shape)

        for name, layer in list(module.named_modules()):
            if self._on_cpu_kernels and isinstance(layer, nn.Linear):
                bias = None if layer.bias is None else stored(f"{name}.bias", layer.bias)
                matrix = kernels.pack(stored(f"{name}.weight", layer.weight), bias, exact=kernels.int8)
                module.set_submodule(name, PackedLinear(matrix))
            elif self._on_cpu_kernels and isinstance(layer, GELUTanh):
                module.set_submodule(name, TanhGelu())
        tensors = {name: stored(name, like).to(kernels.dtype) for name, like in module.state_dict().items()}
        module.load_state_dict(tensors, assign=True)
        self._weights.refuse_unread(f"{prefix}.")
        return module.to(kernels.device).requires_grad_(False).eval()


class Idefics3Tower(Tower):
    def _build(self, config: Any) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        self._encoder = self._loaded(Idefics3VisionTransformer(config.vision_config), "model.vision_model")
        self._connector = self._loaded(Idefics3Connector(config), "model.connector")

    def _forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        return torch.cat([self._connector(self._encoder(tile[None]).last_hidden_state)[0] for tile in pixels])


class QwenTower(Tower):
    has_three_axes = True

    def _build(self, config: Any) -> None:
        self._merged = config.vision_config.spatial_merge_size
        self._encoder = self._loaded(transformers.AutoModel.from_config(config.vision_config), "model.visual")

    def _forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        patches = torch.tensor([[1, grid[0] * self._merged, grid[1] * self._merged]], device=pixels.device)
        return self._encoder(pixels, grid_thw=patches).pooler_output


TOWERS: dict[str, type[Tower]] = {"idefics3": Idefics3Tower, "qwen3_5": QwenTower, "qwen3_5_moe": QwenTower}
