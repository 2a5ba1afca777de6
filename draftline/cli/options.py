"""What several commands take, and the settings that they make of it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from draftline.errors import RefusedError

Config = Annotated[Path | None, typer.Argument(metavar="[CONFIG]", help="A YAML settings file.", show_default=False)]
Model = Annotated[str | None, typer.Option(metavar="M", help="A hub id or a checkpoint folder.")]
Output = Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's output folder, local or s3://.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A dotted key and a YAML value, such as decoding.n=4."),
]
FunctionFiles = Annotated[
    list[Path] | None,
    typer.Option("--functions", metavar="FILE", help="A Python file whose functions expressions may call. Repeatable."),
]


def given_settings(config: Path | None, assignments: list[str] | None, flags: dict[str, Any]) -> dict[str, Any]:
    """The file, then the flags, then `--set`."""
    from draftline.configs.settings_file import apply_assignments, assign, read_yaml

    values = read_yaml(config) if config else {}
    for dotted, value in flags.items():
        if value:
            assign(values, dotted, value)
    if flags.get("input.paths"):
        assign(values, "input.seeds", None)
    apply_assignments(values, assignments or [])
    if not (values.get("model") or values.get("steps")):
        raise RefusedError("no model is named; give --model, or model.name in a settings file")
    return values
