"""Runs in Ray Serve's proxy, to give OpenAI's error body where no replica is left to write one."""

import json

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftline.openai_format.errors import ApiError

PROXY_ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middlewares"}

_LOST = ApiError("the replica was lost during the request; send it again", status=500, code="replica_lost")
# Ray's own refusals, which it writes as plain text.
_REFUSALS = {
    429: ApiError("the server is overloaded; try again shortly", status=429, code="queue_full"),
    503: ApiError("no replica is available; try again shortly", status=503, code="no_replica"),
}


def middlewares() -> list[Middleware]:
    return [Middleware(OpenAiErrors)]


class OpenAiErrors:
    """Ends the response that Ray's proxy leaves unsent or unfinished when a replica dies."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or "/v1/" not in scope["path"]:
            return await self._app(scope, receive, send)
        response = _Response(send)
        await self._app(scope, receive, response.send)
        await response.end()


class _Response:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._content_type: bytes | None = None
        self._ended = False

    async def send(self, message: Message) -> None:
        if self._ended:
            return
        if message["type"] == "http.response.start":
            headers = {name.lower(): value for name, value in message.get("headers", ())}
            self._content_type = headers.get(b"content-type", b"")
            if message["status"] in _REFUSALS and self._content_type.startswith(b"text/plain"):
                return await self._send_error(_REFUSALS[message["status"]])
        elif not message.get("more_body"):
            self._ended = True
        await self._send(message)

    async def end(self) -> None:
        if self._content_type is None:
            await self._send_error(_LOST)
        elif not self._ended and self._content_type.startswith(b"text/event-stream"):
            events = f"data: {json.dumps(_LOST.body())}\n\ndata: [DONE]\n\n"
            await self._send({"type": "http.response.body", "body": events.encode()})

    async def _send_error(self, error: ApiError) -> None:
        self._ended = True
        headers = [(b"content-type", b"application/json"), (b"retry-after", b"1")]
        await self._send({"type": "http.response.start", "status": error.status, "headers": headers})
        await self._send({"type": "http.response.body", "body": json.dumps(error.body()).encode()})
