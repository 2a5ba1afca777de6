"""Fetching a model's files from the hub: all of them or none, and waiting out a passing fault."""

import errno
import logging
import re
import time
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from draftline.console import first_line
from draftline.errors import DraftlineError, RefusedError

logger = logging.getLogger(__name__)

DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_MODEL_WEIGHTS, _ADAPTER_WEIGHTS = "model*.safetensors", "adapter_model.safetensors"
# Of the description files, those that can change a result. A cache that transformers filled lacks the others.
_NEEDED = re.compile(
    r"(\w*config|tokenizer|tekken|vocab|added_tokens|special_tokens_map|chat_template|model\.safetensors\.index)\.json"
    r"|(additional_chat_templates/)?[^/]*\.jinja|merges\.txt|tokenizer\.model|[^/]*\.safetensors"
)
_UNUSED = re.compile(r".*processor_config\.json")
# Nothing else would notice that these are missing.
_OPTIONAL = ("chat_template.jinja", "generation_config.json")
_PATIENCE_S = 600
_FIRST_CONTACT_PATIENCE_S = 45  # for a name that no job has pinned yet, on a machine that may have no network at all
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 15
_LOCAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


@cache
def download(name: str, revision: str | None, weights: bool) -> Path:
    """The hub is asked once in a process, so a branch that moves cannot change the model under it."""
    if not weights:
        return _fetch(name, revision, "config.json", None)
    return _fetch(name, download(name, revision, False).name, "config.json", _MODEL_WEIGHTS)


@cache
def download_adapter(name: str, revision: str | None) -> Path:
    return _fetch(name, revision, "adapter_config.json", _ADAPTER_WEIGHTS)


def _fetch(name: str, revision: str | None, config: str, weights: str | None) -> Path:
    """The snapshot's folder, whose name is its commit."""
    is_pinned = bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))
    patience = _PATIENCE_S if is_pinned else _FIRST_CONTACT_PATIENCE_S
    deadline, pause = time.monotonic() + patience, _FIRST_PAUSE_S
    while True:
        try:
            return _snapshot(name, revision, config, weights)
        except Exception as error:
            cause = first_line(error)
            if isinstance(error, OSError) and error.errno in _LOCAL_FAULTS:
                raise DraftlineError(f"cannot store {name} in the hub's cache ({cause}); check HF_HOME") from None
            if not _may_pass(error):
                what, settings = ("model", "model.name, model.revision")
                if weights == _ADAPTER_WEIGHTS:
                    what, settings = ("adapter", "model.adapter")
                raise RefusedError(
                    f"the {what} {name!r} is not a folder, and the hub did not supply it ({cause}); "
                    f"check {settings} and, for a gated {what}, HF_TOKEN"
                ) from None
        if time.monotonic() > deadline:
            raise (DraftlineError if is_pinned else RefusedError)(
                f"the hub did not supply {name!r} within {patience} seconds ({cause}); "
                "check this machine's link to it, and run the same command again"
            )
        if pause == _FIRST_PAUSE_S:
            logger.warning("the hub is not supplying %s; trying again for up to %d seconds", name, patience)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_S)


def _snapshot(name: str, revision: str | None, config: str, weights: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def cached() -> Path | None:
        with suppress(ValueError):  # not a hub id
            if isinstance(path := try_to_load_from_cache(name, config, revision=revision), str):
                return Path(path).parent
        return None

    patterns = [*DESCRIPTION_FILES, *filter(None, [weights])]
    is_long = weights == _MODEL_WEIGHTS and not ((folder := cached()) and any(folder.glob(weights)))
    try:
        with nullcontext() if is_long else disable_progress_bars():
            # The commit is the one that the config comes from, as in transformers. A mirror's model listing may name
            # another commit than the one whose files it serves.
            commit = Path(hf_hub_download(name, config, revision=revision)).parent.name
            folder = Path(snapshot_download(name, revision=commit, allow_patterns=patterns))
    except Exception:
        if (folder := cached()) and not _lacking(name, folder, weights):
            return folder
        raise
    if lacking := _lacking(name, folder, weights):  # when the hub is away, it gives whatever the cache has
        raise ConnectionError(f"the cache lacks {lacking[0]}")
    return folder


def _lacking(name: str, folder: Path, weights: str | None) -> list[str]:
    from huggingface_hub import constants, get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        listed = [file.path for file in get_cached_repo_tree(name, revision=folder.name)]
    except CachedRepoTreeNotFoundError:  # another program filled the cache, and noted which files do not exist
        unknown = [file for file in _OPTIONAL if try_to_load_from_cache(name, file, revision=folder.name) is None]
        no_weights = [weights] if weights and not any(folder.glob(weights)) else []
        return no_weights + ([] if constants.HF_HUB_OFFLINE else unknown)
    patterns = [*DESCRIPTION_FILES, *filter(None, [weights])]
    wanted = [file for file in listed if any(fnmatchcase(file, pattern) for pattern in patterns)]
    needed = [file for file in wanted if _NEEDED.fullmatch(file) and not _UNUSED.fullmatch(file)]
    return [file for file in needed if not (folder / file).is_file()]


def _may_pass(error: BaseException | None) -> bool:
    from huggingface_hub import constants
    from huggingface_hub.errors import HFValidationError

    while error is not None:
        if constants.HF_HUB_OFFLINE or isinstance(error, HFValidationError):
            return False
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return bool(status in (408, 429) or status >= 500)
        error = error.__cause__
    return True
