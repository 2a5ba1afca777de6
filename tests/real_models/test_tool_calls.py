"""Tool calls that Granite's real weights write, each parsed through `draftline run`."""

import json

import pyarrow.parquet as pq
import pytest

from tests.chat_models import user

pytestmark = pytest.mark.timeout(900)

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "get_tide", "description": "Get the time of the next high tide at a port", "parameters": PORT}
STRICT = TIDE | {"strict": True, "parameters": PORT | {"additionalProperties": False}}
ROWS = {"Bergen": TIDE, "Lisbon": TIDE, "Dover": STRICT}


@pytest.mark.parametrize("model", ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_calls_are_parsed(start, tmp_path, model):
    with (tmp_path / "rows.jsonl").open("w") as file:
        for port, tool in ROWS.items():
            messages, tools = [user(f"When is the next high tide in {port}?")], [{"type": "function", "function": tool}]
            print(json.dumps({"id": port, "messages": messages, "tools": tools}), file=file)
    settings = {
        "model": {"name": model, "dtype": "bfloat16", "max_length": 1024},
        "engine": {"backend": "native", "kv_cache_gib": 0.25},
        "speculation": {"method": "off"},
        "cluster": {"actors": 1},
        "input": {"paths": str(tmp_path / "rows.jsonl")},
        "decoding": {"temperature": 0, "max_tokens": 64},
        "output": {"path": str(tmp_path / "out")},
    }
    assert start("run", settings).wait() == 0
    rows = {row["id"]: row for row in pq.read_table(tmp_path / "out").to_pylist()}
    for port in ROWS:
        call = {"name": "get_tide", "arguments": json.dumps({"port": port})}
        assert (rows[port]["tool_calls"], rows[port]["content"]) == ([call], ""), rows[port]["text"]
