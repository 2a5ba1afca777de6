"""Time a whole job on the vLLM backend beside bare vLLM, start-up aside. Run it with .venv-vllm/bin/python.

The job reads JSON Lines, applies the chat template, scores every token and writes Parquet, through Ray. Bare vLLM is
its own `LLM`, given token ids and asked for no logprobs. Both are greedy and get the same arguments and cores.
"""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from harness.contenders import VLLM_ARGS, Vllm, vllm_cpu_environment
from harness.jobs import numbered, time_job
from harness.worker import Worker
from harness.workloads import make_workload, read_conversations

from draftline.configs import ModelConfig
from draftline.models.checkpoint import Checkpoint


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
    settings = {
        "model": {"name": arguments.model, "dtype": "float32"},
        "decoding": {"temperature": 0, "max_tokens": arguments.max_tokens},
        "engine": {"backend": "vllm", "device": "cpu", "vllm_args": vllm_args},
    }
    bare_rates, job_rates = [], []
    with tempfile.TemporaryDirectory() as scratch:
        options = {"model": arguments.model, **vllm_args}
        with contextlib.closing(Worker(sys.executable, Vllm, options, Path(scratch, "vllm.log"))) as bare:
            bare.wait_until_loaded()
            bare.run(workload.warm_up())
            for _ in range(arguments.repeats):
                run = bare.run(workload)
                bare_rates.append(sum(len(tokens) for (tokens,) in run["outputs"]) / run["seconds"])
                print(f"bare vLLM: {bare_rates[-1]:.1f} tokens/s", file=sys.stderr)
                seconds, tokens = time_job(settings, conversations)
                job_rates.append(tokens / seconds)
    bare_rate, rate = median(bare_rates), median(job_rates)
    print(
        f"{arguments.rows} rows: bare vLLM {bare_rate:.1f} tokens/s, the job {rate:.1f}, ratio {rate / bare_rate:.2f}"
    )


if __name__ == "__main__":
    main()
