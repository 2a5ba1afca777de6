"""A job's input: finding it, planning it, and reading its rows. The rest of the pipeline uses only this."""

import array
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from draftline.configs import DecodingConfig, InputConfig
from draftline.configs.seeds import SeedColumn
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.input.chunks import FileReader, inspected_columns, record_chunks
from draftline.pipelines.input.files import InputFile, find_files
from draftline.pipelines.input.hub import locate
from draftline.pipelines.input.images import JobImages
from draftline.pipelines.input.in_place import is_read_in_place, read_in_place
from draftline.pipelines.input.job_results import unfinished_jobs
from draftline.pipelines.input.plan import Plan, PlannedFile, Span, Unit
from draftline.pipelines.input.scan import FileScan, Inspector, Map, ScanTask, map_here, scan_files, scan_first_rows
from draftline.pipelines.input.seeds import Seeds
from draftline.pipelines.input.source_rows import BATCH, SEEDS, SourceFile, SourceRows
from draftline.pipelines.input.staging import chunk_name, chunk_numbers, read_staged
from draftline.pipelines.input.survey import Survey, survey_scans
from draftline.pipelines.store.images import ImageStore
from draftline.pipelines.store.locations import Location

__all__ = [
    "Input",
    "Map",
    "Plan",
    "PlannedFile",
    "SourceFile",
    "SourceRows",
    "Survey",
    "Unit",
    "UnitReader",
    "map_here",
]

_WithPaths = TypeVar("_WithPaths", InputConfig, SeedColumn)
_FIRST_ROWS_BYTES = 16 * 2**20
_BYTES_WORTH_COUNTING = 8 * 2**20
_SAMPLED_BYTES = 4 * 2**20
_LINE_FORMATS = (".jsonl", ".ndjson", ".csv", ".tsv")


@dataclass(frozen=True)
class UnitReader:
    """Reads the units of one plan, in any process."""

    plan: Plan
    staging: Location | None
    images: JobImages
    in_place: dict[int, InputFile] = field(default_factory=dict)
    """The files that are not staged, by their position in the plan."""
    seeds: Seeds | None = None

    def read(self, unit: Unit) -> SourceRows:
        schema = self.plan.columns()
        return SourceRows.join(
            SourceRows.of(self.plan.files[span.file].source, span.start, self._table(span), schema, self.images)
            for span in self.plan.spans(unit)
        )

    def _table(self, span: Span) -> pa.Table:
        if self.seeds:
            return self.seeds.table(self.plan.seed, span.start, span.rows)
        if file := self.in_place.get(span.file):
            return read_in_place(file, self.plan.files[span.file].id_column, span.start, span.rows)
        assert self.staging
        return read_staged(self.staging, *span)


@dataclass(frozen=True)
class Input:
    config: InputConfig
    """With absolute paths, and each hub dataset at one commit."""
    files: list[InputFile]
    skipped: list[str]
    """The names of the files that were passed over as being of another format."""
    images: JobImages

    @staticmethod
    def find(config: InputConfig, output: Location | None = None, earlier: InputConfig | None = None) -> "Input":
        """Lists the files, but none inside `output`. A resume stays at the hub commits of its `earlier` settings."""
        config = _located(config, earlier)
        if config.seeds:
            return _SeedInput.of(config, earlier, output)
        files, skipped = find_files(config, output)
        first = files[0].location
        folder = first.sibling(first.path.removesuffix(files[0].name).removesuffix("/") or "/")
        return Input(config, files, skipped, JobImages.of(config, folder))

    def survey(
        self, decoding: DecodingConfig, limit: int | None = None, staging: Location | None = None, map: Map = map_here
    ) -> Survey:
        """Reads the input once, refuses one that cannot be used, and copies what workers need into `staging`."""
        tasks = [ScanTask(file, number, self.config, decoding, staging) for number, file in enumerate(self.files)]
        scans, later_types = (scan_files(tasks, map), {}) if limit is None else scan_first_rows(tasks, limit)
        survey = survey_scans(scans, self.config, limit, later_types)
        unfinished = unfinished_jobs(file.location for file in self.files if file.is_part)
        return replace(survey, warnings=[*unfinished, *survey.warnings])

    def changes(self, plan: Plan, limit: int | None) -> Iterator[str]:
        """How this input differs from the one that `plan` was made for."""
        whole_input = plan.limit is None and (limit is None or limit >= plan.rows_total)
        if limit != plan.limit and not whole_input:
            yield f"--limit was {plan.limit or 'unset'} and is now {limit or 'unset'}"
        elif plan.files[0].format != SEEDS and not self.config.seeds:
            yield from self._file_changes(plan, self.files if whole_input else self.files[: len(plan.files)])
        elif plan.files[0].stamp != self.files[0].stamp:
            yield "input.seeds, or the values in its files, have changed"

    def _file_changes(self, plan: Plan, files: list[InputFile]) -> Iterator[str]:
        before, now = [file.name for file in plan.files], [file.name for file in files]
        if before != now:
            yield from (f"the input file {name} is new" for name in sorted(set(now) - set(before)))
            yield from (f"the input file {name} is gone" for name in sorted(set(before) - set(now)))
            if set(before) == set(now):
                yield "the input files are in another order"
            return
        for planned, file in zip(plan.files, files, strict=True):
            if planned.size != file.size or (planned.stamp != file.stamp and planned.digest != file.digest()):
                yield f"the input file {file.name} has changed"

    def stage_again(self, plan: Plan, units: Iterable[Unit], staging: Location, map: Map = map_here) -> None:
        """Stages what `units` lack. Staged input is only a cache: a finished job deletes it, and so may the user."""
        staged, in_place = set(staging.names()), self._in_place(plan)
        lacking = {
            span.file
            for unit in units
            for span in plan.spans(unit)
            if span.file not in in_place
            and any(chunk_name(span.file, number) not in staged for number in chunk_numbers(span.start, span.rows))
        }
        # Without a limit, each file is read to its end, in case it now reads as more rows than it did.
        tasks = [
            ScanTask(self.files[at], at, self.config, DecodingConfig(), staging, plan.limit and plan.files[at].rows)
            for at in sorted(lacking)
        ]
        for task, scan in zip(tasks, scan_files(tasks, map), strict=True):
            if scan.rows != (planned := plan.files[task.number].rows):
                staging.remove()
                raise RefusedError(
                    f"{scan.file.name} now reads as {scan.rows:,} rows, but as {planned:,} when the job "
                    "began with another version of Draftline; start the job again in another folder"
                )

    def reader(self, plan: Plan, staging: Location | None, store: ImageStore | None = None) -> UnitReader:
        """`store` takes the images that the rows hold or name."""
        return UnitReader(plan, staging, self.images.kept_in(store, staging), self._in_place(plan))

    def first_rows(self, plan: Plan, count: int) -> SourceRows:
        """Up to `count` rows, straight from the files. Large rows make it stop early, at about 16 MiB."""
        schema, pieces, size = plan.columns(), [], 0
        for file, planned in zip(self.files, plan.files, strict=False):
            for chunk in FileReader(file, self.config).chunks(min(count, planned.rows)) if planned.rows else ():
                pieces.append(SourceRows.of(planned.source, chunk.start, chunk.table, schema, self.images))
                count, size = count - len(chunk.table), size + chunk.table.nbytes
                if not count or size > _FIRST_ROWS_BYTES:
                    return SourceRows.join(pieces)
        return SourceRows.join(pieces)

    def count_rows(self) -> int | None:
        """Exact for a small input. A large one is estimated, or None, since reading it would outlast a trial run."""
        size = sum(file.size for file in self.files)
        with contextlib.suppress(DraftlineError, OSError, pa.ArrowException):  # in a part that the job never read
            if size <= _BYTES_WORTH_COUNTING:
                return sum(len(chunk.table) for file in self.files for chunk in FileReader(file, self.config).chunks())
            largest = max(self.files, key=lambda file: file.size)
            with largest.location.explained("read"), largest.open() as stream:
                head = stream.read(_SAMPLED_BYTES)
                if head.startswith(b"PAR1"):
                    return round(size * pq.read_metadata(stream).num_rows / largest.size)
                if largest.name.lower().endswith(_LINE_FORMATS):
                    return round(size * head.count(b"\n") / len(head))
        return None

    def describe(self, plan: Plan) -> list[str]:
        """The lines that tell the user how the input is read."""
        files = [file for file in plan.files if file.rows]
        usable = [file for file in files if self._prompt_of(file)]
        otherwise = "the seeds" if self.config.seeds else "file name and record number"
        ids = [f"column {file.id_column!r}" if file.id_column else otherwise for file in files]
        prompts = f"prompts from {_distinct([self._prompt_of(file) for file in usable])}; " if usable else ""
        where = f"in {len(files):,} file(s) ({_distinct([file.format for file in files])})"
        return [
            f"Input    {plan.rows_total:,} rows {'from input.seeds' if self.config.seeds else where}",
            f"         {prompts}ids from {_distinct(ids)}",
            f"Plan     {sum(1 for _ in plan.units()):,} part(s) of up to {plan.rows_per_part:,} rows",
        ]

    def _in_place(self, plan: Plan) -> dict[int, InputFile]:
        pairs = enumerate(zip(self.files, plan.files, strict=False))
        return {at: file for at, (file, planned) in pairs if is_read_in_place(file, planned.format)}

    def _prompt_of(self, file: PlannedFile) -> str:
        if file.format == BATCH:
            return "the Batch requests"
        if self.config.template:
            return "the template"
        joined = f" joined with {file.context_column!r} after a blank line" if file.context_column else ""
        return f"column {file.prompt_column!r}{joined}" if file.prompt_column else ""


@dataclass(frozen=True)
class _SeedInput(Input):
    """To the plan, the seeds are one file, whose stamp is the digest of their values. Nothing is staged."""

    seeds: Seeds

    @classmethod
    def of(cls, config: InputConfig, earlier: InputConfig | None, output: Location | None) -> "_SeedInput":
        assert config.seeds
        before = earlier.seeds.columns if earlier and earlier.seeds else {}
        columns = {name: _located(column, before.get(name)) for name, column in config.seeds.columns.items()}
        config = config.model_copy(update={"seeds": config.seeds.model_copy(update={"columns": columns})})
        seeds = Seeds.load(config, output)
        return cls(config, [InputFile(Location(""), SEEDS, 0, seeds.digest())], [], JobImages.of(config), seeds)

    def survey(
        self, decoding: DecodingConfig, limit: int | None = None, staging: Location | None = None, map: Map = map_here
    ) -> Survey:
        seeds, rows = self.seeds, min(self.seeds.rows, limit or self.seeds.rows)
        seed = decoding.seed if seeds.seed is None else seeds.seed
        sizes = array.array("f", [seeds.row_bytes]) * rows
        scan = FileScan(self.files[0], SEEDS, self.files[0].stamp, rows, seeds.types(), sizes=sizes)
        if inspected_columns(scan.types, self.config):
            inspector = Inspector(scan, self.config, decoding)
            for chunk in record_chunks(seeds.records(seed, rows), self.config, SEEDS):
                inspector.inspect(chunk)
        return replace(survey_scans([scan], self.config, limit, {}), seed=seed)

    def stage_again(self, plan: Plan, units: Iterable[Unit], staging: Location, map: Map = map_here) -> None:
        pass

    def reader(self, plan: Plan, staging: Location | None, store: ImageStore | None = None) -> UnitReader:
        return UnitReader(plan, None, self.images.kept_in(store, staging), seeds=self.seeds)

    def first_rows(self, plan: Plan, count: int) -> SourceRows:
        return self.reader(plan, None).read(Unit(0, 0, 0, min(count, plan.rows_total)))

    def count_rows(self) -> int:
        return self.seeds.rows


def _located(section: _WithPaths, earlier: _WithPaths | None) -> _WithPaths:
    """`section` with absolute paths, and each hub dataset at one commit."""
    before = dict(enumerate(earlier.paths if earlier else []))
    paths = [str(locate(path, before.get(position))) for position, path in enumerate(section.paths)]
    return section.model_copy(update={"paths": paths})


def _distinct(values: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(values))
