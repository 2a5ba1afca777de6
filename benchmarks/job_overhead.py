"""A job's speed, start-up aside, as a share of bare `LLM`'s on the same rows.

    python benchmarks/job_overhead.py WORKLOAD.jsonl [--rows 512] [--max-tokens 128] [--set KEY=VALUE]...

WORKLOAD holds a `messages` list on each line. Its prompts are repeated to make up the rows, and each row opens with
its own number, so that repeats share no cached page. Decoding is greedy unless --set says otherwise.
Each side runs once in a fresh process, and neither is warmed up.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness.jobs import numbered, time_job
from harness.workloads import read_conversations

import draftline
from draftline.configs.settings_file import apply_assignments


def time_llm(settings: dict, conversations: list) -> tuple[float, int]:
    config = draftline.JobConfig.parse(settings)
    sections = {name: getattr(config, name).model_dump() for name in ("engine", "speculation")}
    with draftline.LLM(**config.model.model_dump(), **sections) as llm:
        started = time.perf_counter()
        results = llm.generate(conversations, **config.decoding.model_dump(exclude_unset=True))
        seconds = time.perf_counter() - started
    return seconds, sum(len(candidate.token_ids) for result in results for candidate in result.candidates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `draftline run`")
    arguments = parser.parse_args()
    conversations = numbered(read_conversations(arguments.workload), arguments.rows)
    settings = {"model": {"name": arguments.model}, "decoding": {"temperature": 0, "max_tokens": arguments.max_tokens}}
    apply_assignments(settings, arguments.set)
    speeds = {}
    for name, run in (("LLM", time_llm), ("job", time_job)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, tokens = process.submit(run, settings, conversations).result()
        speeds[name] = arguments.rows / seconds
        print(f"{name}: {seconds:.1f} s, {speeds[name]:.2f} rows/s, {tokens:,} tokens")
    print(f"the job keeps {speeds['job'] / speeds['LLM']:.1%} of LLM's speed")


if __name__ == "__main__":
    main()
