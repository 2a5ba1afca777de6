"""Failing a job in which too many rows fail."""

from collections import deque

from draftline.errors import DraftlineError
from draftline.pipelines.driver.summary import first_error
from draftline.pipelines.store.folder import Inventory, OutputFolder

_ROWS_BEFORE_JUDGING = 200


class ErrorWatch:
    """Judges rows in input order. Error rows finish first, so the parts done so far would be an unfair sample."""

    def __init__(self, folder: OutputFolder, inventory: Inventory, allowed: float) -> None:
        self._folder, self._inventory, self._allowed = folder, inventory, allowed
        self._unjudged = deque(folder.manifest.plan.units())
        self._rows = self._failed = 0

    def has_failed(self) -> bool:
        """A step is judged from its 200th row on, and once it is finished, at any size."""
        while self._unjudged and self._unjudged[0] in self._inventory.done:
            totals = self._inventory.done[self._unjudged.popleft()].totals
            self._rows, self._failed = self._rows + totals.rows, self._failed + totals.failed
        if self._unjudged and self._rows < _ROWS_BEFORE_JUDGING:
            return False
        return self._failed > self._allowed * self._rows or (not self._unjudged and 0 < self._rows == self._failed)

    def check_so_far(self) -> None:
        """Stops a step that is still under way. A finished one is left to `check`, which comes after the report."""
        if self.has_failed() and self._unjudged:
            self.check()

    def check(self) -> None:
        if not self.has_failed():
            return
        step = f" of step {self._folder.manifest.name}" if self._folder.manifest.step else ""
        first = first_error(self._folder, self._inventory)
        if self._failed == self._rows and not self._unjudged:
            raise DraftlineError(f"every row{step} failed, the first with {first}")
        share = f"stopped because {self._failed:,} of the first" if self._unjudged else f"{self._failed:,} of"
        raise DraftlineError(
            f"{share} {self._rows:,} rows{step} failed, more than output.max_error_fraction ({self._allowed:g}) "
            f"allows, starting with {first}; "
            "raise that setting to go on, or use --retry-failed once the cause is gone"
        )
