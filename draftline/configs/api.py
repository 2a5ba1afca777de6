"""Where a model behind a URL is, and how much may be asked of it."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from draftline.configs.fields import as_stored
from draftline.configs.section import Section
from draftline.errors import RefusedError

_SECRET_NAME = re.compile(
    r"(api|access|auth|bearer|subscription)[_-]?(key|token)|secret|password|authorization|^(key|token|sig)$", re.I
)
_USE_KEY_ENV = "since settings are stored with the job; put the key in a variable, and name that in key_env"
_OWN_FIELDS = ("model", "messages", "prompt", "n", "best_of", "stream", "stream_options", "tools", "echo")


class ApiConfig(Section):
    url: str
    """What comes before `/chat/completions`, which usually ends in `/v1`."""
    key_env: str | None = None
    """The environment variable that holds the key. Without it, no key is sent."""
    requests_per_minute: PositiveFloat | None = None
    max_total_tokens: PositiveInt | None = None
    """Prompts and replies together, over all of a job's runs."""
    timeout_s: PositiveFloat = 1800
    """How long one reply may take before it is asked for again."""
    patience_s: PositiveFloat = 600
    """How long a fault is waited out before the job stops."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Added to every request. A null takes a field out."""

    def key(self) -> str | None:
        """Reads the key from this process's environment. Raises `RefusedError` if the variable holds no key."""
        if self.key_env is None:
            return None
        key = os.environ.get(self.key_env, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            problem = "holds characters that no key has" if key else "is not set"
            message = f"model.api.key_env names {self.key_env}, which {problem}; set it wherever the job runs"
            raise RefusedError(message, "model.api.key_env")
        return key

    @classmethod
    def _rewrite(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None or key != "extra_body"}

    @field_validator("url")
    @classmethod
    def _base_url(cls, value: str) -> str:
        url = urlsplit(value.strip())
        if url.username or url.password or any(_SECRET_NAME.search(name) for name, _ in parse_qsl(url.query)):
            raise ValueError(f"it cannot hold a key or a password, {_USE_KEY_ENV}")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("give an http:// or https:// address, such as http://127.0.0.1:8000/v1")
        return url._replace(path=url.path.rstrip("/").removesuffix("/chat/completions"), fragment="").geturl()

    @field_validator("key_env")
    @classmethod
    def _variable_name(cls, value: str | None) -> str | None:
        if value is not None and (_looks_like_key(value) or not re.fullmatch(r"[A-Za-z_]\w*", value)):
            raise ValueError("give the name of an environment variable, such as TEACHER_API_KEY, and not the key")
        return value

    @field_validator("extra_body")
    @classmethod
    def _storable_body(cls, value: dict[str, Any]) -> dict[str, Any]:
        if own := [name for name in _OWN_FIELDS if name in value]:
            raise ValueError(f"{own[0]} is for Draftline to set; remove it")
        if any(map(_SECRET_NAME.search, _option_names(value))):
            raise ValueError(f"it cannot hold a key or a password, {_USE_KEY_ENV}")
        return dict(as_stored(value))


def _looks_like_key(name: str) -> bool:
    """Whether a supposed variable's name is long and mixes upper and lower case, or has a long hexadecimal run."""
    mixes_case = len(name) > 24 and name not in (name.upper(), name.lower())
    return mixes_case or re.search(r"[0-9a-f]{24}", name, re.I) is not None


def _option_names(value: Any) -> Iterator[str]:
    """Yields the names at every depth, less those of a schema's `properties`, which describe the reply."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _option_names(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield str(name)
            if name != "properties":
                yield from _option_names(item)
