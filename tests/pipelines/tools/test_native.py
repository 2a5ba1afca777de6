"""Tool loops on the native engine, with a random model."""

import json

from tests.pipelines.tools.players import Guided

ROWS = {name: [] for name in "abcdefgh"}
DECODING = {"n": 3, "temperature": 50, "max_tokens": 80, "max_thinking_tokens": 0, "top_logprobs": 2}
STEP = {"max_turns": 3, "decoding": DECODING}


def test_trajectories_repeat_to_the_bit_and_reuse_the_cache(bench, play):
    def run(name, step=STEP, **settings):
        bench.output = bench.folder / name
        return play(ROWS, step, loader=Guided(), engine__backend="native", engine__kv_cache_gib=0.05, **settings)

    rows = run("together", speculation__method="off")
    assert {row["finish_reason"] for row in rows} == {"stop", "max_turns"}
    calls = [[each["arguments"] for each in row["tool_calls"] or []] for row in rows]
    assert all(len(set(each)) > 1 for each in calls if len(each) == 3)  # one turn does not repeat another's noise

    stats = bench.loader.engines[0].last_stats
    later_turns = sum(turn["role"] == "tool" for row in rows for turn in row["turns"])
    added = sum(score is None for row in rows for score in row["token_logprobs"])
    first_prompts = sum(len(row["prompt_token_ids"]) for row in rows if row["index"] == 0)
    # Of a later turn's prompt, only what the template added and the last, unfilled page are computed.
    assert stats["prompt_tokens"] - stats["cached_prompt_tokens"] <= first_prompts + added + 17 * later_turns

    assert run("apart", speculation__method="off", engine__max_sequences=3, output__rows_per_part=1) == rows
    assert run("drafted", decoding__prompt_lookup_num_tokens=4) == rows
    assert bench.loader.engines[0].last_stats["accepted_tokens"] > 0

    offered = {"call_tools": None, "tools": json.loads(rows[0]["prompt_options"])["tools"], "decoding": DECODING}
    for row, first in zip(rows, run("offered", offered), strict=True):
        assert row["prompt_token_ids"] == first["prompt_token_ids"]
        for name in ("token_ids", "token_logprobs", "sampling_logprobs", "top_logprobs"):
            assert row[name][: len(first[name])] == first[name]
