"""One recipe on a real server and on the local engine, which must write the same."""

import json

import pyarrow.parquet as pq

from draftline import JobConfig
from draftline.pipelines.driver.executors import LocalExecutor
from draftline.pipelines.driver.run import Options, run_on

STEPS = [
    {"name": "answer", "template": "Say {{ number }}.", "keep": "true"},
    {"name": "judge", "template": "Is {{ number }} good?", "decoding": {"choices": ["yes", "no"]}},
    {"name": "again", "history": "judge", "template": "Why?", "keep": "true"},
    {"name": "shaped", "template": "Rate {{ number }}.", "decoding": {"json_schema": {"enum": ["fine", "poor"]}}},
]
COMPARED = ["id", "content", "finish_reason", "prompt_messages", "prompt_tokens", "completion_tokens", "error_code"]


def recipe_rows(folder, model, system, **sections):
    """Each step's rows, greedily decoded."""
    folder.mkdir()
    (folder / "in.jsonl").write_text("".join(json.dumps({"number": number}) + "\n" for number in range(6)))
    settings = {
        "model": model,
        "input": {"paths": str(folder / "in.jsonl"), "system": system},
        "output": {"path": str(folder / "out")},
        "decoding": {"temperature": 0, "max_tokens": 12},
        "steps": STEPS,
    }
    run_on(LocalExecutor(), JobConfig.parse(settings | sections), Options())
    rows = {step["name"]: pq.read_table(folder / "out" / step["name"], columns=COMPARED).to_pylist() for step in STEPS}
    assert [[row["error_code"] for row in each] for each in rows.values()] == [[None] * 6] * len(STEPS)
    for row in (row for each in rows.values() for row in each if row["finish_reason"] == "length"):
        # A reply may be cut off inside a character. We show U+FFFD there, and vLLM's server leaves it out.
        row["content"] = row["content"].rstrip("\N{REPLACEMENT CHARACTER}")
    return rows


def check_against_local(folder, checkpoint, remote, system=None):
    engine = {"backend": "native", "device": "cpu", "kv_cache_gib": 0.05}
    local = recipe_rows(folder / "local", checkpoint, system, engine=engine, speculation={"method": "off"})
    assert recipe_rows(folder / "remote", remote, system) == local
