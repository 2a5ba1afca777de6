"""The device that a model runs on: which GPU, how many CPU threads, and moving values there."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[np.generic] | Sequence[int], device: torch.device) -> Tensor:
    """Host values on `device`, without waiting for the work queued there. A list becomes int64."""
    host = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
    tensor = torch.from_numpy(host)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def gpu_index(device: str) -> int:
    """The GPU that a value of `engine.device` means: its own number, or else PyTorch's current one."""
    if index := device.partition(":")[2]:
        return int(index)
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # asking would start CUDA


def current_gpu(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` PyTorch's current GPU for a block, if it is one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def cpu_name() -> str:
    """The vector instructions that PyTorch's kernels use here, as in "cpu avx2"."""
    return f"cpu {torch.backends.cpu.get_cpu_capability().lower()}"


def cpu_threads() -> int:
    """PyTorch's number of threads, or fewer under a CPU quota, which PyTorch does not notice."""
    return min(torch.get_num_threads(), cpu_quota() or torch.get_num_threads())


@cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest CPU quota on this process's control groups, rounded up to whole cores."""
    quotas = []
    for folder in cgroups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup versions 2 and 1
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def cgroups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """Yields the folders of this process's control groups for `controller`, such as "cpu", and of their ancestors.

    A container may see only the topmost.
    """
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, relative = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))
