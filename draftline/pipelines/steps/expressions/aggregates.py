"""Evaluates named expressions for each group of rows, as `gather` does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from draftline.errors import RefusedError, RowError
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.expressions import catalog
from draftline.pipelines.steps.expressions.arrow_types import empty_table
from draftline.pipelines.steps.expressions.calls import Calls
from draftline.pipelines.steps.expressions.checks import checked, refused_as
from draftline.pipelines.steps.expressions.database import AGGREGATE, GROUP, TABLE, ExpressionError
from draftline.pipelines.steps.expressions.evaluation import (
    BUILT_INS_ONLY,
    Expressions,
    run_apart_from_failures,
    with_null_rows,
)
from draftline.pipelines.steps.expressions.query import Query, rewritten
from draftline.pipelines.steps.expressions.rewriting import feed_in_order
from draftline.pipelines.steps.expressions.syntax import build, column_path, parse, to_sql, walk


class Aggregates:
    """Named expressions over the rows of a group, such as `string_agg(content, ' ')`. It can be pickled.

    It works in two phases. A query computes each aggregate that the expressions contain. Then the expressions are
    evaluated as ordinary ones, on a table with a row for each group and a column for each aggregate.
    """

    def __init__(
        self,
        expressions: Mapping[str, str],
        schema: pa.Schema,
        labels: Mapping[str, str],
        functions: Functions = BUILT_INS_ONLY,
    ) -> None:
        """Outside an aggregate, an expression sees only those before it. Raises `RefusedError`."""
        self._functions = functions
        self._query = Query(schema, functions)
        self._aggregates: list[str] = []
        self._aggregate_schema = pa.schema([])
        outer: dict[str, str] = {}
        for name, text in expressions.items():
            with refused_as(labels[name], schema.names):
                if any(node.get("class") == "WINDOW" for node in walk(parse(text), subqueries=False)):
                    raise RefusedError("a window cannot be used here; compute it in the step before")
                tree = self._extract(checked(text), labels[name])
                _check_aggregated(tree, schema, list(outer))
                outer[name] = to_sql(tree)
                if self._aggregates:
                    empty = self._read(empty_table(schema), np.empty(0, np.int64))
                    self._aggregate_schema = self._query.schema_of(self._select(), empty)
        self._expressions = Expressions(outer, self._aggregate_schema, labels, functions)
        self.schema = self._expressions.schema
        """Of the values."""

    def evaluate(self, table: pa.Table, groups: np.ndarray, count: int) -> tuple[pa.Table, dict[int, RowError]]:
        """One row of values for each of `count` groups, and the errors by group. A group that failed has nulls.

        `groups` gives each row's group, from 0. A group may have no rows. Every aggregate reads its rows in the table's
        order.
        """
        failures: dict[int, RowError] = {}
        scope = pa.table({GROUP: np.arange(count)})
        if self._aggregates and count:
            aggregates = self._aggregate(table, np.asarray(groups, np.int64), count, failures)
            for field, column in zip(aggregates.schema, aggregates.columns, strict=True):
                scope = scope.append_column(field, column)
        sound = np.setdiff1d(np.arange(count), list(failures))
        values, later = self._expressions.evaluate(scope.take(sound) if failures else scope)
        values = with_null_rows([values], self.schema, count, failures)
        return values, failures | {int(sound[row]): error for row, error in later.items()}

    def _extract(self, tree: Any, label: str) -> Any:
        """A copy of the tree in which each aggregate is replaced by the column that will hold its value."""
        if isinstance(tree, list):
            return [self._extract(value, label) for value in tree]
        if not isinstance(tree, dict):
            return tree
        if not catalog.is_aggregate(tree):
            return {key: value if key == "subquery" else self._extract(value, label) for key, value in tree.items()}
        aggregate = rewritten(feed_in_order(tree), self._functions)
        self._query.include(aggregate, label)
        name = f"{AGGREGATE}{len(self._aggregates)}"
        self._aggregates.append(f"{to_sql(aggregate)} AS {name}")
        return build(name) | {"alias": tree["alias"]}

    def _select(self, grouped: bool = True) -> str:
        sql = f"SELECT {', '.join(self._aggregates)} FROM {TABLE}"
        return f"{sql} GROUP BY {GROUP} ORDER BY {GROUP}" if grouped else sql

    def _read(self, table: pa.Table, groups: np.ndarray) -> pa.Table:
        return self._query.read(table).append_column(GROUP, pa.array(groups))

    def _aggregate(self, table: pa.Table, groups: np.ndarray, count: int, failures: dict[int, RowError]) -> pa.Table:
        """The aggregates of each group, with nulls for those that go into `failures`."""
        given, calls, schema = self._read(table, groups), Calls(self._functions), self._aggregate_schema

        def run(chosen: Sequence[np.ndarray]) -> pa.Table:
            rows = np.sort(np.concatenate(chosen))
            return self._query.run(
                self._select(), given if len(rows) == len(given) else given.take(rows), schema, calls
            )

        def blame(rows: np.ndarray, error: ExpressionError) -> list[pa.Table]:
            failures[int(groups[rows[0]])] = error.row_error()
            return []

        sizes = np.bincount(groups, minlength=count)
        members = [rows for rows in np.split(np.argsort(groups, kind="stable"), np.cumsum(sizes)[:-1]) if len(rows)]
        pieces = [
            piece for batch in self._query.batches(members) for piece in run_apart_from_failures(run, batch, blame)
        ]
        # Without GROUP BY, an aggregate of no rows still gives one: 0 for a count, and null for most others.
        pieces.append(self._query.run(self._select(grouped=False), given.slice(0, 0), schema, calls))
        present = (sizes > 0) & ~np.isin(np.arange(count), list(failures))
        return pa.concat_tables(pieces).take(np.where(present, np.cumsum(present) - 1, present.sum()))


def _check_aggregated(tree: Any, schema: pa.Schema, visible: list[str]) -> None:
    """Refuses a column of the rows that stands outside every aggregate."""
    nodes = list(walk(tree, subqueries=False))
    parameters = [path[0] for node in nodes for each in walk(node.get("lhs")) if (path := column_path(each))]
    of_rows = {name.lower() for name in schema.names} - {name.lower() for name in [*visible, *parameters]}
    for node in nodes:
        if (path := column_path(node)) and path[0] in of_rows:
            name = ".".join(node["column_names"])
            raise RefusedError(
                f"{name} has a value for each row; use an aggregate, as in first({name}) or list({name})"
            )
