"""Raw settings, from a YAML file and from `--set`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from draftline.configs.decoding import DecodingConfig
from draftline.errors import RefusedError


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        values = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise RefusedError(f"cannot read the settings file {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise RefusedError(f"{path} is not valid YAML{where}: {getattr(error, 'problem', 'unreadable')}") from None
    if not isinstance(values, dict | None):
        raise RefusedError(f"{path} must hold sections such as `model:` and `input:`")
    return values or {}


def apply_assignments(values: dict[str, Any], assignments: Iterable[str]) -> None:
    """Apply `--set` arguments, each a dotted key and a YAML value, to raw settings."""
    for assignment in assignments:
        dotted, equals, text = assignment.partition("=")
        if not equals or not dotted:
            raise RefusedError(f"--set takes KEY=VALUE, such as decoding.n=4, not {assignment!r}")
        try:
            value = yaml.safe_load(text)
        except yaml.YAMLError:
            raise RefusedError(f"the value of --set {dotted} is not valid YAML; put it in quotes") from None
        if value is None and text.lstrip().startswith("#"):  # `###` is a stop string here, not a comment
            value = text
        assign(values, dotted.strip(), value)


def assign(values: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, key = dotted.split(".")
    section = values
    for parent in parents:
        if not isinstance(section.get(parent), dict):
            section[parent] = {"name": section[parent]} if parent == "model" and section.get(parent) else {}
        section = section[parent]
    if parents == ["decoding"]:  # the flag wins over the file under either spelling
        key = DecodingConfig.aliases.get(key, key)
        for alias in (alias for alias, name in DecodingConfig.aliases.items() if name == key):
            section.pop(alias, None)
    section[key] = value
