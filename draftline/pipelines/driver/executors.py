"""Where a job's steps run. This module has the executor that uses this process, and `ray_executor` the other."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple, NoReturn, Protocol

from draftline.actors.ledger import Activity, Ledger
from draftline.actors.model import Loader
from draftline.actors.notices import forwarding_notices
from draftline.configs import Sections, Settings
from draftline.engine.backends import Hardware
from draftline.errors import DraftlineError
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.driver.worker import Outcome, Stage, Worker
from draftline.pipelines.input.source import Unit

IN_THIS_PROCESS = "Workers  this process"
# A part waits for its slowest row. With this many rows in reach for each slot of the batch, the engine stays
# full even if only one row in so many is long.
_ROWS_IN_REACH_PER_SEQUENCE = 32
_FEWEST_PARTS, _MOST_PARTS = 4, 256
_BYTES_IN_REACH = 128 * 2**20  # each part has a thread, whose allocator keeps about what its largest part took


class Placement(NamedTuple):
    """The workers that some settings get."""

    workers: int
    hardware: Hardware
    description: str
    driver_can_replace: bool = False
    """Whether it is one worker on this machine that has yet to start, so that the driver does small work sooner."""


class Running(NamedTuple):
    outcomes: Iterator[Outcome]
    """In the order in which the units finish."""
    activity: Callable[[], Activity | None]
    """What the workers are doing, or None if that cannot be had just now."""


class Executor(Protocol):
    loader: Loader

    def place(self, settings: Sections) -> Placement:
        """Raises `RefusedError` if there are no such workers to be had."""

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], local: bool) -> Iterable[Any]:
        """The results in order. `local` says that only the driver's machine sees the files that they read."""

    def running(self, stage: Stage, units: Sequence[Unit]) -> contextlib.AbstractContextManager[Running]:
        """Leaving the block stops the workers."""


class LocalExecutor:
    """One worker in this process, with no Ray. Nothing restarts it, so a row that kills the engine ends the run."""

    def __init__(self, loader: Loader | None = None) -> None:
        self.loader = loader or Loader()

    def place(self, settings: Sections) -> Placement:
        return Placement(1, Hardware.here(settings), IN_THIS_PROCESS)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], local: bool) -> Iterable[Any]:
        return map(function, items)

    @contextlib.contextmanager
    def running(self, stage: Stage, units: Sequence[Unit]) -> Iterator[Running]:
        ledger = Ledger(1, stage.context_length, stage.paid_tokens)
        ledger.starting()
        with (
            forwarding_notices(ledger.notify, echo=False),
            ThreadPoolExecutor(parts_at_once(stage, units), "part") as threads,
            contextlib.closing(Worker(stage, lambda: ledger)) as worker,
        ):
            try:
                pending = [threads.submit(worker.write, unit) for unit in units]
                yield Running((future.result() for future in as_completed(pending)), ledger.activity)
            finally:
                threads.shutdown(wait=False, cancel_futures=True)


class WithoutEngine(Loader):
    """For the driver to copy what it can. A unit that needs the model fails, and is left to a worker."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def checkpoint(self, settings: Settings) -> Checkpoint:
        return self._loader.checkpoint(settings)

    def engine(self, settings: Settings) -> NoReturn:
        raise DraftlineError("the driver loads no model")


def parts_at_once(stage: Stage, units: Sequence[Unit]) -> int:
    """How many units a worker takes on together."""
    if not any(task.step.model_key for task in stage.tasks):
        return _FEWEST_PARTS
    rows = math.ceil(sum(unit.rows for unit in units) / len(units))
    return calls_to_fill(stage.settings, rows, stage.reader.plan.row_bytes)


def calls_to_fill(settings: Sections, rows_per_call: int, row_bytes: int = 0) -> int:
    """How many concurrent calls of that size keep an engine's batch full."""
    wanted = math.ceil(_ROWS_IN_REACH_PER_SEQUENCE * settings.engine.max_sequences / rows_per_call)
    wanted = min(wanted, _BYTES_IN_REACH // max(rows_per_call * row_bytes, 1))
    return min(max(wanted, _FEWEST_PARTS), _MOST_PARTS)
