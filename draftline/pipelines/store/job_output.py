"""What `output.path` holds: one job's folder, or a recipe with a job's folder for each step."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from draftline.errors import RefusedError
from draftline.images import STORE_FOLDER
from draftline.pipelines.store.folder import (
    MANIFEST,
    REPLIES,
    Inventory,
    OutputFolder,
    not_a_job,
    read_manifest,
    staging_of,
    tidy,
)
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.manifest import Manifest, RecipeManifest
from draftline.pipelines.store.parts import FORMAT_VERSION


@dataclass(frozen=True)
class JobOutput:
    """A recipe's manifest holds every step's, so that one atomic write fixes the whole job."""

    location: Location
    folders: tuple[OutputFolder, ...]

    @classmethod
    def find(cls, location: Location) -> "JobOutput | None":
        if (stored := read_manifest(location)) is None:
            return None
        if isinstance(stored, Manifest):
            return cls(location, (OutputFolder(location, stored),))
        return cls(location, tuple(OutputFolder(location / each.name, each) for each in stored.steps))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "tuple[JobOutput, OutputFolder | None]":
        """For a step's folder, the recipe around it (unless it was moved away) and that step."""
        location = Location.parse(path)
        output = cls.find(location)
        if output is None:
            raise not_a_job(location)
        own, above = output.folders[0], location.path.rpartition("/")[0]
        recipe = cls.find(location.sibling(above)) if above and own.manifest.step and not output.is_recipe else None
        same = [each for each in recipe.folders if each.manifest.job_id == own.manifest.job_id] if recipe else []
        return (recipe, same[0]) if recipe and same and same[0].location == location else (output, None)

    @classmethod
    def create(cls, location: Location, manifests: Sequence[Manifest]) -> "JobOutput":
        """Writes a new job's manifest. If another driver was first, gives the job that it made."""
        (location / MANIFEST).write(_encoded(manifests), replace=False)
        return cls.open(str(location))[0]

    def rewritten(self, manifests: Sequence[Manifest]) -> "JobOutput":
        """The same job under these manifests. The one that counts is written last, in one atomic step."""
        folders = tuple(OutputFolder(each.location, new) for each, new in zip(self.folders, manifests, strict=True))
        output = JobOutput(self.location, folders)
        output.make_step_folders(replace=True)
        (self.location / MANIFEST).write(_encoded(manifests))
        return output

    @property
    def is_recipe(self) -> bool:
        return self.folders[0].location != self.location

    @property
    def staging(self) -> Location:
        return staging_of(self.location, self.folders[0].manifest.job_id)

    def step(self, name: str) -> OutputFolder:
        names = [folder.manifest.name for folder in self.folders]
        if name not in names:
            known = f"its steps are {', '.join(names)}" if names[0] else "it has no steps"
            raise RefusedError(f"{self.location} has no step {name!r}; {known}")
        return self.folders[names.index(name)]

    def inventories(self, *, verify: bool = False) -> list[Inventory]:
        found: dict[str, Inventory] = {}
        for folder in self.folders:
            sources = [found[name] for name in folder.manifest.sources if name in found]
            found[folder.manifest.name] = folder.inventory(sources, verify=verify)
        return list(found.values())

    def make_step_folders(self, *, replace: bool = False) -> None:
        for folder in self.folders if self.is_recipe else ():
            (folder.location / MANIFEST).write(folder.manifest.model_dump_json(indent=1).encode(), replace=replace)

    def tidy(self) -> None:
        for location in {self.location, *(folder.location for folder in self.folders)}:
            tidy(location)

    def discard_if_unused(self) -> None:
        """Forget a job that has no part and has paid for no reply, so that corrected settings may use the folder."""
        if any(name.startswith("part-") for folder in self.folders for name in folder.location.names()):
            return
        if (self.staging / REPLIES).names():
            return
        self.tidy()
        (self.location / STORE_FOLDER).remove()
        for folder in self.folders if self.is_recipe else ():
            (folder.location / MANIFEST).remove()
            folder.location.remove_if_empty()
        (self.location / MANIFEST).remove()


def _encoded(manifests: Sequence[Manifest]) -> bytes:
    stored = RecipeManifest(format_version=FORMAT_VERSION, steps=manifests) if manifests[0].step else manifests[0]
    return stored.model_dump_json(indent=1).encode()
