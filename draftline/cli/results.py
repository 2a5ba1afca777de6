"""The commands that read a job's results."""

from enum import StrEnum
from typing import Annotated

import typer

from draftline.cli.options import Output

app = typer.Typer()


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    MESSAGES = "messages"
    PREFERENCE = "preference"
    OPENAI_BATCH = "openai-batch"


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
    from draftline.pipelines.export.export import export_results

    export_results(output, to, file_format.value, step=step, reply=reply, by=by, unique=unique)


@app.command()
def report(
    output: Output,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="The page to write [OUTPUT/_report.html].")] = None,
) -> None:
    """Describe a job's results on one self-contained HTML page."""
    from draftline.pipelines.export.report import write_page

    write_page(output, to)


@app.command("train-head")
def train_head(
    output: Output,
    to: Annotated[str, typer.Option(metavar="DIR", help="The folder to write the head to.")],
    epochs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Passes over the results.")] = None,
    max_minutes: Annotated[float | None, typer.Option(min=0, metavar="M", help="Stop after M minutes.")] = None,
    max_rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="Use at most N results.")] = None,
) -> None:
    """Train an MTP head for a job's model on that job's results."""
    from draftline.pipelines.export.train_head import train_head_from_output

    train_head_from_output(output, to, epochs=epochs, max_minutes=max_minutes, max_rows=max_rows)
