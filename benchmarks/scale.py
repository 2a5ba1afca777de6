"""How a job grows with its rows, its actors and its parts, when the engine costs no CPU.

    python benchmarks/scale.py rows [--rows 100000 1000000] [--actors 2] [--chat]
    python benchmarks/scale.py actors [--actors 16] [--delay 0.02] [--seconds 20]
    python benchmarks/scale.py tail [--actors 8] [--rows 40000] [--seconds 20] [--seeds 0 1 2]
    python benchmarks/scale.py parts [--parts 100000] [--seconds 15]

Everything but the engine is real: one JSON Lines file, a private Ray, and Parquet parts on disk. Each row gets 16
tokens. `rows` uses a model's tokenizer, and the others read bytes. Peak memory is read from /proc, so this needs Linux.
"""

import argparse
import contextlib
import json
import math
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import pyarrow.parquet as pq
from harness import trivial


class Job:
    def __init__(self, folder: Path, rows: int, delay_s: float, sections: dict, costs: Sequence[float]) -> None:
        self.folder, self.output, self.rows = folder, folder / "out", rows
        with (folder / "prompts.jsonl").open("w") as file:
            for number in range(rows):
                cost = f"*{costs[number]}" if costs else ""
                row = {"id": f"row-{number}{cost}", "prompt": f"What is {number} plus {number % 97}?"}
                file.write(json.dumps(row) + "\n")
        (folder / "job.yaml").write_text(json.dumps({"model": trivial.byte_model(folder / "model")} | sections))
        paths = ["--input", folder / "prompts.jsonl", "--output", self.output, "--set", "cluster.address=local"]
        self.started = time.time()
        command = [*trivial.command(folder, delay_s), "run", folder / "job.yaml", *paths]
        self.driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
        self.driver_mib = self.actor_mib = 0.0

    def parts(self) -> list[Path]:
        return list(self.output.glob("part-*.parquet"))

    def watch(self, until: Callable[[], object] = lambda: False) -> None:
        while self.driver.poll() is None and not until():
            with contextlib.suppress(psutil.Error, OSError):
                self.driver_mib = max(self.driver_mib, peak_mib(self.driver))
                workers = [child for child in self.driver.children(recursive=True) if "MapWorker" in child.name()]
                self.actor_mib = max([self.actor_mib, *map(peak_mib, workers)])
            time.sleep(1)
        if self.driver.returncode:
            raise SystemExit("the job failed")

    def finish(self) -> float:
        """Returns when its last part was written."""
        self.watch()
        if len(pq.read_table(self.output, columns=["id"])["id"].unique()) != self.rows:
            raise SystemExit("the job did not write every row")
        return max(part.stat().st_mtime for part in self.parts())

    def release(self, actors: int) -> float:
        """Lets a held job go once every actor has rows, since here they start on the same few cores. Returns when."""
        self.watch(until=lambda: len(self.loads()) == actors)
        (self.folder / "hold").unlink()
        return time.time()

    def loads(self) -> list[float]:
        return [path.stat().st_mtime for path in self.folder.glob("loaded-*")]


@contextlib.contextmanager
def started(
    rows: int, delay_s: float = 0, *, held: bool = False, costs: Sequence[float] = (), **sections: object
) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        if held:
            Path(folder, "hold").touch()
        if costs:
            Path(folder, "one-is-slow").touch()
        job = Job(Path(folder), rows, delay_s, sections, costs)
        try:
            yield job
        finally:
            if job.driver.poll() is None:
                job.driver.terminate()
                job.driver.wait()


def peak_mib(process: psutil.Process) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


def by_rows(arguments: argparse.Namespace) -> None:
    sections = {"model": arguments.model, "input": {"chat": arguments.chat}, "cluster": {"actors": arguments.actors}}
    for rows in arguments.rows:
        with started(rows, **sections) as job:
            job.watch()
            whole = time.time() - job.started
            running = job.finish() - min(job.loads())
        print(
            f"{rows:,} rows: {whole:.0f} s, {rows / whole:,.0f} rows/s, or {rows / running:,.0f} once an engine is up; "
            f"the driver peaks at {job.driver_mib:.0f} MiB and an actor at {job.actor_mib:.0f} MiB"
        )


def by_actors(arguments: argparse.Namespace) -> None:
    rates = []
    for actors in (1, arguments.actors):
        rows = round(actors * arguments.seconds / arguments.delay)
        with started(rows, arguments.delay, held=True, cluster={"actors": actors}) as job:
            released = job.release(actors)
            rates.append(rows / (job.finish() - released))
        print(f"{actors} actor(s): {rates[-1]:,.1f} rows/s, after {released - job.started:.0f} s of start-up")
    print(f"{rates[1] / rates[0] / arguments.actors:.1%} of {arguments.actors} times one actor's rate")


def by_tail(arguments: argparse.Namespace) -> None:
    """One actor is slow, and each run of 500 rows has a cost of its own, from 1 to 30, that nothing shows beforehand.

    In the ideal time, every actor works from the start to the end.
    """
    speed = arguments.actors - 1 + 1 / trivial.SLOWDOWN
    for seed in arguments.seeds:
        rng = random.Random(seed)
        runs = [round(30 ** rng.random(), 1) for _ in range(math.ceil(arguments.rows / 500))]
        costs = [runs[number // 500] for number in range(arguments.rows)]
        delay_s, cluster = arguments.seconds * speed / sum(costs), {"actors": arguments.actors}
        with started(arguments.rows, delay_s, held=True, costs=costs, cluster=cluster) as job:
            released = job.release(arguments.actors)
            seconds = job.finish() - released
            print(f"seed {seed}: {len(job.parts())} parts in {seconds:.1f} s, {seconds / arguments.seconds:.2f}x ideal")


def by_parts(arguments: argparse.Namespace) -> None:
    """Parts of one row. The job is stopped after --seconds of writing them."""
    with started(arguments.parts, output={"rows_per_part": 1}, cluster={"actors": 2}) as job:
        job.watch(until=job.parts)
        first = min(part.stat().st_mtime for part in job.parts())
        staged = max(path.stat().st_mtime for path in job.output.glob("_staged/*/*.arrow"))
        parts, cpu, began = len(job.parts()), sum(job.driver.cpu_times()[:2]), time.time()
        job.watch(until=lambda: time.time() > began + arguments.seconds)
        parts, cpu = len(job.parts()) - parts, sum(job.driver.cpu_times()[:2]) - cpu
        print(
            f"{arguments.parts:,} parts: the first is written {first - staged:.0f} s after staging; the driver peaks "
            f"at {job.driver_mib:.0f} MiB and spends {1000 * cpu / parts:.1f} ms of CPU on each of the next {parts:,}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    rows, actors, tail, parts = map(commands.add_parser, ("rows", "actors", "tail", "parts"))
    rows.set_defaults(run=by_rows)
    rows.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    rows.add_argument("--actors", type=int, default=2)
    rows.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    rows.add_argument("--chat", action="store_true", help="also apply the chat template")
    actors.set_defaults(run=by_actors)
    actors.add_argument("--actors", type=int, default=16)
    actors.add_argument("--delay", type=float, default=0.02, help="seconds for each row")
    actors.add_argument("--seconds", type=float, default=20, help="of work for each actor")
    tail.set_defaults(run=by_tail)
    tail.add_argument("--actors", type=int, default=8)
    tail.add_argument("--rows", type=int, default=40_000)
    tail.add_argument("--seconds", type=float, default=20, help="the ideal time")
    tail.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parts.set_defaults(run=by_parts)
    parts.add_argument("--parts", type=int, default=100_000)
    parts.add_argument("--seconds", type=float, default=15)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
