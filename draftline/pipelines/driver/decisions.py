"""Where a step over the whole set keeps its decisions, and making sure that all its parts follow the same ones."""

from collections.abc import Mapping

from draftline.pipelines.store.folder import Inventory, parent_digest
from draftline.pipelines.store.job_output import JobOutput

_BEGUN = "begun"
"""A file in the scratch folder. While it exists, no part of the step comes from other decisions than those there."""


class Decisions:
    def __init__(self, output: JobOutput, step: str, inventories: Mapping[str, Inventory], *, retry: bool) -> None:
        self._folder, self._inventory, self._retry = output.step(step), inventories[step], retry
        manifest = self._folder.manifest
        self.parent_digest = parent_digest(
            [inventories[name] for name in manifest.sources], list(manifest.plan.units())
        )
        """Of all the parts that the step reads."""
        self.scratch = output.staging / f"{step}-{self.parent_digest}"

    def still_stand(self) -> bool:
        """Whether its parts can be kept. A complete job has deleted its decisions, and a retry must make new ones."""
        is_retried = self._retry and self._inventory.totals().has_errors
        return not is_retried and (self.scratch / _BEGUN).exists()

    def begin_again(self) -> None:
        """Removes the step's parts, since a function that once failed on one row may now change any other's verdict.

        The marker goes first and comes back last, so after a kill the next run removes what is left.
        """
        (self.scratch / _BEGUN).remove()
        for unit in self._inventory.done:
            (self._folder.location / unit.part_name).remove()
        self.scratch.remove()
        (self.scratch / _BEGUN).write(b"")
