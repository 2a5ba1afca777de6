"""A three-step recipe with `until`, on an engine that costs nothing: under random kills, and at scale.

    python benchmarks/recipe.py kills [--kills 20] [--storage disk s3]
    python benchmarks/recipe.py scale [--rows 100000 1000000]

`kills` sends SIGKILL to actors and drivers, on disk with two actors and on S3 (a moto server on 127.0.0.1) with one,
and compares every column of every step with an undisturbed run's, whose parts are of another size.

`scale` times the run, its export and its report, and each step's rows a second beside a plain job's. Peak memory is
that of the largest process, read from /proc, so it needs Linux.
"""

import argparse
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import ray
from chaos import PATIENCE_S, Job, disturb, local_s3, tiny_model
from scale import peak_mib

from draftline import JobConfig, cli
from draftline.actors.cluster import ray_session
from draftline.actors.worker import Loader
from draftline.decoding.types import Candidate, Request, Result, Update
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines import job
from draftline.pipelines.output.folder import OutputFolder
from draftline.pipelines.output.report import read_report

COMMAND = [sys.executable, __file__, "draftline"]
BYTE_MODEL = "byte-model"
SLOW_BATCH = 4  # a job with this `max_sequences` is slowed down, so that kills find it at work
STEPS = [
    {
        "name": "solve",
        "template": "{{ question }}",
        "columns": {"guess": r"regexp_extract(content, '(\d+)\D*$', 1)::INT"},
        "keep": "finish_reason = 'stop' AND guess % 10 > 0",
        "until": {"kept": 1, "max_n": 4},
    },
    {
        "name": "judge",
        "template": "Is {{ solve.guess }} the answer to {{ question }}",
        "columns": {"place": "row_number() OVER (PARTITION BY root_id ORDER BY score DESC)"},
        "keep": "place = 1",
    },
    {"name": "final", "template": "Check it: {{ solve.content }} {{ judge.content }}"},
]


class Engine:
    """Each reply follows from the id, the index and the prompt. With `pause`, each takes that long."""

    def __init__(self, pause: float) -> None:
        self.pause, self.waiting = pause, list[Request]()
        self.add, self.cancel, self.stats, self.close = (
            self.waiting.append,
            self.waiting.remove,
            dict,
            self.waiting.clear,
        )

    @property
    def busy(self) -> bool:
        return bool(self.waiting)

    def step(self) -> list[Update]:
        requests = self.waiting[: 1 if self.pause else None]
        del self.waiting[: len(requests)]
        if self.pause:
            time.sleep(self.pause)
        return [Update(request, result=self.answer(request)) for request in requests]

    def answer(self, request: Request) -> Result:
        def candidate(index: int) -> Candidate:
            key = zlib.crc32(f"{request.id} {index} {sum(request.prompt_token_ids)}".encode()) % 1000
            columns = ([key] * 16, [-0.5] * 16, [-0.5] * 16, -8.0, -key / 100, "stop", request.prompt_token_ids)
            return Candidate(request.id, index, f"The answer is {key}.", *columns)

        return Result(request.id, [candidate(index) for index in request.sample_indices])


class FreeLoader(Loader):
    def checkpoint(self, config: JobConfig) -> Checkpoint:
        return (ByteCheckpoint if config.model.name.endswith(BYTE_MODEL) else Checkpoint).open(config.model)

    def engine(self, config: JobConfig) -> Engine:
        return Engine(0.01 if config.engine.max_sequences == SLOW_BATCH else 0)


class ByteTokenizer:
    chat_template = bos_token_id = None

    def encode(self, text: str, **options: object) -> list[int]:
        return list(text.encode())


class ByteCheckpoint(Checkpoint):
    tokenizer = ByteTokenizer()


def write_job(folder: Path, rows: int, model: str | None, **settings: object) -> str:
    model = model or tiny_model(folder / BYTE_MODEL)
    with (folder / "sums.jsonl").open("w") as file:
        for number in range(rows):
            file.write(json.dumps({"id": f"row-{number}", "question": f"What is {number} plus {number % 97}?"}) + "\n")
    path = folder / "job.yaml"
    path.write_text(json.dumps({"model": model, "input": {"paths": [str(folder / "sums.jsonl")]}} | settings))
    return str(path)


class RecipeJob(Job):
    def parts(self) -> list[str]:
        return [name for step in STEPS for name in (self.output / step["name"]).names() if name.startswith("part-")]

    def finish(self) -> list[list[dict]]:
        if self.driver.wait(PATIENCE_S):
            raise SystemExit(f"the job failed:\n{self.log.read_text()[-2000:]}")
        folders = [OutputFolder.open(str(self.output / step["name"])) for step in STEPS]
        return [pa.concat_tables(folder.tables()).to_pylist() for folder in folders]


def kills(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no driver is left behind
    rng, passed = random.Random(arguments.seed), True
    with tempfile.TemporaryDirectory() as scratch, local_s3(), ray_session("local"), contextlib.ExitStack() as jobs:
        folder = Path(scratch)
        cluster = {"address": ray.get_runtime_context().gcs_address, "cpus_per_actor": 0.5}
        steps = [STEPS[0] | {"decoding": {"n": 2}, "until": {"kept": 3, "max_n": 8}}, *STEPS[1:]]
        path = write_job(folder, 25 * arguments.kills, arguments.model, steps=steps, cluster=cluster)

        def start(output: str, *settings: str) -> RecipeJob:
            started = RecipeJob(
                [*COMMAND, "run", path, *(f"--set={each}" for each in settings)], output, folder / "log"
            )
            jobs.callback(started.stop)
            return started

        expected = start(str(folder / "undisturbed")).finish()
        for storage in arguments.storage:
            output, actors = ("s3://chaos/out", 1) if storage == "s3" else (str(folder / "out"), 2)
            slow = f"engine.max_sequences={SLOW_BATCH}"
            disturbed = start(output, slow, f"cluster.actors={actors}", "output.rows_per_part=5")
            made = disturb(disturbed, arguments.kills, rng)
            same = disturbed.finish() == expected
            print(
                f"{storage}, {actors} actor(s): {made['actor']} actor kills, {made['driver']} driver kills; "
                f"{' + '.join(f'{len(rows):,}' for rows in expected)} rows, {'all the same' if same else 'DIFFERENT'}",
                flush=True,
            )
            passed &= same
    sys.exit(0 if passed else 1)


def watched(*arguments: object) -> tuple[float, float]:
    """One command's seconds, and the peak memory in MiB of its driver or its largest actor."""
    started, peak = time.perf_counter(), 0.0
    program = COMMAND if arguments[0] == "run" else [sys.executable, "-m", "draftline.cli"]
    command = subprocess.Popen([*program, *map(str, arguments)], stdout=sys.stderr)
    while command.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            driver = psutil.Process(command.pid)
            actors = [child for child in driver.children(recursive=True) if "MapWorker" in child.name()]
            peak = max(peak, *map(peak_mib, [driver, *actors]))
        with contextlib.suppress(subprocess.TimeoutExpired):
            command.wait(1 if arguments[0] == "run" else 0.2)
    if command.returncode:
        raise SystemExit(f"draftline {arguments[0]} failed")
    return time.perf_counter() - started, peak


def measure(folder: Path, rows: int, arguments: argparse.Namespace) -> dict[str, float]:
    cluster = {"address": "local", "actors": arguments.actors}
    path, out = write_job(folder, rows, arguments.model, steps=STEPS, cluster=cluster), folder / "out"
    commands = {
        "run": ("run", path, "--output", out),
        "export": ("export", out, "--format", "messages" if arguments.model else "jsonl", "--to", folder / "all.jsonl"),
        "report": ("report", out),
    }
    figures: dict[str, float] = {}
    for name, command in commands.items():
        figures[f"{name}, s"], figures[f"{name}, MiB"] = watched(*command)
    figures["all three, s"] = sum(figures[f"{name}, s"] for name in commands)
    figures |= {f"{name}, rows/s": step.rows_done / step.seconds for name, step in read_report(out).steps.items()}
    if rows == arguments.rows[0]:
        plain = ("--set", "steps=null", "--set", "input.template='{{ question }}'")
        watched("run", path, "--output", folder / "plain", *plain)
        figures["a plain job, rows/s"] = rows / read_report(folder / "plain").seconds
    return figures


def scale(arguments: argparse.Namespace) -> None:
    runs = []
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(measure(Path(folder), rows, arguments))
    print(f"{'source rows':22}" + "".join(f"{rows:>12,}" for rows in arguments.rows) + f"{'ratio':>8}")
    for name, few in runs[0].items():
        values = [run[name] for run in runs if name in run]
        print(
            f"{name:22}"
            + "".join(f"{value:>12,.1f}" for value in values)
            + f"{values[-1] / few:>8.2f}" * (len(values) > 1)
        )


def main() -> None:
    if sys.argv[1:2] == ["draftline"]:  # the command line, on the engine above
        del sys.argv[1]
        job.run_job = partial(job.run_job, _loader=FreeLoader())
        return cli.main()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["kills", "scale"])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--storage", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--model", help="use its tokenizer and chat template, in place of a token for each byte")
    arguments = parser.parse_args()
    return (kills if arguments.check == "kills" else scale)(arguments)


if __name__ == "__main__":
    main()
