"""Answering completions and chat requests: admit, run, reply."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from draftline.configs import ServeConfig
from draftline.decoding.types import Result
from draftline.endpoint.auth import check_key
from draftline.endpoint.intake import Intake
from draftline.endpoint.metrics import Metrics
from draftline.endpoint.run import Arrivals, Run
from draftline.engine.thread import EngineDeadError, EngineThread
from draftline.openai_format import CHAT_URL, COMPLETIONS_URL, ApiError, Call, Reply

_T = TypeVar("_T")

RETRY_AFTER_S = 1
_QUICK_BODY_BYTES = 32_768
# Each write crosses Ray's proxy and costs CPU time that the engine needs, so a replica's streams share this rate.
_WRITES_PER_SECOND = 25
_CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Completions:
    """An ASGI application, so that one block holds a request from its admission to its last byte."""

    def __init__(self, engine: EngineThread, intake: Intake, limits: ServeConfig, digest: bytes | None) -> None:
        self._engine = engine
        self._intake = intake
        self._limits = limits
        self._digest = digest
        self._held_prompts = 0
        self._streams = 0
        self._draining = False
        self.metrics = Metrics(lambda: {**engine.stats(), "held_prompts": self._held_prompts})

    def check_available(self) -> None:
        if self._draining:
            raise ApiError("the server is shutting down", status=503, code="shutting_down")
        if self._engine.failure:
            raise ApiError("the engine has failed and is being replaced", status=503, code="engine_crash")

    async def drain(self) -> None:
        """Refuse new requests, and give the others `drain_timeout_s` to finish before they are failed."""
        self._draining = True
        deadline = time.monotonic() + self._limits.drain_timeout_s
        while self._held_prompts and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._engine.close)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, status = time.monotonic(), 500
        try:
            status = await self._answer(Request(scope, receive), send, arrived)
        except ApiError as error:
            status = error.status
            await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except asyncio.CancelledError:
            status = _CLIENT_LEFT
            raise
        finally:
            self.metrics.requests.labels(status).inc()
            if status == 200:
                self.metrics.duration.observe(time.monotonic() - arrived)

    async def _answer(self, request: Request, send: Send, arrived: float) -> int:
        check_key(request.headers.get("authorization", ""), self._digest)
        url = CHAT_URL if request.scope["path"].endswith(CHAT_URL) else COMPLETIONS_URL  # after any route prefix
        sent = await self._read_body(request)
        call = await _off_loop(len(sent) > _QUICK_BODY_BYTES, lambda: self._intake.read(url, _parse_json(sent)))
        reply = Reply(call, self._intake.model_name, self._intake.vocabulary)
        with self._admission(call):
            rows = await asyncio.to_thread(self._intake.prepare, call)
            requests = {row: each for row, each in enumerate(rows) if not isinstance(each, Result)}
            reply.parse_with(self._intake.replies, requests)
            with self._engine_errors(), Run(self._engine, call, rows, self._pause) as run:
                if call.stream:
                    return await self._stream(call, run, reply, send, arrived)
                while not run.finished:
                    await run.advance()
            body = await asyncio.to_thread(lambda: _dump_reply(reply.body(run.ordered_results())))
            await Response(body, media_type="application/json")(request.scope, request.receive, send)
            return 200

    async def _stream(self, call: Call, run: Run, reply: Reply, send: Send, arrived: float) -> int:
        arrivals = await run.advance()  # before the headers, so that a refusal still gets its status
        self.metrics.first_token.observe(time.monotonic() - arrived)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not run.finished:
                events = _events(await _off_loop(call.chat, partial(_chunks, run, reply, arrivals)))
                await send({"type": "http.response.body", "body": events, "more_body": True})
                with self._engine_errors():
                    arrivals = await run.advance()
            usage = [reply.usage_chunk(run.ordered_results())] if call.include_usage else []
            status, last = 200, await _off_loop(call.chat, partial(_chunks, run, reply, arrivals)) + usage
        except ApiError as error:
            status, last = error.status, [error.body()]
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})
        return status

    async def _read_body(self, request: Request) -> bytearray:
        limit = self._limits.max_body_bytes
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                message = f"the body is over this server's limit of {limit} bytes (serve.max_body_bytes)"
                raise ApiError(message, status=413, code="body_too_large")
        return body

    @contextlib.contextmanager
    def _admission(self, call: Call) -> Iterator[None]:
        self.check_available()
        limit = self._limits.queue_limit
        if self._held_prompts + len(call.prompts) > limit:
            message = f"the queue is full at {limit} prompts (serve.queue_limit); try again shortly"
            raise ApiError(message, status=429, code="queue_full")
        self._held_prompts += len(call.prompts)
        self._streams += call.stream
        try:
            yield
        finally:
            self._held_prompts -= len(call.prompts)
            self._streams -= call.stream

    @contextlib.contextmanager
    def _engine_errors(self) -> Iterator[None]:
        try:
            yield
        except EngineDeadError as error:
            if self._draining:
                raise ApiError("the server shut down mid-request", status=503, code="shutting_down") from None
            raise ApiError(str(error), status=500, code="engine_crash") from None

    def _pause(self) -> float:
        return min(self._streams / _WRITES_PER_SECOND, self._limits.max_stream_delay_s)


def error_response(error: ApiError) -> Response:
    headers = {"Retry-After": str(RETRY_AFTER_S)} if error.status in (429, 503) else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(_dump(error.body()), error.status, headers, media_type="application/json")


async def _off_loop(slow: bool, work: Callable[[], _T]) -> _T:
    """Runs slow work on a thread, and quick work here, since it would only wait for one."""
    return await asyncio.to_thread(work) if slow else work()


def _parse_json(body: bytearray) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise ApiError("the body is nested too deeply", code="invalid_json") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}", code="invalid_json") from None


def _chunks(run: Run, reply: Reply, arrivals: Arrivals) -> list[dict[str, Any]]:
    chunks = []
    for (row, _), deltas in arrivals.deltas.items():
        chunks += reply.delta_chunks(row, run.prompt_token_ids[row], deltas)
    for row in arrivals.whole:
        chunks += reply.result_chunks(row, run.results[row])
    return chunks


def _events(chunks: list[dict[str, Any]]) -> bytes:
    return b"".join(b"data: " + _dump(chunk) + b"\n\n" for chunk in chunks)


def _dump_reply(body: dict[str, Any]) -> bytes:
    """A choice at a time: `json.dumps` holds the GIL, and a reply full of logprobs would stop the engine."""
    rest = _dump({key: value for key, value in body.items() if key != "choices"})
    return b'%s,"choices":[%s]}' % (rest[:-1], b",".join(map(_dump, body["choices"])))


def _dump(value: dict[str, Any]) -> bytes:
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
