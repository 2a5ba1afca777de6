"""A job's speed, start-up aside, as a share of bare `LLM`'s on the same rows.

    python benchmarks/job_overhead.py WORKLOAD.jsonl [--rows 512] [--max-tokens 128] [--set KEY=VALUE]...

WORKLOAD holds a `messages` list on each line. Its prompts are repeated to make up the rows, and each row opens with
its own number, so that repeats share no cached page. Decoding is greedy unless --set says otherwise.
Each side runs once in a fresh process, and neither is warmed up.
"""

import argparse
import contextlib
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import draftline
from draftline.configs.job import apply_assignments


def build_rows(workload: Path, count: int) -> list[dict]:
    conversations = [json.loads(line)["messages"] for line in workload.read_text().splitlines() if line.strip()]
    rows = []
    for number in range(count):
        first, *rest = conversations[number % len(conversations)]
        rows.append({"id": str(number), "messages": [{**first, "content": f"{number}. {first['content']}"}, *rest]})
    return rows


def time_llm(config: draftline.JobConfig, rows: list[dict]) -> tuple[float, int]:
    sections = {name: getattr(config, name).model_dump() for name in ("engine", "speculation")}
    with draftline.LLM(**config.model.model_dump(), **sections) as llm:
        started = time.perf_counter()
        results = llm.generate([row["messages"] for row in rows], **config.decoding.model_dump(exclude_unset=True))
        seconds = time.perf_counter() - started
    return seconds, sum(len(candidate.token_ids) for result in results for candidate in result.candidates)


def time_job(config: draftline.JobConfig, rows: list[dict]) -> tuple[float, int]:
    Path(config.input.paths[0]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    with contextlib.redirect_stdout(sys.stderr):
        report = draftline.run_job(config)
    return report.seconds, report.generated_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `draftline run`")
    arguments = parser.parse_args()
    rows = build_rows(arguments.workload, arguments.rows)
    speeds = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model": {"name": arguments.model},
            "input": {"paths": [f"{folder}/rows.jsonl"]},
            "output": {"path": f"{folder}/out"},
            "decoding": {"temperature": 0, "max_tokens": arguments.max_tokens},
        }
        apply_assignments(settings, arguments.set)
        for name, run in (("LLM", time_llm), ("job", time_job)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, tokens = process.submit(run, draftline.JobConfig.parse(settings), rows).result()
            speeds[name] = len(rows) / seconds
            print(f"{name}: {seconds:.1f} s, {speeds[name]:.2f} rows/s, {tokens:,} tokens")
    print(f"the job keeps {speeds['job'] / speeds['LLM']:.1%} of LLM's speed")


if __name__ == "__main__":
    main()
