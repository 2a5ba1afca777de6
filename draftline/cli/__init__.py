"""The `draftline` command. Each command imports what it needs, so that `--help` stays quick."""

import os
import sys
from typing import Annotated

import typer

from draftline import __version__
from draftline.cli import jobs, results, serve
from draftline.console import say
from draftline.errors import DraftlineError, RefusedError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for commands in (jobs, results, serve):
    app.add_typer(commands.app)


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


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app()  # exits with 130 on Ctrl-C
    except DraftlineError as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, RefusedError) else 1)
