"""Faults that pass, that fail a row and that stop everything, and the limits on what is asked."""

import asyncio
import http.server
import threading
import time

import pytest
from aiohttp import web

from draftline.configs.api import ApiConfig
from draftline.engine.api.faults import Fault, StoppedError
from draftline.engine.api.limits import Meter, Spending
from draftline.errors import RefusedError
from tests.provider import Provider, completion, echo, failure, question

KEY = "sk-test-0123456789"


def chats(count):
    return [[{"role": "user", "content": str(number)}] for number in range(count)]


def gemini(message, **fields):
    error = {"code": 400, "message": message, "status": "INVALID_ARGUMENT", **fields}
    return web.json_response([{"error": error}], status=400)


def slowly(answer, seconds):
    async def slow(body):
        await asyncio.sleep(seconds)
        return answer(body)

    return slow


PASSING = {
    **{str(status): lambda status=status: failure(status) for status in (408, 409, 429, 500, 503, 529)},
    "azure's headers": lambda: failure(429, headers={"retry-after": "-1", "x-ratelimit-reset-tokens": "-1"}),
    "a proxy's page": lambda: web.Response(status=502, text="<html>Bad gateway</html>"),
    "hanging up": lambda: None,
    "half a body": lambda: web.Response(text='{"choices": [{"mess'),
    "no choices": lambda: {"choices": []},
    "an error in a 200": lambda: {"error": {"code": 502, "message": "the provider is down"}},
    "an error in a choice": lambda: completion("Par", "error", choice={"error": {"code": 429, "message": "busy"}}),
    "finish_reason error": lambda: completion("Par", "error"),
    "no answer in time": lambda: asyncio.sleep(5),
}


@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_waited_out(provider, connect, fault):
    provider.script(PASSING[fault]())
    [result] = connect(timeout_s=0.3 if fault == "no answer in time" else 60).generate(chats(1))
    assert result.candidates[0].text == "re: 0" and len(provider.seen) >= 2


def test_retry_after_is_obeyed(provider, connect):
    provider.script(failure(429, headers={"Retry-After": "0.3"}))
    connect().generate(chats(1))
    assert provider.seen[1].time - provider.seen[0].time >= 0.3
    assert Fault.of(429, {"retry-after": "Fri, 31 Dec 2100 23:59:59 GMT"}, "").retry_after > 10**6


STOPPING = {
    "check the key": lambda: failure(401, f"Incorrect API key provided: {KEY}"),
    "HTTP 403": lambda: failure(403),
    "HTTP 402.*quota": lambda: {"error": {"code": 402, "message": "Insufficient credits"}},
    "HTTP 429.*quota": lambda: failure(429, code="insufficient_quota"),
    "model.name": lambda: failure(404, code="model_not_found"),
    "not valid.*check the key": lambda: gemini("API key not valid.", details=[{"reason": "API_KEY_INVALID"}]),
    "sent as top_k": lambda: failure(400, param="top_k", code="unknown_parameter"),
    "Unrecognized.*sent as top_k": lambda: failure(400, "Unrecognized request argument supplied: top_k"),
    "sent as max_completion": lambda: failure(400, param="max_completion_tokens", code="unsupported_parameter"),
    "sent as seed": lambda: gemini('Invalid JSON payload received. Unknown name "seed": Cannot find field.'),
    "sent as frequency_penalty": lambda: gemini('Unknown name "frequency_penalty": Cannot find field.'),
    "sent as temperature": lambda: failure(400, param="temperature", code="unsupported_value"),
    "sent as stop": lambda: failure(400, param="stop", code="unsupported_parameter"),
    "sent as logprobs": lambda: failure(400, "Asked for 30, but at most 20 are allowed", param="logprobs"),
    "pause of 86,400": lambda: failure(429, headers={"Retry-After": "86400"}),
}


@pytest.mark.parametrize("cause", STOPPING)
def test_what_no_row_can_get_past_stops_at_once(provider, connect, monkeypatch, cause):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    provider.answer = lambda body: STOPPING[cause]()
    llm = connect(key_env="TEACHER_KEY", engine={"max_sequences": 4})
    with pytest.raises(RefusedError, match=cause) as stopped:
        llm.generate(
            chats(50), top_k=5, seed=1, max_tokens=9, frequency_penalty=1, temperature=0, stop="x", top_logprobs=30
        )
    assert len(provider.seen) <= 4 and provider.seen[0].headers["Authorization"] == f"Bearer {KEY}"
    assert KEY not in str(stopped.value)
    provider.answer = echo
    assert not llm.generate(chats(1))[0].error


FAILING = [
    ("prompt_too_long", lambda: failure(400, code="context_length_exceeded", param="messages")),
    ("prompt_too_long", lambda: web.Response(status=413, text="too large")),
    ("rejected", lambda: failure(400, "'max_completion_tokens' is too large", param="max_completion_tokens")),
    ("rejected", lambda: gemini("Could not stop reading this prompt.")),
    ("rejected", lambda: web.json_response({"detail": [{"loc": ["body", "messages"]}]}, status=422)),
    ("content_filter", lambda: failure(400, code="content_filter", param="prompt")),
]


@pytest.mark.parametrize(("code", "fault"), FAILING)
def test_a_rejected_row_fails_alone(provider, connect, code, fault):
    provider.answer = lambda body: fault() if question(body) == "0" else echo(body)
    results = connect().generate(chats(3), max_tokens=9, stop="x")
    assert [result.error_code for result in results] == [code, None, None] and len(provider.seen) == 3


def test_a_redirect_is_not_followed(provider, connect):
    with Provider() as other:
        provider.answer = lambda body: web.Response(status=307, headers={"Location": f"{other.url}/chat/completions"})
        with pytest.raises(RefusedError, match="redirects are not followed"):
            connect().generate(chats(1))
        assert not other.seen


def test_a_proxys_password_stays_out_of_its_error(provider, connect, monkeypatch):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_error(407)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("https_proxy", f"http://ann:SeCrEt@127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(StoppedError, match="407") as stopped:
            connect(url=provider.url.replace("http", "https"), patience_s=0.05).generate(chats(1))
        proxy.shutdown()
    assert "SeCrEt" not in str(stopped.value)


def test_a_long_outage_stops_and_a_row_that_breaks_the_server_fails(provider, connect):
    provider.answer = lambda body: failure(503)
    with pytest.raises(StoppedError, match="patience_s"):
        connect(patience_s=0.1).generate(chats(2))
    provider.answer = slowly(lambda body: failure(500) if question(body) == "0" else echo(body), 0.005)
    results = connect(patience_s=0.5, engine={"max_sequences": 2}).generate(chats(60))
    assert [result.error_code for result in results] == ["server_error"] + [None] * 59


def test_replies_in_flight_at_a_stop_reach_the_caller(provider, connect):
    async def answer(body):
        if question(body) == "3":
            return failure(402)
        await asyncio.sleep(0.1 * (question(body) != "0"))
        return echo(body)

    provider.answer = answer
    with pytest.raises(StoppedError) as stopped:
        connect().generate(chats(6))
    assert {result.id for result in stopped.value.results} == set(provider.questions) - {"3"}


def test_256_requests_are_in_flight(provider, connect):
    full = asyncio.Event()

    async def answer(body):
        if provider.in_flight == 256:
            full.set()
        await asyncio.wait_for(full.wait(), 60)
        return echo(body)

    provider.answer = answer
    results = connect().generate(chats(300))
    assert [result.candidates[0].text for result in results] == [f"re: {number}" for number in range(300)]
    assert provider.most_in_flight == 256


def test_concurrency_falls_to_what_the_server_takes(provider, connect):
    serving = []

    async def answer(body):
        if len(serving) == 8:
            return failure(429)
        serving.append(body)
        await asyncio.sleep(0.01)
        return echo(body) if serving.pop() else None

    provider.answer = answer
    llm = connect(engine={"max_sequences": 64})
    assert not any(result.error for result in llm.generate(chats(300)))
    assert 0 < llm.stats()["throttled_requests"] < 300


def test_a_stated_rate_is_kept(provider, connect):
    started = time.monotonic()
    connect(requests_per_minute=3000).generate(chats(11))
    assert provider.seen[-1].time - started >= 0.2


@pytest.mark.parametrize("decoding", [{}, {"max_tokens": 5}])
def test_a_budget_is_overrun_by_less_than_one_reply(provider, connect, decoding):
    provider.answer = slowly(echo, 0.01)
    with pytest.raises(StoppedError, match="max_total_tokens") as stopped:
        connect(max_total_tokens=1000).generate(chats(200), **decoding)
    assert len(provider.seen) == len(stopped.value.results) == 67 and provider.most_in_flight > 1  # 15 tokens each


def test_thinking_that_only_the_total_shows_counts_against_the_budget(provider, connect):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 500}
    provider.answer = lambda body: echo(body) | {"usage": usage}
    with pytest.raises(StoppedError, match="max_total_tokens"):
        connect(max_total_tokens=1000).generate(chats(9))
    assert len(provider.seen) == 2


def test_the_meter_counts_all_clients_and_earlier_runs():
    meter, api = Meter(paid=50), ApiConfig(url="http://127.0.0.1/v1", max_total_tokens=100, requests_per_minute=1)
    assert meter.admit(Spending("a", 0, 0), 30, api) == 0
    assert meter.admit(Spending("b", 0, 0), 30, api) == "wait"
    meter.spend(Spending("a", 20, 0))
    assert 50 < meter.admit(Spending("b", 0, 0), 30, api) <= 60
    assert meter.admit(Spending("b", 30, 0), 30, api) == "spent"
