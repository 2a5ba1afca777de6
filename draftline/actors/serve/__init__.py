"""The OpenAI-compatible endpoint. `draftline.actors.serve:build_app` is the builder for `serve deploy`."""

from draftline.actors.serve.deployment import build_app

__all__ = ["build_app"]
