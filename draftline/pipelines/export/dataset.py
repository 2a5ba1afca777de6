"""A step's rows as the lines that `export` and `publish` write, in input order and a part at a time."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.export.batch_lines import BatchLines
from draftline.pipelines.export.json_lines import MESSAGE_LISTS, TEMPLATE_OPTIONS, Line, with_type_hints
from draftline.pipelines.export.line_store import Lines, LineStore
from draftline.pipelines.export.lineage import Lineage
from draftline.pipelines.export.options import CONVERSATIONS, ExportOptions
from draftline.pipelines.export.row_values import RowValue, Scope
from draftline.pipelines.export.scratch import scratch_folder
from draftline.pipelines.export.selection import Selection
from draftline.pipelines.export.training_lines import TrainingLines
from draftline.pipelines.functions import Functions
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.images import ImageStore
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.manifest import Manifest
from draftline.pipelines.store.parts import FORMAT_VERSION, input_values
from draftline.pipelines.store.rows import VERDICT_COLUMNS
from draftline.prompts.arrow_records import as_records, record_values

_ROWS_AT_A_TIME = 256  # as Python objects, a part's numbers take many times its size


class Dataset:
    """The rows that an export's flags choose, in its format. Read it once, by `lines` or by `tables`."""

    def __init__(self, output: JobOutput, folder: OutputFolder, options: ExportOptions, *, errors: bool) -> None:
        """With `errors`, `jsonl` and `openai-batch` give every row of a plain job, unless `--where` chooses."""
        options.check()
        self.output, self.folder, self.options = output, folder, options
        self.inventories = output.inventories()
        self.inventory = self.inventories[output.folders.index(folder)]
        manifest = folder.manifest
        self._takes_all = errors and not manifest.step and options.where is None
        if options.format == "openai-batch" and not manifest.has_model:
            raise RefusedError(f"step {manifest.name} generates nothing; give --step one that does", "--step")
        if not self.inventory.done:
            raise DraftlineError(f"there is no line to write: {folder.location} has no finished part; finish the job")
        scope = Scope(folder, self.inventory, Functions.load(options.functions, options.timeout_s))
        self._selection = Selection(manifest, scope, options)
        self._columns = {name: RowValue(scope, f"--column {name}", text) for name, text in options.column.items()}
        self._refuse_taken_names(scope.stored)
        self.training = None
        if options.format in CONVERSATIONS:
            self.training = TrainingLines(manifest, Lineage(output, manifest), scope, options, self._selection.left_out)

    def lines(self) -> Iterator[Line]:
        if self.options.format == "openai-batch":
            batch = BatchLines(self.folder.manifest)
            for unit, rows in zip(self.inventory.done, self._rows(), strict=True):
                yield from batch.of(unit, row_lines(self.folder.manifest, rows))
        elif self.options.format == "jsonl":
            for rows in self._rows():
                yield from row_lines(self.folder.manifest, self._with_columns(rows))
        else:
            with self._stored() as store:
                yield from with_type_hints(store.lines) if self.training else store.lines()

    def tables(self) -> Iterator[tuple[pa.Table, pa.ChunkedArray]]:
        """Each part's lines as a table, with their source rows' ids."""
        if self.options.format == "jsonl":
            yield from (
                (_as_stored(self.folder.manifest, self._with_columns(rows)), rows["root_id"]) for rows in self._rows()
            )
        else:
            with self._stored() as store:
                yield from store.tables()

    def left_out(self) -> list[str]:
        """What gave no line, as in `3 error row(s)`."""
        return [f"{count:,} {what}" for what, count in self._selection.left_out.items() if count]

    def notes(self) -> list[str]:
        """What to tell the user once the lines are written."""
        earlier = self.training and self.training.step not in (self.folder.manifest.name, self.options.reply)
        chosen = [f"The replies are those of step {self.training.step}"] if self.training and earlier else []
        return chosen + [f"Left out {what}" for what in self.left_out()]

    def nothing_to_write(self) -> DraftlineError:
        causes = self.left_out()
        cause = (
            f"it left out {'; '.join(causes)}" if causes else "no row reached this step, as `draftline status` shows"
        )
        return DraftlineError(f"there is no line to write: {cause}")

    def _refuse_taken_names(self, schema: pa.Schema) -> None:
        own = {"jsonl": schema.names, "table": []}.get(self.options.format or "", [*MESSAGE_LISTS, *TEMPLATE_OPTIONS])
        for name in self._columns:
            if name.lower() in ("id", *map(str.lower, own)):
                raise RefusedError(
                    f"--column {name}: this format has a column of that name; choose another", "--column"
                )

    def _rows(self) -> Iterator[pa.Table]:
        for part in map(self.folder.read_part, self.inventory.done):
            yield part if self._takes_all else self._selection.of(part)

    def _with_columns(self, rows: pa.Table) -> pa.Table:
        added = {name: value.of(rows) for name, value in self._columns.items()}
        return pa.table([*rows.columns, *added.values()], [*rows.column_names, *added])

    @contextlib.contextmanager
    def _stored(self) -> Iterator[LineStore]:
        with scratch_folder() as folder:
            parts = map(self._lines_of, self.inventory.done)
            store = LineStore(folder, parts, ImageStore(self.output.location), unique=self.options.unique)
            self._selection.left_out["repeat(s)"] = store.repeats
            yield store

    def _lines_of(self, unit: Unit) -> Lines:
        part = self.folder.read_part(unit)
        rows = self._selection.of(part)
        columns = {name: value.of(rows) for name, value in self._columns.items()}
        if self.training is None:
            keys, siblings = rows.select(["id", "index", "root_id"]), bool(pc.max(part["index"]).as_py())
            return Lines(keys, [{}] * len(rows), columns, siblings)
        found = self.training.of(rows, self._reply_part(unit, self.training.step))
        places = pa.array([reply.row for reply, _ in found], pa.int64())
        ids = pa.array([reply.id for reply, _ in found], pa.string())
        indices = pa.array([reply.index for reply, _ in found], pa.int32())
        return Lines(
            pa.table({"id": ids, "index": indices, "root_id": rows["root_id"].take(places)}),
            [line for _, line in found],
            {name: column.take(places) for name, column in columns.items()},
            self.options.format == "messages" and self.training.has_siblings(part),
        )

    def _reply_part(self, unit: Unit, step: str) -> pa.Table | None:
        """Parts of earlier formats did not hand a reply's `prompt_options` on, so only its own step's part has them."""
        if step == self.folder.manifest.name or self.inventory.done[unit].format_version == FORMAT_VERSION:
            return None
        return self.output.step(step).read_part(unit, ["id", "index", "prompt_options"])


def row_lines(manifest: Manifest, rows: pa.Table) -> Iterator[Line]:
    """A step's rows as the lines of `--format jsonl`."""
    rows, schema = _as_stored(manifest, rows), manifest.plan.columns()
    place = rows.schema.get_field_index("input")
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        some = rows.slice(start, _ROWS_AT_A_TIME)
        lines = record_values(as_records(some.set_column(place, "input", pa.nulls(len(some)))))
        for line, record in zip(lines, input_values(some["input"].combine_chunks(), schema), strict=True):
            yield (line or {}) | {"input": record or None}


def _as_stored(manifest: Manifest, rows: pa.Table) -> pa.Table:
    return rows if manifest.step else rows.drop_columns(list(VERDICT_COLUMNS))
