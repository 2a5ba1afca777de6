"""What `output.path` holds: one job's folder, or a recipe with a job's folder for each step."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from draftline.errors import RefusedError
from draftline.pipelines.store.folder import MANIFEST, Inventory, OutputFolder, staging_of, tidy
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.manifest import FORMAT_VERSION, Manifest, RecipeManifest, parse_manifest


@dataclass(frozen=True)
class JobOutput:
    """A recipe's manifest holds every step's, so that one atomic write fixes the whole job."""

    location: Location
    folders: tuple[OutputFolder, ...]

    @classmethod
    def find(cls, location: Location) -> "JobOutput | None":
        data = (location / MANIFEST).read()
        if data is None:
            return None
        stored = parse_manifest(data, str(location / MANIFEST))
        if isinstance(stored, Manifest):
            return cls(location, (OutputFolder(location, stored),))
        return cls(location, tuple(OutputFolder(location / each.name, each) for each in stored.steps))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "tuple[JobOutput, OutputFolder | None]":
        """For a step's folder, the recipe around it (unless it was moved away) and that step."""
        location = Location.parse(path)
        output = cls.find(location)
        if output is None:
            raise RefusedError(f"{location} is not a job's output folder: it has no {MANIFEST}; check the path")
        own, above = output.folders[0], location.path.rpartition("/")[0]
        recipe = cls.find(location.sibling(above)) if above and own.manifest.step and not output.is_recipe else None
        return (recipe, own) if recipe and own in recipe.folders else (output, None)

    @classmethod
    def create(cls, location: Location, manifests: Sequence[Manifest]) -> "JobOutput":
        """If another driver was first, the job that it made."""
        stored = RecipeManifest(format_version=FORMAT_VERSION, steps=manifests) if manifests[0].step else manifests[0]
        (location / MANIFEST).write(stored.model_dump_json(indent=1).encode(), replace=False)
        return cls.open(str(location))[0]

    @property
    def is_recipe(self) -> bool:
        return self.folders[0].location != self.location

    @property
    def staging(self) -> Location:
        return staging_of(self.location, self.folders[0].manifest.job_id)

    def step(self, name: str) -> OutputFolder:
        names = [folder.manifest.name for folder in self.folders]
        if name not in names or not name:
            known = f"its steps are {', '.join(names)}" if names[0] else "it has no steps"
            raise RefusedError(f"{self.location} has no step {name!r}; {known}")
        return self.folders[names.index(name)]

    def inventories(self, *, verify: bool = False) -> list[Inventory]:
        found: dict[str | None, Inventory] = {}
        for folder in self.folders:
            parent = found.get(folder.manifest.step.parent) if folder.manifest.step else None
            found[folder.manifest.name] = folder.inventory(parent, verify=verify)
        return list(found.values())

    def make_step_folders(self) -> None:
        for folder in self.folders if self.is_recipe else ():
            (folder.location / MANIFEST).write(folder.manifest.model_dump_json(indent=1).encode(), replace=False)

    def tidy(self) -> None:
        for location in {self.location, *(folder.location for folder in self.folders)}:
            tidy(location)

    def discard_if_unused(self) -> None:
        """Forget a job that has no part, so that corrected settings may use the folder."""
        if any(name.startswith("part-") for folder in self.folders for name in folder.location.names()):
            return
        self.tidy()
        for folder in self.folders if self.is_recipe else ():
            (folder.location / MANIFEST).remove()
            folder.location.remove_if_empty()
        (self.location / MANIFEST).remove()
