"""What a run's workers must remember across their own deaths, kept beside the driver.

It dies with the driver, so a killed driver or Ctrl-C never counts against a row.
"""

import time
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from draftline.actors.notices import Notice, Repeats
from draftline.engine.api.limits import Meter

_LOAD_DEATHS_PER_ACTOR = 5
_FRUITLESS_STARTS = 12
_FRUITLESS_STARTS_PER_ACTOR = 4
_STALE_REPORT_S = 10


@dataclass
class Attempts:
    """How one batch's earlier attempts ended. Rows are named by their position in the batch."""

    deaths: int = 0
    survived: set[int] = field(default_factory=set)
    suspects: set[int] = field(default_factory=set)
    solo_deaths: Counter[int] = field(default_factory=Counter)
    cause: str | None = None
    isolated: list[int] = field(default_factory=list)
    running: bool = False


@dataclass
class Tally:
    """How far one step has come with one part."""

    rows: int = 0
    rows_done: int = 0
    candidates: int = 0
    kept: int = 0
    """Of the candidates that have been judged so far."""


Tallies = dict[tuple[str, int], Tally]
"""By step and unit number."""


class Effort(NamedTuple):
    """What one worker's engine has done since it started."""

    tokens: int = 0
    running: int = 0
    """Requests that are being computed."""
    finished: int = 0
    finished_tokens: int = 0
    """The part of `tokens` that belongs to finished requests."""


class Claim(NamedTuple):
    position: int | None
    """Of the ticket's unit, if it has one."""
    taken: int
    """How many units all tickets have."""


class _Report(NamedTuple):
    when: float
    effort: Effort
    tallies: Tallies
    at_work_since: float
    """The last time that the worker had finished nothing."""

    @property
    def pace(self) -> float:
        return self.effort.finished / (self.when - self.at_work_since) if self.when > self.at_work_since else 0


@dataclass(frozen=True)
class Activity:
    seconds: float
    """Since the first worker loaded its model; 0 until then."""
    started: bool
    """Whether any worker has."""
    loading: bool
    workers: int
    """Those that are up now."""
    planned_workers: int
    restarts: int
    effort: Effort
    """Summed over the workers."""
    tallies: Tallies
    """Of the units that workers have in hand."""
    notices: list[Notice]
    """Those that came since the last look."""


class Ledger(Meter):
    """Counts deaths, hands out units and collects progress. It is also the `Meter` that a server's callers share."""

    def __init__(self, actors: int, context_length: int | None = None, paid_tokens: int = 0) -> None:
        super().__init__(paid_tokens)
        self._actors, self._context_length = actors, context_length
        self._attempts: dict[str, Attempts] = {}
        self._claims: dict[int, int] = {}
        self._reports: dict[str, _Report] = {}
        self._starts: Counter[str] = Counter()
        self._unfinished_loads = self._fruitless_starts = 0
        self._first_loaded: float | None = None
        self._cause: str | None = None
        self._notices: list[Notice] = []
        self._repeats = Repeats()

    def starting(self, worker: str = "") -> str | None:
        """A worker has started. Returns why it should give up, if it should, since Ray would restart it for ever."""
        self._starts[worker] += 1
        self._fruitless_starts += 1
        if self._unfinished_loads >= _LOAD_DEATHS_PER_ACTOR * self._actors:
            return (
                "the workers keep dying while they load the model, most often for lack of memory; "
                "lower engine.kv_cache_gib or cluster.actors, or use a larger machine"
            )
        if self._fruitless_starts > _FRUITLESS_STARTS + _FRUITLESS_STARTS_PER_ACTOR * self._actors:
            cause = self._cause or "killed, perhaps for lack of memory"
            return f"the workers keep dying without finishing a row ({cause}); try a lower engine.max_sequences"
        return None

    def loading(self) -> int | None:
        """A worker is about to load the model. Returns the context length that the job is held to, if any."""
        self._unfinished_loads += 1
        return self._context_length

    def loaded(self, context_length: int) -> int:
        """Returns the job's context length, which the first engine to load has set."""
        self._unfinished_loads = 0
        self._first_loaded = self._first_loaded or time.monotonic()
        self._context_length = self._context_length or context_length
        return self._context_length

    def dying(self, cause: str, batches: list[str]) -> None:
        self._cause = cause
        for batch in batches:
            self._attempts_at(batch).cause = cause

    def claim(self, ticket: int, limit: int) -> Claim:
        """Gives the ticket the next unit, if its position is below `limit`. It keeps that one if its worker dies."""
        if ticket not in self._claims and len(self._claims) < limit:
            self._claims[ticket] = len(self._claims)
        return Claim(self._claims.get(ticket), len(self._claims))

    def begin(self, batch: str) -> Attempts:
        attempts = self._attempts_at(batch)
        if attempts.running:  # the last attempt never ended, so its worker died
            attempts.deaths += 1
            attempts.suspects.update(attempts.isolated)
            if len(attempts.isolated) == 1:
                attempts.solo_deaths[attempts.isolated[0]] += 1
        attempts.running, attempts.isolated = True, []
        return attempts

    def isolate(self, batch: str, rows: list[int]) -> None:
        """Notes that the worker survived the rows that were isolated last, and now runs only `rows`."""
        attempts = self._attempts_at(batch)
        if attempts.isolated:
            attempts.survived.update(attempts.isolated)
            self._fruitless_starts = 0
        attempts.isolated = rows

    def stored(self) -> None:
        """A worker that has no model has finished a unit."""
        self._fruitless_starts = 0

    def end(self, batch: str) -> None:
        self._fruitless_starts = 0
        attempts = self._attempts_at(batch)
        attempts.running = False
        if not attempts.deaths:  # otherwise keep it: Ray may replay a task whose output was lost
            del self._attempts[batch]

    def report(self, process: str, effort: Effort, tallies: Tallies) -> float:
        """Returns how many times slower than the average worker this one finishes requests: 1 until it has any."""
        now, last = time.monotonic(), self._reports.get(process)
        own = self._reports[process] = _Report(
            now, effort, tallies, last.at_work_since if last and effort.finished else now
        )
        return fmean(report.pace for report in self._live() if report.pace) / own.pace if own.pace else 1

    def notify(self, notice: Notice) -> None:
        if self._repeats.is_new(notice):
            self._notices.append(notice)

    def activity(self) -> Activity:
        live, ever = self._live(), [report.effort for report in self._reports.copy().values()]
        notices, self._notices = self._notices, []
        return Activity(
            seconds=time.monotonic() - self._first_loaded if self._first_loaded else 0,
            started=bool(self._starts),
            loading=self._unfinished_loads > 0 and not self._first_loaded,
            workers=min(len(live), self._actors),
            planned_workers=self._actors,
            restarts=self._starts.total() - min(len(self._starts), self._actors),
            effort=Effort(
                tokens=sum(effort.tokens for effort in ever),
                running=sum(report.effort.running for report in live),
                finished=sum(effort.finished for effort in ever),
                finished_tokens=sum(effort.finished_tokens for effort in ever),
            ),
            tallies={part: tally for report in live for part, tally in report.tallies.items()},
            notices=notices,
        )

    def _live(self) -> list[_Report]:
        return [report for report in self._reports.copy().values() if time.monotonic() - report.when < _STALE_REPORT_S]

    def _attempts_at(self, batch: str) -> Attempts:
        return self._attempts.setdefault(batch, Attempts())
