"""Kill a job's actors and drivers at random, take S3 away, then compare its output with an undisturbed run's.

    python benchmarks/chaos.py [--kills 100] [--storage disk s3] [--outages 2] [--model M]

Each storage gets --kills SIGKILLs. Most hit an actor while it is generating and writing parts; the rest hit one that
is starting, or the driver. S3 is a moto server on 127.0.0.1. In each outage it refuses connections for 30 s, an actor
is killed meanwhile, and the driver must live through it. The engine is a trivial one whose tokens follow from the
row, unless --model names a model for the real one. Exits with 1 if a row is lost, doubled or changed.
"""

import argparse
import contextlib
import json
import logging
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from harness import trivial
from moto.server import ThreadedMotoServer

from draftline.actors.cluster import ray_session
from draftline.pipelines.store.locations import Location

PATIENCE_S = 600
SAMPLES = 2
OUTAGE_S = 30
ROWS_PER_KILL = 50
DELAY_S = 0.2
KILLS_PER_DRIVER_KILL = 20


class Job:
    """One `draftline run` command, started as often as it takes."""

    def __init__(self, command: list[str], output: str, log: Path) -> None:
        self.command, self.output, self.log = [*command, "--output", output], Location.parse(output), log
        self.kill_after_part = trivial.__file__ not in command  # the real engine does not say when it is at work
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.driver = subprocess.Popen(self.command, stdout=log, stderr=log)

    def parts(self) -> list[str]:
        return [name for name in self.output.names() if name.startswith("part-")]

    def wait_for(self, condition) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if self.driver.poll() == 0:
                raise SystemExit("the job finished before the last kill; raise --rows")
            if self.driver.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"the job failed or stalled:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.5)

    def finish(self) -> list[dict]:
        if self.driver.wait(PATIENCE_S):
            raise SystemExit(f"the job failed:\n{self.log.read_text()[-2000:]}")
        parts = [pq.read_table(pa.BufferReader((self.output / name).read())) for name in self.parts()]
        return pa.concat_tables(parts).to_pylist()

    def stop(self) -> None:
        self.driver.kill()
        self.driver.wait()


def actors() -> list[psutil.Process]:
    """Only those of the Ray that this script started."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("ray::MapWorker") and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found


class LocalS3:
    def __init__(self) -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port = 0
        self.start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{self.port}",
            AWS_ACCESS_KEY_ID="fake",
            AWS_SECRET_ACCESS_KEY="fake",
            AWS_EC2_METADATA_DISABLED="true",
        )
        Location.parse("s3://chaos").fs.mkdir("chaos")

    def start(self) -> None:
        """moto keeps its objects in this process, so a new server has the old one's."""
        self.server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.server.start()
        self.port = self.server.get_host_and_port()[1]

    def close(self) -> None:
        self.server.stop()


def kill_an_actor(job: Job, rng: random.Random, *, at_work: bool) -> bool:
    def victims() -> list[psutil.Process]:
        if job.kill_after_part:
            return actors() if not at_work or len(job.parts()) > parts else []
        marker = "at-work" if at_work else "loaded"
        return [actor for actor in actors() if (job.log.parent / f"{marker}-{actor.pid}").exists() == at_work]

    parts = len(job.parts()) if at_work and job.kill_after_part else 0
    if at_work:
        job.wait_for(victims)
    time.sleep(rng.uniform(0, 0.3))
    try:
        rng.choice(victims()).kill()
    except (IndexError, psutil.NoSuchProcess):  # none is starting, or it went with its driver
        return False
    return True


def disturb(job: Job, kills: int, s3: LocalS3, outages: int, rng: random.Random, minutes: float = math.inf) -> Counter:
    made: Counter = Counter()
    deadline = time.monotonic() + 60 * minutes
    outages_left = [kills * (number + 1) // (outages + 1) for number in range(outages)]
    while (count := made["actor"] + made["driver"]) < kills and time.monotonic() < deadline:
        if outages_left and count >= outages_left[0]:
            del outages_left[0]
            before = len(job.parts())
            job.wait_for(lambda before=before: len(job.parts()) > before)
            s3.close()
            time.sleep(OUTAGE_S / 2)
            rng.choice(actors()).kill()
            made.update(actor=1, outage=1)
            time.sleep(OUTAGE_S / 2)
            s3.start()
        elif count % KILLS_PER_DRIVER_KILL == KILLS_PER_DRIVER_KILL - 1:
            job.stop()
            job.start()
            made["driver"] += 1
            time.sleep(2)  # until its actors have gone too
        else:
            made["actor"] += kill_an_actor(job, rng, at_work=rng.random() < 0.7)
        print(dict(made), file=sys.stderr, flush=True)
    return made


def compare(rows: list[dict], expected: list[dict]) -> tuple[int, int, int]:
    """How many rows are lost, doubled, and changed in any column."""
    wanted = {(row["id"], row["index"]): row for row in expected}
    keys = Counter((row["id"], row["index"]) for row in rows)
    changed = sum(wanted.get((row["id"], row["index"])) != row for row in rows)
    return len(wanted.keys() - keys.keys()), keys.total() - len(keys), changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--storage", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--outages", type=int, default=2)
    parser.add_argument("--minutes", type=float, default=math.inf, help="make no more kills on a storage after this")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--model")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no driver is left behind
    rng, rows, passed = random.Random(arguments.seed), arguments.rows or ROWS_PER_KILL * arguments.kills, True
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(LocalS3()) as s3,
        ray_session("local"),
        contextlib.ExitStack() as jobs,
    ):
        folder = Path(scratch)
        prompts = (json.dumps({"prompt": f"Tell me about the number {number}."}) for number in range(rows))
        (folder / "prompts.jsonl").write_text("\n".join(prompts))
        settings = {
            "model": arguments.model or trivial.byte_model(folder / "model"),
            "input": {"paths": [str(folder / "prompts.jsonl")]},
            "output": {"rows_per_part": 7},
            "decoding": {"n": SAMPLES, "max_tokens": 64},
            "engine": {"max_sequences": 4, "kv_cache_gib": 0.25, "device": "cpu"},
            "cluster": {"address": ray.get_runtime_context().gcs_address, "actors": 4},
        }
        (folder / "job.yaml").write_text(json.dumps(settings))
        draftline = [sys.executable, "-m", "draftline.cli"] if arguments.model else trivial.command(folder, DELAY_S)

        def start(output: str, *flags: str) -> Job:
            job = Job([*draftline, "run", str(folder / "job.yaml"), *flags], output, folder / "log")
            jobs.callback(job.stop)
            return job

        (folder / "hurry").touch()
        expected = start(str(folder / "undisturbed"), "--set=cluster.actors=1").finish()
        if len(expected) != rows * SAMPLES:
            raise SystemExit("the undisturbed run has error rows")
        for storage in arguments.storage:
            (folder / "hurry").unlink()
            job = start("s3://chaos/out" if storage == "s3" else str(folder / "out"))
            made = disturb(
                job, arguments.kills, s3, arguments.outages if storage == "s3" else 0, rng, arguments.minutes
            )
            (folder / "hurry").touch()
            lost, doubled, changed = compare(job.finish(), expected)
            print(
                f"{storage}: {made['actor']} actor kills, {made['driver']} driver kills, {made['outage']} outages; "
                f"of {len(expected):,} rows, {lost} lost, {doubled} doubled, {changed} changed",
                flush=True,
            )
            passed &= not (lost or doubled or changed)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
