"""What a running job shows: one bar on a terminal, plain lines elsewhere. All of it goes to standard error."""

import sys
import threading
import time
from datetime import timedelta
from typing import Any, Self

import ray
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from draftline.actors.worker_ledger import Activity, Effort
from draftline.console import say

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
    """The owner keeps `stored` up to date; what is still in the engines, and their warnings, come from the ledger.

    With `advise`, so does the name of a faster setting.
    """

    def __init__(self, ledger: Any, stored: float, total: int, *, advise: bool = False) -> None:
        self.stored = stored
        self._ledger, self._total, self._advise = ledger, total, advise
        self._first = self._shown = stored
        self._activity: Activity | None = None
        self._asked: Any = None
        self._restarts = 0
        self._last_line = time.monotonic()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="progress", daemon=True)
        console = Console(stderr=True)
        columns = (BarColumn(), TextColumn("{task.description}", markup=False))
        self._bar = (
            Progress(*columns, console=console, auto_refresh=False, transient=True) if sys.stderr.isatty() else None
        )

    def __enter__(self) -> Self:
        if self._bar:
            self._task = self._bar.add_task(self._describe(), total=self._total, completed=int(self.stored))
            self._bar.start()
        else:
            say(self._describe())
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        if self._bar:
            self._bar.stop()
        self._look()  # for the last warnings, which may explain a failure

    def _watch(self) -> None:
        while not self._stop.wait(_LOOK_INTERVAL_S):
            self._look()
            if self._bar:
                self._bar.update(self._task, completed=self._shown, description=self._describe(), refresh=True)
            elif time.monotonic() - self._last_line >= _LINE_INTERVAL_S:
                self._last_line = time.monotonic()
                say(self._describe())

    def _look(self) -> None:
        self._asked = self._asked or self._ledger.activity.remote()
        try:
            activity: Activity = ray.get(self._asked, timeout=_LOOK_INTERVAL_S)
        except ray.exceptions.GetTimeoutError:  # its answer is read next time, since it hands over the notices
            return
        except ray.exceptions.RayError:  # the job itself reports a lost cluster
            self._asked = None
            return
        self._asked, self._activity = None, activity
        self._shown = min(max(self._shown, self.stored + activity.effort.rows_in_hand), self._total)
        for notice in activity.notices:
            if self._advise or not notice.is_advice:
                self._advise &= not notice.is_advice
                say(str(notice))
        if activity.restarts > self._restarts:
            self._restarts, self._shown = activity.restarts, self.stored
            say(f"A worker died and was restarted ({activity.restarts} so far); its unfinished parts run again")

    def _describe(self) -> str:
        rows, activity = f"{int(self._shown):,}/{self._total:,} rows", self._activity
        if activity is None or not activity.started:
            return f"{rows}, waiting for a worker to start"
        if not activity.seconds:
            return f"{rows}, waiting for the model to load"
        facts = [rows, f"{activity.effort.tokens / activity.seconds:,.0f} tokens/s"]
        if activity.workers < activity.planned_workers:
            facts.append(f"{activity.workers} of {activity.planned_workers} workers up")
        left = seconds_left(activity.seconds, self._shown - self._first, self._total - self._shown, activity.effort)
        if left is not None and activity.workers:
            facts.append(f"{timedelta(seconds=round(left))} left")
        return ", ".join(facts)
