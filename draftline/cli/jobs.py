"""The commands that run a job."""

import json
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from draftline.cli.command import Command
from draftline.cli.options import Assignments, Config, FunctionFiles, Model, Output, given_settings
from draftline.console import show

if TYPE_CHECKING:
    from draftline.pipelines.config import JobConfig


app = typer.Typer()


Inputs = Annotated[
    list[str] | None, typer.Option("--input", metavar="PATH", help="A file, folder, glob or s3:// URL. Repeatable.")
]
Folder = Annotated[str | None, typer.Option(metavar="DIR", help="The output folder, local or s3://.")]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Run only the first N input rows.")]
Reuse = Annotated[
    str | None, typer.Option(metavar="OLD", help="Copy from this output folder each candidate that is unchanged.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the plan and the first prompts. Loads no weights, writes nothing.")
]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Also redo the error rows.")]
Verify = Annotated[
    bool, typer.Option("--verify", help="Read every finished part whole, and write the damaged ones again.")
]


@app.command(cls=Command)
def run(
    config: Config = None,
    model: Model = None,
    inputs: Inputs = None,
    output: Folder = None,
    assignments: Assignments = None,
    functions: FunctionFiles = None,
    limit: Limit = None,
    dry_run: DryRun = False,
    retry_failed: RetryFailed = False,
    reuse: Reuse = None,
    verify: Verify = False,
) -> None:
    """Run a job, or every step of a recipe. The same command again resumes it."""
    settings = _settings(config, assignments, {"model.name": model, "input.paths": inputs, "output.path": output})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a spot machine's notice ends the job like Ctrl-C
    from draftline.pipelines.driver.run import Options, run_job

    if dry_run:
        from draftline.pipelines.driver.preview import preview_job

        preview_job(settings, Options(limit, reuse=reuse, functions=functions or ()))
    else:
        run_job(settings, limit=limit, retry_failed=retry_failed, reuse=reuse, verify=verify, functions=functions or ())


@app.command("try", cls=Command)
def try_rows(
    config: Config = None,
    rows: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="How many input rows to run.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON line for each candidate.")] = False,
    model: Model = None,
    inputs: Inputs = None,
    output: Annotated[str | None, typer.Option(metavar="DIR", help="As for run. Nothing is written there.")] = None,
    assignments: Assignments = None,
    functions: FunctionFiles = None,
    limit: Limit = None,
    reuse: Reuse = None,
    # So that `run` can be replaced by `try` in any command. A trial starts afresh, and they change nothing.
    retry_failed: Annotated[bool, typer.Option("--retry-failed", hidden=True)] = False,
    verify: Annotated[bool, typer.Option("--verify", hidden=True)] = False,
) -> None:
    """Run every step on the first few rows, in this process, and show the prompts, replies and verdicts."""
    settings = _settings(config, assignments, {"model.name": model, "input.paths": inputs, "output.path": output})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from draftline.pipelines.driver.executors import LocalExecutor
    from draftline.pipelines.driver.run import Options
    from draftline.pipelines.driver.trial import try_job

    options = Options(min(rows, limit or rows), reuse=reuse, functions=functions or ())
    try_job(LocalExecutor(), settings, options, as_json=as_json)


@app.command(cls=Command)
def status(
    output: Output,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read every part whole, and report damaged ones.")] = False,
) -> None:
    """Report on a job, and check its parts against the plan."""
    from draftline.pipelines.export.status import read_report

    found = read_report(output, verify=verify)
    show(json.dumps(found.as_dict(), indent=2) if as_json else found.describe())


@app.command(cls=Command)
def submit(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML settings file.")],
    address: Annotated[str, typer.Option(metavar="URL", help="Ray's Jobs API, such as http://127.0.0.1:8265.")],
    assignments: Assignments = None,
    functions: FunctionFiles = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once the cluster has the job.")] = False,
) -> None:
    """Run a job on a cluster, through Ray's Jobs API."""
    settings = _settings(config, assignments, {})
    from draftline.pipelines.driver.submit import submit_job

    raise typer.Exit(submit_job(settings, address=address, wait=not no_wait, functions=functions or ()))


def _settings(config: Path | None, assignments: list[str] | None, flags: dict[str, Any]) -> "JobConfig":
    from draftline.pipelines.config import JobConfig

    return JobConfig.parse(given_settings(config, assignments, flags))
