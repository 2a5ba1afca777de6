"""How the job's time and memory grow with its rows, when the engine costs nothing.

    python benchmarks/scale.py [--rows 100000 1000000] [--actors 2] [--chat]

Everything but the engine is real: one JSON Lines file, the model's tokenizer, a private Ray, and Parquet parts
on disk. Each row gets the same 16 tokens. Peak memory is read from /proc, so this needs Linux.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq

import draftline
from draftline.actors.worker import Loader
from draftline.decoding.types import Candidate, Request, Result, Update

TOKENS = list(range(100, 116))
LOGPROBS = [-0.5] * len(TOKENS)


class TrivialEngine:
    def __init__(self) -> None:
        self.waiting: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self.waiting)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        self.waiting.remove(request)

    def step(self) -> list[Update]:
        requests, self.waiting = self.waiting, []
        return [Update(request, result=self.answer(request)) for request in requests]

    def answer(self, request: Request) -> Result:
        columns = ("An answer.", TOKENS, LOGPROBS, LOGPROBS, -8.0, -0.5, "length", request.prompt_token_ids)
        return Result(request.id, [Candidate(request.id, 0, *columns)])

    def stats(self) -> dict[str, float]:
        return {}

    def close(self) -> None:
        self.waiting.clear()


class TrivialLoader(Loader):
    def engine(self, config: draftline.JobConfig) -> TrivialEngine:
        return TrivialEngine()


def drive(settings: Path) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        report = draftline.run_job(draftline.JobConfig.from_yaml(settings), _loader=TrivialLoader())
    print(report.seconds)


def peak_mib(process: psutil.Process) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0.0


def measure(rows: int, arguments: argparse.Namespace, folder: Path) -> dict[str, float]:
    with (folder / "prompts.jsonl").open("w") as file:
        for number in range(rows):
            file.write(json.dumps({"id": f"row-{number}", "prompt": f"What is {number} plus {number % 97}?"}) + "\n")
    settings = {
        "model": arguments.model,
        "input": {"paths": [str(folder / "prompts.jsonl")], "chat": arguments.chat},
        "output": {"path": str(folder / "out")},
        "cluster": {"address": "local", "actors": arguments.actors},
    }
    (folder / "job.yaml").write_text(json.dumps(settings))
    started = time.perf_counter()
    driver = subprocess.Popen([sys.executable, __file__, "--drive", folder / "job.yaml"], stdout=subprocess.PIPE)
    driver_mib = actor_mib = 0.0
    while driver.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(driver.pid)
            driver_mib = max(driver_mib, peak_mib(process))
            workers = [child for child in process.children(recursive=True) if "MapWorker" in child.name()]
            actor_mib = max([actor_mib, *map(peak_mib, workers)])
        with contextlib.suppress(subprocess.TimeoutExpired):
            driver.wait(1)
    whole = time.perf_counter() - started
    if driver.returncode or len(pq.read_table(folder / "out", columns=["id"])["id"].unique()) != rows:
        raise SystemExit("the job did not write every row")
    running = float(driver.communicate()[0])
    return {"whole command, s": whole, "start-up aside, s": running, "driver, MiB": driver_mib, "actor, MiB": actor_mib}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000], metavar=("FEW", "MANY"))
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--chat", action="store_true", help="also apply the chat template")
    parser.add_argument("--drive", type=Path, help=argparse.SUPPRESS)  # each job has a fresh driver process
    arguments = parser.parse_args()
    if arguments.drive:
        drive(arguments.drive)
        return
    runs = []
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(rows, arguments, Path(folder))
        figures["rows/s, whole command"] = rows / figures["whole command, s"]
        figures["rows/s, start-up aside"] = rows / figures["start-up aside, s"]
        runs.append(figures)
    print(f"{'rows':24}{arguments.rows[0]:>12,}{arguments.rows[1]:>12,}{'ratio':>8}")
    for name, few in runs[0].items():
        print(f"{name:24}{few:>12,.1f}{runs[1][name]:>12,.1f}{runs[1][name] / few:>8.2f}")


if __name__ == "__main__":
    main()
