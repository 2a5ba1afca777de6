"""A step's own columns: `root_id`, its `columns` and `kept`."""

import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from draftline.configs.step import StepRules
from draftline.engine.table import RESULT_COLUMNS
from draftline.errors import RefusedError, shortened
from draftline.pipelines.steps.expressions import ExpressionError, Expressions, check_syntax
from draftline.pipelines.store.parts import EXPRESSION_ERROR

_TAKEN = (*RESULT_COLUMNS.names, "input", "root_id", "kept")
_CARRIED = (
    *("id", "index", "text", "reasoning", "content", "tool_calls"),
    *("logprob", "score", "finish_reason", "prompt_messages"),
)


def carried_columns(rules: StepRules) -> list[str]:
    """What later steps see of a candidate. Token lists stay behind, since every descendant would repeat them."""
    return [*_CARRIED, *rules.columns]


def check_expressions(rules: StepRules) -> None:
    """All that needs no input."""
    taken = set(_TAKEN)
    for name, text in rules.columns.items():
        if name.lower() in taken:
            raise RefusedError(f"columns.{name}: the output has a column of that name already; choose another")
        taken.add(name.lower())
        check_syntax(text, f"columns.{name}")
    if rules.keep is not None:
        check_syntax(rules.keep, "keep")


def with_earlier_steps(table: pa.Table, path: Sequence[str], own: Sequence[str] = ()) -> pa.Table:
    """Lets SQL write `solve.guess`, or just `guess`, for `input.solve.guess`. Of two such names the nearer wins."""
    taken = {name.lower() for name in (*_TAKEN, *table.column_names, *own)}
    for step in reversed(path):
        fields = pc.struct_field(table["input"], step)
        added = [(field.name, pc.struct_field(fields, field.name)) for field in list(fields.type)[len(_CARRIED) :]]
        for name, column in [(step, fields), *added]:
            if name.lower() not in taken:
                taken.add(name.lower())
                table = table.append_column(name, column)
    return table


class StepColumns:
    def __init__(self, rules: StepRules, path: Sequence[str], input_schema: pa.Schema) -> None:
        """Raises `RefusedError` if an expression does not fit the columns."""
        check_expressions(rules)
        self._rules, self._path = rules, path
        given = pa.schema([*RESULT_COLUMNS, ("input", pa.struct(input_schema)), ("root_id", pa.string())])
        texts = rules.columns | ({} if rules.keep is None else {"kept": rules.keep})
        labels = {name: f"columns.{name}" for name in rules.columns} | {"kept": "keep"}
        self._sql = Expressions(texts, self._scope(given.empty_table()).schema, labels) if texts else None
        fields = list(self._sql.schema) if self._sql else []
        if rules.keep is not None and (kind := fields.pop().type) != pa.bool_():
            raise RefusedError(f"keep must be true or false, but it gives {kind}; add a comparison", "keep")
        for field in fields:
            _check_storable(field)
        self.schema = pa.schema([*given, *fields, ("kept", pa.bool_())])
        """Of the step's parts."""

    def add_to(self, table: pa.Table) -> pa.Table:
        """`table` holds all the candidates of its source rows, in order, with `input` and `root_id`."""
        sound = pc.is_null(table["error_code"])
        if self._sql is None:
            return table.append_column("kept", sound)
        rows = np.flatnonzero(sound.to_numpy())
        failures: dict[int, str] = {}
        pieces = self._evaluate(self._sql, self._scope(table), rows, failures)
        values = pa.concat_tables([self._sql.schema.empty_table(), *pieces])
        if len(values) < len(table):
            evaluated = np.isin(np.arange(len(table)), np.setdiff1d(rows, list(failures)))
            values = values.take(pa.array(np.cumsum(evaluated) - 1, mask=~evaluated))
        table = _with_failures(table, failures) if failures else table
        for name in self._rules.columns:
            table = table.append_column(name, values[name])
        kept = pc.is_null(table["error_code"]) if self._rules.keep is None else values["kept"].fill_null(False)
        return table.append_column("kept", kept)

    def _scope(self, table: pa.Table) -> pa.Table:
        return with_earlier_steps(table, self._path, list(self._rules.columns))

    def _evaluate(
        self, sql: Expressions, table: pa.Table, rows: np.ndarray, failures: dict[int, str]
    ) -> list[pa.Table]:
        """The values of `rows`, less those that make an expression fail, which go into `failures`."""
        try:
            return [sql.run(table if len(rows) == len(table) else table.take(rows))] if len(rows) else []
        except ExpressionError as error:
            together = str(error)
        roots = table["root_id"].take(rows).to_numpy()
        if len(edges := np.flatnonzero(roots[1:] != roots[:-1]) + 1):
            halves = np.split(rows, [edges[len(edges) // 2]])
            return [piece for half in halves for piece in self._evaluate(sql, table, half, failures)]
        for row in rows:
            try:
                sql.run(table.slice(row, 1))
            except ExpressionError as error:
                failures[int(row)] = str(error)
        rest = np.array([row for row in rows if row not in failures], np.int64)
        if len(rest) < len(rows):
            return self._evaluate(sql, table, rest, failures)
        failures.update(dict.fromkeys(rows.tolist(), together))  # a window fails, and no one row is to blame
        return []


def _with_failures(table: pa.Table, failures: dict[int, str]) -> pa.Table:
    """The candidates keep their text, so that `--reuse` can copy them once the expression is mended."""
    messages = {row: shortened(f"columns or keep failed on this candidate: {why}") for row, why in failures.items()}
    for name, values in (("error_code", dict.fromkeys(failures, EXPRESSION_ERROR)), ("error_message", messages)):
        column = pa.array([values.get(row) for row in range(len(table))], pa.string())
        table = table.set_column(table.schema.get_field_index(name), name, pc.coalesce(table[name], column))
    return table


def _check_storable(field: pa.Field) -> None:
    try:
        pq.write_table(pa.schema([field]).empty_table(), io.BytesIO())
    except pa.ArrowException:
        raise RefusedError(
            f"columns.{field.name}: Parquet cannot store {field.type}; cast it to another type"
        ) from None
