"""What a running job shows: one bar on a terminal, plain lines elsewhere. All of it goes to standard error."""

import contextlib
import sys
import threading
import time
from datetime import timedelta
from typing import Any, Self

import ray
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from draftline.actors.worker_ledger import Activity
from draftline.console import say

# On a small machine every look is time taken from the engine.
_LOOK_INTERVAL_S = 2
_LINE_INTERVAL_S = 10


class JobProgress:
    """The owner keeps `stored` up to date; rows and tokens still in the engines come from the ledger."""

    def __init__(self, ledger: Any, stored: int, total: int) -> None:
        self.stored = stored
        self._ledger, self._total = ledger, total
        self._first = self._shown = stored
        self._tokens = self._restarts = 0
        self._began: float | None = None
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
            self._task = self._bar.add_task(self._describe(), total=self._total, completed=self.stored)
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

    def _watch(self) -> None:
        while not self._stop.wait(_LOOK_INTERVAL_S):
            with contextlib.suppress(ray.exceptions.RayError):  # the job itself reports a lost cluster
                self._update(ray.get(self._ledger.activity.remote(), timeout=_LOOK_INTERVAL_S))

    def _update(self, activity: Activity) -> None:
        now = time.monotonic()
        self._began, self._tokens = now - activity.seconds if activity.seconds else None, activity.tokens
        self._shown = min(max(self._shown, self.stored + activity.rows_in_hand), self._total)
        if activity.restarts > self._restarts:
            self._restarts, self._shown = activity.restarts, self.stored
            say(f"A worker died and was restarted ({activity.restarts} so far); its unfinished parts run again")
        if self._bar:
            self._bar.update(self._task, completed=self._shown, description=self._describe(), refresh=True)
        elif now - self._last_line >= _LINE_INTERVAL_S:
            self._last_line = now
            say(self._describe())

    def _describe(self) -> str:
        rows = f"{self._shown:,}/{self._total:,} rows"
        if self._began is None:
            return f"{rows}, waiting for the model to load"
        seconds, done = time.monotonic() - self._began, self._shown - self._first
        left = f", {timedelta(seconds=round(seconds / done * (self._total - self._shown)))} left" if done > 0 else ""
        return f"{rows}, {self._tokens / seconds:,.0f} tokens/s{left}"
