"""What a step is given: one part to make, or the whole set to decide on."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from draftline.actors.ledger import Tally
from draftline.actors.model import Model
from draftline.pipelines.input.source import Map, SourceRows, Unit, UnitReader
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.journal import PartJournal
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.parts import Footer, Totals

if TYPE_CHECKING:
    from draftline.pipelines.generation.reuse import OldJob

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Part:
    """One step's work on one unit. It reads nothing until the step asks, so a part that waits holds no rows."""

    unit: Unit
    output: JobOutput
    reader: UnitReader
    scratch: Location
    """Where `prepare` has left the decisions of a step over the whole set."""
    model: Model | None = None
    replaces: Footer | None = None
    """The footer of the stored part that this one takes the place of."""
    is_current: bool = False
    """Whether that part was made from the rows that this one is."""
    old: "OldJob | None" = None
    """The job to copy from, under `--reuse`."""
    journal: PartJournal | None = None
    """For a step whose model is behind a URL."""

    # The step's account of its work, for the progress display and the footer.
    tally: Tally = field(default_factory=Tally)
    totals: Totals = field(default_factory=Totals)
    """Those that its rows do not tell."""
    kernel_paths: dict[str, bool] = field(default_factory=dict)
    """Those that made its rows, each with whether it is reproducible."""
    digests: dict[str, str] = field(default_factory=dict)
    """Of the parts that it has read, by step."""
    started: float = 0.0
    waited: float = 0.0

    @cached_property
    def source(self) -> SourceRows:
        """The unit's source rows, as the input's files have them."""
        self.started = self.started or time.time()
        return self.reader.read(self.unit)

    def read(self, step: str, columns: Sequence[str]) -> pa.Table:
        """An earlier step's part of this unit."""
        self.started = self.started or time.time()
        table, footer = self.output.step(step).read_with_footer(self.unit, columns)
        self.digests[step] = footer.digest
        return table


@dataclass(frozen=True)
class WholeSet:
    """All the rows that a step reads, a unit at a time. It can be sent to the functions that it maps."""

    units: Sequence[Unit]
    output: JobOutput
    reader: UnitReader
    scratch: Location
    """Outlasts a kill, and is deleted when the job is complete. Other rows to read mean another folder."""
    _map: Map

    def part(self, unit: Unit) -> Part:
        return Part(unit, self.output, self.reader, self.scratch)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterable[R]:
        """The results in order, from Ray tasks or from this process."""
        return self._map(function, items, False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_map": None}  # it belongs to the driver
