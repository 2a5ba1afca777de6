"""Running steps on a pool of actors through Ray Data. A block holds only tickets, each good for one unit."""

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray

from draftline.actors.cluster import ray_session, would_start_ray
from draftline.actors.ledger import Activity
from draftline.actors.model import Loader
from draftline.actors.pool import Pool, await_pool, plan_pool
from draftline.actors.ray_internals import private_resources, stoppable_blocks
from draftline.actors.remote_ledger import RemoteLedger
from draftline.configs import Sections
from draftline.console import last_line, say
from draftline.errors import DraftlineError
from draftline.pipelines.driver.claims import Claims
from draftline.pipelines.driver.executors import Placement, Running, parts_at_once
from draftline.pipelines.driver.worker import Outcome, Stage, Worker
from draftline.pipelines.input.source import Unit

# The driver spends time and memory on every block before any can start, so a large plan has several units in each.
_ENOUGH_BLOCKS = 2000
_BLOCKS_PER_CALL = 16  # with fewer, some actors would be left with whole blocks to do when the others are done
_TASKS_AHEAD = 4  # for each CPU; results that the caller has not taken yet stay in the object store
_ANSWER_TIMEOUT_S = 2


class RayExecutor(contextlib.ExitStack):
    """Joins or starts Ray when it is first needed, and leaves it when the block ends."""

    def __init__(self, address: str | None, loader: Loader | None = None) -> None:
        super().__init__()
        self.loader, self._address = loader or Loader(), address
        self._warned: set[str] = set()
        self._private_node = private_resources() if would_start_ray(address) else None

    def place(self, settings: Sections) -> Placement:
        pool = self._pool(settings)
        return Placement(pool.actors, pool.hardware, pool.describe(), bool(self._private_node) and pool.actors == 1)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], local: bool) -> Iterable[Any]:
        self.enter_context(ray_session(self._address))
        width, node = max(1, int(ray.cluster_resources().get("CPU", 0))), ray.get_runtime_context().get_node_id()
        if local and next(each for each in ray.nodes() if each["NodeID"] == node)["Resources"].get("CPU", 0) < 1:
            yield from map(function, items)
            return
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        task, shared = ray.remote(_apply).options(scheduling_strategy=here if local else "DEFAULT"), ray.put(function)
        pending: deque[Any] = deque()
        try:
            for item in items:
                pending.append(task.remote(shared, item))
                if len(pending) > _TASKS_AHEAD * width:
                    yield ray.get(pending.popleft())
            while pending:
                yield ray.get(pending.popleft())
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            described = DraftlineError(f"a task failed with {type(cause).__name__}: {last_line(cause)}")
            raise cause if isinstance(cause, DraftlineError) else described from None
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)

    @contextlib.contextmanager
    def running(self, stage: Stage, units: Sequence[Unit]) -> Iterator[Running]:
        self.enter_context(ray_session(self._address))
        pool, calls = self._pool(stage.settings), parts_at_once(stage, units)
        size = max(1, len(units) // max(_ENOUGH_BLOCKS, _BLOCKS_PER_CALL * pool.actors * calls))
        blocks = math.ceil(len(units) / size)
        calls = min(calls, math.ceil(blocks / pool.actors))
        blocks += (pool.actors - 1) * calls  # spare tickets, so that an actor with room has some whatever others hold
        tickets = [pa.table({"ticket": range(block * size, (block + 1) * size)}) for block in range(blocks)]
        ledger = RemoteLedger(pool.actors, stage.context_length, stage.paid_tokens)
        from ray.data import from_blocks  # a slow import, during which Ray's first processes start

        with contextlib.ExitStack() as stack:
            stack.callback(ray.kill, ledger.actor)
            stack.enter_context(_silenced("ray.data"))
            dataset = from_blocks(tickets)
            context = dataset.context
            context.enable_progress_bars = context.print_on_execution_start = False
            context.execution_options.preserve_order = False
            context.execution_no_progress_timeout_s = -1  # a slow job is not a stuck one
            context.memory_usage_poll_interval_s = None
            context.target_max_block_size = 1  # bytes, so that no outcome is held back to fill a block
            context.issue_detectors_config.detectors = []
            dataset = dataset.map_batches(
                StepActor,
                batch_size=1,  # one unit, so that each is reported as soon as it is done
                fn_constructor_args=(stage, ledger, units, pool.actors),
                **actor_pool(pool, calls),
            )
            yield Running(_outcomes(stack.enter_context(stoppable_blocks(dataset))), _Watcher(ledger))

    def _pool(self, settings: Sections) -> Pool:
        if self._private_node:
            pool = plan_pool(settings, private_node=self._private_node)
        else:
            self.enter_context(ray_session(self._address))
            pool = await_pool(settings)
        for warning in set(pool.warnings) - self._warned:  # now, since a pinned device no longer shows the cause
            say(f"warning: {warning}")
        self._warned.update(pool.warnings)
        return pool


class StepActor:
    def __init__(self, stage: Stage, ledger: RemoteLedger, units: Sequence[Unit], actors: int) -> None:
        self._worker = Worker(stage, ledger.join)
        self._claims = Claims(units, actors, ledger.claim, self._worker.backlog)

    def __call__(self, block: pa.Table) -> pa.Table:
        outcomes = []
        for ticket in block["ticket"].to_pylist():
            with self._claims.redeemed(ticket) as unit:
                outcomes += [self._worker.write(unit).model_dump_json(exclude_defaults=True)] if unit else []
        pa.default_memory_pool().release_unused()  # each of Ray's many threads would keep what its last part took
        return pa.table({"outcome": pa.array(outcomes, pa.string())})


def actor_pool(pool: Pool, calls: int) -> dict[str, Any]:
    """The `map_batches` keywords for actors that each take that many calls at once.

    The caller adds `batch_size`, without which Ray refuses actors that have GPUs.
    """
    from ray.data import ActorPoolStrategy

    compute = ActorPoolStrategy(
        size=pool.actors,
        max_concurrent_calls_per_actor=calls,
        max_tasks_in_flight_per_actor=calls,
        enable_true_multi_threading=True,
    )
    return {"compute": compute, "batch_format": "pyarrow", **pool.actor_options()}


class _Watcher:
    """Asks the ledger what the workers are doing, and does not wait long for the answer."""

    def __init__(self, ledger: RemoteLedger) -> None:
        self._actor, self._asked = ledger.actor, None

    def __call__(self) -> Activity | None:
        asked, self._asked = self._asked or self._actor.activity.remote(), None
        try:
            activity: Activity = ray.get(asked, timeout=_ANSWER_TIMEOUT_S)
        except ray.exceptions.GetTimeoutError:  # the answer is read next time, since it hands over the notices
            self._asked = asked
            return None
        except ray.exceptions.RayError:  # the job itself reports a lost cluster
            return None
        return activity


def _apply(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


def _outcomes(blocks: Iterator[Any]) -> Iterator[Outcome]:
    try:
        for block in blocks:
            yield from (Outcome.model_validate_json(row["outcome"]) for row in ray.get(block).to_pylist())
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
