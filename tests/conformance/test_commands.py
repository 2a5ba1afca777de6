"""A real Ray job and a real Serve endpoint on vLLM. Their own suites cover the native engine."""

import json
import os
import signal
import subprocess
import sys
import time

import openai
import psutil
import pyarrow.parquet as pq
import pytest
import yaml

from tests.conformance.backends import VLLM_ENVIRONMENT, engine_section, needs_vllm
from tests.processes import alive, free_port, kill_all, read_each

pytestmark = needs_vllm


@pytest.fixture
def start(model, tmp_path):
    """Starts a `draftline` command on vLLM. Whatever it leaves running is ended."""
    settings = tmp_path / "settings.yaml"
    sections = {"decoding": {"temperature": 0, "max_tokens": 8}, "cluster": {"cpus_per_actor": 1}}
    settings.write_text(yaml.safe_dump({"model": model, "engine": engine_section("vllm"), **sections}))
    started = []

    def command(name, *arguments):
        line = [sys.executable, "-m", "draftline.cli", name, settings, *map(str, arguments)]
        started.append(psutil.Popen(line, env=os.environ | VLLM_ENVIRONMENT, stdin=subprocess.DEVNULL))
        return started[-1]

    yield command
    for process in started:
        if process.poll() is None:
            kill_all([*process.children(recursive=True), process])


def test_a_job_runs_on_vllm(start, oracle, tmp_path):
    rows = [{"id": f"row-{number}", "prompt": f"Say {number}."} for number in range(12)]
    rows += [{"id": "empty", "prompt": ""}, {"id": "scored", "prompt": "Say", "decoding": {"strategy": "score"}}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert start("run", "--input", tmp_path / "rows.jsonl", "--output", tmp_path / "out").wait() == 0

    written = {row["id"]: row for row in pq.read_table(tmp_path / "out").to_pylist()}
    assert sorted(written) == sorted(row["id"] for row in rows)
    assert written.pop("empty")["error_code"] == "invalid_row"
    assert written.pop("scored")["finish_reason"] == "scored"
    for row in written.values():
        assert row["token_ids"] == oracle.greedy(row["prompt_token_ids"], 8)
        assert row["token_logprobs"] == oracle.logprobs(row["prompt_token_ids"], row["token_ids"])
    assert "reproducibility promise does not hold" in (tmp_path / "out" / "_manifest.json").read_text()


def test_serve_answers_on_vllm_and_leaves_no_process(start, oracle):
    port = free_port()
    server = start("serve", "--port", port)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    asked = {"model": served_model(client, server), "temperature": 0, "max_tokens": 8}

    prompt = oracle.tokenizer.encode("Say 1.")
    tokens = oracle.greedy(prompt, 8)
    (choice,) = client.completions.create(prompt=prompt, logprobs=0, **asked).choices
    assert choice.text == oracle.text(tokens)
    assert choice.logprobs.token_logprobs == oracle.logprobs(prompt, tokens)
    chunks = client.completions.create(prompt=prompt, stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text

    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["a", "b"]}}}
    messages = [{"role": "user", "content": "Pick one."}]
    reply = client.chat.completions.create(messages=messages, response_format=response_format, **asked)
    assert json.loads(reply.choices[0].message.content) in ("a", "b")

    names = read_each(server.children(recursive=True), psutil.Process.name)
    vllm_processes = [child for child, name in names.items() if name.startswith("VLLM::")]
    assert vllm_processes
    server.send_signal(signal.SIGINT)
    server.wait()
    assert alive(psutil.wait_procs(vllm_processes, timeout=60)[1]) == []


def served_model(client, server):
    while server.poll() is None:
        try:
            return client.models.list().data[0].id
        except openai.APIError:
            time.sleep(0.5)
    pytest.fail(f"draftline serve exited with {server.returncode}")
