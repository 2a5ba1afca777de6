"""A step: a function from rows to rows, applied to one part at a time."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftline.actors.model import Loader
from draftline.configs import DecodingConfig
from draftline.configs.step import INPUT, StepConfig
from draftline.engine.backends import Hardware
from draftline.errors import RefusedError
from draftline.pipelines.functions import Functions
from draftline.pipelines.input.source import SourceRows, Survey
from draftline.pipelines.steps.expressions.arrow_types import empty_table
from draftline.pipelines.steps.part import Part, WholeSet
from draftline.pipelines.steps.verdicts import Verdicts, check_names_and_syntax, with_earlier_steps
from draftline.pipelines.store.manifest import Manifest, StoredStep, changed, section_changes, storable_settings
from draftline.pipelines.store.rows import CARRIED_COLUMNS, FIXED_COLUMNS, candidate_ids, filled, input_type, row_schema

if TYPE_CHECKING:
    from draftline.pipelines.config import JobConfig

# A step's name is a variable in templates and a column in SQL, where these mean something else.
_RESERVED_NAMES = {
    *FIXED_COLUMNS,
    *("row", "self", "range", "dict", "namespace", "lipsum", "cycler", "joiner", "loop"),
    *("true", "false", "none", "null", "and", "or", "not", "in", "is", "if", "else"),
}
# The input checks the first two itself. The others only permit, so a retry may allow what the first run did not.
_NOT_COMPARED = ("paths", "seeds", "image_root", "fetch_images")
_KEYS = ("id", "index", "error_code", "error_message", "input", "root_id")

C = TypeVar("C", bound=StepConfig)


class Step(Generic[C]):
    """A kind of step overrides `bind_own` and `transform`, and whichever other hooks it needs.

    The driver builds a step, then calls `check` or `resume`, `bind` and `resolve`, and sends it to the workers.
    A worker calls `load` once, and then `run` for each part, from several threads. A hook may raise `RefusedError`.
    """

    Config: ClassVar[type[StepConfig]] = StepConfig
    branches: ClassVar[bool] = False
    """Whether each row that it reads gives candidates under a new id. Otherwise a row keeps its id and index."""
    whole_set: ClassVar[bool] = False
    """Whether it must see every row, in `prepare`, before it can make any part."""

    drop_reason: ClassVar[str | None] = None
    """The reason that it gives the rows which it drops itself, whatever `keep` says."""
    verdict_columns: ClassVar[Sequence[str]] = ()
    """Its own columns that say why. An export's `--where` brings such rows back only if it names one of these."""

    inputs: pa.Schema
    """From `bind` on: the fields of the `input` column of its rows."""
    own_columns: pa.Schema
    """From `bind` on: the columns that its kind and the user add."""

    def __init__(self, config: C, job: "JobConfig", earlier: Mapping[str, "Step[Any]"]) -> None:
        """`earlier` holds the input and the steps before this one, by name and in order."""
        if config.name.lower() in _RESERVED_NAMES:
            raise RefusedError("that name has a meaning of its own in templates or expressions; choose another", "name")
        if config.name.lower() in map(str.lower, earlier):
            raise RefusedError("another step has this name; rename one", "name")
        self.config, self.name, self.settings = config, config.name, job.sections()
        self.sources = [step_named(name, earlier, "from") for name in self.source_names(earlier)]
        """The steps whose parts it reads."""
        self.parent = self.sources[0]
        """The last step on its path."""

    @classmethod
    def unused_keys(cls, stored: Mapping[str, Any]) -> Collection[str]:
        """Those of a step's stored settings that have no effect under the others."""
        return ()

    def source_names(self, earlier: Mapping[str, "Step[Any]"]) -> Sequence[str]:
        return [self.config.source or list(earlier)[-1]]

    @property
    def ancestors(self) -> list["Step[Any]"]:
        """The input, and then the steps that its rows came through."""
        return [*self.parent.ancestors, self.parent]

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(step.name for step in self.ancestors[1:])

    @property
    def maker(self) -> "Step[Any]":
        """The step that gave its rows their ids, indices and replies: itself, or the last before it that did."""
        return self if self.branches else self.parent.maker

    @property
    def depth(self) -> int:
        """How many `/index` endings its ids have."""
        return self.parent.depth + (self.branches and self.parent.maker.name != INPUT)

    @property
    def only_scores(self) -> bool:
        """Whether its rows hold scores of given text in place of replies."""
        return False

    @property
    def model_key(self) -> Hashable:
        """Consecutive steps with equal keys share one loaded model. None is for a step that loads no model."""
        return None

    def check(self, loader: Loader) -> None:
        """For a new job: refuses what it can before the input is read, which may take long."""
        check_names_and_syntax(self.config)

    def resume(self, stored: Manifest) -> Iterator[str]:
        """For a job that has begun: takes over what `stored` pinned, and says how this step differs from it."""
        if stored.step and self.name:
            before = stored.step.model_dump()
            for key, value in self.stored_step().model_dump().items():
                yield from changed("from" if key == "sources" else key, before.get(key, self._default(key)), value)
        yield from section_changes("input", stored.input, self.settings.input, ignored=_NOT_COMPARED)
        for key, value in self.fingerprint().items():
            yield from changed(key, stored.fingerprint.get(key), value)

    def fingerprint(self) -> dict[str, Any]:
        """What decides its rows besides its settings, such as a file's digest. A resume is refused if it differs."""
        return {}

    def check_input(self, survey: Survey) -> Sequence[str]:
        """For a new job: refuses an input that it cannot use, and returns any warnings."""
        return ()

    def bind(self, functions: Functions) -> None:
        """Works out its columns from those of the steps before it, and checks its expressions against them."""
        self.inputs = self.parent.inputs_handed_on
        added = self.bind_own(self.scope(empty_table(row_schema(self.inputs))).schema, functions)
        given = pa.schema([*row_schema(self.inputs), *added])
        self.verdicts = Verdicts(self.row_columns, self.config.keep, given, self.path, functions)
        self.own_columns = pa.schema([*added, *self.verdicts.columns])

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        """The columns that this kind adds. `scope` is what an expression sees of the rows that the step reads."""
        return ()

    @property
    def row_columns(self) -> Mapping[str, str]:
        """The user's `columns` that are evaluated on each row."""
        return self.config.columns

    def resolve(self, hardware: Hardware, decodings: Sequence[DecodingConfig], loader: Loader) -> None:
        """Settles what depends on the workers' hardware. `decodings` are examples of the source rows' own."""

    def manifest_fields(self) -> dict[str, Any]:
        return {
            "settings": storable_settings(self.settings),
            "fingerprint": self.fingerprint(),
            "step": self.stored_step() if self.name else None,
            "path": self.path,
            "depth": self.depth,
            "whole_set": self.whole_set,
        }

    def stored_step(self) -> StoredStep:
        own = self.config.model_dump(mode="json", exclude={"source", *self.config.overrides})
        return StoredStep(**own, sources=[source.name for source in self.sources])

    def describe(self) -> list[str]:
        """The lines that announce its model."""
        return []

    def fan_out(self) -> tuple[int, int]:
        """For each row that it reads, about the most candidates that it writes, and that it keeps. They size parts."""
        return 1, 1

    def prepare(self, whole: WholeSet) -> None:
        """With `whole_set`: decides on every row, in the driver, and stores the decisions in `whole.scratch`."""

    def load(self, device: str) -> None:
        """Loads what the step needs in a worker."""

    def run(self, part: Part) -> pa.Table:
        """One part of this step, with the user's columns and every row's verdict."""
        return self.judged(self.transform(part))

    def transform(self, part: Part) -> pa.Table:
        """The rows of `row_schema`, then the columns of `bind_own`, and `drop_reason` if the kind drops rows itself."""
        return self.parent.read(part)

    def judged(self, table: pa.Table) -> pa.Table:
        return self.verdicts.add_to(table, self.default_drops(table) if self.config.keep is None else None)

    def default_drops(self, table: pa.Table) -> pa.ChunkedArray | None:
        """For a step with no `keep`: why each row is dropped, or null for a row that is kept."""
        return None

    def scope(self, rows: pa.Table) -> pa.Table:
        """Rows that this step has read, as its expressions see them."""
        return with_earlier_steps(rows, self.path)

    @property
    def inputs_handed_on(self) -> pa.Schema:
        carried = [*map(row_schema(self.inputs).field, CARRIED_COLUMNS), *self.own_columns]
        return self.inputs.append(pa.field(self.name, pa.struct(carried)))

    def read(self, part: Part, *, replies: bool = True) -> pa.Table:
        """This step's kept rows as a later step reads them: `input` gains a struct of this step's columns.

        Without `replies`, the token lists are left out.
        """
        names = row_schema(self.inputs).names if replies else _KEYS
        table = part.read(self.name, list(dict.fromkeys([*names, *CARRIED_COLUMNS, *self.own_columns.names, "kept"])))
        return self.handed_on(table.filter(table["kept"]))

    def handed_on(self, rows: pa.Table) -> pa.Table:
        inputs, carried = self.inputs_handed_on, [*CARRIED_COLUMNS, *self.own_columns.names]
        own = pa.StructArray.from_arrays([rows[name].combine_chunks() for name in carried], carried)
        arrays, fields = [*rows["input"].combine_chunks().flatten(), own], list(input_type(inputs))
        # Parquet renames the elements of lists, and the cast gives them their names back.
        arrays = [array.cast(field.type) for array, field in zip(arrays, fields, strict=True)]
        schema = pa.schema(field for field in row_schema(inputs) if field.name in rows.column_names)
        columns = {name: rows[name] for name in schema.names} | {
            "input": pa.StructArray.from_arrays(arrays, fields=fields)
        }
        return pa.table(columns, schema=schema)

    def child_ids(self, rows: pa.Table) -> pa.ChunkedArray:
        """For each of this step's rows, the id of the candidates that are made from it."""
        return rows["id"] if self.maker.name == INPUT else candidate_ids(rows)

    def _default(self, key: str) -> Any:
        field = self.Config.model_fields.get(key)
        return field and field.get_default(call_default_factory=True)


class InputStep(Step[StepConfig]):
    """Step zero. It gives the source rows in the form that any step gives, and its error rows are handed on too."""

    def __init__(self, job: "JobConfig") -> None:
        self.name, self.settings = INPUT, job.sections()

    @property
    def ancestors(self) -> list[Step[Any]]:
        return []

    @property
    def maker(self) -> Step[Any]:
        return self

    @property
    def depth(self) -> int:
        return 0

    @property
    def inputs_handed_on(self) -> pa.Schema:
        return self.inputs

    def read(self, part: Part, *, replies: bool = True) -> pa.Table:
        return input_rows(part.source, self.inputs)


def input_rows(source: SourceRows, inputs: pa.Schema) -> pa.Table:
    messages = [error and f"{source.origins[row]}: {error}" for row, error in enumerate(source.errors)]
    columns = {"id": source.ids, "root_id": source.ids, "index": pa.array(np.zeros(len(source), np.int32))}
    columns["input"] = source.images.without_bytes(source.inputs)
    if any(messages):
        columns["error_message"] = pa.array(messages, pa.string())
        failed = columns["error_message"].is_valid()
        columns["error_code"] = pc.if_else(failed, "invalid_row", None)
        columns["finish_reason"] = pc.if_else(failed, "error", None)
    return filled(columns, row_schema(inputs))


def step_named(name: str, steps: Mapping[str, Step[Any]], key: str) -> Step[Any]:
    if name not in steps:
        raise RefusedError(f"{key} must be one of {', '.join(steps)}, not {name[:80]!r}", key)
    return steps[name]
