"""Rewrites what llguidance refuses in everyday JSON schemas. Whatever fits the result fits the original."""

import json
from collections.abc import Iterator
from typing import Any

from draftline.configs.limits import check_limit
from draftline.errors import RefusedError

_DATA_KEYWORDS = {"const", "enum", "default", "examples"}
_NAME_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
# llguidance holds a bound as a double, and then as an int64 that it must be able to negate.
_LARGEST_BOUND = 2**63 - 1024
_MAX_TAGS = 64  # of one branch; it bounds the work


def make_enforceable(root: dict[str, Any]) -> None:
    """Rewrites `root` in place. Raises `RefusedError`."""
    for node in list(_subschemas(root)):
        _narrow_bounds(node)
        _untag_union(node, root)
        for pattern in (node.get("pattern"), *_mapping(node.get("patternProperties"))):
            check_limit("regex", pattern)


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            if keyword not in _DATA_KEYWORDS:
                yield from _subschemas(list(_mapping(value).values()) if keyword in _NAME_MAPS else value)


def _narrow_bounds(node: dict[str, Any]) -> None:
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        bound = node.get(keyword)
        if not isinstance(bound, int | float):
            continue
        if sign * bound < -_LARGEST_BOUND:  # llguidance would saturate it, and allow numbers outside it
            raise RefusedError(f"its {keyword} leaves only numbers beyond 64 bits")
        saturates = sign > 0 and node.get("type") == "integer"
        if sign * bound > _LARGEST_BOUND and not saturates:
            node[keyword] = sign * _LARGEST_BOUND


def _untag_union(node: dict[str, Any], root: dict[str, Any]) -> None:
    """Rewrites a `oneOf` that has a discriminator as an `anyOf`, which llguidance can enforce.

    Once each branch must state its own tag, at most one can match, so the two are equal. pydantic leaves a tag with a
    default out of `required`, yet cannot read an object that lacks it.
    """
    tag = _mapping(node.get("discriminator")).get("propertyName")
    if not isinstance(tag, str) or not isinstance(node.get("oneOf"), list) or "anyOf" in node:
        return
    branches = [_variants(branch, root) for branch in node["oneOf"]]
    taken: set[str] = set()
    for variants in branches:
        tags = [_tags(variant, tag, root) for variant in variants]
        if not (tags and all(tags)) or not taken.isdisjoint(set().union(*tags)):
            return
        taken.update(*tags)
    for variant in (variant for variants in branches for variant in variants):
        required = variant.setdefault("required", [])
        if isinstance(required, list) and tag not in required:
            required.append(tag)
    node["anyOf"] = node.pop("oneOf")
    del node["discriminator"]  # llguidance refuses any sibling of a recursive union


def _variants(branch: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The object schemas of a branch, which may be a union itself."""
    inner = _mapping(branch).get("oneOf") or _mapping(branch).get("anyOf")
    if not isinstance(inner, list):
        return [_resolved(branch, root)]
    return [variant for item in inner for variant in _variants(item, root)]


def _tags(variant: dict[str, Any], tag: str, root: dict[str, Any]) -> set[str]:
    schema = _resolved(_mapping(variant.get("properties")).get(tag), root)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return {json.dumps(value) for value in values} if isinstance(values, list) and len(values) <= _MAX_TAGS else set()


def _resolved(node: Any, root: dict[str, Any]) -> dict[str, Any]:
    """What a local `$ref` points to, or else `node` itself."""
    reference = _mapping(node).get("$ref")
    if isinstance(reference, str) and reference.startswith("#/"):
        node = root
        for key in reference.split("/")[1:]:
            node = _mapping(node).get(key)
    return _mapping(node)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
