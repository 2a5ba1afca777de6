"""An OpenAI-compatible server on loopback, whose answers a test scripts."""

import asyncio
import inspect
import threading
import time
from typing import NamedTuple

from aiohttp import web


class Seen(NamedTuple):
    path: str
    headers: dict
    body: dict
    time: float


def question(body):
    return body["messages"][-1]["content"] if "messages" in body else body["prompt"]


def completion(content, finish_reason="stop", *, usage=(10, 5), choice=None, **message):
    choices = [{"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}]
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    return {"choices": [choices[0] | (choice or {})], "usage": counts}


def echo(body):
    text = f"re: {question(body)}"
    return completion(text) if "messages" in body else {"choices": [{"text": text, "finish_reason": "stop"}]}


def failure(status, message="no", headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


class Provider:
    """`answer(body)` gives a reply's JSON, or a whole response. It may be a coroutine function."""

    def __init__(self, answer=echo):
        self.answer, self.seen = answer, []
        self.in_flight = self.most_in_flight = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._runner = web.ServerRunner(self._wait(self._server()), shutdown_timeout=0.01)
        self._wait(self._runner.setup())
        self._wait(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    def __exit__(self, *exception):
        self._wait(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def bodies(self):
        return [each.body for each in self.seen]

    @property
    def questions(self):
        return list(map(question, self.bodies))

    def script(self, *answers):
        """Gives these answers first, and then echoes."""
        left = list(answers)
        self.answer = lambda body: left.pop(0) if left else echo(body)

    def _wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _server(self):
        return web.Server(self._handle)

    async def _handle(self, request):
        body = await request.json()
        self.seen.append(Seen(request.path_qs, dict(request.headers), body, time.monotonic()))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            answer = self.answer(body)
            answer = await answer if inspect.isawaitable(answer) else answer
        finally:
            self.in_flight -= 1
        if answer is None:  # hang up
            request.transport.close()
        return answer if isinstance(answer, web.StreamResponse) else web.json_response(answer)
