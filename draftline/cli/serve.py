"""The command that starts an endpoint."""

from typing import Annotated

import typer

from draftline.cli.command import Command
from draftline.cli.options import Assignments, Config, Model, given_settings

app = typer.Typer()


@app.command(cls=Command)
def serve(
    config: Config = None,
    model: Model = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. One that other machines can reach needs DRAFTLINE_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    assignments: Assignments = None,
) -> None:
    """Start an OpenAI-compatible endpoint on Ray Serve."""
    from draftline.endpoint.settings import endpoint_settings

    settings = endpoint_settings(given_settings(config, assignments, {"model.name": model}))
    from draftline.actors.serve.launch import run_server

    run_server(settings, host=host, port=port)
