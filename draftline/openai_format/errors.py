"""OpenAI's error body."""

from typing import Any

from draftline.errors import RefusedError, shortened

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(RefusedError):
    """Why a request gets no result. `param` is the body field at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(shortened(message), param)
        self.param = param
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
