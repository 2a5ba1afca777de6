"""Decoding FP8 and compressed-tensors checkpoints: weight = (stored value - zero point) * scale, in float32."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from draftline.errors import RefusedError
from draftline.models.tensor_files import Readers

_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
_NUMBER_TYPES = (("int", 4), ("int", 8), ("float", 8))
_STRATEGIES = ("tensor", "channel", "group", "block")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# What is stored beside `NAME` to decode it, as `NAME_scale` and so on.
_PARTS = ("packed", "shape", "scale", "scale_inv", "zero_point", "g_idx")
# Calibrated ranges for rounding activations and the KV cache. Those keep the engine's own precision.
_ACTIVATION_RANGE = re.compile(r"(\.(input|output|[qkv]|kv|prob)|[._]activation)_(scale|zero_point)$")


@dataclass(frozen=True)
class QuantizedFormat:
    stored_dtypes: tuple[torch.dtype, ...]
    block: tuple[int, ...] | None
    """The rows and columns that share a scale, where the config states them."""

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "QuantizedFormat | None":
        """Reads the format from a config.

        None for a checkpoint that is not quantised. A format that cannot be decoded is refused by name.
        """
        stated = config.get("quantization_config") or config.get("compression_config")
        if not stated:
            return None
        method = stated.get("quant_method")
        if method == "fp8":
            if stated.get("expert_dtype", "fp8") != "fp8":
                raise _unsupported(f"experts in {stated['expert_dtype']}")
            return cls(_FP8, tuple(stated.get("weight_block_size") or ()) or None)
        if method == "compressed-tensors":
            return cls((*_FP8, torch.int8), _check_compressed_tensors(stated))
        raise _unsupported(f"quantization_config with quant_method {method!r}")

    def decoded(self, stored: Readers) -> Readers:
        """Readers of plain tensors, under the names that the model had before it was quantised."""
        readers = {name: read for name, read in stored.items() if not _ACTIVATION_RANGE.search(name)}
        for scale in [name for name in readers if name.endswith(("_scale", "_scale_inv"))]:
            name = scale.rpartition("_scale")[0]
            if scale in readers and (name in readers or f"{name}_packed" in readers):
                parts = {part: readers.pop(f"{name}_{part}") for part in _PARTS if f"{name}_{part}" in readers}
                if name in readers:
                    parts["values"] = readers[name]
                readers[name] = partial(self._decode, name, parts)
        return readers

    def _decode(self, name: str, readers: Readers) -> Tensor:
        parts = {part: read() for part, read in readers.items()}
        scale = parts["scale"] if "scale" in parts else parts["scale_inv"]  # both multiply, despite the name
        scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
        if "packed" in parts:
            values, zero_point = _unpack_weight(name, parts)
        else:
            values, zero_point = parts["values"], parts.get("zero_point")
            if values.dtype not in self.stored_dtypes:
                raise _unsupported(f"{name}, which has a scale but is stored as {values.dtype}")
        weight = values.float()
        groups = parts.get("g_idx")
        if groups is not None and bool((groups >= 0).all()):  # activation ordering: each input names its group
            scale = scale[..., groups.long()]
            zero_point = None if zero_point is None else zero_point[..., groups.long()]
        if zero_point is not None:
            weight -= self._spread(name, zero_point.float(), weight.shape)
        return weight.mul_(self._spread(name, scale, weight.shape))

    def _spread(self, name: str, grid: Tensor, shape: torch.Size) -> Tensor:
        """Repeat a value for each tensor, row, group or block so that it broadcasts over [..., outputs, inputs]."""
        grid = grid.reshape(*grid.shape, *[1] * (len(shape) - grid.ndim))
        sizes, counts = shape[-2:], list(grid.shape[-2:])
        # The last block may be cut short, so the shapes alone do not always give a block's size.
        if self.block and counts == [-(-size // step) for size, step in zip(sizes, self.block, strict=False)]:
            steps = list(self.block)
        elif grid.ndim == len(shape) and all(size % count == 0 for size, count in zip(sizes, counts, strict=True)):
            steps = [size // count for size, count in zip(sizes, counts, strict=True)]
        else:
            raise RefusedError(f"the scales of {name} have shape {list(grid.shape)}, which does not fit {list(shape)}")
        for axis in range(-len(steps), 0):
            if 1 < grid.shape[axis] < shape[axis]:
                grid = grid.repeat_interleave(steps[axis], axis).narrow(axis, 0, shape[axis])
        return grid


def _check_compressed_tensors(config: Mapping[str, Any]) -> tuple[int, ...] | None:
    """Returns the block size, if the weights are quantised in blocks."""
    if config.get("transform_config"):
        raise _unsupported("compressed-tensors with a transform_config")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported(f"the compressed-tensors format {sparse!r}")
    blocks = set()
    for name, scheme in (config.get("config_groups") or {}).items():
        if not isinstance(scheme, Mapping):
            raise _unsupported(f"the compressed-tensors group {name!r}, which does not state its weights' type")
        if not (weights := scheme.get("weights")):
            continue
        if (layout := scheme.get("format") or config.get("format")) not in (*_FORMATS, "mixed-precision"):
            raise _unsupported(f"the compressed-tensors format {layout!r}")
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if (kind, bits) not in _NUMBER_TYPES:
            raise _unsupported(f"compressed-tensors weights in {kind}{bits}")
        if (strategy := weights.get("strategy") or "tensor") not in _STRATEGIES:
            raise _unsupported(f"the compressed-tensors strategy {strategy!r}")
        if strategy == "block":
            blocks.add(tuple(weights["block_structure"]))
    if len(blocks) > 1:
        raise _unsupported("compressed-tensors blocks of several sizes")
    return next(iter(blocks), None)


def _unpack_weight(name: str, parts: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
    """The values, which are packed along the inputs, and the zero points, which are packed along the outputs."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32  # over a second to import

    packed, zero_point = parts["packed"], parts.get("zero_point")
    if "shape" not in parts or packed.dtype != torch.int32:
        raise _unsupported(f"{name}_packed, which is not int32 with a {name}_shape beside it")
    outputs, inputs = parts["shape"].tolist()[-2:]
    bits = next((bits for bits in (4, 8) if packed.shape[-1] == -(-inputs * bits // 32)), None)
    if bits is None:
        raise _unsupported(f"{name}_packed, which holds neither 4-bit nor 8-bit values")
    if zero_point is not None and zero_point.dtype == torch.int32:
        shape = torch.Size([*zero_point.shape[:-2], outputs, zero_point.shape[-1]])
        zero_point = unpack_from_int32(zero_point, bits, shape, packed_dim=0)
    return unpack_from_int32(packed, bits, torch.Size([*packed.shape[:-1], inputs])), zero_point


def _unsupported(what: str) -> RefusedError:
    return RefusedError(
        f"the native engine does not support {what}; it reads FP8 and compressed-tensors W8A8, W8A16 and W4A16 "
        "checkpoints. Use the unquantised model, or engine.backend: vllm"
    )
