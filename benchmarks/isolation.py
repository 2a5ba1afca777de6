"""How much longer a small request and /health take while one heavy request is in flight.

    python benchmarks/isolation.py

It starts a `draftline serve` of its own on loopback, and fails if either is ever more than 2 s slower than when idle.
"""

import argparse
import http.client
import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from serve_load import TIMEOUT_S, server

ALLOWED_DELAY_S = 2
SMALL = {"prompt": "The capital of France is", "max_tokens": 1}
LONG = {"max_tokens": 2000, "ignore_eos": True}


def chained_references(count: int) -> dict[str, Any]:
    links = {f"a{number}": {"$ref": f"#/$defs/a{number + 1}"} for number in range(count)}
    return {"$defs": {**links, f"a{count}": {"type": "null"}}, "$ref": "#/$defs/a0"}


def heavy_bodies() -> dict[str, list[dict[str, Any]]]:
    """The bodies of one case are sent together."""
    words = "Every row is accounted for, and can be reproduced. "
    cases: dict[str, Any] = {
        "no_repeat_ngram_size: 10^20": {"no_repeat_ngram_size": 10**20},
        "no_repeat_ngram_size: 256, repetitive prompt": {"prompt": [40] * 256, "no_repeat_ngram_size": 256, **LONG},
        "20,000 chained $refs": {"json_schema": chained_references(20_000)},
        "regex: a? 20,000 times": {"regex": "a?" * 20_000},
        "regex: a? 4,000 times": {"regex": "a?" * 4_000},
        "100,000 choices": {"choices": [f"label {number}" for number in range(100_000)]},
        "500,000 stop strings": {"stop": [f"s{number}" for number in range(500_000)]},
        "stop: a million integers": {"stop": [1] * 1_000_000},
        "six 2 MB prompts": [{"prompt": words * 40_000}] * 6,
        "a prompt of 15 million characters": {"prompt": words * 300_000},
        "a prompt of 3 million token ids": {"prompt": [1] * 3_000_000},
        "two prompts with n: 128": {"prompt": ["Once", "Twice"], "n": 128, **LONG},
        "500 prompts": {"prompt": [f"{number}:" for number in range(500)], **LONG},
        "n: 128 with 1,000 logprobs": {"n": 128, "logprobs": 1000, "max_tokens": 4, "ignore_eos": True},
    }
    return {
        name: [SMALL | body for body in (case if isinstance(case, list) else [case])] for name, case in cases.items()
    }


class Exchange:
    """One request on a connection of its own. Closing it cancels the request."""

    def __init__(self, address: str, path: str, body: bytes | None = None) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=TIMEOUT_S)
        self._path, self._body = path, body

    def run(self) -> tuple[int, float]:
        """The status and the seconds taken."""
        start = time.perf_counter()
        self._connection.request("POST" if self._body else "GET", self._path, self._body)
        with self._connection.getresponse() as response:
            response.read()
        self._connection.close()
        return response.status, time.perf_counter() - start

    def hang_up(self) -> None:
        if self._connection.sock:
            self._connection.sock.shutdown(socket.SHUT_RDWR)


def probe(address: str, path: str, body: bytes | None, until: float) -> list[float]:
    times: list[float] = []
    while not times or time.perf_counter() < until:
        status, seconds = Exchange(address, path, body).run()
        if status != 200:
            sys.exit(f"{path} answered {status}")
        times.append(seconds)
        time.sleep(0.1)
    return times


def probe_both(address: str, seconds: float) -> list[list[float]]:
    until, targets = time.perf_counter() + seconds, (("/v1/completions", json.dumps(SMALL).encode()), ("/health", None))
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda target: probe(address, *target, until), targets))


def measure(address: str, bodies: list[dict[str, Any]], seconds: float) -> tuple[str, list[float]]:
    """What became of the heavy requests, and the slowest small request and health check beside them."""
    heavy = [Exchange(address, "/v1/completions", json.dumps(body).encode()) for body in bodies]
    with ThreadPoolExecutor(len(heavy)) as pool:
        replies = [pool.submit(exchange.run) for exchange in heavy]
        slowest = [max(times) for times in probe_both(address, seconds)]
        outcome = "still running"
        if all(reply.done() for reply in replies):
            outcome = "{} in {:.2f} s".format(*max(reply.result() for reply in replies))
        for exchange in heavy:
            exchange.hang_up()
    probe_both(address, 0.5)  # lets the engine drop what was cancelled
    return outcome, slowest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=5, help="how long each case is watched")
    parser.add_argument("--only", default="", help="run the cases whose name holds this")
    options = parser.parse_args()
    settings = [f"serve.max_body_bytes={16 * 2**20}", "serve.max_top_logprobs=1000"]
    worst = 0.0
    with server(options.model, settings) as url:
        address = url.removeprefix("http://")
        probe_both(address, 1)
        idle = [median(times) for times in probe_both(address, 2)]
        print("Idle: the small request takes {:.2f} s, and /health {:.2f} s.\n".format(*idle))
        print("| Heavy request | Its answer | Small request | `/health` |\n|---|---|---|---|")
        for name, bodies in heavy_bodies().items():
            if options.only in name:
                outcome, slowest = measure(address, bodies, options.seconds)
                delays = [busy - quiet for busy, quiet in zip(slowest, idle, strict=True)]
                print("| {} | {} | {:+.2f} s | {:+.2f} s |".format(name, outcome, *delays), flush=True)
                worst = max(worst, *delays)
    return int(worst > ALLOWED_DELAY_S)


if __name__ == "__main__":
    sys.exit(main())
