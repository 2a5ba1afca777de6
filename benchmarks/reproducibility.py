"""How many seeded, sampled rows stay the same when the batch's order and size, and speculation, all change."""

import argparse
import itertools
import random
from pathlib import Path

from harness.workloads import read_conversations

from draftline import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="JSON Lines with `messages`; its prompts are reused under new ids")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mtp-head", help="also compare with this head's drafts")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rows", type=int, default=200)
    arguments = parser.parse_args()
    rows = list(enumerate(itertools.islice(itertools.cycle(read_conversations(arguments.workload)), arguments.rows)))

    first = None
    for number, method in enumerate(["off", "lookup", *(["mtp"] if arguments.mtp_head else [])]):
        random.Random(number).shuffle(rows)
        ids, prompts = zip(*rows, strict=True)
        with LLM(
            arguments.model,
            dtype=arguments.dtype,
            mtp_head=arguments.mtp_head,
            speculation={"method": method, "adaptive": False, "max_draft_tokens": 2},
            engine={"backend": "native", "max_sequences": max(1, len(rows) // (number + 1))},
        ) as llm:
            results = llm.generate(prompts, ids, temperature=0.8, top_p=0.95, seed=1, max_tokens=128, ignore_eos=True)
            stats = llm.stats()
        candidates = {result.id: result.candidates[0] for result in results}
        first = first or candidates
        tokens = sum(candidate.token_ids == first[row].token_ids for row, candidate in candidates.items())
        scores = sum(candidate == first[row] for row, candidate in candidates.items())
        print(
            f"{method}: {tokens} of {len(rows)} rows have the first run's tokens, and {scores} its scores to the bit; "
            f"{stats['accepted_tokens']} of {stats['drafted_tokens']} drafts were accepted",
            flush=True,
        )


if __name__ == "__main__":
    main()
