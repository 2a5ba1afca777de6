"""The `draftline` command. Each command imports what it needs, so that `--help` stays quick."""

import json
import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from draftline import __version__
from draftline.console import say, show
from draftline.errors import DraftlineError, RefusedError

if TYPE_CHECKING:
    from draftline.configs import JobConfig

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Config = Annotated[Path | None, typer.Argument(metavar="[CONFIG]", help="A YAML settings file.", show_default=False)]
Model = Annotated[str | None, typer.Option(metavar="M", help="A hub id or a checkpoint folder.")]
Output = Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's output folder, local or s3://.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A dotted key and a YAML value, such as decoding.n=4."),
]


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    MESSAGES = "messages"
    PREFERENCE = "preference"
    OPENAI_BATCH = "openai-batch"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"draftline {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Generate datasets with language models: every row accounted for, every row reproducible."""


@app.command()
def run(
    config: Config = None,
    model: Model = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--input", metavar="PATH", help="A file, folder, glob or s3:// URL. Repeatable.")
    ] = None,
    output: Annotated[str | None, typer.Option(metavar="DIR", help="The output folder, local or s3://.")] = None,
    assignments: Assignments = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Run only the first N input rows.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan and the first prompts. Loads no weights, writes nothing.")
    ] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Also redo the error rows.")] = False,
    reuse: Annotated[
        str | None, typer.Option(metavar="OLD", help="Copy from this output folder each candidate that is unchanged.")
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every finished part whole, and write the damaged ones again.")
    ] = False,
) -> None:
    """Run a job, or every step of a recipe. The same command again resumes it."""
    settings = _settings(config, assignments, {"model.name": model, "input.paths": inputs, "output.path": output})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a spot machine's notice ends the job like Ctrl-C
    if dry_run:
        from draftline.pipelines.preview import preview_job
        from draftline.pipelines.recipe.preview import preview_recipe

        (preview_recipe if settings.steps else preview_job)(settings, limit=limit)
        return
    from draftline.pipelines.job import run_job

    run_job(settings, limit=limit, retry_failed=retry_failed, reuse=reuse, verify=verify)


@app.command()
def status(
    output: Output,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read every part whole, and report damaged ones.")] = False,
) -> None:
    """Report on a job, and check its parts against the plan."""
    from draftline.pipelines.output.report import read_report

    found = read_report(output, verify=verify)
    show(json.dumps(found.as_dict(), indent=2) if as_json else found.describe())


@app.command()
def export(
    output: Output,
    to: Annotated[
        str, typer.Option(metavar="FILE", help="A .jsonl or .parquet file, local or s3://, or - for standard output.")
    ],
    file_format: Annotated[ExportFormat, typer.Option("--format", help="What a line holds.")] = ExportFormat.JSONL,
    step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Export this step's kept rows, not the last step's.")
    ] = None,
    reply: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take the conversation from this earlier step.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="SQL", help="What ranks a prompt's replies for preference pairs [score].")
    ] = None,
    unique: Annotated[bool, typer.Option("--unique", help="Drop repeated conversations.")] = False,
) -> None:
    """Write a job's results as one file, in input order."""
    from draftline.pipelines.output.export import export_results

    export_results(output, to, file_format.value, step=step, reply=reply, by=by, unique=unique)


@app.command()
def report(
    output: Output,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="The page to write [OUTPUT/_report.html].")] = None,
) -> None:
    """Describe a job's results on one self-contained HTML page."""
    from draftline.pipelines.output.page import write_page

    write_page(output, to)


@app.command()
def serve(
    config: Config = None,
    model: Model = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    assignments: Assignments = None,
) -> None:
    """Start an OpenAI-compatible endpoint on Ray Serve."""
    settings = _settings(config, assignments, {"model.name": model})
    from draftline.actors.serve.launch import run_server

    run_server(settings, host=host, port=port)


@app.command()
def submit(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML settings file.")],
    address: Annotated[str, typer.Option(metavar="URL", help="Ray's Jobs API, such as http://127.0.0.1:8265.")],
    assignments: Assignments = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once the cluster has the job.")] = False,
) -> None:
    """Run a job on a cluster, through Ray's Jobs API."""
    settings = _settings(config, assignments, {})
    from draftline.pipelines.submit import submit_job

    raise typer.Exit(submit_job(settings, address=address, wait=not no_wait))


@app.command("train-head")
def train_head(
    output: Output,
    to: Annotated[str, typer.Option(metavar="DIR", help="The folder to write the head to.")],
    epochs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Passes over the results.")] = None,
    max_minutes: Annotated[float | None, typer.Option(min=0, metavar="M", help="Stop after M minutes.")] = None,
    max_rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="Use at most N results.")] = None,
) -> None:
    """Train an MTP head for a job's model on that job's results."""
    from draftline.pipelines.train_head import train_head_from_output

    train_head_from_output(output, to, epochs=epochs, max_minutes=max_minutes, max_rows=max_rows)


def _settings(config: Path | None, assignments: list[str] | None, flags: dict[str, Any]) -> "JobConfig":
    """The file, then the flags, then `--set`."""
    from draftline.configs import JobConfig
    from draftline.configs.settings_file import apply_assignments, assign, read_yaml

    values = read_yaml(config) if config else {}
    for dotted, value in flags.items():
        if value:
            assign(values, dotted, value)
    apply_assignments(values, assignments or [])
    if not (values.get("model") or values.get("steps")):
        raise RefusedError("no model is named; give --model, or model.name in a settings file")
    return JobConfig.parse(values)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app()  # exits with 130 on Ctrl-C
    except DraftlineError as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, RefusedError) else 1)


if __name__ == "__main__":
    main()
