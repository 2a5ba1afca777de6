"""Evaluates named expressions for each row of a table, and finds the rows on which they fail."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from draftline.errors import RefusedError, RowError
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.expressions import catalog
from draftline.pipelines.steps.expressions.arrow_types import empty_table
from draftline.pipelines.steps.expressions.calls import Calls
from draftline.pipelines.steps.expressions.checks import PARTITIONS, checked, refused_as
from draftline.pipelines.steps.expressions.database import AGGREGATE, NOT_NAN, ROW, TABLE, ExpressionError
from draftline.pipelines.steps.expressions.query import Query, rewritten
from draftline.pipelines.steps.expressions.syntax import function_name, quoted, to_sql, walk

BUILT_INS_ONLY = Functions()


class Expressions:
    """Named expressions, each of which sees a table's columns and the expressions before it. It can be pickled.

    A value depends only on the rows of one `id` or `root_id`, so it is the same however the job was cut into parts.
    """

    def __init__(
        self,
        expressions: Mapping[str, str],
        schema: pa.Schema,
        labels: Mapping[str, str],
        functions: Functions = BUILT_INS_ONLY,
    ) -> None:
        """`labels` names each expression as the user wrote it. Raises `RefusedError`."""
        self._functions = functions
        self._query = Query(schema, functions)
        self._has_window = False
        self._partition = next((name for name in PARTITIONS if name in schema.names), None)
        written: dict[str, str] = {}
        for name, text in expressions.items():
            with refused_as(labels[name]):
                written[name] = self._include(text, labels[name], [each.lower() for each in written])
        self.schema = self._bind(written, schema, labels)
        """Of the values. JSON has Arrow's extension type for it, and no number is a decimal."""
        for field in list(self.schema)[:-1]:
            if pa.types.is_floating(field.type):  # so that later expressions see null for NaN too
                written[field.name] = f"{NOT_NAN}({written[field.name]})"
        self._sql = _select(written, list(self._query.columns)) if written else ""

    @property
    def columns_used(self) -> list[str]:
        """The columns that `evaluate` reads."""
        partition = [self._partition] if self._has_window and self._partition else []
        return list(dict.fromkeys([*self._query.columns, *partition]))

    def evaluate(self, table: pa.Table) -> tuple[pa.Table, dict[int, RowError]]:
        """One row of values for each of `table`'s, and the errors by row number. A row that failed has nulls.

        The rows of one `root_id`, or else of one `id`, must be adjacent. A window sees those that did not fail.
        Raises `ExpressionTimeout` if the SQL itself passes its time limit.
        """
        if not self._sql or not len(table):
            return (empty_table(self.schema) if self._sql else table.select([])), {}
        given, calls = self._query.read(table), Calls(self._functions)

        def run(rows: np.ndarray) -> pa.Table:
            adjacent = rows[-1] - rows[0] == len(rows) - 1
            chosen = given.slice(rows[0], len(rows)) if adjacent else given.take(rows)
            return self._query.run(self._sql, chosen, self.schema, calls)

        failures: dict[int, RowError] = {}
        on_groups = partial(run_apart_from_failures, lambda groups: run(np.concatenate(groups)))
        pieces = [
            piece
            for groups in self._query.batches(self._groups(table))
            for piece in on_groups(groups, partial(_evaluate_failed_group, run, failures))
        ]
        return with_null_rows(pieces, self.schema, len(table), failures), failures

    def _include(self, text: str, label: str, earlier: list[str]) -> str:
        """Checks one expression, and gives the SQL that will run for it."""
        tree = checked(text, [name for name in PARTITIONS if name not in earlier])
        tree = rewritten(tree, self._functions)
        for node in walk(tree, subqueries=False):
            self._has_window |= node.get("class") == "WINDOW"
            if catalog.is_aggregate(node):
                raise RefusedError(f"{function_name(node)} reads many rows; add OVER (PARTITION BY id), or use gather")
        self._query.include(tree, label, earlier)
        return to_sql(tree)

    def _bind(self, written: dict[str, str], given: pa.Schema, labels: Mapping[str, str]) -> pa.Schema:
        """The types of the values. If the expressions do not fit the columns, it refuses the first that does not."""
        if not written:
            return pa.schema([])
        *earlier, last = written
        known = [name for name in dict.fromkeys([*given.names, *earlier]) if not name.startswith(AGGREGATE)]
        try:
            with refused_as(labels[last], known):
                sql = _select(written, list(self._query.columns))
                return self._query.schema_of(sql, self._query.read(empty_table(given)))
        except RefusedError as error:
            refusal = error
        self._bind({name: written[name] for name in earlier}, given, labels)
        raise refusal

    def _groups(self, table: pa.Table) -> Sequence[np.ndarray]:
        """The numbers of the rows that must be evaluated together."""
        rows = np.arange(len(table))
        if not (self._has_window and self._partition):
            return rows.reshape(-1, 1)  # type: ignore[return-value]
        keys = table[self._partition].to_numpy()
        return np.split(rows, np.flatnonzero(keys[1:] != keys[:-1]) + 1)


def run_apart_from_failures(
    run: Callable[[Sequence[np.ndarray]], pa.Table],
    groups: Sequence[np.ndarray],
    on_failure: Callable[[np.ndarray, ExpressionError], list[pa.Table]],
) -> list[pa.Table]:
    """Runs all the groups at once or, if that fails, each half of them, down to the single groups that are at fault."""
    try:
        return [run(groups)]
    except ExpressionError as error:
        if len(groups) == 1:
            return on_failure(groups[0], error)
    halves = groups[: len(groups) // 2], groups[len(groups) // 2 :]
    return [piece for half in halves for piece in run_apart_from_failures(run, half, on_failure)]


def with_null_rows(pieces: list[pa.Table], schema: pa.Schema, count: int, failed: Mapping[int, RowError]) -> pa.Table:
    """Joins the values of the rows that did not fail, and puts nulls in the places of the others."""
    values = pa.concat_tables(pieces or [empty_table(schema)])
    if not failed:
        return values
    missing = np.isin(np.arange(count), list(failed))
    return values.take(pa.array(np.cumsum(~missing) - 1, mask=missing))


def _evaluate_failed_group(
    run: Callable[[np.ndarray], pa.Table], failures: dict[int, RowError], rows: np.ndarray, error: ExpressionError
) -> list[pa.Table]:
    """Blames the rows that also fail alone, and evaluates the rest of the group without them."""
    for row in rows.tolist() if len(rows) > 1 else ():
        try:
            run(np.array([row]))
        except ExpressionError as alone:
            failures[row] = alone.row_error()
    rest = [row for row in rows.tolist() if row not in failures]
    try:
        if 0 < len(rest) < len(rows):
            return [run(np.array(rest))]
    except ExpressionError as again:
        error = again
    failures.update(dict.fromkeys(rest, error.row_error()))  # a window fails, and no one row is to blame
    return []


def _select(expressions: Mapping[str, str], columns: list[str]) -> str:
    """A query with a layer for each expression. One that has a column's name replaces it for those that follow."""
    source, visible = TABLE, [*columns, ROW]
    for name, sql in expressions.items():
        visible = [each for each in visible if each.lower() != name.lower()]
        kept, value = ", ".join(map(quoted, visible)), quoted(name)
        source = f"(SELECT {kept}, {sql} AS {value} FROM {source} AS {TABLE})"
        visible.append(name)
    return f"SELECT {', '.join(map(quoted, expressions))} FROM {source} ORDER BY {ROW}"
