"""Calls of Python functions from SQL. Arguments and results cross as JSON."""

import hashlib
import json
import math
import threading
from collections import OrderedDict, defaultdict
from typing import Any

from draftline.errors import RefusedError
from draftline.pipelines.functions import FunctionError, Functions, Signature
from draftline.pipelines.steps.expressions import catalog
from draftline.pipelines.steps.expressions.database import CALL, ExpressionError
from draftline.pipelines.steps.expressions.syntax import Node, build, function_name, quoted, walk

_SQL_TYPES = {"boolean": "BOOLEAN", "integer": "BIGINT", "number": "DOUBLE", "string": "VARCHAR"}
_REMEMBERED_CALLS, _REMEMBERED_CHARACTERS = 16_384, 2_048

_remembered: OrderedDict[bytes, str] = OrderedDict()
"""This process's latest short results. `until` evaluates the same candidates again in each round."""
_remembered_lock = threading.Lock()


def with_calls(functions: Functions, node: Node) -> Node:
    """Turns a node that names one of `functions` into SQL that calls it."""
    if node["class"] == "CONJUNCTION" and has_calls(node["children"][1:]):
        return _short_circuit(node)
    written = function_name(node)
    name = next((each for each in functions.names if each.lower() == written), None)
    if name is None:
        return node
    if catalog.is_builtin(written):
        raise RefusedError(f"{name} is both your function and one of DuckDB's; rename yours")
    signature = functions.signature(name)
    if node["class"] == "WINDOW" or node["distinct"] or node["filter"] or node["order_bys"]["orders"]:
        raise RefusedError(f"{name} is not an aggregate; to give it many rows, pass it list(...)")
    if signature.result.get("type") == "null":
        raise RefusedError(f"{name} is annotated as returning None, so it has no value")
    arguments = _by_name(signature, node)
    fields = ", ".join(f"{quoted(key)} := ${number}" for number, key in enumerate(arguments, 1))
    packed = f"to_json(struct_pack({fields}))::VARCHAR" if fields else "'{}'"
    structure = json.dumps(_structure(signature.result, signature.result.get("$defs", {})))
    name_text, structure_text = quoted(name, "'"), quoted(structure, "'")
    sql = f"from_json({CALL}(getvariable('mailbox'), {name_text}, {packed}), {structure_text})"
    return build(sql, *arguments.values())


def has_calls(tree: Any) -> bool:
    return any(function_name(node) == CALL for node in walk(tree))


class Calls:
    """Answers the calls of one evaluation. It makes each distinct call once, however often the rows are evaluated."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._results: dict[bytes, str | FunctionError | None] = {}

    def __call__(self, names: list[str], arguments: list[str]) -> list[str | None]:
        """Raises `ExpressionError` if any of the calls fails."""
        keys = [self._key(name, text) for name, text in zip(names, arguments, strict=True)]
        with _remembered_lock:
            self._results.update({key: _remembered[key] for key in keys if key in _remembered})
        new: dict[str, dict[bytes, str]] = defaultdict(dict)
        for key, name, text in zip(keys, names, arguments, strict=True):
            if key not in self._results:
                new[name][key] = text
        for name, texts in new.items():
            self._make(name, {key: json.loads(text) for key, text in texts.items()})
        results = []
        for key in keys:
            if isinstance(result := self._results[key], FunctionError):
                raise ExpressionError(result.message, result.code)
            results.append(result)
        return results

    def _key(self, name: str, arguments: str) -> bytes:
        return hashlib.sha256(f"{self._functions.digest} {name} {arguments}".encode()).digest()

    def _make(self, name: str, calls: dict[bytes, dict[str, Any]]) -> None:
        nullable = self._functions.signature(name).nullable
        # As in SQL's own functions, a null argument gives null, unless the parameter accepts None.
        wanted = {
            key: arguments
            for key, arguments in calls.items()
            if all(value is not None or parameter in nullable for parameter, value in arguments.items())
        }
        self._results.update(dict.fromkeys(calls))
        for key, result in zip(wanted, self._functions.call(name, list(wanted.values())), strict=True):
            if isinstance(result, FunctionError):
                self._results[key] = result
            elif _overflows(result):
                self._results[key] = FunctionError(f"{name} gave an integer of more than 64 bits; return it as a str")
            else:
                text = self._results[key] = json.dumps(_without_nan(result), ensure_ascii=False)
                _remember(key, text)


def _remember(key: bytes, result: str) -> None:
    if len(result) <= _REMEMBERED_CHARACTERS:
        with _remembered_lock:
            _remembered[key] = result
            if len(_remembered) > _REMEMBERED_CALLS:
                _remembered.popitem(last=False)


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_nan(each) for each in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _overflows(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_overflows, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and not -(2**63) <= value < 2**63


def _short_circuit(conjunction: Node) -> Node:
    """Evaluates the terms of an AND or an OR from left to right, and only until one of them decides it."""
    terms = conjunction["children"]
    decided, joiner = ("false", " AND ") if conjunction["type"] == "CONJUNCTION_AND" else ("true", " OR ")
    places = [f"${number}" for number in range(1, len(terms) + 1)]
    branches = " ".join(f"WHEN {place} IS {decided} THEN {decided}" for place in places[:-1])
    return build(f"CASE {branches} ELSE {joiner.join(places)} END", *terms)


def _by_name(signature: Signature, call: Node) -> dict[str, Node]:
    """Matches a call's arguments to the function's parameters, as Python would."""
    parameters = list(signature.parameters["properties"])
    usage = f"{signature.name} takes ({', '.join(parameters)})"
    given = [(argument["name"], argument["expression"]) for argument in call["arguments"]]
    if receiver := call["qualified_name"]["path"][:-1]:  # `content.f(1)` is `f(content, 1)`
        given.insert(0, ("", build(".".join(map(quoted, receiver)))))
    if len(given) > len(parameters):
        raise RefusedError(f"{usage}, but it is given {len(given)} arguments")
    arguments = {}
    for by_position, (written, value) in zip(parameters, given, strict=False):
        name = next((each for each in parameters if each.lower() == (written or by_position).lower()), None)
        if name is None or name in arguments:
            raise RefusedError(f"{usage}, so {written or by_position} is unknown or given twice")
        arguments[name] = value
    if missing := [name for name in signature.parameters.get("required", ()) if name not in arguments]:
        raise RefusedError(f"{usage}, but {missing[0]} is not given")
    return arguments


def _structure(schema: dict[str, Any], definitions: dict[str, Any]) -> Any:
    """A JSON Schema's type in the form that `from_json` takes. What has no one SQL type stays JSON."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        others = {key: value for key, value in definitions.items() if key != name}  # a class may contain itself
        return _structure(definitions.get(name, {}), others)
    if "anyOf" in schema:
        options = [_structure(option, definitions) for option in schema["anyOf"] if option.get("type") != "null"]
        if all(option == options[0] for option in options):
            return options[0]
        return "DOUBLE" if all(option in ("BIGINT", "DOUBLE") for option in options) else "JSON"
    if schema.get("type") == "array":
        return [_structure(schema.get("items") or {"anyOf": schema.get("prefixItems") or [{}]}, definitions)]
    if schema.get("properties"):
        return {name: _structure(value, definitions) for name, value in schema["properties"].items()}
    return _SQL_TYPES.get(schema.get("type", ""), "JSON")
