"""What a server's answer means when it is no reply: wait and ask again, fail the row, or stop the job."""

import email.utils
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftline.decoding.types import Result
from draftline.errors import DraftlineError, RefusedError, RowError, shortened

_ROW_STATUSES = (400, 413, 422)
_PASSING_STATUSES = (408, 409, 425, 429)
_NO_QUOTA = {"insufficient_quota", "billing_hard_limit_reached", "exceeded_current_quota_error"}
_BAD_KEY = {"invalid_api_key", "API_KEY_INVALID"}
_BAD_FIELD = {"unsupported_parameter", "unknown_parameter", "unsupported_value"}
_TOO_LONG = {"context_length_exceeded", "prompt_too_long", "string_above_max_length"}
_FILTERED = {"content_filter", "content_policy_violation", "invalid_prompt"}
# Servers also name these when one prompt leaves too little room for the reply.
_LENGTH_FIELDS = {"max_tokens", "max_completion_tokens"}


class StoppedError(DraftlineError):
    """No more requests can be sent. The process is sound, so restarting it would not help."""

    results: Sequence[Result] = ()
    """From `LLM.generate`: those of its prompts that were finished."""


class RejectedError(StoppedError, RefusedError):
    """The server turned the job away before it had given any reply."""


@dataclass
class Fault(Exception):
    """One failed HTTP request."""

    status: int | None
    """None if no answer came."""
    message: str
    codes: frozenset[str] = frozenset()
    """Whatever names the server gave the error."""
    param: str | None = None
    retry_after: float = 0.0

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str], body: Any) -> "Fault":
        """Reads a failed response. `body` is the parsed JSON, or else the text."""
        error = error_in(body) or (body if isinstance(body, dict) else {"message": body})
        if status == 200:  # an error inside a reply has its status in `code`
            status = int(code) if re.fullmatch(r"[45]\d\d", code := str(error.get("code"))) else 502
        details = [each for each in _listed(error.get("details")) if isinstance(each, dict)]
        names = [*map(error.get, ("code", "type", "status")), *(each.get("reason") for each in details)]
        message = shortened(" ".join(str(error.get("message") or error.get("detail") or "no message").split()), 300)
        codes, param = frozenset(name for name in names if isinstance(name, str)), error.get("param")
        return cls(status, message, codes, param if isinstance(param, str) else None, _retry_after(headers))

    def __str__(self) -> str:
        return self.message if self.status is None else f"HTTP {self.status}: {self.message}"

    @property
    def may_pass(self) -> bool:
        passing = self.status is None or self.status in _PASSING_STATUSES or (self.status >= 500 and self.status != 501)
        return passing and not self.codes & _NO_QUOTA

    def remedy(self, unproven_fields: Iterable[str]) -> str | None:
        """Says what to do about a lasting fault that stops the job. Returns None if only its row fails.

        `unproven_fields` are the settings that all rows have, and that the server has not yet taken from any.
        """
        if self.status == 402 or self.codes & _NO_QUOTA:
            return "the account's quota is used up; add to it, and run the same command again"
        if self.status in (401, 403) or self.codes & _BAD_KEY:
            return "check the key, which is sent only if model.api.key_env names its variable"
        if self.status and 300 <= self.status < 400:
            return "redirects are not followed, as they could carry the key to another host; correct model.api.url"
        if self.status not in _ROW_STATUSES or "model_not_found" in self.codes or self.param == "model":
            return "check model.name, and model.api.url, which usually ends in /v1"
        if blamed := next(filter(self._blames, sorted(unproven_fields)), None):
            return f"remove or change the setting that is sent as {blamed}"
        return None

    def row_error(self) -> RowError:
        if self.codes & _FILTERED:
            return RowError("content_filter", f"the server's content filter refused the prompt ({self})")
        is_too_long = self.status == 413 or self.codes & _TOO_LONG or self.param in ("input_tokens", "input_text")
        return RowError("prompt_too_long" if is_too_long else "rejected", f"the server rejected this row ({self})")

    def _blames(self, field: str) -> bool:
        """Whether the server says that this field is at fault. Most give it in `param`, and Gemini only quotes it."""
        if self.codes & (_TOO_LONG | _FILTERED):
            return False
        if field in _LENGTH_FIELDS and not self.codes & _BAD_FIELD:
            return self.param is None and "INVALID_ARGUMENT" in self.codes and f'"{field}"' in self.message
        if self.param:
            return re.split(r"[.\[]", self.param)[0] == field
        quote = "" if "_" in field else r"""["'`]"""  # a name such as `stop` is also a common word
        return bool(re.search(rf"{quote}\b{re.escape(field)}\b{quote}", self.message))


def error_in(body: Any) -> dict[str, Any] | None:
    """The error that a body holds. Gemini wraps it in a list, and OpenRouter may put it inside a choice."""
    for holder in _listed(body)[:1]:
        if not isinstance(holder, dict):
            return None
        for each in (holder, *_listed(holder.get("choices"))[:1]):
            if isinstance(each, dict) and (error := each.get("error")):
                return error if isinstance(error, dict) else {"message": error}
    return None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _retry_after(headers: Mapping[str, str]) -> float:
    """The pause that a server asks for, in seconds. The header may hold them, or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    date = email.utils.parsedate_tz(value)
    return max(email.utils.mktime_tz(date) - time.time(), 0) if date else 0.0
