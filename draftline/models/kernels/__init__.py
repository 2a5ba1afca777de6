"""The operations that layers are built from: a portable set, and faster ones for particular devices."""

import torch

from draftline.configs import EngineSettings
from draftline.errors import RefusedError
from draftline.models.architecture import Architecture
from draftline.models.kernels.portable import Kernels


def select_kernels(device: torch.device, settings: EngineSettings, architecture: Architecture) -> Kernels:
    """`settings.model.dtype` must be resolved. Tuned kernels are first compared with the portable ones."""
    dtype, int8 = getattr(torch, settings.model.dtype), settings.model.quantization == "int8"
    int8_cache = settings.model.kv_cache_dtype == "int8"
    if device.type == "cuda":
        if int8_cache:
            raise RefusedError(
                "model.kv_cache_dtype: int8 runs only on a CPU; remove it, or set engine.device: cpu",
                "model.kv_cache_dtype",
            )
        from draftline.models.kernels.cuda import checked_kernels

        return checked_kernels(device, dtype, architecture, int8, settings.engine.reproducible is not False)
    if dtype != torch.float16:
        from draftline.models.kernels.cpu.kernels import CpuKernels

        return CpuKernels(dtype, int8, int8_cache)
    return Kernels(device, dtype, int8=int8)
