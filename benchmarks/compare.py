"""Time Draftline and its peers side by side on CPU.

    python benchmarks/compare.py FOLDER --contenders draftline:int8,vllm:bfloat16   every workload in FOLDER
    python benchmarks/compare.py FOLDER chat:32 edit=draftline,vllm    32 rows of chat; edit with its own contenders
    python benchmarks/compare.py results.json --chart a.png            report again on saved results

FOLDER holds NAME.jsonl files with a `messages` list on each line. harness/workloads.py has each NAME's settings.

Contenders, as NAME or NAME:PRECISION. The first precision listed is the default:
    draftline      float32, bfloat16 or int8, and each with +int8-cache; otherwise default settings
    vllm           float32, bfloat16 or float16; compiled, in the environment that `make install-vllm` builds
    transformers   float32, bfloat16 or float16; `generate`, in batches of up to 64 sequences sorted by length
    openvino       OpenVINO GenAI, run by --openvino-python on the model's --gguf file
    llama.cpp      the server at --llama-url, without beams. Start it on the same model, with a slot for each sequence:
                   llama-server -m MODEL.gguf --parallel N --kv-unified --cache-ram 0 --slot-save-path ANY_FOLDER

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
from harness.contenders import INT8_CACHE, PRECISIONS, Draftline, LlamaCpp, OpenVino, Transformers, Vllm
from harness.floor import Floor
from harness.worker import Worker, WorkerError
from harness.workloads import WORKLOADS, Workload, make_workload, read_conversations

from draftline import RefusedError
from draftline.configs import ModelConfig
from draftline.models.checkpoint import Checkpoint

ROOT = Path(__file__).resolve().parents[1]
CONTENDERS = {
    "draftline": Draftline,
    "vllm": Vllm,
    "transformers": Transformers,
    "openvino": OpenVino,
    "llama.cpp": LlamaCpp,
}
VLLM_CONTEXT = 8192  # it refuses to start unless its cache can hold one sequence of the whole context


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a folder of workloads, or saved results")
    parser.add_argument("workloads", nargs="*", metavar="NAME[:ROWS][=CONTENDER,...]")
    parser.add_argument("--contenders", default="draftline,vllm,transformers", help="for workloads that name none")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, help="use only the first rows of workloads that state no count")
    parser.add_argument("--json", type=Path, default=Path("out/compare.json"), help="rewritten after every run")
    parser.add_argument("--chart", type=Path, help="draw a PNG here")
    parser.add_argument("--vllm-python", default=str(ROOT / ".venv-vllm/bin/python"))
    parser.add_argument("--vllm-preload", help="its LD_PRELOAD; vLLM's guide recommends TCMalloc and Intel's OpenMP")
    parser.add_argument("--openvino-python", default=sys.executable, help="one that has openvino-genai")
    parser.add_argument("--openvino-cache-gib", type=int, default=4)
    parser.add_argument("--gguf", type=Path, help="the model's file for openvino")
    parser.add_argument("--llama-url", help="such as http://127.0.0.1:8080")
    for precision in PRECISIONS:
        parser.add_argument(f"--{precision}-gops", type=float, help="the floor's rate; measured if not given")
    return parser.parse_intermixed_args()


def full_name(contender: str, workload: str, arguments: argparse.Namespace) -> str:
    """The contender's name with its precision. Refuses one that cannot run."""
    name, _, precision = contender.partition(":")
    if name not in CONTENDERS:
        raise RefusedError(f"no contender {name!r}; choose from {', '.join(CONTENDERS)}")
    precisions = CONTENDERS[name].precisions
    if precision and precision not in precisions:
        raise RefusedError(f"{name} runs in {', '.join(precisions) or 'the precision of its file'}, not {precision}")
    if name == "vllm" and not Path(arguments.vllm_python).exists():
        raise RefusedError(f"{arguments.vllm_python} is missing; run `make install-vllm`, or leave vllm out")
    if name == "openvino" and not (arguments.gguf and arguments.gguf.is_file()):
        raise RefusedError("openvino needs --gguf, the model's GGUF file")
    if name == "llama.cpp" and not arguments.llama_url:
        raise RefusedError("llama.cpp needs --llama-url, the address of a running llama-server")
    if name == "llama.cpp" and WORKLOADS[workload].beams:
        raise RefusedError(f"llama.cpp has no beam search; give {workload} contenders of its own")
    return f"{name}:{precision or precisions[0]}" if precisions else name


def read_plan(arguments: argparse.Namespace) -> dict[str, tuple[int | None, list[str]]]:
    """The row count and contenders of each workload."""
    present = [name for name in WORKLOADS if (arguments.source / f"{name}.jsonl").is_file()]
    if not present:
        raise RefusedError(f"{arguments.source} has no NAME.jsonl for any of: {', '.join(WORKLOADS)}")
    plan = {}
    for entry in arguments.workloads or present:
        match = re.fullmatch(r"(\w+)(?::([1-9]\d*))?(?:=(.+))?", entry)
        if not match or match[1] not in present:
            raise RefusedError(f"no workload {entry!r} in {arguments.source}; it has {', '.join(present)}")
        name, rows, chosen = match.groups()
        contenders = [full_name(each, name, arguments) for each in (chosen or arguments.contenders).split(",")]
        plan[name] = int(rows) if rows else arguments.rows, list(dict.fromkeys(contenders))
    return plan


def describe_machine() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    named = re.search(r"model name\s*: (.+)", cpu)
    flags = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "avx512_vnni", "amx_tile") if flag in cpu.split()]
    instructions = f" ({', '.join(flags)})" if flags else ""
    return f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}{instructions}"


def start_worker(contender: str, arguments: argparse.Namespace, checkpoint: Checkpoint) -> Worker:
    name, _, precision = contender.partition(":")
    python, options = sys.executable, {"model": arguments.model, "precision": precision}
    if name == "vllm":
        python, options["max_model_len"] = arguments.vllm_python, min(checkpoint.max_length, VLLM_CONTEXT)
    elif name == "openvino":
        python, eos = arguments.openvino_python, sorted(checkpoint.eos_token_ids)
        options = {"gguf": str(arguments.gguf), "eos_token_ids": eos, "cache_gib": arguments.openvino_cache_gib}
    elif name == "llama.cpp":
        options = {"url": arguments.llama_url}
    log = arguments.json.with_suffix(f".{contender.replace(':', '-')}.log")
    return Worker(python, CONTENDERS[name], options, log, arguments.vllm_preload if name == "vllm" else None)


def measure_floors(contenders: list[str], arguments: argparse.Namespace, checkpoint: Checkpoint) -> dict[str, Floor]:
    """One for each of Draftline's precisions."""
    own = [name for name in contenders if name.startswith("draftline:")]
    precisions = {name: name.partition(":")[2].removesuffix(INT8_CACHE) for name in own}
    return {
        name: Floor.measure(checkpoint, precision, name.endswith(INT8_CACHE), getattr(arguments, f"{precision}_gops"))
        for name, precision in precisions.items()
    }


class Tally:
    """One workload's runs. The others' tokens are compared with those of its first run."""

    def __init__(self, workload: Workload, floors: dict[str, Floor], first_outputs: list) -> None:
        self._workload, self._floors = workload, floors
        self._reference = first_outputs if workload.temperature == 0 else None
        self.figures = {"rows": len(workload.prompts), "prompt_tokens": sum(map(len, workload.prompts)), "runs": {}}

    def add(self, contender: str, seconds: float, outputs: list, stats: dict) -> None:
        same = self._reference and sum(ours == theirs for ours, theirs in zip(outputs, self._reference, strict=True))
        tokens = sum(len(candidate) for candidates in outputs for candidate in candidates)
        run = {"seconds": seconds, "tokens": tokens, "same_rows": same, "stats": stats}
        if floor := self._floors.get(contender):
            products, attention = floor.seconds(self._workload, outputs)
            run |= {"floor_seconds": products + attention, "attention_floor_seconds": attention}
        self.figures["runs"].setdefault(contender, []).append(run)


def compare(arguments: argparse.Namespace, results: dict) -> None:
    plan = read_plan(arguments)
    checkpoint = Checkpoint.open(ModelConfig(name=arguments.model), weights=True)
    workloads = {
        name: make_workload(name, read_conversations(arguments.source / f"{name}.jsonl")[:rows], checkpoint.tokenizer)
        for name, (rows, _) in plan.items()
    }
    everyone = list(dict.fromkeys(contender for _, contenders in plan.values() for contender in contenders))
    floors = measure_floors(everyone, arguments, checkpoint)
    results.update(model=arguments.model, machine=describe_machine(), versions={})
    results["floors"] = {contender: asdict(floor) for contender, floor in floors.items()}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    workers: dict[str, Worker] = {}
    tallies: dict[str, Tally] = {}
    with contextlib.ExitStack() as stack:
        for contender in everyone:  # one by one, since loading takes more memory than running
            print(f"Loading and warming up {contender}", file=sys.stderr)
            worker = workers[contender] = start_worker(contender, arguments, checkpoint)
            stack.callback(worker.close)
            results["versions"][contender.partition(":")[0]] = worker.wait_until_loaded()
            for name, (_, contenders) in plan.items():
                if contender in contenders:
                    worker.run(workloads[name].warm_up())
        for repeat in range(arguments.repeats):
            for name, (_, contenders) in plan.items():
                for contender in contenders[:: -1 if repeat % 2 else 1]:  # so that drift favours no one
                    run = workers[contender].run(workloads[name])
                    if name not in tallies:
                        tallies[name] = Tally(workloads[name], floors, run["outputs"])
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
