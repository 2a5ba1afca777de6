"""How much memory this process can have: the machine's, or less in a container."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from draftline.devices import cgroups

# For cgroup versions 2 and 1: the limit, the usage, and the keys in memory.stat of cached files, which can be dropped.
_CGROUP_NAMES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


class HostMemory(NamedTuple):
    """In bytes."""

    total: int
    free: int
    held: int
    """By this process, without the files that it maps."""


def host_memory(root: Path = Path("/")) -> HostMemory:
    machine, own = psutil.virtual_memory(), psutil.Process().memory_info()
    total, free = machine.total, machine.available
    for folder in cgroups("memory", root):
        for limit_name, usage_name, file_keys in _CGROUP_NAMES:
            with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                limit = int((folder / limit_name).read_text())
                total = min(total, limit)
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage_name).read_text()) - sum(int(statistics.get(key, 0)) for key in file_keys)
                free = min(free, limit - used)
    return HostMemory(total, max(min(free, total), 0), own.rss - getattr(own, "shared", 0))
