"""How many seeded, sampled rows stay the same across batching, prefix hits, preemption and speculation.

The first run takes a few distinct prompts at a time, each batch with an empty cache. Every other run shuffles the
rows, changes what its name says, and is compared with the first. Exits with 1 if a row differs.
"""

import argparse
import random
import sys
from pathlib import Path

from harness.contenders import DRAFTLINE_PRECISIONS, precision_settings
from harness.workloads import read_conversations

from draftline import LLM

COLD_BATCH = 8
COUNTERS = ("cached_prompt_tokens", "preemptions", "accepted_tokens", "drafted_tokens")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path, help="JSON Lines with `messages`; its prompts are reused under new ids")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mtp-head", help="also compare with this head's drafts")
    parser.add_argument("--precision", "--dtype", choices=DRAFTLINE_PRECISIONS, default="float32")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--small-cache-gib", type=float, default=0.04, help="small enough to force preemption")
    return parser.parse_args()


def generate(arguments: argparse.Namespace, batches: list[list], method: str, **engine) -> tuple[dict, dict]:
    """Each row's tokens and scores by its id, and the engine's counters."""
    rows, counts = {}, dict.fromkeys(COUNTERS, 0)
    with LLM(
        arguments.model,
        **precision_settings(arguments.precision),
        mtp_head=arguments.mtp_head,
        speculation={"method": method, "adaptive": False, "max_draft_tokens": 2},
        engine={"backend": "native", **engine},
    ) as llm:
        for batch in batches:
            llm._engine.reset()
            before = llm.stats()
            ids, prompts = zip(*batch, strict=True)
            sampling = {"temperature": 0.8, "top_p": 0.95, "seed": 1, "ignore_eos": True}
            for result in llm.generate(prompts, ids, max_tokens=arguments.max_tokens, **sampling):
                if result.error:
                    sys.exit(f"row {result.id} failed: {result.error}")
                row = result.candidates[0]
                rows[result.id] = row.token_ids, row.token_logprobs, row.sampling_logprobs, row.score
            counts = {name: count + llm.stats()[name] - before[name] for name, count in counts.items()}
    return rows, counts


def main() -> None:
    arguments = parse_arguments()
    conversations = read_conversations(arguments.workload)
    rows = [(row, conversations[row % len(conversations)]) for row in range(arguments.rows)]
    size, half = min(COLD_BATCH, len(conversations)), max(1, len(rows) // 2)
    runs = {
        "small batches, empty cache": ("off", {}),
        "one batch, prefix hits": ("off", {"max_sequences": len(rows)}),
        "preemption": ("off", {"kv_cache_gib": arguments.small_cache_gib}),
        "lookup drafts": ("lookup", {"max_sequences": half}),
        **({"MTP drafts": ("mtp", {"max_sequences": half})} if arguments.mtp_head else {}),
    }
    print(f"{arguments.model} in {arguments.precision}: {len(rows)} rows of {arguments.max_tokens} tokens\n")
    print("| Run | Same tokens | Same scores too | Cached prompt tokens | Preemptions | Drafts accepted | Drafted |")
    print("|---" * 7 + "|")
    first, differs = None, False
    for number, (name, (method, engine)) in enumerate(runs.items()):
        cold = [rows[start : start + size] for start in range(0, len(rows), size)]
        batches = [random.Random(number).sample(rows, len(rows))] if first else cold
        found, counts = generate(arguments, batches, method, **engine)
        first = first or found
        tokens = sum(found[row][0] == expected[0] for row, expected in first.items())
        scores = sum(found[row] == expected for row, expected in first.items())
        differs |= scores < len(rows)
        print(f"| {name} | {tokens} | {scores} | {' | '.join(map(str, counts.values()))} |", flush=True)
    sys.exit(int(differs))


if __name__ == "__main__":
    main()
