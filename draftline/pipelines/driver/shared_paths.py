"""Whether a cluster's nodes see a job's local paths. `draftline submit` runs this module on the cluster."""

import contextlib
import glob
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from draftline.actors.cluster import ray_session
from draftline.errors import RefusedError
from draftline.pipelines.config import JobConfig
from draftline.pipelines.store.locations import Location

_PATH_SETTINGS = re.compile(
    r"(steps\.\w+\.)?(?:(?P<model>model(\.name|\.adapter)?)|model\.mtp_head|against)"
    r"|input\.(seeds\.columns\..+\.)?paths|input\.image_root|output\.path"
)
_REMEDY = "use s3:// for data and a hub id for the model, or a folder mounted at the same path on every node"


def with_absolute_paths(config: JobConfig) -> JobConfig:
    """`config` with its local paths made independent of this process's working directory and home."""
    values = config.model_dump(mode="json", exclude_unset=True)
    for _, holder, key, is_model in _paths(values):
        path = holder[key]
        is_local = not is_model or path.startswith(("/", ".", "~")) or os.path.isdir(path)  # or else it is a hub id
        if is_local and "://" not in path.removeprefix("file://"):
            holder[key] = str(Location.parse(path))
    return JobConfig.parse(values)


def local_paths(config: JobConfig) -> list[tuple[str, str]]:
    """(setting, path) for each absolute local path."""
    found = _paths(config.model_dump(mode="json", exclude_unset=True))
    return [(setting, holder[key]) for setting, holder, key, _ in found if os.path.isabs(holder[key])]


def _paths(values: Any, setting: tuple[str, ...] = ()) -> Iterator[tuple[str, Any, Any, bool]]:
    """Each path in dumped settings: its dotted key, what holds it, its key there, and whether it may be a hub id."""
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        name = value.get("name") if isinstance(key, int) and isinstance(value, dict) else key
        dotted = (*setting, name) if isinstance(name, str) else setting
        if key == "model" and isinstance(value, dict) and value.get("api"):
            continue  # its name is the server's own, even if it looks like a path
        if isinstance(value, dict | list):
            yield from _paths(value, dotted)
        elif isinstance(value, str) and (found := _PATH_SETTINGS.fullmatch(".".join(dotted))):
            yield found[0], values, key, bool(found["model"])


def check_shared(config: JobConfig) -> None:
    """Refuse a path that the driver, or any node that can hold an actor, does not see."""
    paths = local_paths(config)
    with contextlib.ExitStack() as stack:
        # The output need not exist yet, and a folder of that name on each node would prove nothing.
        probes = [stack.enter_context(_marker(path)) if setting == "output.path" else path for setting, path in paths]
        for node, seen in _look_everywhere(probes):
            for (setting, path), visible in zip(paths, seen, strict=True):
                if not visible:
                    raise RefusedError(f"{setting}: the cluster's {node} cannot see the local path {path}; {_REMEDY}")


@contextlib.contextmanager
def _marker(output: str) -> Iterator[str]:
    folder = next(path for path in (Path(output), *Path(output).parents) if path.is_dir())
    with contextlib.ExitStack() as stack:
        try:
            marker = stack.enter_context(tempfile.NamedTemporaryFile(prefix=".draftline-", dir=folder))
        except OSError as error:
            raise RefusedError(
                f"output.path: the cluster cannot write {output} ({error.strerror}); {_REMEDY}"
            ) from None
        yield marker.name


def _look_everywhere(paths: list[str]) -> Iterator[tuple[str, list[bool]]]:
    def look() -> list[bool]:
        return [os.path.exists(path) or any(glob.iglob(path, recursive=True)) for path in paths]

    yield "head node", look()
    task = ray.remote(num_cpus=0)(look)
    looks = [
        (node, task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote())
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    ]
    for node, answer in looks:
        with contextlib.suppress(RayError):  # a node that has just left holds no actor
            yield f"node {node['NodeManagerAddress']}", ray.get(answer)


if __name__ == "__main__":
    try:
        with ray_session():
            check_shared(JobConfig.from_yaml(sys.argv[1]))
    except RefusedError as refusal:
        print(refusal)
        sys.exit(2)
