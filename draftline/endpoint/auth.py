"""The API key. Only its digest leaves the process that read it."""

import hashlib
import hmac
import os

from draftline.configs import ServeConfig
from draftline.errors import RefusedError
from draftline.openai_format import ApiError

KEY_VARIABLE = "DRAFTLINE_API_KEY"


def key_digest() -> bytes | None:
    """The digest of the key in this process's environment, if there is one."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return hashlib.sha256(os.fsencode(key)).digest() if key else None


def require_key(digest: bytes | None, config: ServeConfig, exposure: str) -> None:
    """Refuse to open an endpoint to everyone by mistake. `exposure` says why other machines can reach it."""
    if digest is None and not config.allow_no_key:
        message = f"{exposure}, and there is no API key; set {KEY_VARIABLE}, or serve.allow_no_key: true"
        raise RefusedError(message, "serve.allow_no_key")


def check_key(authorization: str, digest: bytes | None) -> None:
    if digest is None:
        return
    scheme, _, key = authorization.partition(" ")
    offered = hashlib.sha256(key.strip().encode("latin-1")).digest()
    if not hmac.compare_digest(offered, digest) or scheme.lower() != "bearer":
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise ApiError(message, status=401, code="invalid_api_key")
