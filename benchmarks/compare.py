"""Time Draftline, vLLM and transformers side by side on CPU.

    python benchmarks/compare.py FOLDER                           every workload in FOLDER through all three
    python benchmarks/compare.py FOLDER chat edit=draftline,vllm  chosen workloads, each with its own contenders
    python benchmarks/compare.py results.json --chart a.png       report again on saved results

FOLDER holds NAME.jsonl files with a `messages` list on each line. harness/workloads.py has each NAME's settings.

Contenders:
    draftline      default settings
    vllm           compiled, in the environment that `make install-vllm` builds
    transformers   `generate`, in batches of up to 64 sequences sorted by length

Each loads once in a process of its own, warms up, and is suspended while another runs. They take turns, and every
run starts with an empty prefix cache. "Same rows" counts greedy and beam outputs equal to the first contender's.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from harness import report
from harness.contenders import Draftline, Transformers, Vllm
from harness.floor import Floor
from harness.worker import Worker, WorkerError
from harness.workloads import WORKLOADS, Workload, make_workload, read_conversations

from draftline import RefusedError
from draftline.configs import ModelConfig
from draftline.models.checkpoint import Checkpoint

ROOT = Path(__file__).resolve().parents[1]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a folder of workloads, or saved results")
    parser.add_argument("workloads", nargs="*", metavar="NAME[=CONTENDER,...]")
    parser.add_argument("--contenders", default="draftline,vllm,transformers", help="for workloads that name none")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, help="use only each workload's first rows")
    parser.add_argument("--json", type=Path, default=Path("out/compare.json"), help="rewritten after every run")
    parser.add_argument("--chart", type=Path, help="draw a PNG here")
    parser.add_argument("--vllm-python", default=str(ROOT / ".venv-vllm/bin/python"))
    parser.add_argument("--gflops", type=float, help="for the floors; measured if not given")
    parser.add_argument("--pass-ms", type=float, help="a one-token pass, for the floors; measured if not given")
    return parser.parse_intermixed_args()


def known_contenders(arguments: argparse.Namespace) -> dict[str, tuple[str, type]]:
    """Each one's interpreter and class."""
    return {
        "draftline": (sys.executable, Draftline),
        "vllm": (arguments.vllm_python, Vllm),
        "transformers": (sys.executable, Transformers),
    }


def read_plan(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """The contenders of each workload."""
    present = [name for name in WORKLOADS if (arguments.source / f"{name}.jsonl").is_file()]
    if not present:
        raise RefusedError(f"{arguments.source} has no NAME.jsonl for any of: {', '.join(WORKLOADS)}")
    known, plan = known_contenders(arguments), {}
    for entry in arguments.workloads or present:
        name, _, chosen = entry.partition("=")
        if name not in present:
            raise RefusedError(f"no workload {name!r} in {arguments.source}; it has {', '.join(present)}")
        plan[name] = list(dict.fromkeys((chosen or arguments.contenders).split(",")))
        for contender in plan[name]:
            if contender not in known:
                raise RefusedError(f"no contender {contender!r}; choose from {', '.join(known)}")
        if "vllm" in plan[name] and not Path(arguments.vllm_python).exists():
            raise RefusedError(f"{arguments.vllm_python} is missing; run `make install-vllm`, or leave vllm out")
    return plan


def describe_machine() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}"


def start_workers(names: list[str], arguments: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Worker]:
    workers = {}
    for name in names:
        python, contender = known_contenders(arguments)[name]
        log = arguments.json.with_suffix(f".{name}.log")
        workers[name] = Worker(python, contender, {"model": arguments.model}, log)
        stack.callback(workers[name].close)
    for worker in workers.values():
        worker.wait_until_loaded()
    return workers


class Tally:
    """One workload's runs. Its first run sets the floor, and is what the others' tokens are compared with."""

    def __init__(self, workload: Workload, floor: Floor, first_outputs: list) -> None:
        self._reference = first_outputs if workload.temperature == 0 else None
        self.figures = {
            "rows": len(workload.prompts),
            "prompt_tokens": sum(map(len, workload.prompts)),
            "floor_seconds": floor.seconds(workload, first_outputs),
            "runs": {},
        }

    def add(self, contender: str, seconds: float, outputs: list, stats: dict) -> None:
        same = self._reference and sum(ours == theirs for ours, theirs in zip(outputs, self._reference, strict=True))
        tokens = sum(len(candidate) for candidates in outputs for candidate in candidates)
        run = {"seconds": seconds, "tokens": tokens, "same_rows": same, "stats": stats}
        self.figures["runs"].setdefault(contender, []).append(run)


def compare(arguments: argparse.Namespace, results: dict) -> None:
    plan = read_plan(arguments)
    checkpoint = Checkpoint.open(ModelConfig(name=arguments.model), weights=True)
    conversations = {name: read_conversations(arguments.source / f"{name}.jsonl")[: arguments.rows] for name in plan}
    workloads = {name: make_workload(name, conversations[name], checkpoint.tokenizer) for name in plan}
    floor = Floor.measure(checkpoint.weight_files, arguments.gflops, arguments.pass_ms)
    results.update(model=arguments.model, machine=describe_machine(), floor=asdict(floor))
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    tallies: dict[str, Tally] = {}
    with contextlib.ExitStack() as stack:
        print("Loading and warming up", file=sys.stderr)
        workers = start_workers(sorted({name for names in plan.values() for name in names}), arguments, stack)
        for name, contenders in plan.items():
            for contender in contenders:
                workers[contender].run(workloads[name].warm_up())
        for repeat in range(arguments.repeats):
            for name, contenders in plan.items():
                for contender in contenders[:: -1 if repeat % 2 else 1]:  # so that drift favours no one
                    run = workers[contender].run(workloads[name])
                    if name not in tallies:
                        tallies[name] = Tally(workloads[name], floor, run["outputs"])
                    tallies[name].add(contender, **run)
                    results["workloads"][name] = tallies[name].figures
                    report.save(results, arguments.json)
                    print(
                        f"{repeat + 1}/{arguments.repeats} {name} {contender}: {run['seconds']:.1f} s", file=sys.stderr
                    )


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # suspended workers must not be left behind
    results: dict = {"workloads": {}}
    failure = None
    try:
        if arguments.source.is_file():
            results = json.loads(arguments.source.read_text())
        else:
            compare(arguments, results)
    except (RefusedError, WorkerError, KeyboardInterrupt) as error:
        failure = str(error) or "interrupted"
    if results["workloads"]:
        print(report.table(results))
        if arguments.chart:
            report.draw_chart(results, arguments.chart)
    sys.exit(failure)


if __name__ == "__main__":
    main()
