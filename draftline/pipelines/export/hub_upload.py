"""Uploading a published folder to the Hugging Face hub."""

import re
from pathlib import Path

import tenacity
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import HFValidationError, validate_repo_id

from draftline.console import first_line, say
from draftline.errors import DraftlineError, RefusedError

_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)/?")
_ATTEMPTS = 12
_PAUSES = tenacity.wait_exponential(multiplier=0.5, max=60)  # 5 minutes in all, the window of the hub's rate limits


def repository_of(address: str) -> str:
    """The `OWNER/NAME` of an `hf://` address."""
    if not (found := _ADDRESS.fullmatch(address)):
        raise RefusedError("write the hub's address as hf://datasets/OWNER/NAME", "--to")
    try:
        validate_repo_id(found[1])
    except HFValidationError as error:
        raise RefusedError(f"--to: {first_line(error)}", "--to") from None
    if constants.HF_HUB_OFFLINE:
        raise RefusedError("HF_HUB_OFFLINE is set, so nothing can be uploaded; unset it, or publish to a folder")
    return found[1]


def upload(folder: Path, repository: str, *, public: bool, replacing: str) -> None:
    """Files that match the pattern `replacing` are deleted unless `folder` has them. The hub skips what it has."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        wait=_PAUSES,
        before_sleep=lambda state: say(f"The hub did not take the upload; trying again in {state.upcoming_sleep:g} s"),
        reraise=True,
    )
    try:
        retrying(_upload, folder, repository, public, replacing)
    except DraftlineError:
        raise
    except Exception as error:
        if _may_pass(error):
            remedy = "run the same command again, which sends only what is missing"
            raise DraftlineError(f"the upload to {repository} was cut off ({first_line(error)}); {remedy}") from None
        remedy = "check the name, and that HF_TOKEN may write there"
        raise RefusedError(f"the hub refused the upload to {repository} ({first_line(error)}); {remedy}") from None


def _upload(folder: Path, repository: str, public: bool, replacing: str) -> None:
    hub = HfApi()
    hub.create_repo(repository, repo_type="dataset", private=not public, exist_ok=True)
    # A repository that was there already keeps its visibility. Changing it would show or hide its whole history.
    private = hub.dataset_info(repository).private
    if private is False and not public:
        raise RefusedError(f"{repository} exists and is public; add --public, or choose another name", "--public")
    if private and public:
        raise RefusedError(f"{repository} exists and is private; make it public on the hub first", "--public")
    hub.upload_folder(
        repo_id=repository,
        repo_type="dataset",
        folder_path=folder,
        delete_patterns=replacing,
        commit_message="Publish with Draftline",
    )


def _may_pass(error: BaseException) -> bool:
    """Whether the hub was busy or the connection failed, as against an answer that will not change."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, Exception) and not isinstance(error, DraftlineError)
