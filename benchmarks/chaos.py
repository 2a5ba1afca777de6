"""Kill a job's actors and drivers at random, then compare its output with an undisturbed run's.

    python benchmarks/chaos.py [--kills 20] [--storage disk s3] [--model M]

Each storage gets --kills SIGKILLs. Most come just after a part is committed, when others are being generated and
written; the rest come while the job is starting again. The engine is the real one, on a tiny random checkpoint
unless --model names another. S3 is a moto server on 127.0.0.1. Exits with 1 if a row is lost or doubled, or if
under 99.5% of rows are the same.
"""

import argparse
import contextlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from moto.server import ThreadedMotoServer

from draftline.actors.cluster import ray_session
from draftline.pipelines.storage import Location

PATIENCE_S = 600
SAMPLES = 2


class Job:
    """One `draftline run` command, started as often as it takes."""

    def __init__(self, command: list[str], output: str, log: Path) -> None:
        self.command, self.output, self.log = [*command, "--output", output], Location.parse(output), log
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
            time.sleep(0.1)

    def finish(self) -> list[dict]:
        if self.driver.wait(PATIENCE_S):
            raise SystemExit(f"the job failed:\n{self.log.read_text()[-2000:]}")
        parts = [pq.read_table(pa.BufferReader((self.output / name).read())) for name in self.parts()]
        return pa.concat_tables(parts).select(["id", "index", "token_ids"]).to_pylist()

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


def disturb(job: Job, kills: int, rng: random.Random) -> Counter:
    made: Counter = Counter()
    after_progress = False
    while made.total() < kills:
        after_progress = not after_progress or rng.random() < 0.2
        if after_progress:
            before = len(job.parts())
            job.wait_for(lambda before=before: len(job.parts()) > before)
        time.sleep(rng.uniform(0, 0.3 if after_progress else 3))
        victim = rng.choice(["actor", "driver"])
        if victim == "driver":
            job.stop()
            job.start()
        else:
            job.wait_for(actors)
            try:
                rng.choice(actors()).kill()
            except (IndexError, psutil.NoSuchProcess):  # it went with its driver
                continue
        made[victim] += 1
        print(f"kill {made.total()}: {victim}, at {len(job.parts())} parts", file=sys.stderr, flush=True)
    return made


def compare(rows: list[dict], expected: list[dict]) -> tuple[int, int, float]:
    """How many rows are lost and doubled, and the share that are the same."""
    wanted = {(row["id"], row["index"]): row["token_ids"] for row in expected}
    keys = Counter((row["id"], row["index"]) for row in rows)
    same = sum(wanted.get((row["id"], row["index"])) == row["token_ids"] for row in rows)
    return len(wanted.keys() - keys.keys()), keys.total() - len(keys), same / len(wanted)


@contextlib.contextmanager
def local_s3() -> Iterator[None]:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL="http://{}:{}".format(*server.get_host_and_port()),
        AWS_ACCESS_KEY_ID="fake",
        AWS_SECRET_ACCESS_KEY="fake",
        AWS_EC2_METADATA_DISABLED="true",
    )
    Location.parse("s3://chaos").fs.mkdir("chaos")
    try:
        yield
    finally:
        server.stop()


def tiny_model(folder: Path) -> str:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.tiny import make_checkpoint

    return make_checkpoint(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--storage", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--rows", type=int, default=800)
    parser.add_argument("--model")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no driver is left behind
    rng, passed = random.Random(arguments.seed), True
    with tempfile.TemporaryDirectory() as scratch, local_s3(), ray_session("local"), contextlib.ExitStack() as jobs:
        folder = Path(scratch)
        prompts = (json.dumps({"prompt": f"Tell me about the number {number}."}) for number in range(arguments.rows))
        (folder / "prompts.jsonl").write_text("\n".join(prompts))
        settings = {
            "model": arguments.model or tiny_model(folder / "model"),
            "input": {"paths": [str(folder / "prompts.jsonl")]},
            "output": {"rows_per_part": 7},
            "decoding": {"n": SAMPLES, "max_tokens": 64},
            "engine": {"max_sequences": 16, "kv_cache_gib": 0.25},
            "cluster": {"address": ray.get_runtime_context().gcs_address, "cpus_per_actor": 1},
        }
        (folder / "job.yaml").write_text(json.dumps(settings))

        def start(output: str) -> Job:
            job = Job([sys.executable, "-m", "draftline.cli", "run", str(folder / "job.yaml")], output, folder / "log")
            jobs.callback(job.stop)
            return job

        expected = start(str(folder / "undisturbed")).finish()
        if len(expected) != arguments.rows * SAMPLES:
            raise SystemExit("the undisturbed run has error rows")
        for storage in arguments.storage:
            job = start("s3://chaos/out" if storage == "s3" else str(folder / "out"))
            made = disturb(job, arguments.kills, rng)
            lost, doubled, same = compare(job.finish(), expected)
            print(
                f"{storage}: {made['actor']} actor kills, {made['driver']} driver kills; of {len(expected):,} rows, "
                f"{lost} lost, {doubled} doubled, {same:.2%} the same",
                flush=True,
            )
            passed &= not lost and not doubled and same >= 0.995
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
