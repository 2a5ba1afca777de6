"""Fitting a pool of engine actors to a cluster, which may still have to grow."""

import math
import os
import time
from dataclasses import dataclass
from typing import Any

import psutil
import ray

from draftline.actors.ray_internals import HEAD_RESOURCE, started_by_this_process
from draftline.configs import Sections
from draftline.console import last_line, say
from draftline.engine.backends import Hardware
from draftline.errors import RefusedError

# Keeps an actor off nodes that offer no CPU, such as a head node, yet lets it restart on a busy one.
_TOKEN_CPUS = 0.01
_GPUS_WITHOUT_BFLOAT16 = {f"accelerator_type:{name}" for name in ("K80", "P4", "P100", "T4", "V100")}
_REMINDER_INTERVAL_S = 60
_LEAST_WAIT_S = 5
_RELEASE_S = 10

Resources = dict[str, float]


@dataclass(frozen=True)
class Pool:
    """How many engine actors to start, and what each gets."""

    actors: int
    gpus: float
    cpus: float
    """What each actor reserves. Unless `cpus_per_actor` is set, that may be far less than it uses."""
    threads: int
    room: int
    """How many such actors fit the nodes that are up."""
    hardware: Hardware
    warnings: tuple[str, ...] = ()
    per_node: int = 1
    """How many actors may share one node, and so its memory."""

    def actor_options(self) -> dict[str, Any]:
        """Keywords for `map_batches`, or Serve's `ray_actor_options`."""
        # Arrow's own allocator keeps memory for each thread, so an actor would grow over a long job.
        environment = {"OMP_NUM_THREADS": str(self.threads), "ARROW_DEFAULT_MEMORY_POOL": "system"}
        environment["DRAFTLINE_ENGINES_PER_MACHINE"] = str(self.per_node)
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "runtime_env": {"env_vars": environment}}

    def describe(self) -> str:
        device = f"{self.gpus:g} GPU(s)" if self.gpus else f"{self.threads} CPU thread(s)"
        later = f"; {self.room} fit now, and the rest join as the cluster grows" if self.room < self.actors else ""
        return f"Workers  {self.actors}, each with {device}{later}"


def plan_pool(config: Sections, actors: int | None = None, private_node: Resources | None = None) -> Pool:
    """Resolve the `cluster` section against the nodes that are up. `actors` stands in for `cluster.actors`.

    Only a Ray that this process started can be too small: Ray does not tell a driver how large any other may grow.
    With `private_node`, the plan is for such a Ray before it starts.
    """
    nodes = [private_node] if private_node else [entry["Resources"] for entry in ray.nodes() if entry["Alive"]]
    may_grow, wanted = not (private_node or started_by_this_process()), config.cluster
    gpus = gpus_per_actor(config, any(node.get("GPU") for node in nodes))
    # A head with no CPUs is the mark of an autoscaler, which adds nodes only for what actors reserve.
    scales_by_cpu = may_grow and not gpus and not any(HEAD_RESOURCE in node and node.get("CPU") for node in nodes)
    cpus = wanted.cpus_per_actor or (1 if scales_by_cpu else _TOKEN_CPUS)
    hosts = [node for node in nodes if _room(node, cpus, gpus)]
    room = sum(_room(node, cpus, gpus) for node in hosts)
    actors = actors or wanted.actors or (max(room, 1) if gpus else 1)
    if room < actors and not may_grow:
        most_gpus, most_cpus = (sum(node.get(name, 0) for node in nodes) for name in ("GPU", "CPU"))
        raise RefusedError(
            f"the cluster cannot hold {actors} actor(s) with {_needs(config, gpus)} each: it can have {most_gpus:g} "
            f"GPUs and {most_cpus:g} CPUs, and an actor must fit one node; change cluster.actors, "
            "cluster.gpus_per_actor, cluster.cpus_per_actor or engine.device"
        )
    warnings = []
    if may_grow and not gpus and config.engine.device == "auto" and wanted.gpus_per_actor is None:
        warnings.append(
            "no node that is up has a GPU, so this runs on the CPU. If the cluster can add GPU nodes, "
            "set cluster.gpus_per_actor: 1 to wait for them; engine.device: cpu ends this warning"
        )
    threads = wanted.cpus_per_actor or _share_of_cpus(hosts, actors, alone=len(nodes) == 1)
    has_old_gpus = any(_GPUS_WITHOUT_BFLOAT16 & node.keys() for node in hosts)
    hardware = Hardware(gpu=gpus > 0, bfloat16=not (gpus and has_old_gpus))
    per_node = min(math.ceil(actors / len(hosts)), max(_room(node, cpus, gpus) for node in hosts)) if hosts else 1
    return Pool(actors, gpus, cpus, max(1, int(threads)), room, hardware, tuple(warnings), per_node)


def await_pool(config: Sections, actors: int | None = None) -> Pool:
    """`plan_pool`, once the cluster has room for the first actor. That node's GPUs and CPUs shape the plan."""
    pool = plan_pool(config, actors)
    if started_by_this_process() or _has_free_room(pool):
        return pool

    # One for each actor, so that the autoscaler starts every node at once. Not tasks: cancelling a task just as it
    # ends can abort the driver.
    @ray.remote(num_cpus=pool.cpus, num_gpus=pool.gpus, max_restarts=-1, max_task_retries=-1)
    class StandIn:
        def ready(self) -> None:
            pass

    stand_ins: list[Any] = [StandIn.remote() for _ in range(pool.actors)]  # type: ignore[attr-defined]
    try:
        pending = [stand_in.ready.remote() for stand_in in stand_ins]
        _await_first(pending, _needs(config, pool.gpus), config.cluster.wait_minutes)
    finally:
        for stand_in in stand_ins:
            ray.kill(stand_in)
    pool, deadline = plan_pool(config, actors), time.monotonic() + _RELEASE_S
    while not _has_free_room(pool) and time.monotonic() < deadline:  # or the next call would wait all over again
        time.sleep(0.2)
    return pool


def gpus_per_actor(config: Sections, cluster_has_gpus: bool) -> float:
    device, wanted = config.engine.device, config.cluster.gpus_per_actor
    if (device == "cpu" and wanted) or (device.startswith("cuda") and wanted == 0):
        raise RefusedError(f"engine.device: {device} contradicts cluster.gpus_per_actor: {wanted:g}; remove one")
    if index := int(device.partition(":")[2] or 0):
        raise RefusedError(
            f"engine.device: {device} cannot be used on Ray, which chooses each actor's GPU; set it to cuda, "
            f"and start Draftline or the Ray node with CUDA_VISIBLE_DEVICES={index}"
        )
    if wanted is not None and wanted > 1 and wanted % 1:
        raise RefusedError("cluster.gpus_per_actor must be a whole number when it is above 1")
    if wanted is not None:
        return wanted
    return float(device.startswith("cuda") or (device == "auto" and cluster_has_gpus))


def _has_free_room(pool: Pool) -> bool:
    return bool(pool.room and _room(ray.available_resources(), pool.cpus, pool.gpus))


def _await_first(pending: list[Any], needs: str, minutes: float) -> None:
    started = time.monotonic()
    deadline = started + max(60 * minutes, _LEAST_WAIT_S)
    while (left := deadline - time.monotonic()) > 0:
        say(
            f"Waiting for a node with {needs} free ({time.monotonic() - started:.0f} s so far; "
            f"cluster.wait_minutes is {minutes:g})"
        )
        if done := ray.wait(pending, timeout=min(left, _REMINDER_INTERVAL_S))[0]:
            try:
                ray.get(done)
            except ray.exceptions.RayError as error:
                raise RefusedError(f"the cluster cannot run an actor with {needs}: {last_line(error)}") from None
            return
    raise RefusedError(
        f"no node had {needs} free within cluster.wait_minutes ({minutes:g}); `ray status` shows what the "
        "autoscaler is doing. Raise that setting, or change cluster.gpus_per_actor or cluster.cpus_per_actor"
    )


def _room(node: Resources, cpus: float, gpus: float) -> int:
    """How many actors of that size fit."""
    fits = math.floor(node.get("CPU", 0) / cpus + 1e-9)
    if 0 < gpus < 1:  # a fraction never spans two GPUs, unless `node` is what is left of one
        whole, rest = divmod(node.get("GPU", 0), 1)
        return min(fits, int(whole) * math.floor(1 / gpus + 1e-9) + math.floor(rest / gpus + 1e-9))
    return min(fits, math.floor(node.get("GPU", 0) / gpus + 1e-9)) if gpus else fits


def _needs(config: Sections, gpus: float) -> str:
    asked = ((gpus, "GPU"), (config.cluster.cpus_per_actor, "CPU"))
    return " and ".join(f"{amount:g} {name}(s)" for amount, name in asked if amount) or "a CPU"


def _share_of_cpus(hosts: list[Resources], actors: int, *, alone: bool) -> float:
    if not hosts:
        return 1
    share = min(node["CPU"] for node in hosts) / math.ceil(actors / len(hosts))
    # Ray counts hyperthreads, or whatever it was told, and threads beyond the cores only wait for each other.
    return min(share, _cores() / actors) if alone else share


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
