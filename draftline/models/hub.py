"""Fetching a model's files from the hub: all of them or none, and waiting out a passing fault."""

import errno
import glob
import json
import logging
import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_exponential

from draftline.console import first_line
from draftline.errors import DraftlineError, RefusedError

logger = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_INDEX = "model.safetensors.index.json"
_DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
# Of the description files, those that can change a result. A cache that transformers filled lacks the others.
_NEEDED_FILES = [
    *("config.json", "generation_config.json", ADAPTER_CONFIG, _INDEX),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("vocab.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.json", "*.jinja"),
]
# A model may have neither of these, so nothing else would notice that they are missing.
_OPTIONAL_FILES = ("chat_template.jinja", "generation_config.json")
_PATIENCE_S = 600
_FIRST_CONTACT_PATIENCE_S = 45  # for a name that no job has pinned yet, on a machine that may have no network at all
_LONGEST_PAUSE_S = 15
_LOCAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


def description_files(folder: Path) -> list[Path]:
    """A checkpoint's files other than weights: its configs, tokenizer and chat templates."""
    return sorted({path for pattern in _DESCRIPTION_FILES for path in folder.glob(pattern)})


def indexed_shards(folder: Path) -> list[str] | None:
    """The weight files that a sharded checkpoint's index names, or None if there is no index."""
    if not (path := folder / _INDEX).is_file():
        return None
    try:
        names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return [name for name in names if name.endswith(".safetensors")]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise RefusedError(f"cannot read the weight_map in {path}: {error}") from None


@cache
def download(name: str, revision: str | None, weights: bool) -> Path:
    """A model's snapshot, whose folder is named after its commit.

    The hub is asked once in a process, so a branch that moves cannot change the model under it.
    """
    if not weights:
        return _fetch(name, revision, "config.json", [])
    folder = download(name, revision, False)
    shards = [glob.escape(shard) for shard in indexed_shards(folder) or ()]
    return _fetch(name, folder.name, "config.json", shards or ["model*.safetensors"])


@cache
def download_adapter(name: str, revision: str | None) -> Path:
    return _fetch(name, revision, ADAPTER_CONFIG, [ADAPTER_WEIGHTS])


def download_files(name: str, commit: str, patterns: Sequence[str]) -> Path:
    """A model's snapshot, with the further files that match `patterns`."""
    return _fetch(name, commit, "config.json", patterns)


def _fetch(name: str, revision: str | None, config: str, weights: Sequence[str]) -> Path:
    """Download the description files and those that match `weights`, trying again while a fault may pass."""
    is_pinned = bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))
    patience = _PATIENCE_S if is_pinned else _FIRST_CONTACT_PATIENCE_S

    def announce(state: RetryCallState) -> None:
        if state.attempt_number == 1:
            logger.warning("the hub is not supplying %s; trying again for up to %d seconds", name, patience)

    retrying = Retrying(
        retry=retry_if_exception(_may_pass),
        stop=stop_after_delay(patience),
        wait=wait_exponential(max=_LONGEST_PAUSE_S),
        before_sleep=announce,
        reraise=True,
    )
    try:
        return retrying(_snapshot, name, revision, config, weights)
    except Exception as error:
        cause = first_line(error)
        if _is_local_fault(error):
            raise DraftlineError(f"cannot store {name} in the hub's cache ({cause}); check HF_HOME") from None
        if _may_pass(error):
            raise (DraftlineError if is_pinned else RefusedError)(
                f"the hub did not supply {name!r} within {patience} seconds ({cause}); "
                "check this machine's link to it, and run the same command again"
            ) from None
        is_adapter = config == ADAPTER_CONFIG
        what, settings = ("adapter", "model.adapter") if is_adapter else ("model", "model.name, model.revision")
        raise RefusedError(
            f"the {what} {name!r} is not a folder, and the hub did not supply it ({cause}); "
            f"check {settings} and, for a gated {what}, HF_TOKEN"
        ) from None


def _snapshot(name: str, revision: str | None, config: str, weights: Sequence[str]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # The commit is the one that the config comes from, as in transformers. A mirror's model listing may name another
    # commit than the one whose files it serves.
    with disable_progress_bars():
        folder = Path(hf_hub_download(name, config, revision=revision)).parent
    try:
        with nullcontext() if _absent(folder, weights) else disable_progress_bars():
            snapshot_download(name, revision=folder.name, allow_patterns=[*_DESCRIPTION_FILES, *weights])
    except Exception as error:
        try:  # a cache that lacks only files that nothing reads will do
            needed = [*_NEEDED_FILES, *weights]
            snapshot_download(name, revision=folder.name, allow_patterns=needed, local_files_only=True)
        except LocalEntryNotFoundError:
            raise error from error.__cause__
    if lacking := _unverified(name, folder, weights):
        raise ConnectionError(f"the cache lacks {lacking[0]}")
    return folder


def _unverified(name: str, folder: Path, weights: Sequence[str]) -> list[str]:
    """The files that a snapshot may lack, where huggingface_hub has no listing to check it against.

    That is so when the hub is away and another program, such as transformers, filled the cache.
    """
    from huggingface_hub import constants, get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with suppress(CachedRepoTreeNotFoundError):
        get_cached_repo_tree(name, revision=folder.name)
        return []
    unknown = [file for file in _OPTIONAL_FILES if try_to_load_from_cache(name, file, revision=folder.name) is None]
    return _absent(folder, weights) + ([] if constants.HF_HUB_OFFLINE else unknown)


def _absent(folder: Path, patterns: Sequence[str]) -> list[str]:
    return [pattern for pattern in patterns if not any(folder.glob(pattern))]


def _is_local_fault(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _LOCAL_FAULTS


def _may_pass(error: BaseException) -> bool:
    from huggingface_hub import constants
    from huggingface_hub.errors import HFValidationError

    if not isinstance(error, Exception) or isinstance(error, HFValidationError):  # the first is Ctrl-C, for one
        return False
    if constants.HF_HUB_OFFLINE or _is_local_fault(error):
        return False
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return bool(status in (408, 429) or status >= 500)
    return error.__cause__ is None or _may_pass(error.__cause__)
