"""Reads an expression into DuckDB's own syntax tree, and writes a changed tree back as SQL."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import duckdb

from draftline.console import first_line
from draftline.errors import RefusedError
from draftline.pipelines.steps.expressions.database import connect

Node = dict[str, Any]
"""A node of the tree that `json_serialize_sql` gives. One that is an expression has a `class`."""


def parse(text: str) -> Node:
    """Raises `RefusedError` unless `text` is exactly one expression."""
    tree = json.loads(_serialized(text))
    if tree["error"]:
        raise RefusedError(f"it is not an SQL expression ({first_line(tree['error_message'])})")
    select, bare = (each["statements"][0]["node"] for each in (tree, json.loads(_serialized("1"))))
    clauses = {key for key, value in select.items() if value != bare.get(key) and not key.startswith("query_location")}
    if len(tree["statements"]) > 1 or clauses - {"select_list"} or len(select["select_list"]) != 1:
        raise RefusedError("give one SQL expression, such as length(content) > 20, and not a query or a list")
    return select["select_list"][0]


def to_sql(node: Node) -> str:
    tree = json.loads(_serialized("1"))
    tree["statements"][0]["node"]["select_list"] = [node | {"alias": ""}]
    return _scalar("json_deserialize_sql", json.dumps(tree)).removeprefix("SELECT ")


def build(template: str, *values: Node) -> Node:
    """The tree of `template`, with `values` in place of $1, $2 and so on."""

    def fill(node: Node) -> Node:
        return values[int(node["identifier"]) - 1] | {"alias": ""} if node["class"] == "PARAMETER" else node

    return transform(parse(template), fill)


def transform(tree: Any, change: Callable[[Node], Node]) -> Any:
    """A copy of the tree in which `change` has replaced each expression, the innermost first."""
    if isinstance(tree, list):
        return [transform(value, change) for value in tree]
    if not isinstance(tree, dict):
        return tree
    node = {key: transform(value, change) for key, value in tree.items()}
    return change(node) | {"alias": node["alias"]} if "class" in node else node


def walk(tree: Any, subqueries: bool = True) -> Iterator[Node]:
    """Every node, the outermost first."""
    if isinstance(tree, dict):
        yield tree
        tree = [value for key, value in tree.items() if subqueries or key != "subquery"]
    if isinstance(tree, list):
        for value in tree:
            yield from walk(value, subqueries)


def function_name(node: Node) -> str:
    """In lower case, or empty if the node calls no function."""
    return str(node["function_name"]).lower() if node.get("class") in ("FUNCTION", "WINDOW") else ""


def column_path(node: Node) -> list[str]:
    """The parts of a reference such as `input.answer`, in lower case, or empty if the node is not one."""
    return [name.lower() for name in node["column_names"]] if node.get("class") == "COLUMN_REF" else []


def counts_rows(window: Node) -> bool:
    """Whether a window's frame begins or ends at some number of rows, and not at a value of its order."""
    return any(window[bound].endswith("_ROWS") for bound in ("start", "end"))


def quoted(name: str, quote: str = '"') -> str:
    """As an identifier, or with `quote="'"` as a string."""
    return quote + name.replace(quote, quote * 2) + quote


def conditions(text: str) -> list[str]:
    """The terms that a condition joins with AND at its top level, as the user wrote them but without comments."""
    text = _without_comments(text)
    if text.startswith("(") and text.endswith(")") and _is_expression(text[1:-1]):
        return conditions(text[1:-1])
    if parse(text)["type"] != "CONJUNCTION_AND":
        return [text]
    # An AND inside brackets, CASE or BETWEEN does not end a term, and what comes before it does not parse.
    terms, term = [], ""
    for token, kind in _tokens(text):
        if kind == duckdb.token_type.keyword and token.strip().upper() == "AND" and _is_expression(term):
            terms.append(term)
            term = ""
        else:
            term += token
    return [each for piece in [*terms, term] for each in conditions(piece)] if terms else [text]


def _tokens(text: str) -> list[tuple[str, Any]]:
    """Each token with the spaces that follow it, and its kind."""
    encoded = text.encode()  # DuckDB's offsets count bytes
    found = duckdb.tokenize(text)
    ends = [start for start, _ in found[1:]] + [len(encoded)]
    return [(encoded[start:end].decode(), kind) for (start, kind), end in zip(found, ends, strict=False)]


def _without_comments(text: str) -> str:
    kept = ""
    for token, kind in _tokens(text):
        kept = kept.rstrip() + " " if kind == duckdb.token_type.comment else kept + token
    return kept.strip().removesuffix(";")


def _is_expression(text: str) -> bool:
    try:
        parse(text)
    except RefusedError:
        return False
    return True


@lru_cache(maxsize=1024)
def _serialized(text: str) -> str:
    return _scalar("json_serialize_sql", f"SELECT {text}")


def _scalar(function: str, argument: str) -> str:
    with connect() as connection:
        return str(connection.execute(f"SELECT {function}(?)", [argument]).fetchall()[0][0])
