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
from pathlib import Path

import chaos
import psutil
import pyarrow as pa
import ray
from harness import trivial
from scale import peak_mib

from draftline.actors.cluster import ray_session
from draftline.pipelines.export.status import read_report
from draftline.pipelines.store.folder import OutputFolder

ROWS_PER_KILL = 30
DELAY_S = 0.1
STEPS = [
    {
        "name": "solve",
        "template": "{{ question }}",
        "columns": {"guess": "token_ids[1]", "word": r"regexp_extract(content, '(\w+)\W*$', 1)"},
        "keep": "word = 'answer' AND guess % 10 > 0",
        "until": {"kept": 1, "max_n": 4},
    },
    {
        "name": "judge",
        "template": "Is {{ solve.guess }} the answer to {{ question }}",
        "columns": {"place": "row_number() OVER (PARTITION BY root_id ORDER BY token_ids[1] % 3)"},
        "keep": "place = 1",
    },
    {"name": "final", "template": "Check it: {{ solve.content }} {{ judge.content }}"},
]


def write_job(folder: Path, rows: int, **sections: object) -> str:
    with (folder / "sums.jsonl").open("w") as file:
        for number in range(rows):
            file.write(json.dumps({"id": f"row-{number}", "question": f"What is {number} plus {number % 97}?"}) + "\n")
    settings = {"model": trivial.byte_model(folder / "model"), "input": {"paths": [str(folder / "sums.jsonl")]}}
    (folder / "job.yaml").write_text(json.dumps(settings | sections))
    return str(folder / "job.yaml")


class RecipeJob(chaos.Job):
    def __init__(self, command: list[str], output: str, log: Path) -> None:
        super().__init__(command, output, log)
        self.kill_after_part = True  # a part takes several rounds, so earlier kills would all come before the first

    def parts(self) -> list[str]:
        return [name for step in STEPS for name in self.parts_of(step)]

    def parts_of(self, step: dict) -> list[str]:
        return [name for name in (self.output / step["name"]).names() if name.startswith("part-")]

    def finish(self) -> list[list[dict]]:
        if self.driver.wait(chaos.PATIENCE_S):
            raise SystemExit(f"the job failed:\n{self.log.read_text()[-2000:]}")
        folders = [OutputFolder.open(str(self.output / step["name"])) for step in STEPS]
        return [pa.concat_tables(folder.tables()).to_pylist() for folder in folders]


def kills(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no driver is left behind
    rng, passed = random.Random(arguments.seed), True
    chaos.KILLS_PER_DRIVER_KILL = 4
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(chaos.LocalS3()) as s3,
        ray_session("local"),
        contextlib.ExitStack() as jobs,
    ):
        folder = Path(scratch)
        path = write_job(
            folder,
            ROWS_PER_KILL * arguments.kills,
            steps=[STEPS[0] | {"decoding": {"n": 2}, "until": {"kept": 3, "max_n": 8}}, *STEPS[1:]],
            engine={"max_sequences": 2, "device": "cpu"},
            cluster={"address": ray.get_runtime_context().gcs_address},
        )

        def start(output: str, *settings: str) -> RecipeJob:
            command = [*trivial.command(folder, DELAY_S), "run", path, *(f"--set={each}" for each in settings)]
            started = RecipeJob(command, output, folder / "log")
            jobs.callback(started.stop)
            return started

        (folder / "hurry").touch()
        expected = start(str(folder / "undisturbed")).finish()
        for storage in arguments.storage:
            (folder / "hurry").unlink()
            output, actors = ("s3://chaos/out", 1) if storage == "s3" else (str(folder / "out"), 2)
            disturbed = start(output, f"cluster.actors={actors}", "output.rows_per_part=4")
            made = chaos.disturb(disturbed, arguments.kills, s3, 0, rng)
            parts = " + ".join(str(len(disturbed.parts_of(step))) for step in STEPS)
            (folder / "hurry").touch()
            same = disturbed.finish() == expected
            print(
                f"{storage}, {actors} actor(s): {made['actor']} actor kills, {made['driver']} driver kills, "
                f"by when {parts} parts were written; "
                f"{' + '.join(f'{len(rows):,}' for rows in expected)} rows, {'all the same' if same else 'DIFFERENT'}",
                flush=True,
            )
            passed &= same
    sys.exit(0 if passed else 1)


def watched(folder: Path, *arguments: object) -> tuple[float, float]:
    """One command's seconds, and the peak memory in MiB of its driver or its largest actor."""
    started, peak = time.perf_counter(), 0.0
    program = trivial.command(folder) if arguments[0] == "run" else [sys.executable, "-m", "draftline.cli"]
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
    path, out = write_job(folder, rows, steps=STEPS, cluster=cluster), folder / "out"
    commands = {
        "run": ("run", path, "--output", out),
        "export": ("export", out, "--to", folder / "all.parquet"),
        "report": ("report", out),
    }
    figures: dict[str, float] = {}
    for name, command in commands.items():
        figures[f"{name}, s"], figures[f"{name}, MiB"] = watched(folder, *command)
    figures["all three, s"] = sum(figures[f"{name}, s"] for name in commands)
    figures |= {f"{name}, rows/s": step.rows_done / step.seconds for name, step in read_report(out).steps.items()}
    if rows == arguments.rows[0]:
        plain = ("--set", "steps=null", "--set", "input.template='{{ question }}'")
        watched(folder, "run", path, "--output", folder / "plain", *plain)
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["kills", "scale"])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--storage", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--actors", type=int, default=2)
    arguments = parser.parse_args()
    (kills if arguments.check == "kills" else scale)(arguments)


if __name__ == "__main__":
    main()
