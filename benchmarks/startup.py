"""The quick loop: how long five rows take from the shell, start-up included.

    python benchmarks/startup.py [--baseline FOLDER] [--runs 3] [--rows 5] [--cases llm try run reuse]

`llm` gives the prompts to `draftline.LLM` in a fresh process. `try` and `run` are those commands on a recipe of one
step, and `reuse` runs it with another `keep`, copying from `run`. With --baseline, a checkout of another version also
does `run` and `reuse`. Each version first loads the model once, unless --warm says that its kernels are compiled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
CASES = ("llm", "try", "run", "reuse")
RATIOS = (("try", "llm"), ("run", "baseline run"), ("reuse", "baseline reuse"))
DECODING = {"temperature": 0.8, "max_tokens": 48}
THROUGH_LLM = """
import json, sys, draftline
with draftline.LLM(sys.argv[1]) as llm:
    llm.generate([json.loads(line)["prompt"] for line in open("rows.jsonl")], **json.loads(sys.argv[2]))
"""


def write_jobs(folder: Path, model: str, rows: int) -> None:
    prompts = (f"Tell me one fact about the number {number + 2}." for number in range(rows))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    for name, keep in (("first", "length(content) > 0"), ("second", "finish_reason = 'stop'")):
        step = {"name": "answer", "template": "{{ prompt }}", "decoding": DECODING, "keep": keep}
        settings = {"model": model, "input": {"paths": ["rows.jsonl"]}, "steps": [step]}
        (folder / f"{name}.yaml").write_text(json.dumps(settings))


def arguments_of(case: str, model: str, output: str) -> list[str]:
    return {
        "llm": ["-c", THROUGH_LLM, model, json.dumps(DECODING)],
        "try": ["-m", "draftline.cli", "try", "first.yaml"],
        "run": ["-m", "draftline.cli", "run", "first.yaml", "--output", output],
        "reuse": ["-m", "draftline.cli", "run", "second.yaml", "--output", f"{output}-again", "--reuse", output],
    }[case]


def seconds_of(arguments: list[str], checkout: Path, folder: Path) -> float:
    started, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout)}
    ended = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"a command failed in {checkout}:\n{ended.stderr[-2000:]}")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--rows", type=int, default=5)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--warm", action="store_true")
    options = parser.parse_args()
    if "reuse" in options.cases and "run" not in options.cases:
        parser.error("reuse copies from run, so it needs that case too")
    checkouts = {"": ROOT} | ({"baseline ": options.baseline.resolve()} if options.baseline else {})
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_jobs(folder, options.model, options.rows)
        for checkout in () if options.warm else checkouts.values():
            seconds_of(arguments_of("llm", options.model, ""), checkout, folder)
        for run in range(options.runs):
            for case in (case for case in CASES if case in options.cases):
                for prefix, checkout in checkouts.items():
                    if not prefix or case in ("run", "reuse"):
                        arguments = arguments_of(case, options.model, f"{prefix}out-{run}")
                        times[prefix + case].append(seconds_of(arguments, checkout, folder))
                        print(f"{prefix}{case}: {times[prefix + case][-1]:.1f} s", file=sys.stderr, flush=True)
    for case, seconds in times.items():
        print(f"{case:16}{median(seconds):6.1f} s  ({min(seconds):.1f} to {max(seconds):.1f})")
    for case, other in RATIOS:
        if case in times and other in times:
            print(f"{case} takes {median(times[case]) / median(times[other]):.2f}x as long as {other}")


if __name__ == "__main__":
    main()
