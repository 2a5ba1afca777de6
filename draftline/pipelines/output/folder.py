"""A job's output folder. A part's existence is its commit, so there is no other state and no lock."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pyarrow as pa

from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.output.manifest import Manifest, Unit
from draftline.pipelines.output.parts import Footer, Totals, decode_footer, decode_part, encode_part
from draftline.pipelines.storage import TEMPORARY_NAME, Location

_MANIFEST = "_manifest.json"
_STAGED = "_staged"
_JOB_ID = re.compile(r"[0-9a-f]{32}")
_SYSTEM_FILES = (".DS_Store", "lost+found")
_FOOTER_BYTES = 2**16
_FOOTER_READERS = 16


@dataclass
class Inventory:
    """The folder's parts, checked against the plan."""

    done: dict[Unit, Totals] = field(default_factory=dict)
    missing: list[Unit] = field(default_factory=list)
    """Includes the damaged ones."""
    damaged: list[Unit] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    """Parquet files that are not this job's, which readers of the folder would mistake for results."""


@dataclass(frozen=True)
class OutputFolder:
    location: Location
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "OutputFolder":
        """An existing job's folder, local or on S3."""
        location = Location.parse(path)
        if folder := cls.find(location):
            return folder
        raise RefusedError(f"{location} is not a job's output folder: it has no {_MANIFEST}; check the path")

    @classmethod
    def find(cls, location: Location) -> "OutputFolder | None":
        data = (location / _MANIFEST).read()
        return None if data is None else cls(location, Manifest.from_bytes(data, str(location / _MANIFEST)))

    @classmethod
    def create(cls, location: Location, manifest: Manifest) -> "OutputFolder":
        """If another driver was first, the folder that it made."""
        (location / _MANIFEST).write(manifest.model_dump_json(indent=1).encode(), replace=False)
        return cls.open(str(location))

    @property
    def staging(self) -> Location:
        return staging_of(self.location, self.manifest.job_id)

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Each finished part in turn, in input order."""
        names = set(self.location.names())
        for unit in self.manifest.plan.units():
            if unit.part_name in names:
                yield self.read_part(unit, columns)

    def read_part(self, unit: Unit, columns: Sequence[str] | None = None) -> pa.Table:
        part = self.location / unit.part_name
        try:
            return decode_part(part.read() or b"", columns)
        except (pa.ArrowException, OSError):
            raise DraftlineError(f"{part} is damaged; delete it and run the job again") from None

    def totals_of(self, unit: Unit) -> Totals | None:
        """None if the unit has no sound part."""
        footer = self._footer(unit)
        return footer.totals if footer and self._belongs(footer, unit) else None

    def commit(self, unit: Unit, table: pa.Table, totals: Totals, *, replace: bool) -> None:
        data = encode_part(table, Footer(job_id=self.manifest.job_id, unit=unit.number, totals=totals))
        self.check_still_ours()
        (self.location / unit.part_name).write(data, replace=replace)

    def check_still_ours(self) -> None:
        """Stops a worker that outlived its job, or that sees another disk than the driver does."""
        data = (self.location / _MANIFEST).read()
        if data is None or self.manifest.job_id.encode() not in data:
            raise DraftlineError(
                f"a worker cannot find this job in {self.location}: either the folder was removed, or the cluster's "
                "machines do not share it, and output.path must be s3:// or a shared disk"
            )

    def inventory(self) -> Inventory:
        names = set(self.location.names())
        units = list(self.manifest.plan.units())
        present = [unit for unit in units if unit.part_name in names]
        with ThreadPoolExecutor(_FOOTER_READERS) as readers:
            footers = dict(zip(present, readers.map(self._footer, present), strict=True))
        found = Inventory()
        unplanned = names - {unit.part_name for unit in units}
        found.foreign = sorted(name for name in unplanned if name.endswith(".parquet") and name[0] not in "._")
        for unit in units:
            footer = footers.get(unit)
            if footer and self._belongs(footer, unit):
                found.done[unit] = footer.totals
                continue
            found.missing.append(unit)
            if footer and footer.job_id != self.manifest.job_id:
                found.foreign.append(unit.part_name)
            elif unit in footers:
                found.damaged.append(unit)
        return found

    def tidy(self) -> None:
        """Remove staged input, and what killed writers left behind."""
        for name in self.location.names():
            if TEMPORARY_NAME.fullmatch(name):
                (self.location / name).remove()
        for name in filter(_JOB_ID.fullmatch, (self.location / _STAGED).names()):
            discard_staging(self.location, name)

    def discard_if_unused(self) -> None:
        """Forget a job that has no part, so that corrected settings may use the folder."""
        if not any(name.startswith("part-") for name in self.location.names()):
            (self.location / _MANIFEST).remove()
            self.tidy()

    def _belongs(self, footer: Footer, unit: Unit) -> bool:
        return (footer.job_id, footer.unit, footer.totals.rows) == (self.manifest.job_id, unit.number, unit.rows)

    def _footer(self, unit: Unit) -> Footer | None:
        part = self.location / unit.part_name
        tail = part.read(-_FOOTER_BYTES)
        if tail is None:
            return None
        return decode_footer(tail) or decode_footer(part.read() or b"")


def staging_of(location: Location, job_id: str) -> Location:
    return location / _STAGED / job_id


def discard_staging(location: Location, job_id: str) -> None:
    staging_of(location, job_id).remove()
    (location / _STAGED).remove_if_empty()


def refuse_occupied(location: Location) -> None:
    """A folder with no manifest must hold nothing of anyone else's."""
    names = location.names()
    others = [name for name in names if name not in (_STAGED, *_SYSTEM_FILES) and not TEMPORARY_NAME.fullmatch(name)]
    if others and _MANIFEST not in names:  # with one, another driver has just started
        raise RefusedError(
            f"the output folder {location} already holds other files ({', '.join(others[:3])}); "
            "choose a new or empty folder"
        )
