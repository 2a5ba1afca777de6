"""What a running job shows: one bar on a terminal, plain lines elsewhere. All of it goes to standard error."""

import sys
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from draftline.actors.ledger import Activity, Effort, Tally
from draftline.console import say
from draftline.pipelines.driver.worker import Outcome, Stage
from draftline.pipelines.store.folder import Inventory

# On a small machine every look is time taken from the engine.
_LOOK_INTERVAL_S = 2
_LINE_INTERVAL_S = 10
_FEWEST_TO_JUDGE_BY = 10


def seconds_left(seconds: float, done: float, to_do: float, effort: Effort) -> float | None:
    """After `seconds`, `done` rows are finished and `to_do` are not. None while it is too early to tell.

    A batch's first rows to finish are its shortest, and by then the others have had most of their work too.
    """
    if done <= 0 or effort.finished < max(effort.running, _FEWEST_TO_JUDGE_BY):
        return None
    under_way = 0.0  # the tokens of unfinished requests, in requests of the mean length
    if effort.finished_tokens:
        mean = effort.finished_tokens / effort.finished
        # That mean is too low, as the longest are still running. On average they are at most half done.
        under_way = min(max(effort.tokens - effort.finished_tokens, 0) / mean, effort.running / 2)
    credit = under_way * done / max(effort.finished, 1)  # a row can be several requests
    return seconds * (to_do - credit) / (done + credit) if credit < to_do else None


class JobProgress:
    """Shows a stage's progress, from the outcomes that its owner adds and from what `activity` says of the workers.

    It passes on their warnings, and with `advise` also the name of a faster setting.
    """

    def __init__(
        self,
        stage: Stage,
        inventories: Mapping[str, Inventory],
        activity: Callable[[], Activity | None],
        on_warning: Callable[[str, str], None],
        *,
        advise: bool = False,
    ) -> None:
        self._ask, self._on_warning, self._advise = activity, on_warning, advise
        self._total, self._units = stage.reader.plan.rows_total, list(stage.reader.plan.units())
        # Steps with no model take next to no time, so beside one that has, they do not count towards the whole.
        self._timed = [task.step.name for task in stage.tasks if task.step.model_key] or list(inventories)
        self._totals = {name: inventory.totals() for name, inventory in inventories.items()}
        self._finished = {unit.number for unit in inventories[self._timed[0]].done}
        self._first = self._shown = self._stored = float(sum(self._units[number].rows for number in self._finished))
        self._activity: Activity | None = None
        self._restarts, self._last_line = 0, time.monotonic()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="progress", daemon=True)
        self._bar = progress_bar()

    def __enter__(self) -> Self:
        self._task = self._bar.add_task(self._describe(), total=self._total, completed=int(self._stored))
        if self._bar.disable:
            say(self._describe())
        else:
            self._bar.start()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        if not self._bar.disable:
            self._bar.stop()
        self._look()  # for the last warnings, which may explain a failure

    def add(self, outcome: Outcome) -> None:
        self._finished.add(outcome.unit.number)
        self._stored += outcome.unit.rows
        for name, footer in zip(self._totals, outcome.footers, strict=True):
            self._totals[name] += footer.totals

    def _watch(self) -> None:
        while not self._stop.wait(_LOOK_INTERVAL_S):
            self._look()
            self._bar.update(self._task, completed=self._shown, description=self._describe(), refresh=True)
            if self._bar.disable and time.monotonic() - self._last_line >= _LINE_INTERVAL_S:
                self._last_line = time.monotonic()
                say(self._describe())

    def _look(self) -> None:
        if (activity := self._ask()) is None:
            return
        self._activity = activity
        in_hand = sum(
            self._units[number].rows * tally.rows_done / tally.rows
            for name in self._timed
            for number, tally in self._tallies(name)
            if tally.rows
        )
        self._shown = min(max(self._shown, self._stored + in_hand / len(self._timed)), self._total)
        for notice in activity.notices:
            if self._advise or not notice.is_advice:
                self._advise &= not notice.is_advice
                say(str(notice))
            if not (notice.is_advice or notice.is_passing):
                self._on_warning(self._timed[0], notice.text)
        if activity.restarts > self._restarts:
            self._restarts, self._shown = activity.restarts, self._stored
            say(f"A worker died and was restarted ({activity.restarts} so far); its unfinished parts run again")

    def _tallies(self, step: str) -> list[tuple[int, Tally]]:
        """Those of the units that are still with a worker, by number."""
        tallies = self._activity.tallies.items() if self._activity else ()
        return [(number, tally) for (name, number), tally in tallies if name == step and number not in self._finished]

    def _describe(self) -> str:
        rows, activity = f"{int(self._shown):,}/{self._total:,} rows", self._activity
        if activity is None:
            return f"{rows}, starting"
        if not activity.started:
            return f"{rows}, waiting for a worker to start"
        if activity.loading:
            return f"{rows}, waiting for the model to load"
        facts = [rows, *([f"{activity.effort.tokens / activity.seconds:,.0f} tokens/s"] if activity.seconds else [])]
        if activity.workers < activity.planned_workers:
            facts.append(f"{activity.workers} of {activity.planned_workers} workers up")
        left = seconds_left(activity.seconds, self._shown - self._first, self._total - self._shown, activity.effort)
        if left is not None and activity.workers:
            facts.append(f"{timedelta(seconds=round(left))} left")
        return "\n".join([", ".join(facts), *(self._describe_step(name) for name in self._totals if name)])

    def _describe_step(self, name: str) -> str:
        totals, tallies = self._totals[name], [tally for _, tally in self._tallies(name)]
        rows = totals.rows + sum(tally.rows_done for tally in tallies)
        candidates = totals.candidates + sum(tally.candidates for tally in tallies)
        kept = totals.kept + sum(tally.kept for tally in tallies)
        share = f", {kept:,} of {candidates:,} candidates kept ({kept / candidates:.0%})" if candidates else ""
        return f"  {name}: {rows:,} rows{share}"


def progress_bar() -> Progress:
    """A bar on standard error. Where that is no terminal it is disabled, and its owner prints lines."""
    columns = (BarColumn(), TextColumn("{task.description}", markup=False))
    return Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True, disable=not sys.stderr.isatty()
    )
