"""Starting or joining Ray, and fitting a pool of engine actors to what the cluster has."""

import contextlib
import logging
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import node, ray_constants, state, worker

from draftline.configs import JobConfig
from draftline.console import first_line
from draftline.errors import RefusedError

_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds Ray to loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
}
# On one machine, Ray's housekeeping shares the engine's cores, and a stalled OpenMP thread stalls them all.
_LEAN_ENVIRONMENT = {
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}
# With no dashboard, the API server only gathers usage figures, and it asks cloud metadata addresses for the
# provider's name even when those are off. The two monitors serve the autoscaler and log_to_driver.
_UNWANTED_PROCESSES = ("start_api_server", "start_monitor", "start_log_monitor")
_CONNECT_TIMEOUT_S = 10
# Keeps an actor off nodes that offer no CPU, such as a head node, yet lets it restart on a busy one.
_TOKEN_CPUS = 0.01


@contextlib.contextmanager
def ray_session(address: str | None = None, **private_options: Any) -> Iterator[None]:
    """Use this process's Ray, else the one at `address` or `RAY_ADDRESS`, else start a private one.

    `private_options` go to `ray.init` in the last case. Only a connection made here is closed here.
    """
    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with contextlib.ExitStack() as stack:
        # Ray prints its raylet's crash reports even with log_to_driver off.
        stack.enter_context(mock.patch.object(worker, "_worker_logs_enabled", False))
        stack.callback(ray.shutdown)
        if address in (None, "local"):
            stack.enter_context(mock.patch.dict(os.environ, _LEAN_ENVIRONMENT | os.environ | _PRIVATE_ENVIRONMENT))
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            with mock.patch.multiple(node.Node, **dict.fromkeys(_UNWANTED_PROCESSES, mock.DEFAULT)):
                _init("local", include_dashboard=False, **private_options)
        else:
            _connect(str(address))
        yield


@contextlib.contextmanager
def muted_stderr() -> Iterator[None]:
    """For short calls during which Ray's C++ core writes notices that no setting turns off."""
    sys.stderr.flush()
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _init(address: str, **options: Any) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with muted_stderr():
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    if on_sigterm is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has replaced it


def _connect(address: str) -> None:
    if "://" in address:
        raise RefusedError(
            "cluster.address takes auto or the head node's HOST:PORT, from a machine in the cluster; "
            "from outside it, use `draftline submit --address URL`"
        )
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes
            target = urlsplit(f"//{address}")
            socket.create_connection((target.hostname, target.port or 0), timeout=_CONNECT_TIMEOUT_S).close()
        _init(address)
    except (OSError, ValueError, RuntimeError) as error:
        cause = first_line(error)
        raise RefusedError(f"cannot join the Ray cluster at {address} ({cause}); check cluster.address") from None


@dataclass(frozen=True)
class Pool:
    """How many engine actors to start, and what each gets."""

    actors: int
    gpus: float
    cpus: float
    """What each actor reserves. Unless `cpus_per_actor` is set, that is far less than it uses."""
    threads: int

    def actor_options(self) -> dict[str, Any]:
        """Keywords for `map_batches`, or Serve's `ray_actor_options`."""
        environment = {"OMP_NUM_THREADS": str(self.threads)}
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "runtime_env": {"env_vars": environment}}


@dataclass(frozen=True)
class _Nodes:
    """`count` nodes of one shape."""

    cpus: float
    gpus: float
    count: float

    def room(self, cpus: float, gpus: float) -> float:
        """How many actors of that size fit."""
        each = min(math.floor(has / needs + 1e-9) for has, needs in ((self.cpus, cpus), (self.gpus, gpus)) if needs)
        return each and each * self.count


def plan_pool(config: JobConfig, actors: int | None = None) -> Pool:
    """Resolve the `cluster` section against the connected cluster, or refuse what it can never supply.

    `actors` stands in for `cluster.actors`.
    """
    alive = [entry for entry in ray.nodes() if entry["Alive"]]
    present = [_Nodes(entry["Resources"].get("CPU", 0), entry["Resources"].get("GPU", 0), 1) for entry in alive]
    possible = _autoscaler_nodes() or present
    gpus = _gpus_per_actor(config, any(nodes.gpus for nodes in possible))
    cpus = config.cluster.cpus_per_actor or _TOKEN_CPUS
    one_per_gpu = int(sum(nodes.room(cpus, gpus) for nodes in present)) if gpus else 1
    actors = actors or config.cluster.actors or max(one_per_gpu, 1)

    hosts = [nodes for nodes in possible if nodes.room(cpus, gpus)]
    if sum(nodes.room(cpus, gpus) for nodes in hosts) < actors:
        asked = ((gpus, "GPU"), (config.cluster.cpus_per_actor, "CPU"))
        needs = " and ".join(f"{amount:g} {name}(s)" for amount, name in asked if amount) or "a CPU"
        most_gpus = sum(nodes.gpus * nodes.count for nodes in possible if nodes.gpus)
        most_cpus = sum(nodes.cpus * nodes.count for nodes in possible if nodes.cpus)
        raise RefusedError(
            f"the cluster cannot hold {actors} actor(s) with {needs} each: it can have {most_gpus:g} GPUs and "
            f"{most_cpus:g} CPUs, and an actor must fit one node; change cluster.actors, cluster.gpus_per_actor, "
            "cluster.cpus_per_actor or engine.device"
        )

    sharing = math.ceil(actors / min(actors, sum(nodes.count for nodes in hosts)))
    threads = config.cluster.cpus_per_actor or min(nodes.cpus for nodes in hosts) / sharing
    on_this_machine = {entry["NodeManagerAddress"] for entry in alive} == {ray.util.get_node_ip_address()}
    if on_this_machine and possible is present and not config.cluster.cpus_per_actor:
        # Ray counts hyperthreads, or whatever it was told, and OpenMP crawls with more threads than cores.
        threads = min(threads, _cores() / actors)
    return Pool(actors, gpus, cpus, max(1, int(threads)))


def _gpus_per_actor(config: JobConfig, cluster_has_gpus: bool) -> float:
    device, wanted = config.engine.device, config.cluster.gpus_per_actor
    if (device == "cpu" and wanted) or (device.startswith("cuda") and wanted == 0):
        raise RefusedError(f"engine.device: {device} contradicts cluster.gpus_per_actor: {wanted:g}; remove one")
    if wanted is not None and wanted > 1 and wanted % 1:
        raise RefusedError("cluster.gpus_per_actor must be a whole number when it is above 1")
    if wanted is not None:
        return wanted
    return float(device.startswith("cuda") or (device == "auto" and cluster_has_gpus))


def _autoscaler_nodes() -> list[_Nodes]:
    """The most that an autoscaling cluster may grow to; nothing for a fixed one."""
    limits = state.state.get_cluster_config()
    return [
        _Nodes(group.resources.get("CPU", 0), group.resources.get("GPU", 0), count)
        for group in (limits.node_group_configs if limits else [])
        if (count := math.inf if group.max_count < 0 else group.max_count)
    ]


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
