"""Kernels for NVIDIA GPUs. The modules beside this one need Triton."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from draftline.errors import DraftlineError
from draftline.models.architecture import Architecture
from draftline.models.kernels.portable import Kernels


class KernelFallbackWarning(RuntimeWarning):
    """A fast path cannot be trusted here, so a slower one runs instead."""


@contextmanager
def warn_on_failure(consequence: str) -> Iterator[None]:
    """Turn any error into a warning that says what happens instead, and carry on after the block."""
    try:
        yield
    except Exception as error:  # Triton's compiler, the C compiler that it calls and the driver share no base class
        warnings.warn(f"{consequence} ({type(error).__name__}: {error})", KernelFallbackWarning, stacklevel=3)


def require_triton_target(device: torch.device) -> None:
    """For a target that it does not support, Triton's compiler may abort the process rather than raise."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise DraftlineError("Triton needs compute capability 8.0 or later")


def checked_kernels(
    device: torch.device, dtype: torch.dtype, architecture: Architecture, int8: bool = False, reproducible: bool = True
) -> Kernels:
    """The Triton kernels if they build and agree with the portable ones on this device, else the portable ones."""
    with warn_on_failure(
        f"the Triton kernels cannot be used on {device}, so slower PyTorch ones will run, "
        "with which a row can depend on its batch"
    ):
        from draftline.models.kernels.cuda.check import check_kernels, check_tiles
        from draftline.models.kernels.cuda.kernels import TritonKernels

        require_triton_target(device)
        kernels = TritonKernels(device, dtype, int8=int8, reproducible=reproducible)
        check_kernels(kernels, architecture)
        if reproducible and not check_tiles(kernels):
            kernels.tiles = kernels.tiles[2:3]
            message = f"products on {device} round differently in tiles of different sizes, so only one size is used"
            warnings.warn(message, KernelFallbackWarning, stacklevel=2)
        return kernels
    return Kernels(device, dtype, int8=int8)
