"""Load a `draftline serve` of its own on loopback, and compare it with `LLM` at the same concurrency.

    python benchmarks/serve_load.py PROMPTS.jsonl

Each line of PROMPTS.jsonl has `messages`. Decoding is greedy. Loading and one warm-up batch are not timed.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import openai
from harness.workloads import read_conversations
from prometheus_client.parser import text_string_to_metric_families

Messages = list[dict[str, str]]

OVERLOAD_FACTOR = 10
SHORT_TOKENS = 8
TIMEOUT_S = 300


def warm_up_prompts(count: int) -> list[Messages]:
    return [[{"role": "user", "content": f"Count up from {number}."}] for number in range(count)]


def measure_llm(options: argparse.Namespace, prompts: list[Messages]) -> dict[str, float]:
    import draftline

    with draftline.LLM(options.model, engine={"max_sequences": options.clients}) as llm:
        llm.generate(warm_up_prompts(options.clients), temperature=0, max_tokens=SHORT_TOKENS)
        start = time.perf_counter()
        results = llm.generate(prompts, temperature=0, max_tokens=options.max_tokens)
        seconds = time.perf_counter() - start
    tokens = sum(len(result.candidates[0].token_ids) for result in results)
    return {"tokens": tokens, "tokens_per_s": tokens / seconds}


@contextlib.contextmanager
def server(model: str, settings: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "draftline.cli", "serve", "--model", model, "--port", str(port)]
    command += [f"--set={setting}" for setting in settings]
    environment = {**os.environ, "DRAFTLINE_API_KEY": "", "RAY_ADDRESS": "local"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if line.startswith("Serving at"):
                    break
            else:
                sys.exit("the server did not start")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.communicate()


class Load:
    """Streaming clients, each of which takes the next prompt when its last one ends."""

    def __init__(self, client: openai.AsyncOpenAI, model: str, max_tokens: int) -> None:
        self._client, self._model, self._max_tokens = client, model, max_tokens
        self.outcomes: Counter[str] = Counter()
        self.first_token_s: list[float] = []
        self.tokens = 0
        self.seconds = 0.0

    async def run(self, prompts: list[Messages], clients: int) -> "Load":
        async def work(remaining: Iterator[Messages]) -> None:
            for messages in remaining:
                try:
                    await self._stream(messages)
                    self.outcomes["ok"] += 1
                except openai.RateLimitError:
                    self.outcomes["429"] += 1
                except openai.OpenAIError:
                    self.outcomes["failed"] += 1

        start, shared = time.perf_counter(), iter(prompts)
        await asyncio.gather(*(work(shared) for _ in range(clients)))
        self.seconds = time.perf_counter() - start
        return self

    async def _stream(self, messages: Messages) -> None:
        start = time.perf_counter()
        stream = await self._client.chat.completions.create(
            model=self._model,
            messages=messages,
            temperature=0,
            max_tokens=self._max_tokens,
            stream=True,
            stream_options={"include_usage": True},
        )
        arrivals = [(time.perf_counter(), chunk) async for chunk in stream]
        self.first_token_s.append(arrivals[0][0] - start)
        self.tokens += arrivals[-1][1].usage.completion_tokens


async def measure_server(options: argparse.Namespace, prompts: list[Messages], url: str) -> dict[str, Any]:
    crowd = OVERLOAD_FACTOR * options.clients
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=TIMEOUT_S) as client:
        await Load(client, options.model, SHORT_TOKENS).run(warm_up_prompts(options.clients), options.clients)
        steady = await Load(client, options.model, options.max_tokens).run(prompts, options.clients)
        overload = await Load(client, options.model, SHORT_TOKENS).run(warm_up_prompts(crowd), crowd)
    with urllib.request.urlopen(f"{url}/metrics", timeout=TIMEOUT_S) as page:
        figures = {family.name: family.samples for family in text_string_to_metric_families(page.read().decode())}
    return {
        "tokens": steady.tokens,
        "tokens_per_s": steady.tokens / steady.seconds,
        "first_token_p50_s": np.percentile(steady.first_token_s, 50),
        "first_token_p99_s": np.percentile(steady.first_token_s, 99),
        "outcomes": steady.outcomes,
        "overload_outcomes": overload.outcomes,
        "pages_held": sum(sample.value for sample in figures["draftline_pages_used"]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=32, help="also the server's queue limit")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for the server")
    options = parser.parse_args()
    prompts = read_conversations(options.prompts)

    # In a process of its own, so that its threads and memory are gone before the server starts.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        llm = pool.submit(measure_llm, options, prompts).result()
    with server(options.model, [f"serve.queue_limit={options.clients}", *options.set]) as url:
        served = asyncio.run(measure_server(options, prompts, url))
    print(json.dumps({"llm": llm, "serve": served, "ratio": served["tokens_per_s"] / llm["tokens_per_s"]}, indent=2))
    clean = served["outcomes"]["ok"] == len(prompts) and not served["overload_outcomes"]["failed"]
    return 0 if clean and not served["pages_held"] else 1


if __name__ == "__main__":
    sys.exit(main())
