"""Starting a private Ray, or joining a cluster."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from draftline.actors import ray_internals
from draftline.configs import ModelConfig
from draftline.console import first_line
from draftline.errors import DraftlineError, RefusedError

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
}
_CONNECT_TIMEOUT_S = 10


@contextlib.contextmanager
def ray_session(address: str | None = None, **private_options: Any) -> Iterator[None]:
    """Use this process's Ray, else the one at `address` or `RAY_ADDRESS`, else start a private one.

    `private_options` go to `ray.init` in the last case. Only a connection made here is closed here.
    """
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(ray_internals.stdout_kept_for_results())
        stack.callback(ray.shutdown)
        if would_start_ray(address):
            lean = {name: value for name, value in _LEAN_ENVIRONMENT.items() if name not in os.environ}
            stack.enter_context(environment(lean | _PRIVATE_ENVIRONMENT))
            stack.enter_context(ray_internals.on_loopback())
            _start_private(private_options)
        else:
            _connect(address or os.environ["RAY_ADDRESS"])
        yield


def would_start_ray(address: str | None) -> bool:
    """Whether `ray_session` would start a private Ray."""
    return not ray.is_initialized() and (address or os.environ.get("RAY_ADDRESS") or "local") == "local"


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a block. Ray takes many of its settings only from the environment."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def beside_driver() -> dict[str, Any]:
    """Options for a small actor that must outlive any worker node."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1, "scheduling_strategy": here}


def with_absolute_folders(model: ModelConfig) -> ModelConfig:
    """`model` with absolute folders, since another node's processes have another working directory and home."""

    def is_folder(path: str) -> bool:
        return path.startswith(("/", ".", "~")) or os.path.isdir(path)

    folders = {key: path for key in ("name", "adapter") if (path := getattr(model, key)) and is_folder(path)}
    if model.mtp_head and "://" not in model.mtp_head:
        folders["mtp_head"] = model.mtp_head
    return model.model_copy(update={key: os.path.abspath(os.path.expanduser(path)) for key, path in folders.items()})


def _init(address: str, **options: Any) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with ray_internals.muted_stderr():
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    if on_sigterm is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has replaced it


def _start_private(options: dict[str, Any]) -> None:
    try:
        with ray_internals.without_api_server(), ray_internals.without_monitors():
            _init("local", include_dashboard=False, **options)
    except Exception as error:  # Ray raises a bare Exception when its processes are slow to start
        remedy = "on a busy machine, run the same command again"
        raise DraftlineError(f"Ray did not start ({first_line(error)}); {remedy}") from error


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
