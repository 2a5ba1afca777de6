"""The operations that layers are built from: a portable set, and faster ones for particular devices."""

import torch

from draftline.models.kernels.portable import Kernels


def select_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu" and dtype == torch.float32:
        from draftline.models.kernels.cpu import CpuKernels

        return CpuKernels()
    return Kernels(device, dtype)
