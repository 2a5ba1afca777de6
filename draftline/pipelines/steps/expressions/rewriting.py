"""Changes to an expression that make its value the same in any part, and keep NaN from counting as a number."""

from draftline.pipelines.steps.expressions import catalog
from draftline.pipelines.steps.expressions.database import NOT_NAN, ROW
from draftline.pipelines.steps.expressions.syntax import Node, build, counts_rows, function_name, walk

_NUMBERING = ("WINDOW_ROW_NUMBER", "WINDOW_NTILE", "WINDOW_LEAD", "WINDOW_LAG")
_OVER_A_FRAME = ("WINDOW_AGGREGATE", "WINDOW_FIRST_VALUE", "WINDOW_LAST_VALUE", "WINDOW_NTH_VALUE")
_DEFAULT_FRAME = ("UNBOUNDED_PRECEDING", "CURRENT_ROW_RANGE")
_WHOLE_PARTITION = ("UNBOUNDED_PRECEDING", "UNBOUNDED_FOLLOWING")
_ORDER_FREE = ("count", "count_star", "count_if", "countif", "bool_and", "bool_or", "min", "max")
_FLOAT_TYPES = ("double", "float", "real", "float4", "float8")
_MAY_GIVE_NAN = ("/", "%", "//", "**", "^", "pow", "power", "fdiv", "fmod", "corr", "regr_slope", "regr_intercept")


def without_nan(node: Node) -> Node:
    """Makes NaN null where it arises, as in 0/0 or a cast of the text 'NaN', and wherever a result is compared."""
    to_float = node["class"] == "CAST" and node.get("type_expr", {}).get("type_name", "").lower() in _FLOAT_TYPES
    if to_float or function_name(node) in _MAY_GIVE_NAN:
        return _not_nan(node)
    if node["type"].startswith(("COMPARE_LESS", "COMPARE_GREATER", "COMPARE_BETWEEN")):
        operands = [key for key in ("left", "right", "input", "lower", "upper") if key in node]
        return node | {key: _not_nan(node[key]) for key in operands if function_name(node[key]) not in ("", NOT_NAN)}
    return node


def break_ties(tree: Node) -> None:
    """Makes every window read the rows that tie in the part's order, in place.

    DuckDB would order them by how their neighbours fell in its sort.
    """
    for window in [node for node in walk(tree, subqueries=False) if node.get("class") == "WINDOW"]:
        if window["type"] in _NUMBERING:
            window["arg_orders"] = window["arg_orders"] and [*window["arg_orders"], _ascending(build(ROW))]
            window["orders"] = [*window["orders"], _ascending(build(ROW))]
        elif window["type"] in _OVER_A_FRAME:
            _order_frame(window)


def feed_in_order(aggregate: Node) -> Node:
    """An aggregate that reads its rows in the table's order, after any order of its own."""
    if function_name(aggregate) in _ORDER_FREE or not catalog.is_aggregate_function(function_name(aggregate)):
        return aggregate
    orders = [*aggregate["order_bys"]["orders"], *_last_keys(aggregate)]
    return aggregate | {"order_bys": aggregate["order_bys"] | {"orders": orders}}


def has_ordered_subquery(tree: Node) -> bool:
    """Whether a subquery's value may depend on the order in which it reads.

    DuckDB runs a subquery for all the rows at once, as a join, whose order no change to the expression can fix.
    """
    inner = [each for node in walk(tree) if node.get("class") == "SUBQUERY" for each in walk(node["subquery"])]
    return any(
        node.get("class") == "WINDOW"
        or node.get("modifiers")  # such as LIMIT
        or (catalog.is_aggregate(node) and function_name(node) not in _ORDER_FREE)
        for node in inner
    )


def _order_frame(window: Node) -> None:
    """Orders the window itself where that leaves its frame as it is. Otherwise it orders the rows of each frame."""
    bounds = window["start"], window["end"]
    whole = bounds == _WHOLE_PARTITION or (bounds == _DEFAULT_FRAME and not window["orders"])
    by_window = (whole or counts_rows(window)) and window["exclude_clause"] not in ("GROUP", "TIES")
    if function_name(window) not in _ORDER_FREE and (window["arg_orders"] or window["distinct"] or not by_window):
        own = window["arg_orders"] + ([] if window["distinct"] else window["orders"])
        window["arg_orders"] = [*own, *_last_keys(window)]
    if by_window:
        window["orders"] = [*window["orders"], _ascending(build(ROW))]
        window["start"], window["end"] = _WHOLE_PARTITION if whole else bounds


def _last_keys(aggregate: Node) -> list[Node]:
    """What settles the order of an aggregate's rows. With DISTINCT, only its own arguments may."""
    if not aggregate["distinct"]:
        return [_ascending(build(ROW))]
    arguments = [argument["expression"] for argument in aggregate["arguments"]]
    return [_ascending(argument) for argument in arguments if argument["class"] != "CONSTANT"]


def _ascending(key: Node) -> Node:
    return build("row_number() OVER (ORDER BY $1)", key)["orders"][0]


def _not_nan(node: Node) -> Node:
    return build(f"{NOT_NAN}($1)", node)
