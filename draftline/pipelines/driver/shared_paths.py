"""Whether a cluster's nodes see a job's local paths. `draftline submit` runs this module on the cluster."""

import contextlib
import glob
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from draftline.actors.cluster import ray_session, with_absolute_folders
from draftline.configs import JobConfig
from draftline.errors import RefusedError
from draftline.pipelines.store.locations import Location

_REMEDY = "use s3:// for data and a hub id for the model, or a folder mounted at the same path on every node"


def with_absolute_paths(config: JobConfig) -> JobConfig:
    """`config` with its local paths made independent of this process's working directory and home."""

    def absolute(path: str | None) -> str | None:
        return path if not path or path.startswith("hf://") else str(Location.parse(path))

    changes = {
        "model": with_absolute_folders(config.model),
        "input": config.input.model_copy(update={"paths": [absolute(path) for path in config.input.paths]}),
        "output": config.output.model_copy(update={"path": absolute(config.output.path)}),
    }
    steps = [
        step.model_copy(update={"model": with_absolute_folders(step.model)}) if step.model else step
        for step in config.steps
    ]
    return config.model_copy(update=changes | ({"steps": steps} if steps else {}))


def local_paths(config: JobConfig) -> list[tuple[str, str]]:
    """(setting, path) for each absolute local path."""
    models = {"model": config.model} | {f"steps.{step.name}.model": step.model for step in config.steps if step.model}
    keys = ("name", "adapter", "mtp_head")
    named = [(f"{setting}.{key}", getattr(model, key)) for setting, model in models.items() for key in keys]
    named += [*(("input.paths", path) for path in config.input.paths), ("output.path", config.output.path)]
    return [(setting, path) for setting, path in named if path and os.path.isabs(path)]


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
