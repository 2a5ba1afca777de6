"""A job on SmolLM2-1.7B in int8, killed and resumed. DRAFTLINE_TEST_PROMPTS names another file of prompts."""

import json
import os
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.processes import kill_all

PROMPTS = os.environ.get("DRAFTLINE_TEST_PROMPTS", Path(__file__).parents[2] / "examples" / "prompts.jsonl")


@pytest.mark.timeout(3600)
def test_a_killed_job_resumes_to_the_rows_of_an_unbroken_one(start, tmp_path):
    def run(folder, max_sequences):
        settings = {
            "model": {"name": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "quantization": "int8"},
            "engine": {"backend": "native", "device": "cpu", "max_sequences": max_sequences, "kv_cache_gib": 2},
            "decoding": {"temperature": 0.7, "max_tokens": 4},
            "output": {"rows_per_part": 4},
        }
        return start("run", settings, "--input", PROMPTS, "--output", folder)

    broken, whole = tmp_path / "broken", tmp_path / "whole"
    doomed = run(broken, 8)
    while not any(broken.glob("part-*.parquet")):
        assert doomed.poll() is None
        time.sleep(0.1)
    kill_all([doomed, *doomed.children(recursive=True)])
    doomed.wait()
    rows_at_kill = pq.read_table(list(broken.glob("part-*.parquet"))).num_rows
    assert run(broken, 16).wait() == 0
    assert run(whole, 64).wait() == 0

    rows = pq.read_table(whole).to_pylist()
    assert 0 < rows_at_kill < len(rows) == len(Path(PROMPTS).read_bytes().splitlines())
    assert all(row["token_ids"] for row in rows)
    assert pq.read_table(broken).to_pylist() == rows
    assert json.loads((broken / "_manifest.json").read_text())["settings"]["model"]["quantization"] == "int8"
