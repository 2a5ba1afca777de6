"""Time a whole job on the vLLM backend beside bare vLLM, start-up aside. Run it with .venv-vllm/bin/python.

The job reads JSON Lines, applies the chat template, scores every token and writes Parquet, through Ray. Bare vLLM is
its own `LLM`, given token ids and asked for no logprobs. Both are greedy and get the same arguments and cores.
"""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median

from harness.contenders import VLLM_ARGS, Vllm, vllm_cpu_environment
from harness.worker import Worker
from harness.workloads import make_workload, read_conversations

import draftline
from draftline.configs import ModelConfig
from draftline.models.checkpoint import Checkpoint


def numbered(conversations: list, rows: int) -> list:
    """Repeats the file as often as needed. Numbering keeps the repeats out of the prefix cache."""
    return [
        [*earlier, {**last, "content": f"Question {number + 1}. {last['content']}"}]
        for number, (*earlier, last) in zip(range(rows), cycle(conversations))
    ]


def job_rate(arguments: argparse.Namespace, vllm_args: dict, source: Path, output: Path) -> float:
    settings = {
        "model": {"name": arguments.model, "dtype": "float32"},
        "input": {"paths": source},
        "output": {"path": output},
        "decoding": {"temperature": 0, "max_tokens": arguments.max_tokens},
        "engine": {"backend": "vllm", "device": "cpu", "vllm_args": vllm_args},
    }
    with contextlib.redirect_stdout(sys.stderr):
        report = draftline.run_job(draftline.JobConfig.parse(settings))
    return report.generated_tokens / report.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path, help="JSON Lines with a `messages` list on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=1, help="each one starts the job's vLLM again")
    parser.add_argument("--eager", action="store_true", help="compile nothing, on either side")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the suspended worker must not be left behind
    os.environ.update(vllm_cpu_environment() | ({"TORCH_COMPILE_DISABLE": "1"} if arguments.eager else {}))
    vllm_args = VLLM_ARGS | {"enforce_eager": arguments.eager, "max_num_seqs": 256}

    conversations = numbered(read_conversations(arguments.prompts), arguments.rows)
    tokenizer = Checkpoint.open(ModelConfig(name=arguments.model), weights=True).tokenizer
    workload = replace(make_workload("chat", conversations, tokenizer), max_tokens=arguments.max_tokens)
    bare_rates, job_rates = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = folder / "rows.jsonl"
        source.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
        options = {"model": arguments.model, **vllm_args}
        with contextlib.closing(Worker(sys.executable, Vllm, options, folder / "vllm.log")) as bare:
            bare.wait_until_loaded()
            bare.run(workload.warm_up())
            for repeat in range(arguments.repeats):
                run = bare.run(workload)
                bare_rates.append(sum(len(tokens) for (tokens,) in run["outputs"]) / run["seconds"])
                print(f"bare vLLM: {bare_rates[-1]:.1f} tokens/s", file=sys.stderr)
                job_rates.append(job_rate(arguments, vllm_args, source, folder / f"job-{repeat}"))
    bare_rate, rate = median(bare_rates), median(job_rates)
    print(
        f"{arguments.rows} rows: bare vLLM {bare_rate:.1f} tokens/s, the job {rate:.1f}, ratio {rate / bare_rate:.2f}"
    )


if __name__ == "__main__":
    main()
