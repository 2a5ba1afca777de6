"""A GPU for machines that have none."""

import weakref
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from draftline import LLM
from draftline.decoding import sampler
from draftline.models.kernels import Kernels

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# These give the host a value, or give a tensor whose shape depends on values.
READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"}
READS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


class PretendGpu(TorchFunctionMode):
    """Computes on the CPU, but tracks which memory would be on `cuda:0` and holds it to CUDA's rules."""

    def __init__(self):
        super().__init__()
        self.waits = []
        """The name of each call that would have made the host wait."""
        self.peak = 0
        self._storages = weakref.WeakSet()

    def allocated(self, device=None):
        return sum(storage.nbytes() for storage in self._storages)

    def reset_peak(self, device=None):
        self.peak = self.allocated()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_gpu = any(map(self.holds, tensors))
        if function == Tensor.device.__get__:
            return GPU if on_gpu else CPU
        if name == "pin_memory":
            return args[0]
        named = [kwargs.get("device"), *(args[1:2] if name == "to" else ()), CPU if name == "cpu" else None]
        target = next((torch.device(one) for one in named if isinstance(one, str | torch.device)), None)
        to_gpu = on_gpu if target is None else target.type == "cuda"
        moves = to_gpu != on_gpu and (name in ("to", "cpu", "tensor", "as_tensor"))
        if on_gpu:
            self._inspect(name, args, kwargs, tensors)
        if moves and not (to_gpu and kwargs.get("non_blocking")):
            self.waits.append(name)
        args, kwargs = tree_map(lambda leaf: CPU if isinstance(leaf, torch.device) else leaf, (args, kwargs))
        result = function(*args, **kwargs)
        if moves:
            result = result.clone()
        for leaf in tree_leaves(result) if to_gpu else ():
            if isinstance(leaf, Tensor) and not self.holds(leaf):
                self._storages.add(leaf.untyped_storage())
                self.peak = self.peak and max(self.peak, self.allocated())  # followed only after a reset
        return result

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    def _inspect(self, name, args, kwargs, tensors):
        if name in ("numpy", "__array__") or any(tensor.dim() and not self.holds(tensor) for tensor in tensors):
            pytest.fail(f"{name} mixes the host's memory with the GPU's")  # which the engine cannot catch
        waits = name in READS or (name == "where" and len(args) == 1)
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            waits = any(
                index.dtype == torch.bool or not index.dim()
                if isinstance(index, Tensor)
                else hasattr(index, "__len__")  # a list or an array is uploaded first
                for index in indices
            )
        if waits or (name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs):
            self.waits.append(name)


def portable_kernels(device, settings, architecture):
    return Kernels(device, getattr(torch, settings.model.dtype), int8=settings.model.quantization == "int8")


@contextmanager
def pretend_gpu(memory=64 << 20):
    """In here PyTorch sees one GPU with `memory` bytes."""
    gpu = PretendGpu()
    with (
        mock.patch.multiple(
            torch.cuda,
            device_count=lambda: 1,
            device=nullcontext,
            get_device_capability=lambda _: (9, 0),
            mem_get_info=lambda _: (memory - gpu.allocated(), memory),
            memory_allocated=gpu.allocated,
            memory_reserved=gpu.allocated,
            max_memory_allocated=lambda _: gpu.peak,
            reset_peak_memory_stats=gpu.reset_peak,
        ),
        gpu,
    ):
        yield gpu


@contextmanager
def without_triton():
    with (
        mock.patch("draftline.engine.native.loading.select_kernels", portable_kernels),
        mock.patch("draftline.engine.native.picking.picker._gpu_sampler", lambda device: sampler),
    ):
        yield


@contextmanager
def on_pretend_gpu(folder, speculation, dtype="float32"):
    engine = {"backend": "native", "device": "cuda", "kv_cache_gib": 0.01}
    with (
        without_triton(),
        pretend_gpu() as gpu,
        LLM(folder, dtype=dtype, engine=engine, speculation=speculation) as llm,
    ):
        gpu.waits.clear()
        yield llm, gpu
