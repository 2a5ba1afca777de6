"""The S3 client: it waits out an outage, and asks no more of a service than S3's imitators give."""

import logging
import os
import random
import time
from functools import cache
from typing import Any

import fsspec

logger = logging.getLogger(__name__)

_PATIENCE_S = 600
_FIRST_CONTACT_PATIENCE_S = 45  # a service that has never answered is more likely misspelled than away
_QUIET_S = 5
_LONGEST_PAUSE_S = 8
_SAME_OUTAGE_S = 120
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = ("RequestTimeout", "ConditionalRequestConflict", "OperationAborted")


class _Retries:
    """botocore asks this after every attempt of every request, so listings and uploads are covered too."""

    def __init__(self) -> None:
        self.has_answered = False
        self._away_since: float | None = None
        self._last_failure = 0.0
        self._has_warned = False

    def pause(
        self, *, attempts: int, request_dict: Any, response: Any, caught_exception: Exception | None, **_: Any
    ) -> float | None:
        """The seconds until the next attempt, or None for no more."""
        cause, now = _passing_fault(response, caught_exception), time.monotonic()
        if cause is None:
            self.has_answered |= response is not None
            self._away_since, self._has_warned = None, False
            return None
        # s3fs repeats a request that we gave up on, and so does cleaning up. Neither should wait afresh.
        if self._away_since is None or now - self._last_failure > _SAME_OUTAGE_S:
            self._away_since = now
        self._last_failure = now
        waited = now - min(self._away_since, request_dict["context"].setdefault("first_failure", now))
        patience = _PATIENCE_S if self.has_answered else _FIRST_CONTACT_PATIENCE_S
        if waited >= patience:
            return None
        if waited >= _QUIET_S and not self._has_warned:
            self._has_warned = True
            logger.warning("S3 is not answering (%s); waiting up to %d seconds for it", cause, patience)
        return random.uniform(0.5, 1) * min(0.2 * 2**attempts, _LONGEST_PAUSE_S)


def filesystem(endpoint: str | None) -> Any:
    """`endpoint` is None for AWS itself."""
    client: dict[str, Any] = {"retries": {"mode": "standard", "total_max_attempts": 1}, "connect_timeout": 10}
    if endpoint and "AWS_REQUEST_CHECKSUM_CALCULATION" not in os.environ:
        client["request_checksum_calculation"] = "when_required"  # Google Cloud Storage refuses the default headers
    return fsspec.filesystem(
        "s3",
        endpoint_url=endpoint,
        session=_session(endpoint),
        config_kwargs=client,
        use_listings_cache=False,  # a cached listing would hide what other processes write
        fixed_upload_size=True,  # R2 wants the parts of an upload to be of one size
    )


def assume_reachable(endpoint: str | None) -> None:
    """For an actor: its driver has used this service, so silence is an outage."""
    _retries(endpoint).has_answered = True


def create(fs: Any, path: str, data: bytes) -> None:
    """Write an object, or raise `FileExistsError` if there is one."""
    try:
        fs.pipe_file(path, data, mode="create")
    except OSError as error:
        status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
        # s3fs knows a 412 only by a detail that MinIO leaves out. Backblaze has no conditional writes: 501.
        if status == 412 or (status == 501 and fs.exists(path)):
            raise FileExistsError(path) from None
        if status != 501:
            raise
        fs.pipe_file(path, data)


@cache
def _retries(endpoint: str | None) -> _Retries:
    return _Retries()


@cache
def _session(endpoint: str | None) -> Any:
    from aiobotocore.session import AioSession

    session = AioSession()
    session.register("needs-retry.s3", _retries(endpoint).pause)
    return session


def _passing_fault(response: Any, error: Exception | None) -> str | None:
    from botocore import exceptions

    if response is None:
        is_network = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError | OSError)
        return type(error).__name__ if is_network and not isinstance(error, exceptions.SSLError) else None
    status, code = response[0].status_code, response[1].get("Error", {}).get("Code")
    return f"HTTP {status}" if status in _PASSING_STATUSES or code in _PASSING_CODES else None
