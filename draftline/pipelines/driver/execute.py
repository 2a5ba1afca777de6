"""Running units on a pool of actors through Ray Data. A block only names units; its actor reads and writes them."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data

from draftline.actors.pool import Pool
from draftline.actors.ray_internals import stoppable_blocks
from draftline.actors.worker import Loader
from draftline.configs import JobConfig
from draftline.console import last_line
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.part_writer import Outcome, PartWriter, Task

# A part waits for its slowest row. With this many rows in reach for each slot of the batch, the engine stays
# full even if only one row in so many is long.
_ROWS_IN_REACH_PER_SEQUENCE = 32
_FEWEST_CALLS, _MOST_CALLS = 4, 256
_BYTES_IN_REACH = 128 * 2**20  # each call has a thread, whose allocator keeps about what its largest part took
# The driver spends time and memory on every block before any can start, so a large plan has several units in each.
_ENOUGH_BLOCKS = 2000
_BLOCKS_PER_CALL = 16  # with fewer, some actors would be left with whole blocks to do when the others are done


def _calls_per_actor(config: JobConfig, rows_per_call: int, row_bytes: int) -> int:
    wanted = math.ceil(_ROWS_IN_REACH_PER_SEQUENCE * config.engine.max_sequences / rows_per_call)
    wanted = min(wanted, _BYTES_IN_REACH // max(rows_per_call * row_bytes, 1))
    return min(max(wanted, _FEWEST_CALLS), _MOST_CALLS)


def actor_pool(
    pool: Pool, config: JobConfig, rows_per_block: int, blocks: int | None = None, row_bytes: int = 0
) -> dict[str, Any]:
    """The `map_batches` keywords that keep each actor's engine full, and leave blocks for every actor.

    The caller adds `batch_size`, without which Ray refuses actors that have GPUs.
    """
    calls = _calls_per_actor(config, rows_per_block, row_bytes)
    if blocks is not None:
        calls = min(calls, math.ceil(blocks / pool.actors))
    compute = ray.data.ActorPoolStrategy(
        size=pool.actors,
        max_concurrent_calls_per_actor=calls,
        max_tasks_in_flight_per_actor=calls,
        enable_true_multi_threading=True,
    )
    return {"compute": compute, "batch_format": "pyarrow", **pool.actor_options()}


@contextlib.contextmanager
def running(
    units: Sequence[Unit],
    config: JobConfig,
    tasks: Sequence[Task],
    pool: Pool,
    *,
    retry: bool,
    loader: Loader,
    ledger: Any,
) -> Iterator[Iterator[Outcome]]:
    """The units' outcomes as they finish. Leaving the block stops the actors."""
    rows_per_unit = math.ceil(sum(unit.rows for unit in units) / len(units))
    row_bytes = tasks[0].folder.manifest.plan.row_bytes
    calls = pool.actors * _calls_per_actor(config, rows_per_unit, row_bytes)
    size = max(1, len(units) // max(_ENOUGH_BLOCKS, _BLOCKS_PER_CALL * calls))
    groups = [[unit._asdict() for unit in units[start : start + size]] for start in range(0, len(units), size)]
    with _silenced("ray.data"):
        dataset = ray.data.from_blocks([pa.Table.from_pylist(group) for group in groups])
        context = dataset.context
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.preserve_order = False
        context.execution_no_progress_timeout_s = -1  # a slow job is not a stuck one
        context.memory_usage_poll_interval_s = None
        context.target_max_block_size = 1  # bytes, so that no outcome is held back to fill a block
        context.issue_detectors_config.detectors = []
        dataset = dataset.map_batches(
            PartWriter,
            batch_size=1,  # one unit, so that each is reported as soon as it is done
            fn_constructor_args=(config, tasks, retry, loader, ledger),
            **actor_pool(pool, config, rows_per_unit, len(groups), row_bytes),
        )
        with stoppable_blocks(dataset) as blocks:
            yield _outcomes(blocks)


def _outcomes(blocks: Iterator[Any]) -> Iterator[Outcome]:
    try:
        for block in blocks:
            for outcome in map(Outcome.model_validate_json, ray.get(block)["outcome"].to_pylist()):
                if outcome.failure:
                    raise (RefusedError if outcome.refused else DraftlineError)(outcome.failure)
                yield outcome
    except ray.exceptions.RayError as error:
        raise DraftlineError(f"Ray stopped the job ({last_line(error)}); run the same command to resume") from error


@contextlib.contextmanager
def _silenced(name: str) -> Iterator[None]:
    console = [handler for handler in logging.getLogger(name).handlers if handler.name == "console"]
    levels = [handler.level for handler in console]
    for handler in console:
        handler.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for handler, level in zip(console, levels, strict=True):
            handler.setLevel(level)
