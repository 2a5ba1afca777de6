"""Kernels for NVIDIA GPUs. Only `kernels` and the modules that it imports need Triton."""

import warnings

import torch

from draftline.errors import DraftlineError
from draftline.models.architecture import Architecture
from draftline.models.kernels.cuda.check import check_kernels
from draftline.models.kernels.portable import Kernels


class KernelFallbackWarning(RuntimeWarning):
    """The Triton kernels cannot be trusted here, so the portable ones run instead."""


def checked_kernels(
    device: torch.device, dtype: torch.dtype, architecture: Architecture, int8: bool = False
) -> Kernels:
    """The Triton kernels if they build and agree with the portable ones on this device, else the portable ones."""
    try:
        from draftline.models.kernels.cuda.kernels import TritonKernels

        # For a target that it does not support, Triton's compiler may abort the process rather than raise.
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise DraftlineError("they need compute capability 8.0 or later")
        kernels = TritonKernels(device, dtype, int8=int8)
        check_kernels(kernels, architecture)
    except Exception as error:  # Triton's compiler, the C compiler that it calls and the driver share no base class
        warnings.warn(
            f"the Triton kernels cannot be used on {device}, so slower PyTorch ones will run "
            f"({type(error).__name__}: {error})",
            KernelFallbackWarning,
            stacklevel=2,
        )
        return Kernels(device, dtype, int8=int8)
    return kernels
