"""Scanning a large input's files side by side, as Ray tasks."""

from collections.abc import Sequence

import ray

from draftline.errors import DraftlineError
from draftline.pipelines.input.scan import FileScan, ScanTask, scan_file, scan_here


def scan_on_ray(tasks: Sequence[ScanTask]) -> list[FileScan]:
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
    # Only the driver's machine is sure to see a local path.
    local = not all(task.file.location.on_s3 and task.staging and task.staging.on_s3 for task in tasks)
    has_cpus = next(node for node in ray.nodes() if node["NodeID"] == here.node_id)["Resources"].get("CPU", 0) >= 1
    if local and not has_cpus:
        return list(scan_here(tasks))
    remote_scan = ray.remote(scan_file).options(scheduling_strategy=here if local else "DEFAULT")
    pending = [remote_scan.remote(task) for task in tasks]
    try:
        return list(ray.get(pending))
    except ray.exceptions.RayError as error:
        for reference in pending:
            ray.cancel(reference, force=True)
        cause = getattr(error, "cause", error)
        raise (
            cause if isinstance(cause, DraftlineError) else DraftlineError(f"reading the input failed: {cause}")
        ) from None
