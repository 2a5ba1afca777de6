"""The `api` backend against vLLM's own server."""

import os
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
import pytest

import draftline
from tests.conformance.backends import CONTEXT, VLLM_ENVIRONMENT, needs_vllm
from tests.processes import free_port, kill_all
from tests.serve.support import KEY, wait_for
from tests.teacher import check_against_local

pytestmark = needs_vllm
ASK = [{"role": "user", "content": "Say 1."}]


@pytest.fixture(scope="module")
def api(model, tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("vllm") / "log"
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", f"--model={model}"]
    command += ["--served-model-name=teacher"]
    command += ["--host=127.0.0.1", f"--port={port}", f"--api-key={KEY}", "--dtype=float32", "--enforce-eager"]
    command += [f"--kv-cache-memory-bytes={2**26}", "--structured-outputs-config.backend=guidance"]
    environment = os.environ | VLLM_ENVIRONMENT | {"VLLM_NO_USAGE_STATS": "1"}
    with log.open("w") as output:
        server = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)

    def is_up():
        assert server.poll() is None, log.read_text()[-3000:]
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
        except OSError:
            return False

    try:
        wait_for(is_up)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TEACHER_KEY", KEY)
            yield {"url": f"http://127.0.0.1:{port}/v1", "key_env": "TEACHER_KEY"}
    finally:
        if server.poll() is None:
            kill_all([*server.children(recursive=True), server])


def test_a_recipe_writes_what_the_local_engine_does(api, model, tmp_path):
    check_against_local(tmp_path, model, {"name": "teacher", "api": api})


def test_tokens_and_logprobs_come_through(api, oracle):
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    with draftline.LLM("teacher", api=api | {"extra_body": extra}) as llm:
        for result in llm.generate([ASK, "Say 1."], temperature=0, max_tokens=6, top_logprobs=2):
            [each] = result.candidates
            assert each.token_ids == oracle.greedy(each.prompt_token_ids, 6) == [top[0] for top in each.top_token_ids]
            assert each.token_logprobs == oracle.logprobs(each.prompt_token_ids, each.token_ids)


def test_seeded_samples_differ(api):
    with draftline.LLM("teacher", api=api) as llm:
        assert len({each.text for each in llm.generate(ASK, n=4, seed=1, max_tokens=16)[0].candidates}) == 4


def test_its_errors_are_told_apart(api):
    with draftline.LLM("teacher", api=api) as llm:
        long, short = llm.generate([[{"role": "user", "content": "a b " * CONTEXT}], ASK], max_tokens=4)
        assert (long.error_code, short.error_code) == ("prompt_too_long", None), long.error
    for name, changes, decoding, named in [
        ("other", {}, {}, "model.name"),
        ("teacher", {"key_env": None}, {}, "check the key"),
        ("teacher", {}, {"top_logprobs": 21}, "logprobs"),
    ]:
        with draftline.LLM(name, api=api | changes) as llm, pytest.raises(draftline.RefusedError, match=named):
            llm.generate(ASK, max_tokens=4, **decoding)
