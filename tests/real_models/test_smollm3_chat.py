"""Thinking, budgets and tool calls with SmolLM3-3B's real weights, each through `draftline run`."""

import json
import subprocess
import sys

import jsonschema
import pyarrow.parquet as pq
import pytest

from tests.chat_models import user

pytestmark = pytest.mark.timeout(1800)

SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "integer", "minimum": 0, "maximum": 999}},
    "required": ["answer"],
    "additionalProperties": False,
}
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {
    "type": "function",
    "function": {"name": "tide", "description": "The next high tide at a port", "parameters": PORT},
}
OFF = {"enable_thinking": False}
BUDGET = {"max_thinking_tokens": 32, "json_schema": SCHEMA, "max_tokens": 56}
SUM = [{"role": "system", "content": "Be brief."}, user("What is 17 + 25?")]  # its default system message is long
ROWS = {
    "on": {"messages": SUM, "decoding": {"max_tokens": 24}},
    "off": {"messages": SUM, "chat_template_kwargs": OFF, "decoding": {"max_tokens": 24}},
    "call": {"messages": [user("When is high tide in Bergen?")], "tools": [TIDE], "chat_template_kwargs": OFF},
    "budget": {"messages": SUM, "decoding": BUDGET},
    "sampled budget": {"messages": SUM, "decoding": BUDGET | {"temperature": 0.7}},
}


def run(folder, names, speculation):
    (folder / "rows.jsonl").write_text("".join(json.dumps({"id": name, **ROWS[name]}) + "\n" for name in names))
    settings = {
        "model": {"name": "HuggingFaceTB/SmolLM3-3B", "quantization": "int8", "max_length": 1024},
        "engine": {"backend": "native", "kv_cache_gib": 0.5},
        "speculation": speculation,
        "cluster": {"actors": 1},
        "input": {"paths": str(folder / "rows.jsonl")},
        "decoding": {"temperature": 0, "max_tokens": 40},
        "output": {"path": str(folder / "out")},
    }
    (folder / "job.yaml").write_text(json.dumps(settings))
    subprocess.run([sys.executable, "-m", "draftline.cli", "run", str(folder / "job.yaml")], check=True)
    return {row["id"]: row for row in pq.read_table(folder / "out").to_pylist()}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain"), ROWS, {"method": "off"})


def test_thinking_on_and_off(rows):
    on, off = rows["on"], rows["off"]
    assert on["text"].startswith("<think>")
    assert on["reasoning"] and on["reasoning"] in on["text"]
    assert (off["reasoning"], off["content"]) == (None, off["text"])
    assert "42" in off["content"]


@pytest.mark.parametrize("name", ["budget", "sampled budget"])
def test_a_budget_is_followed_by_an_answer_that_fits_the_schema(rows, name):
    row = rows[name]
    opening, closing = 128002, 128003
    assert (row["token_ids"][0], row["token_ids"].index(closing), row["finish_reason"]) == (opening, 33, "stop")
    assert row["reasoning"]
    jsonschema.validate(json.loads(row["content"]), SCHEMA)


def test_a_tool_call_is_parsed(rows):
    [call] = rows["call"]["tool_calls"]
    assert (call["name"], json.loads(call["arguments"])) == ("tide", {"port": "Bergen"})
    assert "tool_call" not in rows["call"]["content"]


def test_rows_with_a_budget_are_the_same_with_speculation(rows, tmp_path):
    speculation = {"method": "lookup", "adaptive": False}
    drafted = run(tmp_path, ["budget", "sampled budget"], speculation)
    assert drafted == {name: rows[name] | {"input": drafted[name]["input"]} for name in ("budget", "sampled budget")}
    status = subprocess.check_output([sys.executable, "-m", "draftline.cli", "status", str(tmp_path / "out"), "--json"])
    assert json.loads(status)["drafted_tokens"] > 0
