"""Recipes on an engine that costs nothing: one with every kind of step under random kills, and a plain one at scale.

    python benchmarks/recipe.py kills [--kills 20] [--storage disk s3] [--actors 1 2]
    python benchmarks/recipe.py scale [--rows 100000 1000000] [--actors 2]

`kills` sends SIGKILL to actors and drivers all through the job, on disk and on S3 (a moto server on 127.0.0.1). The
recipe has each kind of step that needs no real model, and calls a function that raises, hangs or crashes on some
arguments. Every column of every step is compared with an undisturbed run's, whose parts are of another size.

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
from collections import Counter
from itertools import product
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

ROWS_PER_KILL = 8
ROWS_PER_PART = 4
DELAY_S = 0.04
KILLS_PER_DRIVER_KILL = 4
LAST_KILL_AT = 0.85  # of the parts
FUNCTIONS = """
import os, signal, time

def shaky(number: int) -> int:
    if number % 41 == 0:
        raise ValueError("no such number")
    if number % 149 == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    if number % 251 == 2:
        time.sleep(3600)
    return number % 10
"""
GUESS = {"guess": "token_ids[1]"}
EVERY_KIND = [
    {
        "name": "solve",
        "template": "{{ question }}",
        "decoding": {"n": 2},
        "columns": GUESS,
        "keep": "shaky(guess) > 3",
        "until": {"kept": 1, "max_n": 6},
    },
    {"name": "rival", "from": "input", "template": "Guess: {{ question }}", "columns": GUESS},
    {"name": "pooled", "kind": "union", "from": ["solve", "rival"]},
    {"name": "pieces", "kind": "explode", "items": "range(guess % 4)"},
    {"name": "weighed", "kind": "compute", "columns": {"weight": "shaky(guess + item)"}},
    {"name": "joined", "kind": "gather", "by": "pooled", "columns": {"weights": "string_agg(weight, ' ')"}},
    {"name": "varied", "kind": "dedup", "text": "'The guess is ' || guess % 500"},
    {"name": "clean", "kind": "decontaminate", "text": "input.question", "ngram": 3, "min_overlap": 0.9},
    {"name": "judge", "template": "Is {{ pooled.guess }} worth {{ joined.weights }}?"},
    {"name": "best", "kind": "select", "by": "token_ids[1]", "fraction": 0.8},
    {"name": "final", "template": "Check it: {{ judge.content }} {{ best.rank }}", "decoding": {"n": 2}},
]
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


def question(number: int) -> str:
    return f"What is {number} plus {number % 97}?"


def write_job(folder: Path, rows: int, **sections: object) -> str:
    with (folder / "sums.jsonl").open("w") as file:
        for number in range(rows):
            file.write(json.dumps({"id": f"row-{number}", "question": question(number)}) + "\n")
    settings = {"model": trivial.byte_model(folder / "model"), "input": {"paths": [str(folder / "sums.jsonl")]}}
    (folder / "job.yaml").write_text(json.dumps(settings | sections))
    return str(folder / "job.yaml")


class RecipeJob(chaos.Job):
    def parts(self) -> list[str]:
        names = (name for step in EVERY_KIND for name in (self.output / step["name"]).names())
        return [name for name in names if name.startswith("part-")]

    def finish(self) -> dict[str, list[dict]]:
        if self.driver.wait(chaos.PATIENCE_S):
            raise SystemExit(f"the job failed:\n{self.log.read_text()[-2000:]}")
        folders = {step["name"]: OutputFolder.open(str(self.output / step["name"])) for step in EVERY_KIND}
        return {name: pa.concat_tables(folder.tables()).to_pylist() for name, folder in folders.items()}

    def disturb(self, kills: int, all_parts: int, rng: random.Random) -> Counter:
        """Spreads the kills evenly over the parts, with at least one new part before each."""
        made: Counter = Counter()
        while (number := made.total() + 1) <= kills:
            due = max(len(self.parts()) + 1, LAST_KILL_AT * all_parts * number / kills)
            self.wait_for(lambda due=due: len(self.parts()) >= due)
            if number % KILLS_PER_DRIVER_KILL == 0:
                self.stop()
                self.start()
                made["driver"] += 1
            else:
                with contextlib.suppress(IndexError, psutil.NoSuchProcess):  # between stages there is no actor
                    rng.choice(chaos.actors()).kill()
                    made["actor"] += 1
            print(f"{dict(made)} at {len(self.parts())} of {all_parts} parts", file=sys.stderr, flush=True)
        return made


def write_every_kind(folder: Path, rows: int) -> str:
    test_set = folder / "test.jsonl"
    test_set.write_text("".join(json.dumps({"prompt": question(number)}) + "\n" for number in range(0, rows, 9)))
    (folder / "shaky.py").write_text(FUNCTIONS)
    return write_job(
        folder,
        rows,
        steps=[step | {"against": str(test_set)} if step["name"] == "clean" else step for step in EVERY_KIND],
        functions={"timeout_s": 3},
        output={"max_error_fraction": 0.5},
        engine={"max_sequences": 2, "device": "cpu"},
        cluster={"address": ray.get_runtime_context().gcs_address},
    )


def kills(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no driver is left behind
    rng, rows, passed = random.Random(arguments.seed), ROWS_PER_KILL * arguments.kills, True
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(chaos.LocalS3()),
        ray_session("local"),
        contextlib.ExitStack() as jobs,
    ):
        folder = Path(scratch)
        path = write_every_kind(folder, rows)

        def start(output: str, *settings: str) -> RecipeJob:
            flags = [f"--functions={folder / 'shaky.py'}", *(f"--set={each}" for each in settings)]
            started = RecipeJob([*trivial.command(folder, DELAY_S), "run", path, *flags], output, folder / "log")
            jobs.callback(started.stop)
            return started

        (folder / "hurry").touch()
        expected = start(str(folder / "undisturbed")).finish()
        (folder / "hurry").unlink()
        for name, table in expected.items():
            dropped = Counter(row["error_message"] or row["drop_reason"] for row in table if not row["kept"])
            print(f"{name}: {len(table):,} rows, dropped: {dict(dropped)}", flush=True)
        for storage, actors in product(arguments.storage, arguments.actors):
            output = f"{'s3://chaos' if storage == 's3' else folder}/out-{actors}"
            disturbed = start(output, f"cluster.actors={actors}", f"output.rows_per_part={ROWS_PER_PART}")
            made = disturbed.disturb(arguments.kills, len(EVERY_KIND) * rows // ROWS_PER_PART, rng)
            different = [name for name, table in disturbed.finish().items() if table != expected[name]]
            print(
                f"{storage}, {actors} actor(s): {made['actor']} actor kills, {made['driver']} driver kills; "
                + (f"DIFFERENT in {', '.join(different)}" if different else "every step is the same"),
                flush=True,
            )
            passed &= not different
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
    commands = parser.add_subparsers(required=True)
    killed, scaled = map(commands.add_parser, ("kills", "scale"))
    killed.set_defaults(run=kills)
    killed.add_argument("--kills", type=int, default=20)
    killed.add_argument("--storage", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    killed.add_argument("--actors", type=int, nargs="+", default=[1, 2])
    killed.add_argument("--seed", type=int, default=0)
    scaled.set_defaults(run=scale)
    scaled.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    scaled.add_argument("--actors", type=int, default=2)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
