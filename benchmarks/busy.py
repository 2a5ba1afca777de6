"""The CPU engine's time on a busy machine, as a multiple of its time on an idle one.

    python benchmarks/busy.py
    python benchmarks/busy.py --baseline FOLDER --conditions idle   beside the `draftline` package in FOLDER
    python benchmarks/busy.py --cgroup FOLDER --conditions idle     and under that control group's CPU quota

busy      One process that only spins for each core, wherever the system puts them.
pinned    The same, each held to its own core.
two       Two engines at once. Each run of either counts.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

CONDITIONS = ("idle", "busy", "pinned", "two")
PROMPT_TOKENS = 16
WORKLOADS = {  # rows and their settings
    "batch": (16, {"max_tokens": 32, "ignore_eos": True}),
    "one": (1, {"max_tokens": 96, "ignore_eos": True}),
    "beam": (4, {"max_tokens": 32, "ignore_eos": True, "strategy": "beam", "num_beams": 4}),
    "grammar": (16, {"max_tokens": 32, "regex": "[a-z ]{1000}"}),
}


class Worker:
    """An engine in a process of its own, with OpenMP's default settings."""

    def __init__(self, stack: ExitStack, package: Path | None = None, cgroup: Path | None = None) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
        if package:
            environment["PYTHONPATH"] = str(package)
        command = [sys.executable, __file__, *sys.argv[1:], "--worker"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        self._process = stack.enter_context(process)
        if cgroup:
            (cgroup / "cgroup.procs").write_text(str(process.pid))

    def start(self, workload: str, runs: int = 1) -> None:
        self._process.stdin.write(f"{workload}\n" * runs)
        self._process.stdin.flush()

    def seconds(self) -> float:
        return float(self._process.stdout.readline())

    def run(self, workload: str) -> float:
        time.sleep(0.05)  # so that the last worker's threads have stopped spinning
        self.start(workload)
        return self.seconds()


def work(options: argparse.Namespace) -> None:
    """Time each workload that is named on standard input. The prompts are new each time, so none is cached."""
    import torch  # noqa: F401  (first, as in most programs, so that OpenMP has read its settings already)

    from draftline import LLM

    llm, tokens = LLM(options.model, quantization=options.quantization, speculation={"method": "off"}), random.Random(0)
    for line in sys.stdin:
        rows, decoding = WORKLOADS[line.strip()]
        prompts = [tokens.choices(range(100, 30_000), k=PROMPT_TOKENS) for _ in range(rows)]
        started = time.perf_counter()
        results = llm.generate(prompts, **decoding)
        seconds = time.perf_counter() - started
        if any(len(result.candidates[0].token_ids) != decoding["max_tokens"] for result in results):
            sys.exit("a row has the wrong number of tokens, so the time means nothing")
        print(seconds, flush=True)


@contextmanager
def spinning(*, pinned: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
            if pinned:
                os.sched_setaffinity(process.pid, {core})
        yield


def measure(condition: str, workload: str, runs: int, engines: dict[str, list[Worker]]) -> dict[str, list[float]]:
    """Each contender's seconds. They take turns, except in pairs, which run without a pause."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    if condition == "two":
        for name, pair in engines.items():
            for worker in pair:
                worker.start(workload, runs)
            times[name] = [worker.seconds() for worker in pair for _ in range(runs)]
        return times
    with ExitStack() if condition == "idle" else spinning(pinned=condition == "pinned"):
        for _ in range(runs):
            for name, workers in engines.items():
                times[name].append(workers[0].run(workload))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="int8", choices=["int8", "none"])
    parser.add_argument("--workloads", nargs="+", default=["batch"], choices=WORKLOADS)
    parser.add_argument("--conditions", nargs="+", default=CONDITIONS, choices=CONDITIONS, help="idle always runs")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--baseline", type=Path, help="a folder that holds another version's `draftline` package")
    parser.add_argument("--cgroup", type=Path, help="the folder of a control group that you made, with a CPU quota")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options)
        return

    contenders = {"this": (None, None)} | ({"baseline": (options.baseline, None)} if options.baseline else {})
    if options.cgroup:
        contenders |= {f"{name}, quota": (package, options.cgroup) for name, (package, _) in contenders.items()}
    with ExitStack() as stack:
        count = 2 if "two" in options.conditions else 1
        engines = {name: [Worker(stack, *where) for _ in range(count)] for name, where in contenders.items()}
        for workload in options.workloads:
            for workers in engines.values():
                for worker in workers:
                    worker.run(workload)  # to warm up
            idle: dict[str, float] = {}
            for condition in dict.fromkeys(["idle", *options.conditions]):
                for name, times in measure(condition, workload, options.runs, engines).items():
                    median, worst = statistics.median(times), max(times)
                    own_idle = idle.setdefault(name.removesuffix(", quota"), median)
                    print(
                        f"{workload:8}{condition:7}{name:16} median {median:.3f} s ({median / own_idle:.2f}x), "
                        f"worst {worst:.3f} s ({worst / own_idle:.2f}x)",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
