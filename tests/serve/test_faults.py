"""Overload, a dead engine and shutdown, on a real Serve instance whose engine the test controls."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
from ray import serve

from draftline.actors.serve.deployment import plan_app
from draftline.configs import Settings
from draftline.endpoint.proxy import PROXY_ENVIRONMENT
from tests.processes import free_port
from tests.serve.faulty import FaultyEngine
from tests.serve.support import MODEL, PATIENCE_S, QUICK_TO_LOAD, Endpoint, wait_for

QUEUE_LIMIT = 8
LONG = {"ignore_eos": True}


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="module")
def endpoint(ray_cluster, tiny, switches):
    limits = {"model_name": MODEL, "queue_limit": QUEUE_LIMIT, "drain_timeout_s": 0.5}
    config = Settings.parse({"model": tiny(), "serve": limits, "cluster": {"cpus_per_actor": 1}, **QUICK_TO_LOAD})
    port = free_port()
    serve.start(
        http_options={"host": "127.0.0.1", "port": port},
        controller_options={"runtime_env": {"env_vars": PROXY_ENVIRONMENT}},
    )
    try:
        serve.run(plan_app(config, partial(FaultyEngine, switches))[0], route_prefix="/llm")
        yield Endpoint(port, "/llm")
    finally:
        serve.shutdown()


@pytest.fixture
def paused(switches):
    (switches / "pause").touch()
    yield switches / "pause"
    (switches / "pause").unlink(missing_ok=True)


def test_at_ten_times_the_queue_limit_each_request_gets_a_result_or_a_429(endpoint, paused):
    with ThreadPoolExecutor(10 * QUEUE_LIMIT) as pool:
        calls = [pool.submit(endpoint.complete, max_tokens=4, extra=LONG) for _ in range(10 * QUEUE_LIMIT)]
        wait_for(lambda: sum(call.done() for call in calls) == 9 * QUEUE_LIMIT)
        assert (endpoint.raw("/health")[0], endpoint.metrics()["held_prompts"]) == (200, QUEUE_LIMIT)
        paused.unlink()
    refused = [call.exception() for call in calls if call.exception()]
    seen = {(type(error), error.code, error.response.headers["retry-after"]) for error in refused}
    assert seen == {(openai.RateLimitError, "queue_full", "1")}
    assert [call.result().usage.completion_tokens for call in calls if not call.exception()] == [4] * QUEUE_LIMIT


def test_a_client_that_leaves_a_plain_request_cancels_it(endpoint, paused):
    body = json.dumps({"prompt": ["a", "b", "c"]})
    with socket.create_connection(("127.0.0.1", endpoint.port)) as client:
        head = f"POST /llm/v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_for(lambda: endpoint.metrics()["waiting_requests"] == 3)
    wait_for(lambda: endpoint.metrics()["waiting_requests"] == endpoint.metrics()["held_prompts"] == 0)


def test_a_request_past_a_limit_gets_a_short_400_and_the_replica_lives(endpoint):
    links = {f"a{number}": {"$ref": f"#/$defs/a{number + 1}"} for number in range(20_000)}
    chain = {"$defs": {**links, "a20000": {"type": "null"}}, "$ref": "#/$defs/a0"}
    replicas = {sample.labels["replica"] for sample in endpoint.samples()}
    for field, value in [
        ("no_repeat_ngram_size", 10**20),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": chain}}),
        ("regex", "a?" * 20_000),
        ("regex", "q7" * 20 + "a?" * 1_000),  # it compiles, and fails part-way
        ("stop", ["x"] * 500_000),
        ("stop", [1] * 1_000_000),
        ("prompt", "word " * 400_000),
    ]:
        status, body = endpoint.raw("/v1/completions", json.dumps({"prompt": "Hello", field: value}).encode())
        assert (status, json.loads(body)["error"]["param"]) == (400, field)
        assert len(body) < 500
    assert {sample.labels["replica"] for sample in endpoint.samples()} == replicas


def test_a_small_request_finishes_while_another_could_fill_every_seat(endpoint):
    with endpoint.complete(["a", "b"], n=128, max_tokens=2000, stream=True, extra=LONG):
        assert endpoint.complete(max_tokens=4, extra=LONG).usage.completion_tokens == 4
        assert endpoint.metrics()["running_requests"] == 2
    wait_for(lambda: endpoint.metrics()["held_prompts"] == 0)


def test_a_dead_engine_fails_its_requests_and_is_replaced(endpoint, switches):
    def replica():
        return {sample.labels["replica"] for sample in endpoint.samples()}

    first, expected = replica(), endpoint.complete(max_tokens=8, seed=1).choices[0].text
    stream = endpoint.complete(max_tokens=2000, n=16, stream=True, extra=LONG)
    (switches / "pause").touch()
    with ThreadPoolExecutor(1) as pool:
        plain = pool.submit(endpoint.complete, max_tokens=2000, extra=LONG)
        wait_for(lambda: endpoint.metrics()["held_prompts"] == 2)
        (switches / "break").touch()
        with pytest.raises(openai.InternalServerError, match="fell off the bus"):
            plain.result()
    # Ray may have withdrawn the replica already; then its successor answers.
    assert endpoint.raw("/health")[0] == 503 or replica() != first
    with pytest.raises(openai.APIError, match="fell off the bus"):
        list(stream)
    for name in ("break", "pause"):
        (switches / name).unlink()
    wait_for(lambda: endpoint.raw("/health")[0] == 200)
    assert replica().isdisjoint(first)
    assert endpoint.complete(max_tokens=8, seed=1).choices[0].text == expected


def test_a_killed_replicas_requests_end_with_openais_error_body(endpoint, switches):
    stream = endpoint.complete(max_tokens=2000, n=16, stream=True, extra=LONG)
    (switches / "pause").touch()
    with ThreadPoolExecutor(1) as pool:
        plain = pool.submit(endpoint.complete, max_tokens=2000, extra=LONG)
        wait_for(lambda: endpoint.metrics()["held_prompts"] == 2)
        (switches / "kill").touch()
        assert (plain.exception().status_code, plain.exception().code) == (500, "replica_lost")
    with pytest.raises(openai.APIError, match="replica was lost"):
        list(stream)
    (switches / "pause").unlink()
    wait_for(lambda: endpoint.raw("/health")[0] == 200)


def test_a_request_that_outlasts_the_drain_gets_a_503(endpoint, paused):
    """It ends the replica, so it is the last test here."""
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(endpoint.complete)
        wait_for(lambda: endpoint.metrics()["held_prompts"] == 1)
        serve.get_app_handle("default").broadcast("drain").results(timeout_s=PATIENCE_S)
        assert (stuck.exception().status_code, stuck.exception().code) == (503, "shutting_down")
    assert endpoint.raw("/health")[0] == 503
    with pytest.raises(openai.InternalServerError, match="shutting down"):
        endpoint.complete()
