"""The commands that read a job's results."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from draftline.cli.command import Command
from draftline.cli.options import FunctionFiles, Output
from draftline.errors import RefusedError

app = typer.Typer()


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    MESSAGES = "messages"
    PREFERENCE = "preference"
    TABLE = "table"
    OPENAI_BATCH = "openai-batch"


class ReplyForm(StrEnum):
    FIELDS = "fields"
    INLINE = "inline"


Step = Annotated[str | None, typer.Option(metavar="NAME", help="Take this step's rows, not the last step's.")]
Where = Annotated[str | None, typer.Option(metavar="SQL", help="Which rows to take, in place of the step's keep.")]
Columns = Annotated[list[str] | None, typer.Option(metavar="NAME=SQL", help="A column to add. Give it once for each.")]
Reply = Annotated[str | None, typer.Option(metavar="NAME", help="Take the conversation from this earlier step.")]
Replies = Annotated[
    ReplyForm | None, typer.Option(help="Where reasoning and calls go [where the model's chat template reads them].")
]
Prompt = Annotated[str | None, typer.Option(metavar="SQL", help="The text that replaces the first user turn.")]
By = Annotated[str | None, typer.Option(metavar="SQL", help="What ranks a prompt's replies, for preference pairs.")]
Unique = Annotated[bool, typer.Option("--unique", help="Drop repeated lines.")]
Timeout = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="functions.timeout_s=S", help="The time limit of the SQL and of each function call."),
]


@app.command(cls=Command)
def export(
    output: Output,
    to: Annotated[
        str, typer.Option(metavar="FILE", help="A .jsonl or .parquet file, local or s3://, or - for standard output.")
    ],
    format: Annotated[ExportFormat, typer.Option(help="What a line holds.")] = ExportFormat.JSONL,
    step: Step = None,
    where: Where = None,
    column: Columns = None,
    reply: Reply = None,
    replies: Replies = None,
    prompt: Prompt = None,
    by: By = None,
    unique: Unique = False,
    functions: FunctionFiles = None,
    assignments: Timeout = None,
) -> None:
    """Write a job's results as one file, in input order."""
    from draftline.pipelines.export.export import export_results

    flags = _flags(step, where, column, reply, replies, prompt, by, unique)
    export_results(output, to, format, **flags, **_function_flags(functions, assignments))


@app.command(cls=Command)
def publish(
    output: Output,
    to: Annotated[
        str, typer.Option(metavar="FOLDER", help="A folder, local or s3://, or hf://datasets/OWNER/NAME on the hub.")
    ],
    split: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SHARE", help="A split and its share. The rest is train.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Let everyone see the dataset on the hub.")] = False,
    license: Annotated[str | None, typer.Option(metavar="ID", help="The card's licence, such as apache-2.0.")] = None,
    format: Annotated[
        ExportFormat | None, typer.Option(help="What a row holds [messages, or jsonl if no step generates].")
    ] = None,
    step: Step = None,
    where: Where = None,
    column: Columns = None,
    reply: Reply = None,
    replies: Replies = None,
    prompt: Prompt = None,
    by: By = None,
    unique: Unique = False,
    functions: FunctionFiles = None,
    assignments: Timeout = None,
) -> None:
    """Write a job's results as Parquet shards with a dataset card, to a folder or the hub."""
    from draftline.pipelines.export.options import named_values
    from draftline.pipelines.export.publish import publish

    flags = _flags(step, where, column, reply, replies, prompt, by, unique) | _function_flags(functions, assignments)
    shares = named_values("--split", split or [], "validation=0.05")
    publish(output, to, split=shares, public=public, license=license, format=format, **flags)


@app.command(cls=Command)
def report(
    output: Output,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="The page to write [OUTPUT/_report.html].")] = None,
    by: Annotated[str | None, typer.Option(metavar="SQL", help="A number that ranks the rows, highest first.")] = None,
    group: Annotated[str | None, typer.Option(metavar="SQL", help="A value to break the figures down by.")] = None,
    functions: FunctionFiles = None,
    assignments: Timeout = None,
) -> None:
    """Describe a job's results on one self-contained HTML page."""
    from draftline.pipelines.export.report import write_page

    write_page(output, to, by=by, group=group, **_function_flags(functions, assignments))


@app.command("train-head", cls=Command)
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


def _flags(
    step: str | None,
    where: str | None,
    column: list[str] | None,
    reply: str | None,
    replies: str | None,
    prompt: str | None,
    by: str | None,
    unique: bool,
) -> dict[str, Any]:
    """The flags that `export` and `publish` share, as the fields of `ExportOptions`."""
    from draftline.pipelines.export.options import named_values

    return {
        "step": step,
        "where": where,
        "column": named_values("--column", column or [], "answer=input.answer"),
        "reply": reply,
        "replies": replies,
        "prompt": prompt,
        "by": by,
        "unique": unique,
    }


def _function_flags(files: list[Path] | None, assignments: list[str] | None) -> dict[str, Any]:
    """`--functions`, and the one setting that `--set` can change once a job has run."""
    from draftline.configs.settings_file import apply_assignments
    from draftline.pipelines.config import FunctionsConfig

    values: dict[str, Any] = {}
    apply_assignments(values, assignments or [])
    if values.keys() - {"functions"}:
        raise RefusedError("the job has run, so --set takes only functions.timeout_s here", "--set")
    return {
        "functions": list(map(str, files or [])),
        "timeout_s": FunctionsConfig.parse(values.get("functions")).timeout_s,
    }
