"""The operations that layers are built from: a portable set, and faster ones for particular devices."""

import torch

from draftline.models.architecture import Architecture
from draftline.models.kernels.portable import Kernels


def select_kernels(device: torch.device, dtype: torch.dtype, architecture: Architecture) -> Kernels:
    """On CUDA the kernels are first checked, on the shapes of `architecture`."""
    if device.type == "cuda":
        from draftline.models.kernels.cuda import checked_kernels

        return checked_kernels(device, dtype, architecture)
    if device.type == "cpu" and dtype == torch.float32:
        from draftline.models.kernels.cpu import CpuKernels

        return CpuKernels()
    return Kernels(device, dtype)
