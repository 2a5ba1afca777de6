"""A job's output folder. A part's existence is its commit, so there is no other state and no lock."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.store.locations import TEMPORARY_NAME, Location
from draftline.pipelines.store.manifest import Manifest, RecipeManifest, parse_manifest
from draftline.pipelines.store.migrations import migrate_part
from draftline.pipelines.store.parts import (
    FOOTER_BYTES,
    FORMAT_VERSION,
    Footer,
    Totals,
    decode_footer,
    decode_part,
    encode_part,
    joined_digest,
)
from draftline.pipelines.store.rows import VERDICT_COLUMNS, with_plain_verdicts

MANIFEST = "_manifest.json"
REPLIES = "replies"
"""In the staging folder: paid replies whose parts are not yet committed."""
_STAGED = "_staged"
_JOB_ID = re.compile(r"[0-9a-f]{32}")
_SYSTEM_FILES = (".DS_Store", "lost+found")
_FOOTER_READERS, _PART_READERS = 16, 4


class DamagedPartError(DraftlineError):
    pass


@dataclass
class Inventory:
    """The folder's parts, checked against the plan."""

    done: dict[Unit, Footer] = field(default_factory=dict)
    missing: list[Unit] = field(default_factory=list)
    """Includes the damaged ones, and a step's parts whose rows came from a part that has since changed."""
    damaged: list[Unit] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    """Parquet files that are not this job's, which readers of the folder would mistake for results."""
    verified: bool = False

    def totals(self) -> Totals:
        return sum((footer.totals for footer in self.done.values()), Totals())


@dataclass(frozen=True)
class OutputFolder:
    location: Location
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "OutputFolder":
        """An existing job's folder, local or on S3."""
        location = Location.parse(path)
        stored = read_manifest(location)
        if stored is None:
            raise not_a_job(location)
        if not isinstance(stored, Manifest):
            example = location / stored.steps[0].name
            raise RefusedError(f"{location} holds a recipe, and each step has a folder of its own, such as {example}")
        return cls(location, stored)

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Each finished part in turn, in input order."""
        names = set(self.location.names())
        for unit in self.manifest.plan.units():
            if unit.part_name in names:
                yield self.read_part(unit, columns)

    def read_part(self, unit: Unit, columns: Sequence[str] | None = None) -> pa.Table:
        return self.read_with_footer(unit, columns)[0]

    def read_with_footer(self, unit: Unit, columns: Sequence[str] | None = None) -> tuple[pa.Table, Footer]:
        part = self.location / unit.part_name
        data = part.read() or b""
        try:
            if footer := decode_footer(data):
                return self._decode(data, footer, unit, columns), footer
        except (pa.ArrowException, OSError, UnicodeError):
            pass
        raise DamagedPartError(f"{part} is damaged; run the job again with --verify, which replaces it")

    def footer_of(self, unit: Unit) -> Footer | None:
        """None if the unit has no sound part."""
        footer = self._footer(unit)
        return footer if footer and self._belongs(footer, unit) else None

    def commit(self, unit: Unit, table: pa.Table, footer: Footer, *, replace: bool) -> Footer:
        """Writes a part. Returns the footer of the one that stands, which is another writer's if that was first."""
        data = encode_part(table if self.manifest.step else table.drop_columns(list(VERDICT_COLUMNS)), footer)
        self.check_still_ours()
        written = (self.location / unit.part_name).write(data, replace=replace)
        return footer if written else self.footer_of(unit) or footer

    def check_still_ours(self) -> None:
        """Stops a worker that outlived its job, or that sees another disk than the driver does."""
        data = (self.location / MANIFEST).read()
        if data is None or self.manifest.job_id.encode() not in data:
            raise DraftlineError(
                f"a worker cannot find this job in {self.location}: either the folder was removed, or the cluster's "
                "machines do not share it, and output.path must be s3:// or a shared disk"
            )

    def inventory(self, sources: Sequence[Inventory] = (), *, verify: bool = False) -> Inventory:
        """Checks the parts against the plan, and against `sources`, the inventories of the steps that this one reads.

        `verify` reads each part whole, not only its footer.
        """
        names = set(self.location.names())
        units = list(self.manifest.plan.units())
        present = [unit for unit in units if unit.part_name in names]
        with ThreadPoolExecutor(_PART_READERS if verify else _FOOTER_READERS) as readers:
            footers = dict(zip(present, readers.map(partial(self._footer, verify=verify), present), strict=True))
        found = Inventory(verified=verify)
        unplanned = names - {unit.part_name for unit in units}
        found.foreign = sorted(name for name in unplanned if name.endswith(".parquet") and name[0] not in "._")
        of_whole_set = self.manifest.whole_set and parent_digest(sources, units)
        for unit in units:
            footer = footers.get(unit)
            if footer and self._belongs(footer, unit):
                if not sources or footer.parent_digest == (of_whole_set or parent_digest(sources, [unit])):
                    found.done[unit] = footer
                    continue
            elif footer and footer.job_id != self.manifest.job_id:
                found.foreign.append(unit.part_name)
            elif unit in footers:
                found.damaged.append(unit)
            found.missing.append(unit)
        return found

    def _decode(self, data: bytes, footer: Footer, unit: Unit, columns: Sequence[str] | None) -> pa.Table:
        """Every part reads with a step's columns, whatever its format, and a plain job's too."""
        if footer.format_version < FORMAT_VERSION:
            table = migrate_part(decode_part(data), self.manifest, unit)
        elif self.manifest.step:
            table = decode_part(data, columns)
        else:
            stored = columns and [name for name in {*columns, "id", "error_code"} if name not in VERDICT_COLUMNS]
            table = with_plain_verdicts(decode_part(data, stored))
        return table.select(columns) if columns else table

    def _belongs(self, footer: Footer, unit: Unit) -> bool:
        has_its_rows = bool(self.manifest.sources) or footer.totals.rows == unit.rows
        return (footer.job_id, footer.unit) == (self.manifest.job_id, unit.number) and has_its_rows

    def _footer(self, unit: Unit, verify: bool = False) -> Footer | None:
        part = self.location / unit.part_name
        tail = part.read(-FOOTER_BYTES)
        if tail is None:
            return None
        footer = decode_footer(tail) or decode_footer(part.read() or b"")
        if not footer or (footer.format_version == FORMAT_VERSION and not verify):
            return footer
        try:
            table = self.read_part(unit)
        except DamagedPartError:
            return None
        if footer.format_version == FORMAT_VERSION:
            return footer
        counts = Totals.of(table, branches=True, generates=True)  # an older footer lacks some of them
        lacking = {name: getattr(counts, name) for name in ("finish_reasons", "drop_reasons", "candidates", "kept")}
        return footer.model_copy(update={"totals": footer.totals.model_copy(update=lacking)})


def read_manifest(location: Location) -> Manifest | RecipeManifest | None:
    data = (location / MANIFEST).read()
    return None if data is None else parse_manifest(data, str(location / MANIFEST))


def not_a_job(location: Location) -> RefusedError:
    return RefusedError(f"{location} is not a job's output folder: it has no {MANIFEST}; check the path")


def parent_digest(sources: Sequence[Inventory], units: Sequence[Unit]) -> str:
    """The `parent_digest` of a part made from these units of `sources`. While one is missing, no part has it."""
    return joined_digest([each.done[unit].digest if unit in each.done else "-" for unit in units for each in sources])


def staging_of(location: Location, job_id: str) -> Location:
    return location / _STAGED / job_id


def discard_staging(location: Location, job_id: str) -> None:
    staging_of(location, job_id).remove()
    (location / _STAGED).remove_if_empty()


def tidy(location: Location) -> None:
    """Remove staged input, and what killed writers left behind."""
    for name in location.names():
        if TEMPORARY_NAME.fullmatch(name):
            (location / name).remove()
    for name in filter(_JOB_ID.fullmatch, (location / _STAGED).names()):
        discard_staging(location, name)


def refuse_occupied(location: Location) -> None:
    """Refuses a folder that has no manifest and holds someone else's files."""
    names = location.names()
    others = [name for name in names if name not in (_STAGED, *_SYSTEM_FILES) and not TEMPORARY_NAME.fullmatch(name)]
    if others and MANIFEST not in names:  # with one, another driver has just started
        raise RefusedError(
            f"the output folder {location} already holds other files ({', '.join(others[:3])}); "
            "choose a new or empty folder"
        )
