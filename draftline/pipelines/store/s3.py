"""The S3 client. It asks no more of a service than S3's imitators give."""

import os
from functools import cache
from typing import Any

import fsspec

from draftline.pipelines.store.outages import PASSING_STATUSES, Service

_PASSING_CODES = ("RequestTimeout", "ConditionalRequestConflict", "OperationAborted")


def filesystem(endpoint: str | None) -> Any:
    """`endpoint` is None for AWS itself."""
    client: dict[str, Any] = {"connect_timeout": 10}
    if endpoint and "AWS_REQUEST_CHECKSUM_CALCULATION" not in os.environ:
        client["request_checksum_calculation"] = "when_required"  # Google Cloud Storage refuses the default headers
    return fsspec.filesystem(
        "s3",
        endpoint_url=endpoint,
        config_kwargs=client,
        use_listings_cache=False,  # a cached listing would hide what other processes write
        fixed_upload_size=True,  # R2 wants the parts of an upload to be of one size
    )


@cache
def service(endpoint: str | None) -> Service:
    """botocore repeats each request for some seconds. This waits out what lasts longer."""
    return Service("S3", _may_pass)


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


def _may_pass(error: BaseException) -> bool:
    from botocore import exceptions

    cause = error.__cause__ if isinstance(error, OSError) and error.__cause__ else error  # s3fs wraps botocore's
    if isinstance(cause, exceptions.ClientError):
        status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status in PASSING_STATUSES or cause.response.get("Error", {}).get("Code") in _PASSING_CODES
    is_network = isinstance(cause, exceptions.ConnectionError | exceptions.HTTPClientError | ConnectionError)
    return is_network and not isinstance(cause, exceptions.SSLError)
