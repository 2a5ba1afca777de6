"""Raw settings, from a YAML 1.2 file and from `--set`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from draftline.configs.decoding import DecodingConfig
from draftline.errors import RefusedError, shortened

MAX_DEPTH = 128
MAX_SIZE = 16 * 2**20
"""Characters, with every alias written out."""
_SIZE_OF_A_VALUE = 16
_TAG = "tag:yaml.org,2002:"
_READ_AS_TEXT = (f"{_TAG}timestamp", f"{_TAG}value")  # ruamel.yaml keeps these from YAML 1.1
# No model validates what is below these keys, and there the text "no" would be taken for true.
_PASSED_ON = ("vllm_args", "config_overrides", "image_options", "chat_template_kwargs")
_SCHEMA_SWITCHES = ("additionalProperties", "uniqueItems")
_SWITCH_WORDS = ("yes", "no", "on", "off")
# YAML takes a no-break space for a letter, so one in an indent, or after a key or a dash, would join the text.
_FALSE_SPACE = re.compile(r"(\w+:|-)?\xa0")


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            values = _load(file.read(MAX_SIZE + 1), [])
    except OSError as error:
        raise RefusedError(f"cannot read the settings file {path}: {error.strerror}") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "it is not plain UTF-8 or UTF-16 text"
        raise RefusedError(f"{path} is not valid YAML{where}: {shortened(problem, 200)}") from None
    if values is None:
        raise RefusedError(
            f"the settings file {path} is empty, or has only comments; write `model:` and `input:` in it"
        )
    if not isinstance(values, dict):
        raise RefusedError(f"{path} must hold sections such as `model:` and `input:`")
    return values


def apply_assignments(values: dict[str, Any], assignments: Iterable[str]) -> None:
    """Apply `--set` arguments, each a dotted key and a YAML value, to raw settings."""
    for assignment in assignments:
        dotted, equals, text = assignment.partition("=")
        if not equals or not dotted:
            raise RefusedError(f"--set takes KEY=VALUE, such as decoding.n=4, not {shortened(assignment, 100)!r}")
        dotted = dotted.strip()
        try:
            value = text if text in (",", "|", ":", "\t") else _load(text, dotted.split("."))  # delimiters
        except YAMLError as error:
            problem = shortened(getattr(error, "problem", None) or "unreadable", 200)
            raise RefusedError(f"the value of --set {dotted} is not valid YAML ({problem}); put it in quotes") from None
        # On a command line `#` opens no comment: `###` is a stop string, and `Rule #1` is whole.
        if isinstance(value, str | None) and text.lstrip().removeprefix(value or "").lstrip().startswith("#"):
            value = text
        assign(values, dotted, value)


def assign(values: dict[str, Any], dotted: str, value: Any) -> None:
    """Sets a dotted key in raw settings.

    In a list of sections, such as `steps`, a key is an item's name or its position.
    """
    *parents, key = dotted.split(".")
    section: Any = values
    for parent in parents:
        place: Any = _position(section, parent, dotted) if isinstance(section, list) else parent
        inner = section[place] if isinstance(section, list) else section.get(place)
        if not isinstance(inner, dict | list):
            inner = {"name": inner} if parent == "model" and inner else {}
        section[place] = section = inner.copy()  # an alias may share it with another section
    if isinstance(section, list):
        section[_position(section, key, dotted)] = value
        return
    if parents[-1:] == ["decoding"]:  # the flag wins over the file under either spelling
        key = DecodingConfig.aliases.get(key, key)
        for alias in (alias for alias, name in DecodingConfig.aliases.items() if name == key):
            section.pop(alias, None)
    section[key] = value


def _position(items: list[Any], key: str, dotted: str) -> int:
    names = [item.get("name") if isinstance(item, dict) else None for item in items]
    for known in (names, [str(position) for position in range(len(items))]):
        if key in known:
            return known.index(key)
    choices = ", ".join(str(name or position) for position, name in enumerate(names[:20]))
    raise RefusedError(f"--set {dotted}: the list has no item {key!r} (it has {choices or 'none'})")


def _load(source: str | bytes, keys: list[str]) -> Any:
    """Parses YAML. `keys` lead to the place that the value will have in the settings."""
    yaml = YAML(typ="safe", pure=True)
    if len(source) > MAX_SIZE:
        raise MarkedYAMLError(problem=f"it is over the limit of {MAX_SIZE:,} characters")
    try:
        root = yaml.compose(source)
        if root is None:
            return None
        _prepare(root, keys, {})
        return yaml.constructor.construct_document(root)
    except RecursionError:
        raise MarkedYAMLError(problem=f"it is nested more than {MAX_DEPTH} levels deep, or holds itself") from None
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError):  # from a tag, as in `!!int x`
        raise MarkedYAMLError(problem="a value does not fit its type") from None


def _prepare(node: Node, keys: list[str], seen: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Check a node before anything is built from it. Returns its size and its depth, with aliases written out."""
    if isinstance(node, ScalarNode):
        if node.style is None and _FALSE_SPACE.match(node.value):
            raise _problem(node, "it has a no-break space, as text copied from a web page may; type a plain space")
        is_switch = any(key in _PASSED_ON for key in keys) or any(key in _SCHEMA_SWITCHES for key in keys[-1:])
        if is_switch and node.style is None and node.value.lower() in _SWITCH_WORDS:
            node.tag = f"{_TAG}bool"
        elif node.tag in _READ_AS_TEXT:
            node.tag = f"{_TAG}str"
        return _SIZE_OF_A_VALUE + len(node.value), 0
    if id(node) not in seen:
        if isinstance(node, MappingNode):
            _check_keys(node)
            inner = [_prepare(key, [], seen) for key, _ in node.value]
            inner += [_prepare(item, [*keys, key.value], seen) for key, item in node.value]
        else:
            inner = [_prepare(item, keys, seen) for item in node.value]
        size, depth = _SIZE_OF_A_VALUE + sum(size for size, _ in inner), 1 + max((d for _, d in inner), default=0)
        if depth > MAX_DEPTH:
            raise RecursionError
        if size > MAX_SIZE:
            raise _problem(node, f"with its aliases written out, it is over the limit of {MAX_SIZE:,} characters")
        seen[id(node)] = size, depth
    return seen[id(node)]


def _check_keys(node: MappingNode) -> None:
    lines: dict[tuple[str | None, str], int] = {}
    for key, _ in node.value:
        if not isinstance(key, ScalarNode):
            raise _problem(key, "text that starts with a brace needs quotes around it")
        if (key.tag, key.value) in lines:
            raise _problem(key, f"{key.value!r} is given twice, first at line {lines[key.tag, key.value]}; keep one")
        lines[key.tag, key.value] = key.start_mark.line + 1


def _problem(node: Node, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
