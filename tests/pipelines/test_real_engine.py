"""Jobs and the Ray Data stage on a tiny checkpoint, against `LLM` and transformers."""

import json

import pytest
import ray.data
import torch
import transformers
from openai.types import Completion
from openai.types.chat import ChatCompletion

import draftline
from draftline.actors.model import Loader
from draftline.pipelines.driver.dataset_api import generate_with
from draftline.pipelines.export.export import export_results
from tests.pipelines.engines import expected_tokens
from tests.tiny import BOS

pytestmark = pytest.mark.usefixtures("ray_cluster")
CHAT = [{"role": "user", "content": "Hello"}]


def test_two_actors_give_the_rows_that_llm_gives(bench, tiny):
    bench.model, bench.loader = tiny(), Loader()
    bench.write("a.jsonl", [{"id": n, "prompt": "Hello"} for n in range(16)])
    scored = {"id": "scored", "prompt": [BOS, 5, 6], "continuation": [[7, 8], [9]], "decoding": {"strategy": "score"}}
    bench.write("b.jsonl", [scored])
    bodies = {
        "chat": ("/v1/chat/completions", {"messages": CHAT, "n": 2, "max_tokens": 4, "logprobs": True}),
        "plain": ("/v1/completions", {"prompt": "Hello", "max_tokens": 3}),
        "wrong": ("/v1/embeddings", {"input": "Hello"}),
    }
    bench.write(
        "c.jsonl",
        [{"custom_id": key, "method": "POST", "url": url, "body": body} for key, (url, body) in bodies.items()],
    )
    decoding = {"seed": 3, "max_tokens": 12, "top_logprobs": 2}

    bench.run(decoding=decoding, cluster__actors=2, engine__kv_cache_gib=0.05)

    rows = bench.rows()
    with draftline.LLM(tiny()) as llm:
        expected = [result.candidates[0] for result in llm.generate([CHAT] * 16, **decoding)]
        chat = llm.generate([CHAT], ["chat"], seed=3, n=2, max_tokens=4)[0].candidates
        plain = llm.generate(["Hello"], ["plain"], seed=3, max_tokens=3)[0].candidates[0]
    for row, candidate in zip(rows, expected, strict=False):
        for column in ("id", "text", "token_ids", "prompt_token_ids", "finish_reason", "top_token_ids"):
            assert row[column] == getattr(candidate, column)
        assert row["token_logprobs"] == pytest.approx(candidate.token_logprobs, abs=1e-4)
    assert len({tuple(row["token_ids"]) for row in rows[:16]}) == 16
    assert rows[0]["prompt_token_ids"].count(BOS) == 1
    with torch.no_grad():
        oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny())(torch.tensor([[BOS, 5, 6, 7]]))
    logprobs = oracle.logits[0].log_softmax(-1).numpy()
    assert [row["logprob"] for row in rows[16:18]] == pytest.approx(
        [logprobs[2, 7] + logprobs[3, 8], logprobs[2, 9]], abs=1e-3
    )

    export_results(str(bench.output), str(bench.folder / "results.jsonl"), "openai-batch")
    lines = [json.loads(line) for line in (bench.folder / "results.jsonl").read_text().splitlines()]
    assert [line["custom_id"] for line in lines] == [*map(str, range(16)), "scored", *bodies]
    reply = ChatCompletion.model_validate(lines[-3]["response"]["body"])
    assert [choice.message.content for choice in reply.choices] == [candidate.text for candidate in chat]
    assert [entry.logprob for entry in reply.choices[1].logprobs.content] == pytest.approx(
        chat[1].token_logprobs, abs=1e-4
    )
    assert Completion.model_validate(lines[-2]["response"]["body"]).choices[0].text == plain.text
    assert (lines[-2]["response"]["status_code"], lines[-2]["error"]) == (200, None)
    assert (lines[-1]["response"], lines[-1]["error"]["code"]) == (None, "invalid_row")


def test_generate_is_a_stage_that_survives_a_failing_engine(bench):
    def with_prompt(row):
        return {**row, "question": {3: "", 20: "RAISE"}.get(row["id"], "x")}

    config = bench.config(decoding__n=2, output__rows_per_part=10, cluster__cpus_per_actor=4)
    results = generate_with(bench.loader, ray.data.range(30).map(with_prompt), config)
    rows = sorted(results.take_all(), key=lambda row: (row["input"]["id"], row["index"]))

    errors = {row["id"]: (row["error_code"], row["error_message"]) for row in rows if row["error_code"]}
    assert errors.keys() == {"3", "20"}
    assert errors["3"] == ("invalid_row", "row '3': the prompt is empty")
    assert errors["20"][0] == "engine_crash"
    assert "a scripted failure" in errors["20"][1]
    assert [row["token_ids"] for row in rows if not row["error_code"]] == [
        expected_tokens(number, index) for number in range(30) if number not in (3, 20) for index in (0, 1)
    ]


def test_generate_needs_an_id_column(bench):
    with pytest.raises(draftline.RefusedError, match="needs an id column; the columns found are 'prompt'"):
        draftline.generate(ray.data.from_items([{"prompt": "x"}]), bench.config())


def test_generate_says_what_it_takes(bench):
    with pytest.raises(draftline.RefusedError, match=r"takes a Ray Dataset, not a list; .*ray.data.from_items"):
        draftline.generate([{"id": 1, "prompt": "x"}], bench.config())


def test_generate_chains_lazily_and_repeats_no_key(bench):
    config = bench.config(decoding__n=2, output__rows_per_part=3)
    first = generate_with(bench.loader, ray.data.from_items([{"id": n, "prompt": "x"} for n in range(4)]), config)
    chosen = first.filter(lambda row: row["id"] != "0" or row["index"] == 1)
    second = generate_with(bench.loader, chosen, config)
    assert not bench.loader.read("loads")
    ids = ["0", *(f"{number}/{index}" for number in (1, 2, 3) for index in (0, 1))]  # 0 no longer repeats
    assert sorted((row["id"], row["index"], row["token_ids"]) for row in second.take_all()) == [
        (row_id, index, expected_tokens(row_id, index)) for row_id in ids for index in (0, 1)
    ]
