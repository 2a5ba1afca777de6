"""What DuckDB says of its own functions: which there are, which aggregate, and which give the same result each time."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from draftline.errors import RefusedError
from draftline.pipelines.steps.expressions.database import connect
from draftline.pipelines.steps.expressions.syntax import Node, function_name, parse, walk

_OVERLOADS = """
SELECT lower(function_name), function_type, coalesce(stability, 'CONSISTENT'),
    coalesce(regexp_matches(parameter_types::VARCHAR, 'TIME|DATE'), false), macro_definition
FROM duckdb_functions() WHERE function_type IN ('scalar', 'aggregate', 'macro', 'window')
"""


@dataclass(frozen=True)
class _Overload:
    kind: str
    stability: str
    takes_a_time: bool
    definition: str | None
    """Of a macro."""


def is_builtin(name: str) -> bool:
    return name in _overloads()


def macro_bodies(name: str) -> list[Node]:
    """The expressions that a macro stands for. Another function has none."""
    return [body for each in _overloads().get(name, ()) if each.definition and (body := _parsed(each.definition))]


def is_aggregate_function(name: str) -> bool:
    return any(each.kind == "aggregate" for each in _overloads().get(name, ()))


def is_aggregate(node: Node) -> bool:
    """Whether the node calls an aggregate function, or a macro that does, such as `geomean`."""
    return calls(node, is_aggregate_function)


def calls(node: Node, wanted: Callable[[str], bool]) -> bool:
    """Whether the node calls a function whose name is wanted, directly or through macros, and not as a window."""
    if node.get("class") != "FUNCTION":
        return False
    name = function_name(node)
    inner = (each for each in walk(macro_bodies(name), subqueries=False) if function_name(each) != name)
    return wanted(name) or any(calls(each, wanted) for each in inner)


def is_stable(name: str, arguments: int) -> bool:
    """Whether a call gives the same result in every run.

    DuckDB calls a function consistent only within a query if it reads the clock or a setting. For those that take a
    time, the setting is the time zone, which is fixed here. Where its labels mislead, the function is named below.
    """
    if name in ("error", "make_timestamptz"):
        return True
    if (name, arguments) == ("age", 1) or name == "reservoir_quantile":  # one counts from today, and one samples
        return False
    return all(
        each.stability == "CONSISTENT" or (each.stability == "CONSISTENT_WITHIN_QUERY" and each.takes_a_time)
        for each in _overloads().get(name, ())
    )


@cache
def _overloads() -> dict[str, list[_Overload]]:
    overloads = defaultdict(list)
    with connect() as connection:
        for name, *fields in connection.execute(_OVERLOADS).fetchall():
            overloads[name].append(_Overload(*fields))
    return dict(overloads)


@cache
def _parsed(definition: str) -> Node | None:
    try:
        return parse(definition)
    except RefusedError:
        return None
