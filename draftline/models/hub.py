"""Fetching a model's files from the hub."""

from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

from draftline.console import first_line
from draftline.errors import RefusedError

DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


@cache
def download(name: str, revision: str | None, weights: bool) -> Path:
    """The hub is asked once in a process, so a branch that moves cannot change the model under it."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    fetches_weights = False
    if weights:
        described = download(name, revision, False)
        revision, fetches_weights = described.name, not any(described.glob("*.safetensors"))
    patterns = DESCRIPTION_FILES + (["model*.safetensors"] if weights else [])
    try:
        with nullcontext() if fetches_weights else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        with suppress(ValueError):  # offline, a cache that transformers filled may lack only files that we never read
            cached = try_to_load_from_cache(name, "config.json", revision=revision)
            if isinstance(cached, str) and not fetches_weights:
                return Path(cached).parent
        raise RefusedError(
            f"the model {name!r} is not a folder, and the hub did not supply it ({first_line(error)}); "
            "check model.name, model.revision and, for a gated model, HF_TOKEN"
        ) from None
