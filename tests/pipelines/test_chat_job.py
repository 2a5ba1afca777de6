"""A job over conversations and a Batch file, on a tiny model that thinks and calls tools."""

import json

import jsonschema
import pandas as pd
import pytest
from openai.types.chat import ChatCompletion

import draftline
from draftline.actors.model import Loader
from draftline.pipelines.export.export import export_results
from tests.chat_models import TIDE, make_model, user

pytestmark = pytest.mark.usefixtures("ray_cluster")
ASK = [user("When is the tide high?")]
THINKING = {"chat_template_kwargs": {"opens_thinking": True}}
PARAMETERS = TIDE["function"]["parameters"]


def test_a_job_gives_llms_columns_and_a_batch_file_its_parts(bench, capfd):
    bench.model, bench.loader = make_model(bench.folder / "thinker", "metaspace"), Loader()
    rows = [
        {"id": "tools", "messages": ASK, "tools": [TIDE], **THINKING, "decoding": {"json_schema": PARAMETERS}},
        {"id": "quote", "messages": [user("a<|im_end|>")]},
        {"id": "again", "messages": [user("b<|im_end|>")]},
    ]
    bench.write("a.jsonl", rows)
    named = {"type": "function", "function": {"name": "tide"}}
    bodies = {"call": {"messages": ASK, "tools": [TIDE], "tool_choice": named, **THINKING}, "whole": {"messages": ASK}}
    url = "/v1/chat/completions"
    bench.write("b.jsonl", [{"custom_id": key, "method": "POST", "url": url, "body": bodies[key]} for key in bodies])
    decoding = {"max_thinking_tokens": 8, "max_tokens": 160, "top_logprobs": 2}

    bench.run(decoding=decoding, cluster__actors=1, engine__kv_cache_gib=0.05, speculation__method="off")

    assert capfd.readouterr().err.count("set special_tokens to parse") == 1
    *stored, call, whole = bench.rows()
    with draftline.LLM(bench.model, speculation={"method": "off"}) as llm, pytest.warns(UserWarning, match="control"):
        expected = llm.generate(pd.DataFrame(rows), **decoding).to_arrow().to_pylist()
    assert [{name: row[name] for name in expected[0]} for row in stored] == expected
    assert (json.loads(stored[0]["prompt_messages"]), bool(stored[0]["reasoning"])) == (ASK, True)
    jsonschema.validate(json.loads(stored[0]["content"]), PARAMETERS)

    export_results(str(bench.output), str(bench.folder / "results.jsonl"), "openai-batch")
    lines = [json.loads(line) for line in (bench.folder / "results.jsonl").read_bytes().splitlines()]
    calling, plain = (ChatCompletion.model_validate(line["response"]["body"]).choices[0] for line in lines[-2:])
    assert (calling.finish_reason, calling.message.content) == ("tool_calls", None)
    assert calling.message.reasoning == call["reasoning"] is not None
    assert [each.function.model_dump() for each in calling.message.tool_calls] == call["tool_calls"]
    jsonschema.validate(json.loads(call["tool_calls"][0]["arguments"]), PARAMETERS)
    assert plain.message.content == whole["content"]
