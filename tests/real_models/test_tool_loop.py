"""configs/tools.yaml on Granite's real weights: it calls the calculator, reads the result and answers."""

import json
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import transformers
import yaml

from draftline import JobConfig
from draftline.pipelines.driver.executors import LocalExecutor
from draftline.pipelines.driver.run import Options, run_on
from draftline.pipelines.export.export import export_results
from tests.processes import kill_all

pytestmark = pytest.mark.timeout(1800)

ROOT = Path(__file__).parents[2]
FUNCTIONS = ROOT / "configs/tools.py"


def settings(output, *, rows_per_part=6, max_sequences=8, **speculation):
    return yaml.safe_load((ROOT / "configs/tools.yaml").read_text()) | {
        "input": {"paths": str(ROOT / "examples/arithmetic.jsonl")},
        "output": {"path": str(output), "rows_per_part": rows_per_part},
        "engine": {"backend": "native", "kv_cache_gib": 0.25, "max_sequences": max_sequences},
        "speculation": speculation or {"method": "off"},
        "cluster": {"actors": 1},
    }


def run_here(values):
    return run_on(LocalExecutor(), JobConfig.parse(values), Options(functions=[FUNCTIONS]))


def rows(output):
    return pq.read_table(output / "solve").to_pylist()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The output of one batch, with no drafts and no kill."""
    output = tmp_path_factory.mktemp("tools") / "out"
    run_here(settings(output))
    return output


def test_the_export_renders_to_the_tokens_that_the_model_saw_and_wrote(plain, tmp_path):
    kept = [row for row in rows(plain) if row["kept"]]
    assert len(kept) >= 5
    export_results(str(plain), str(tmp_path / "lines.jsonl"), "messages")
    lines = [json.loads(line) for line in (tmp_path / "lines.jsonl").read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m")
    for row, line in zip(kept, lines, strict=True):
        *_, call, result, answer = line["messages"]
        assert call["tool_calls"][0]["function"]["name"] == "calculator"
        assert (result["role"], result["content"]) == ("tool", row["input"]["answer"])
        assert result["content"] in answer["content"].replace(",", "")
        text = tokenizer.apply_chat_template(line["messages"], tools=line["tools"], tokenize=False)
        # The template ends with a line break after the last token that the model wrote.
        assert tokenizer.encode(text.removesuffix("\n")) == row["prompt_token_ids"] + row["token_ids"]


def test_other_batches_and_speculation_change_no_bit(plain, tmp_path):
    report = run_here(settings(tmp_path / "out", rows_per_part=4, max_sequences=3, method="lookup", adaptive=False))
    assert report.accepted_tokens > 0
    assert rows(tmp_path / "out") == rows(plain)


def test_a_kill_changes_no_bit(plain, start, tmp_path):
    output = tmp_path / "out"
    values = settings(output, rows_per_part=1, max_sequences=2)
    job = start("run", values, "--functions", FUNCTIONS)
    while not list(output.glob("solve/*.parquet")):
        assert job.poll() is None
        time.sleep(0.1)
    kill_all([job, *job.children(recursive=True)])
    assert len(list(output.glob("solve/*.parquet"))) < 6
    run_here(values)
    assert rows(output) == rows(plain)
