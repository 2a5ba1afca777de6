"""Every use of Ray that is not public API, each with its reason. They are why Ray's version is pinned."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from ray._private import node, ray_constants, utils, worker
from ray._private.resource_and_label_spec import ResourceAndLabelSpec

HEAD_RESOURCE = "node:__internal_head__"
"""Only the head node offers it. `ray.nodes()` has no other mark of that node."""


def started_by_this_process() -> bool:
    """Whether `ray.init` made the connected cluster, which therefore cannot grow. No public call says so."""
    return worker._global_node is not None and bool(worker._global_node.is_head())


def private_resources() -> dict[str, float]:
    """What a Ray that was started here would offer. Publicly, only a running one tells."""
    return dict(ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1").to_resource_dict())


def quieten_job_client() -> None:
    """The Jobs API's client logs each upload, and has no setting for that."""
    for name in ("dashboard.modules.dashboard_sdk", "dashboard.modules.job.sdk", "_private.runtime_env.packaging"):
        logging.getLogger(f"ray.{name}").setLevel(logging.ERROR)


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Ray binds the machine's outward address unless a variable was set before it was imported."""
    with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextlib.contextmanager
def without_api_server() -> Iterator[None]:
    """Even with no dashboard and no usage reports, it asks cloud metadata addresses for the provider's name."""
    with _replaced(node.Node, "start_api_server", lambda *args, **kwargs: None):
        yield


@contextlib.contextmanager
def without_monitors() -> Iterator[None]:
    """A private Ray has no autoscaler, relays no logs and serves no metrics, yet would spend seconds on starting them.

    `ray.init` has no switch for these. Its agent leaves out the metrics when the dashboard's libraries are missing.
    """
    with (
        _replaced(node.Node, "start_monitor", lambda self: None),
        _replaced(node.Node, "start_log_monitor", lambda self: None),
        _replaced(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


@contextlib.contextmanager
def stdout_kept_for_results() -> Iterator[None]:
    """Ray prints a raylet's crash reports to standard output even with `log_to_driver` off."""
    with _replaced(worker, "_worker_logs_enabled", False):
        yield


@contextlib.contextmanager
def stoppable_blocks(dataset: Any) -> Iterator[Iterator[Any]]:
    """References to a dataset's blocks as they are made. Leaving stops its actors, and so frees their GPUs.

    Ray Data's public iterators leave the actors working when the reader gives up.
    """
    executor = dataset._create_executor()
    try:
        with muted_stderr():  # a false error about the actors' constructor arguments
            bundles = dataset._build_bundle_iterator(executor)
        yield (block for bundle in bundles for block in bundle.block_refs)
    finally:
        executor.shutdown(force=True)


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


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
