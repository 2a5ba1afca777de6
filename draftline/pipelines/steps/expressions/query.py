"""One SQL query made of users' expressions, with what it needs to run on a table."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from draftline.console import first_line
from draftline.errors import RefusedError
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.expressions import arrow_types, database
from draftline.pipelines.steps.expressions.calls import Calls, has_calls, with_calls
from draftline.pipelines.steps.expressions.database import ROW, ExpressionError, ExpressionTimeout, UnknownName
from draftline.pipelines.steps.expressions.rewriting import break_ties, has_ordered_subquery, without_nan
from draftline.pipelines.steps.expressions.syntax import Node, column_path, transform, walk

ROWS_FOR_EACH_TIME_LIMIT = 1000


def rewritten(tree: Node, functions: Functions) -> Node:
    """A checked expression as it will run."""
    tree = transform(transform(tree, partial(with_calls, functions)), without_nan)
    break_ties(tree)
    return tree


class Query:
    """Reads only the columns that its expressions mention, so that no other column can break or slow it."""

    def __init__(self, schema: pa.Schema, functions: Functions) -> None:
        self._given, self._functions = schema, functions
        self._labels: list[str] = []
        self._calls_python = False
        self.columns: dict[str, set[str] | None] = {}
        """The columns that it reads. For a struct of which it names only some fields, those; otherwise None."""
        self._one_group_at_a_time = False

    def include(self, tree: Node, label: str, hidden: Sequence[str] = ()) -> None:
        """Takes note of what an expression reads. `hidden` are the columns that earlier expressions have replaced."""
        nodes = list(walk(tree))
        paths = [path for node in nodes if (path := column_path(node)) and path[0] not in hidden]
        paths += [
            [name.lower() for name in node["qualified_name"]["path"][:-1]] for node in nodes if node.get("schema")
        ]
        keys = {node["literal"]["text"].lower() for node in nodes if "text" in node.get("literal", ())}  # input['a']
        arrow_types.check_unambiguous(list(self._given), keys.union(*paths))
        for field in self._given:
            for path in [path for path in paths if path[:1] == [field.name.lower()]]:
                fields = self.columns.setdefault(field.name, set())
                by_field = fields is not None and pa.types.is_struct(field.type) and len(path) > 1
                self.columns[field.name] = {*(fields or ()), path[1]} if by_field else None
        self._labels += [] if label in self._labels else [label]
        self._calls_python |= has_calls(tree)
        self._one_group_at_a_time |= has_ordered_subquery(tree)

    def read(self, table: pa.Table) -> pa.Table:
        """What DuckDB is given of a table."""
        columns = {name: arrow_types.readable(table[name], fields) for name, fields in self.columns.items()}
        return pa.table(columns | {ROW: np.arange(len(table))})

    def batches(self, groups: Sequence[np.ndarray]) -> list[Sequence[np.ndarray]]:
        """The groups of rows that one run may take together."""
        size = 1 if self._one_group_at_a_time else max(len(groups), 1)
        return [groups[start : start + size] for start in range(0, len(groups), size)]

    def schema_of(self, sql: str, empty: pa.Table) -> pa.Schema:
        """Checks `sql` against a table with no rows, and gives the types in which its results are stored."""
        if self._calls_python:
            database.register_calls()
        try:
            sql_types = database.result_types(sql, empty)
        except UnknownName as error:
            names = ", ".join(self._functions.names)
            raise RefusedError(f"{error} The Python functions are {names}; add your own with --functions") from None
        found = self._run(f"FROM ({sql}) LIMIT 0", empty, Calls(self._functions)).schema
        return pa.schema(
            (field.name, arrow_types.plain_type(field.type, kind)) for field, kind in zip(found, sql_types, strict=True)
        )

    def run(self, sql: str, table: pa.Table, schema: pa.Schema, calls: Calls) -> pa.Table:
        """Runs `sql` on what `read` gave. Raises `ExpressionError` if it fails on any row."""
        result = self._run(sql, table, calls)
        try:
            columns = [
                arrow_types.plain(column, field.type) for column, field in zip(result.columns, schema, strict=True)
            ]
        except pa.ArrowException as error:  # an integer of more than 64 bits
            raise ExpressionError(first_line(error)) from None
        return pa.Table.from_arrays(columns, schema=schema)

    def _run(self, sql: str, table: pa.Table, calls: Calls) -> pa.Table:
        limit_s = self._functions.timeout_s * max(1, len(table) / ROWS_FOR_EACH_TIME_LIMIT)
        if self._calls_python:
            database.register_calls()
        try:
            return database.query(sql, table, limit_s, calls if self._calls_python else None)
        except TimeoutError:
            raise ExpressionTimeout(
                f"{', '.join(self._labels)}: the SQL did not finish within its time limit of {limit_s:g} s; "
                "give it less to do, as with left(content, 2000), or raise functions.timeout_s"
            ) from None
