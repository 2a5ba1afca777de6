"""The commands that run a job."""

import json
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from draftline.console import show

if TYPE_CHECKING:
    from draftline.configs import JobConfig

from draftline.cli.options import Assignments, Config, Model, Output, given_settings

app = typer.Typer()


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
        from draftline.pipelines.driver.preview import preview_job
        from draftline.pipelines.recipe.preview import preview_recipe

        (preview_recipe if settings.steps else preview_job)(settings, limit=limit)
        return
    from draftline.pipelines.driver.run import run_job

    run_job(settings, limit=limit, retry_failed=retry_failed, reuse=reuse, verify=verify)


@app.command()
def status(
    output: Output,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read every part whole, and report damaged ones.")] = False,
) -> None:
    """Report on a job, and check its parts against the plan."""
    from draftline.pipelines.export.status import read_report

    found = read_report(output, verify=verify)
    show(json.dumps(found.as_dict(), indent=2) if as_json else found.describe())


@app.command()
def submit(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML settings file.")],
    address: Annotated[str, typer.Option(metavar="URL", help="Ray's Jobs API, such as http://127.0.0.1:8265.")],
    assignments: Assignments = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once the cluster has the job.")] = False,
) -> None:
    """Run a job on a cluster, through Ray's Jobs API."""
    settings = _settings(config, assignments, {})
    from draftline.pipelines.driver.submit import submit_job

    raise typer.Exit(submit_job(settings, address=address, wait=not no_wait))


def _settings(config: Path | None, assignments: list[str] | None, flags: dict[str, Any]) -> "JobConfig":
    from draftline.configs import JobConfig

    return JobConfig.parse(given_settings(config, assignments, flags))
