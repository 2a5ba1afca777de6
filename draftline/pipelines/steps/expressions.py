"""Users' SQL expressions, run by DuckDB on one part at a time with no access to files or the network."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from draftline.console import first_line
from draftline.errors import RefusedError, shortened

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,  # or a table's name could find a Python variable
    "threads": 1,  # the engine has the cores
    "memory_limit": "2GB",
    "temp_directory": "",
    "lock_configuration": True,
}
_TABLE, _ROW = "_part", "_row"
_PARTITIONS = ("id", "root_id")
_LIST_FUNCTIONS = ("unnest", "range", "generate_series", "json_each", "json_tree")
_UNREPEATABLE = re.compile(
    r"random|setseed|(gen_random_)?uuid(v\d)?|now|today|(get_)?current_(date|time\w*|local\w+)|transaction_timestamp"
)
_NUMBERING = ("WINDOW_ROW_NUMBER", "WINDOW_NTILE", "WINDOW_LEAD", "WINDOW_LAG")
_OVER_A_FRAME = ("WINDOW_AGGREGATE", "WINDOW_FIRST_VALUE", "WINDOW_LAST_VALUE", "WINDOW_NTH_VALUE")


class ExpressionError(Exception):
    """An expression failed on the values of some row, as a cast may."""


class Expressions:
    """Named expressions, each of which sees a table's columns and the expressions before it.

    A value depends only on the rows of one `id` or `root_id`, so it is the same however the job was cut into parts.
    """

    def __init__(self, expressions: Mapping[str, str], schema: pa.Schema, labels: Mapping[str, str]) -> None:
        """`labels` names each expression as the user wrote it. Raises `RefusedError`."""
        self._columns: list[str] = []
        source = _TABLE
        for count, (name, text) in enumerate(expressions.items(), 1):
            try:
                sql, mentioned = _checked(text)
                self._columns += [
                    column for column in schema.names if column.lower() in mentioned and column not in self._columns
                ]
                source = f'(SELECT *, (\n{sql}\n) AS "{name}" FROM {source})'
                wanted = ", ".join(f'"{each}"' for each in list(expressions)[:count])
                self._sql = f"SELECT {wanted} FROM {source} ORDER BY {_ROW}"
                self.schema = self.run(schema.empty_table()).schema
            except (RefusedError, ExpressionError, RecursionError) as error:
                known = [*schema.names, *list(expressions)[: count - 1]]
                hint = f"; the columns are {', '.join(known)}" if str(error).startswith("Binder") else ""
                raise RefusedError(f"{labels[name]}: {shortened(error)}{hint}", labels[name]) from None

    def run(self, table: pa.Table) -> pa.Table:
        """One row for each of `table`'s, in its order."""
        columns = {name: table[name] for name in self._columns} | {_ROW: np.arange(len(table))}
        try:
            with _database().cursor() as cursor:
                cursor.register(_TABLE, pa.table(columns))
                values = cursor.sql(self._sql).to_arrow_table()
            return pa.table([_plain_numbers(column) for column in values], values.column_names)
        except (duckdb.Error, pa.ArrowException) as error:
            raise ExpressionError(first_line(error)) from None


def check_syntax(text: str, label: str) -> None:
    """What can be refused before the columns are known."""
    try:
        _checked(text)
    except (RefusedError, RecursionError) as error:
        raise RefusedError(f"{label}: {shortened(error)}", label) from None


@cache
def _database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config=_SETTINGS)


def _plain_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """DuckDB gives decimals for a sum of integers and for `0.5 * n`, and JSON would hold those as text."""
    if not pa.types.is_decimal(column.type):
        return column
    return column.cast(pa.string()).cast(pa.float64() if column.type.scale else pa.int64())


def _checked(text: str) -> tuple[str, set[str]]:
    """The expression as it will run, and every name that it mentions, in lower case."""
    tree = _parse(f"SELECT {text}")
    select, bare = (each["statements"][0]["node"] for each in (tree, _parse("SELECT 1")))
    clauses = [key for key, value in select.items() if value != bare.get(key) and not key.startswith("query_location")]
    if len(tree["statements"]) > 1 or set(clauses) - {"select_list"} or len(select["select_list"]) > 1:
        raise RefusedError("give one SQL expression, such as length(content) > 20, and not a query or a list")
    mentioned, reordered = set(), False
    for node, in_subquery in _nodes(select["select_list"], False):
        names = [name.lower() for name in node.get("column_names", [])]
        mentioned.update(names)
        _check_node(node, names[0] if len(names) == 1 else node.get("function_name", ""), in_subquery)
        if node.get("class") == "WINDOW" and not in_subquery:
            reordered |= _break_ties(node)
    if reordered:
        text = _call("json_deserialize_sql", json.dumps(tree)).removeprefix("SELECT ")
    return text, mentioned


def _check_node(node: dict[str, Any], name: str, in_subquery: bool) -> None:
    if _UNREPEATABLE.fullmatch(name) and (node.get("class") == "FUNCTION" or name.startswith("current_")):
        raise RefusedError(f"{name} differs from run to run; for a random choice, use hash(id, index)")
    reads = node["function"].get("function_name") if node.get("type") == "TABLE_FUNCTION" else None
    if node.get("type") == "BASE_TABLE" or reads not in (None, *_LIST_FUNCTIONS):
        raise RefusedError("an expression sees only its own rows, and cannot read a table, a file or a URL")
    if in_subquery:
        return
    if node.get("class") == "STAR" or (node.get("class") == "FUNCTION" and name in ("unnest", "unlist")):
        raise RefusedError("an expression must give one value for each row")
    if node.get("class") == "WINDOW":
        keys = [key["column_names"] for key in node["partitions"] if "column_names" in key]
        if not any(len(key) == 1 and key[0].lower() in _PARTITIONS for key in keys):
            raise RefusedError("a window needs PARTITION BY id or root_id, since other rows may lie in other parts")


def _break_ties(window: dict[str, Any]) -> bool:
    """Order equal rows as the part does. DuckDB would order them by how their neighbours fell in its sort."""
    whole = not window["orders"] and (window["start"], window["end"]) == ("UNBOUNDED_PRECEDING", "CURRENT_ROW_RANGE")
    if window["type"] in _OVER_A_FRAME and whole:
        window["end"] = "UNBOUNDED_FOLLOWING"  # an order would otherwise end the frame at each row
    elif window["type"] not in _NUMBERING:
        return False
    [example] = _parse(f"SELECT row_number() OVER (ORDER BY {_ROW})")["statements"][0]["node"]["select_list"]
    window["orders"] += example["orders"]
    return True


def _nodes(tree: Any, in_subquery: bool) -> Iterator[tuple[dict[str, Any], bool]]:
    if isinstance(tree, dict):
        yield tree, in_subquery
        for key, value in tree.items():
            yield from _nodes(value, in_subquery or key == "subquery")
    elif isinstance(tree, list):
        for value in tree:
            yield from _nodes(value, in_subquery)


def _parse(sql: str) -> dict[str, Any]:
    tree: dict[str, Any] = json.loads(_call("json_serialize_sql", sql))
    if tree["error"]:
        raise RefusedError(f"it is not an SQL expression ({first_line(tree['error_message'])})")
    return tree


def _call(function: str, argument: str) -> str:
    with _database().cursor() as cursor:
        return str(cursor.execute(f"SELECT {function}(?)", [argument]).fetchall()[0][0])
