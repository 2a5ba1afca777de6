"""Stopping a job in which too many rows fail."""

from collections import deque

from draftline.errors import DraftlineError
from draftline.pipelines.driver.summary import first_error
from draftline.pipelines.store.folder import Inventory, OutputFolder
from draftline.pipelines.store.parts import Totals

_ROWS_BEFORE_JUDGING = 200


class ErrorWatch:
    """Judges rows in input order. Error rows finish first, so the parts done so far would be an unfair sample."""

    def __init__(self, folder: OutputFolder, inventory: Inventory, allowed: float) -> None:
        self._folder, self._inventory, self._allowed = folder, inventory, allowed
        self._unjudged = deque(folder.manifest.plan.units())
        self._totals = Totals()

    def check(self) -> None:
        while self._unjudged and self._unjudged[0] in self._inventory.done:
            self._totals += self._inventory.done[self._unjudged.popleft()].totals
        rows, failed = self._totals.rows, self._totals.failed
        if rows >= _ROWS_BEFORE_JUDGING and failed > self._allowed * rows:
            raise DraftlineError(
                f"stopped because {failed:,} of the first {rows:,} rows{_of_step(self._folder)} failed, more than "
                f"output.max_error_fraction ({self._allowed:g}) allows, starting with "
                f"{first_error(self._folder, self._inventory)}; "
                "raise that setting to go on, or use --retry-failed once the cause is gone"
            )


def check_any_succeeded(folder: OutputFolder, inventory: Inventory) -> None:
    if all_failed(inventory):
        raise DraftlineError(f"every row{_of_step(folder)} failed, the first with {first_error(folder, inventory)}")


def all_failed(inventory: Inventory) -> bool:
    totals = inventory.totals()
    return not inventory.missing and 0 < totals.rows == totals.failed


def _of_step(folder: OutputFolder) -> str:
    return f" of step {folder.manifest.name}" if folder.manifest.step else ""
