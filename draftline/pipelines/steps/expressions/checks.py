"""Refuses an expression whose value could depend on anything but its own rows."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from draftline.errors import RefusedError, shortened
from draftline.pipelines.steps.expressions import catalog
from draftline.pipelines.steps.expressions.database import RESERVED, BindingError, ExpressionError
from draftline.pipelines.steps.expressions.syntax import Node, column_path, counts_rows, function_name, parse, walk

PARTITIONS = ("root_id", "id")
"""The columns whose equal values always lie in one part, the wider first."""

_LIST_FUNCTIONS = ("unnest", "range", "generate_series", "json_each", "json_tree")
# SQL's words for the clock and the session. They parse as columns, and DuckDB makes a function of each when it binds.
_KEYWORDS = (
    *("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"),
    *("current_catalog", "current_schema"),
)
_REPEATABLE = "for a random choice, use hash(id, index), and write a date out"


def check_syntax(text: str, label: str) -> None:
    """Raises `RefusedError` for what can be refused before the columns are known."""
    with refused_as(label):
        checked(text)


def checked(text: str, partitions: Collection[str] = PARTITIONS) -> Node:
    """The tree of an expression. A window must be partitioned by one of `partitions`."""
    tree = parse(text)
    _check_repeatable(tree)
    for node in walk(tree):
        if reserved := {*column_path(node)[:1], function_name(node)}.intersection(RESERVED):
            raise RefusedError(
                f"{reserved.pop()} is internal, and depends on how the job was cut into parts; use index"
            )
        if node.get("class") in ("PARAMETER", "POSITIONAL_REFERENCE"):
            raise RefusedError("name a column or write a value in place of ?, $ or #")
    for node in walk(tree, subqueries=False):
        if node.get("class") == "STAR" or catalog.calls(node, lambda name: name in ("unnest", "unlist")):
            raise RefusedError("an expression must give one value for each row")
        if node.get("class") == "WINDOW":
            _check_window(node, partitions)
    return tree


@contextmanager
def refused_as(label: str, columns: Collection[str] = ()) -> Iterator[None]:
    """Turns a fault in an expression into a refusal that names it as the user wrote it."""
    try:
        yield
    except RecursionError:
        raise RefusedError(f"{label}: it is nested too deeply; split it into several columns", label) from None
    except (RefusedError, ExpressionError) as error:
        hint = f"; the columns are {', '.join(columns)}" if columns and isinstance(error, BindingError) else ""
        raise RefusedError(f"{label}: {shortened(error)}{hint}", label) from None


def _check_window(window: Node, partitions: Collection[str]) -> None:
    if not any(column_path(key) == [name] for key in window["partitions"] for name in partitions):
        raise RefusedError("a window needs PARTITION BY id or root_id, since other rows may lie in other parts")
    if window["exclude_clause"] in ("GROUP", "TIES") and counts_rows(window):
        raise RefusedError("a ROWS frame puts rows that tie in order, so it cannot exclude them; use RANGE or GROUPS")


def _check_repeatable(tree: Node, macros: tuple[str, ...] = ()) -> None:
    """`macros` are those whose bodies led to this tree, the one that the user wrote first."""
    defined = {entry["key"].lower() for node in walk(tree) for entry in node.get("cte_map", {}).get("map", ())}
    for node in walk(tree):
        name, path = function_name(node), column_path(node)
        if (name and not catalog.is_stable(name, _argument_count(node))) or (len(path) == 1 and path[0] in _KEYWORDS):
            raise RefusedError(f"{(*macros, name or path[0])[0]} differs from run to run; {_REPEATABLE}")
        if node.get("sample"):
            raise RefusedError(f"a sample of rows differs from run to run; {_REPEATABLE}")
        if _reads_a_table(node, defined):
            raise RefusedError("an expression sees only its own rows, and cannot read a table, a file or a URL")
        if name and name not in macros:
            for body in catalog.macro_bodies(name):
                _check_repeatable(body, (*macros, name))


def _argument_count(node: Node) -> int:
    return len(node["arguments"]) + bool(node["schema"])  # `x.f()` is `f(x)`


def _reads_a_table(node: Node, defined: set[str]) -> bool:
    """`defined` holds the names that WITH gives to queries."""
    if node.get("type") == "TABLE_FUNCTION":
        return function_name(node["function"]) not in _LIST_FUNCTIONS
    if node.get("type") == "BASE_TABLE":
        name = node["table_name"].lower()
        return bool(node["schema_name"]) or name in RESERVED or name not in defined
    return node.get("type") == "SHOW_REF"
