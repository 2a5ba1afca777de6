"""Speculation against Draftline's own plain decoding.

    python benchmarks/speculation.py FOLDER edit=lookup open=auto math=mtp,mtp-auto --mtp-head DIR [--temperature T]

`mtp` has drafts from the head alone, and `mtp-auto` from lookup too. `-fixed` always verifies `--drafts` of them.
`mtp-argmax-fixed` drafts the head's best token, whatever the row's noise.

A few percent is less than a shared machine drifts between runs. So the engines live in one process and take turns
step by step, the one that is furthest behind going next, and each is charged for its own steps only.
"""

import argparse
import json
import shutil
import tempfile
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from harness.workloads import Workload, make_workload, read_conversations

from draftline.configs import DecodingConfig, EngineSettings, ModelConfig
from draftline.decoding.types import Request
from draftline.engine.backends import create_engine
from draftline.models.checkpoint import Checkpoint

METHODS = {
    "off": {"method": "off"},
    "auto": {},
    "lookup": {"method": "lookup"},
    "mtp": {"method": "mtp"},
    "mtp-fixed": {"method": "mtp", "adaptive": False},
    "mtp-argmax-fixed": {"method": "mtp", "adaptive": False},
    "mtp-auto": {},
    "mtp-auto-fixed": {"adaptive": False},
}


class Run:
    """One engine on its way through a workload, from an empty cache and with nothing learnt."""

    def __init__(self, engine, workload: Workload) -> None:
        engine.reset()
        self.engine, self.seconds, self.outputs = engine, 0.0, {}
        settings = {key: getattr(workload, key) for key in ("max_tokens", "n", "temperature", "top_p")}
        requests = [
            Request(str(row), prompt, DecodingConfig(**settings)) for row, prompt in enumerate(workload.prompts)
        ]
        self._batches = deque([requests] if workload.together else [[request] for request in requests])

    @property
    def busy(self) -> bool:
        return bool(self._batches) or self.engine.busy

    def progress(self) -> tuple[float, float]:
        stats = self.engine.stats()
        return stats["generated_tokens"], stats["steps"]

    def step(self) -> None:
        started = time.perf_counter()
        for request in () if self.engine.busy else self._batches.popleft():
            self.engine.add(request)
        updates = self.engine.step()
        self.seconds += time.perf_counter() - started
        self.outputs |= {update.request.id: update.result.candidates for update in updates if update.result}


def race(engines: dict, workload: Workload) -> dict[str, Run]:
    runs = {method: Run(engine, workload) for method, engine in engines.items()}
    while busy := [run for run in runs.values() if run.busy]:
        min(busy, key=Run.progress).step()
    return runs


def load_engine(method: str, arguments: argparse.Namespace):
    speculation = METHODS[method] | ({"max_draft_tokens": arguments.drafts} if method.endswith("fixed") else {})
    model = {"name": arguments.model, "quantization": arguments.quantization}
    with tempfile.TemporaryDirectory() as head:
        if method.startswith("mtp"):
            model["mtp_head"] = shutil.copytree(arguments.mtp_head, head, dirs_exist_ok=True)
        if "argmax" in method:
            config = Path(head, "config.json")
            config.write_text(json.dumps(json.loads(config.read_text()) | {"draft_temperature": 0}))
        settings = {"model": model, "engine": {"backend": "native", "device": "cpu"}, "speculation": speculation}
        return create_engine(EngineSettings.parse(settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds NAME.jsonl, as for compare.py")
    parser.add_argument("workloads", nargs="+", metavar="NAME=METHOD,...", help=f"methods: {', '.join(METHODS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mtp-head", help="used by the methods that start with mtp")
    parser.add_argument("--rows", type=int, help="use only each workload's first rows")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--temperature", type=float, help="in place of each workload's own")
    parser.add_argument("--drafts", type=int, default=7)
    parser.add_argument("--together", action="store_true", help="give every workload's rows all at once")
    arguments = parser.parse_args()
    plan = {name: ["off", *chosen.split(",")] for name, chosen in (entry.split("=") for entry in arguments.workloads)}
    engines = {method: load_engine(method, arguments) for method in set().union(*plan.values())}
    tokenizer = Checkpoint.open(ModelConfig(name=arguments.model)).tokenizer

    print(
        "| Workload | Method | Seconds | Speed | Tokens a step | Accepted / drafted | Same rows |\n" + "|---" * 7 + "|"
    )
    for name, methods in plan.items():
        conversations = read_conversations(arguments.folder / f"{name}.jsonl")[: arguments.rows]
        workload = make_workload(name, conversations, tokenizer)
        temperature = workload.temperature if arguments.temperature is None else arguments.temperature
        workload = replace(workload, temperature=temperature, together=workload.together or arguments.together)
        chosen = {method: engines[method] for method in methods}
        race(chosen, replace(workload, prompts=workload.prompts[:1]).warm_up())
        runs = race(chosen, workload)
        for method, run in runs.items():
            stats, plain = run.engine.stats(), runs["off"]
            same = sum(candidates == plain.outputs[row] for row, candidates in run.outputs.items())
            print(
                f"| {name} | {method} | {run.seconds:.1f} | {plain.seconds / run.seconds:.3f} "
                f"| {stats['generated_tokens'] / stats['verified_steps']:.2f} "
                f"| {stats['accepted_tokens']} / {stats['drafted_tokens']} | {same}/{len(conversations)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
