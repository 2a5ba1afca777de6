"""Jobs against a mock of a provider on 127.0.0.1: how busy they keep it, and what kills cost.

    python benchmarks/api.py [rate] [limit] [kills] [--seconds 20] [--kills 20]

rate   One actor with 256 requests in flight, and a second of latency.
limit  Two actors under a rate limit that they are not told, as a token bucket and as a count for each second.
kills  SIGKILLs of actors and drivers. Exits with 1 if a row is lost or doubled, or a stored reply is asked for again.

Rates are taken at the server, from its first request to its last reply, so they leave out Ray's start.
"""

import argparse
import asyncio
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import ray
from aiohttp import web

from draftline.actors.cluster import ray_session

IN_FLIGHT = 256
LIMIT_PER_S = 50
KILLS_PER_DRIVER_KILL = 5
PATIENCE_S = 300
FILLER = "word " * 200


def token_bucket() -> Callable[[], bool]:
    tokens, then = float(LIMIT_PER_S), time.monotonic()

    def allows() -> bool:
        nonlocal tokens, then
        now = time.monotonic()
        tokens, then = min(tokens + (now - then) * LIMIT_PER_S, LIMIT_PER_S), now
        tokens -= (allowed := tokens >= 1)
        return allowed

    return allows


def count_for_each_second() -> Callable[[], bool]:
    counts: Counter[int] = Counter()

    def allows() -> bool:
        counts[second := int(time.monotonic())] += 1
        return counts[second] <= LIMIT_PER_S

    return allows


class Provider:
    def __init__(self, latency: Callable[[], float], allows: Callable[[], bool] = lambda: True) -> None:
        self.latency, self.allows = latency, allows
        self.asked: list[str] = []
        self.throttled = 0
        self.first = self.last = 0.0

    async def handle(self, request: web.BaseRequest) -> web.Response:
        prompt = (await request.json())["messages"][0]["content"]
        self.first = self.first or time.monotonic()
        if not self.allows():
            self.throttled += 1
            return web.json_response({"error": {"message": "slow down"}}, status=429, headers={"Retry-After": "1"})
        self.asked.append(prompt)
        await asyncio.sleep(self.latency())
        self.last = time.monotonic()
        choice = {"message": {"role": "assistant", "content": f"{prompt} {FILLER}"}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 200}})

    @contextlib.contextmanager
    def serving(self) -> Iterator[str]:
        async def start() -> web.ServerRunner:
            await (runner := web.ServerRunner(web.Server(self.handle))).setup()
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
            return runner

        loop = asyncio.new_event_loop()
        runner = loop.run_until_complete(start())
        threading.Thread(target=loop.run_forever, daemon=True).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


class Job:
    """One `draftline run` command, started as often as it takes."""

    def __init__(self, folder: Path, address: str, url: str, rows: int, **sections: dict) -> None:
        self.folder, self.output, self.prompts = folder, folder / "out", [f"q{number}" for number in range(rows)]
        (folder / "in.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in self.prompts))
        settings = {"model": {"name": "mock", "api": {"url": url}}, "input": {"paths": str(folder / "in.jsonl")}}
        settings |= sections | {"cluster": {"address": address, **sections.get("cluster", {})}}
        (folder / "job.yaml").write_text(json.dumps(settings))
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-m", "draftline.cli", "run", self.folder / "job.yaml", "--output", self.output]
        with (self.folder / "log").open("a") as log:
            self.driver = subprocess.Popen(command, stdout=log, stderr=log)

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if self.driver.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"the job ended early or stalled:\n{(self.folder / 'log').read_text()[-2000:]}")
            time.sleep(0.05)

    def stored(self) -> set[str]:
        """The prompts whose replies are in a part or in the journal."""
        found = set()
        for path in self.output.glob("_staged/*/replies/*/[!_]*"):
            with contextlib.suppress(FileNotFoundError):  # its part has just been committed
                found.add(json.loads(path.read_text())["choices"][0]["message"]["content"].split()[0])
        return found | set(self.answered())

    def answered(self) -> list[str]:
        parts = (pq.read_table(path, columns=["content"]) for path in sorted(self.output.glob("part-*.parquet")))
        return [(text or "error").split()[0] for part in parts for text in part["content"].to_pylist()]

    def finish(self) -> None:
        if self.driver.wait(PATIENCE_S):
            raise SystemExit(f"the job failed:\n{(self.folder / 'log').read_text()[-2000:]}")
        if self.answered() != self.prompts:
            raise SystemExit("rows were lost, doubled or failed")


@contextlib.contextmanager
def running(provider: Provider, address: str, rows: int, **sections: dict) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder, provider.serving() as url:
        job = Job(Path(folder), address, url, rows, **sections)
        try:
            yield job
            job.finish()
        finally:
            job.driver.kill()


def rate(address: str, arguments: argparse.Namespace) -> None:
    provider, rows = Provider(lambda: 1.0), IN_FLIGHT * arguments.seconds
    with running(provider, address, rows):
        pass
    reached = rows / (provider.last - provider.first)
    print(f"rate   {rows:,} rows at {reached:.0f} a second, {reached / IN_FLIGHT:.0%} of the possible {IN_FLIGHT}")


def limit(address: str, arguments: argparse.Namespace) -> None:
    for kind, latency in ((token_bucket, 1.0), (count_for_each_second, 0.05)):
        provider, rows = Provider(lambda latency=latency: latency, kind()), LIMIT_PER_S * arguments.seconds
        with running(provider, address, rows, cluster={"actors": 2}):
            pass
        reached = (rows - LIMIT_PER_S) / (provider.last - latency - provider.first)  # less the first burst
        print(
            f"limit  {kind.__name__.replace('_', ' ')}, {latency:g} s of latency: {reached:.1f} a second, "
            f"{reached / LIMIT_PER_S:.0%} of {LIMIT_PER_S}, with {provider.throttled:,} 429s for {rows:,} rows"
        )


def actors() -> list[psutil.Process]:
    """Those of the Ray that this script started."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("ray::MapWorker") and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found


def kills(address: str, arguments: argparse.Namespace) -> None:
    rng, in_flight = random.Random(0), 32
    provider, rows = Provider(lambda: rng.uniform(0.1, 0.5)), 200 * arguments.kills
    snapshots: list[tuple[set[str], int]] = []
    with running(provider, address, rows, engine={"max_sequences": in_flight}, output={"rows_per_part": 100}) as job:
        for number in range(1, arguments.kills + 1):
            enough = len(provider.asked) + rng.randrange(2 * in_flight, 5 * in_flight)
            job.wait_for(lambda enough=enough: len(provider.asked) >= enough)
            victims = actors()
            for victim in victims if number % KILLS_PER_DRIVER_KILL else [job.driver]:
                victim.kill()

            snapshots.append((job.stored(), len(provider.asked)))
            if not number % KILLS_PER_DRIVER_KILL:
                job.driver.wait()
                psutil.wait_procs(victims, PATIENCE_S)  # Ray ends the actors of a driver that is gone
                job.start()
    again = {prompt for stored, asked in snapshots for prompt in stored.intersection(provider.asked[asked:])}
    repaid = len(provider.asked) - rows
    print(
        f"kills  {arguments.kills}, with {in_flight} in flight: all {rows:,} rows once, {len(again)} stored replies "
        f"asked for again, and {repaid / arguments.kills:.1f} requests repeated for each kill"
    )
    if again or repaid > in_flight * arguments.kills:
        raise SystemExit(1)


def main() -> None:
    parts = {each.__name__: each for each in (rate, limit, kills)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    with ray_session("local"):
        for name in arguments.parts:
            parts[name](ray.get_runtime_context().gcs_address, arguments)


if __name__ == "__main__":
    main()
