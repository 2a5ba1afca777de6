"""Granite and SmolLM3 with their real weights: against transformers, and through a job and the endpoint."""

import json
import signal

import openai
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from torch.nn.utils import parametrize

import draftline
from tests.conformance.test_commands import served_model
from tests.processes import free_port

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.parametrize(
        "model",
        ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"],
    ),
]

ENGINE = {"backend": "native", "device": "cpu", "kv_cache_gib": 0.5}


def chat(question):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


class Widen(torch.nn.Module):
    def forward(self, weight):
        return weight.float()


def float32_reference(model):
    """Each stored bfloat16 weight is widened as it is used, which gives float32's results in half the memory."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    for module in list(reference.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, Widen(), unsafe=True)
    return reference


@torch.no_grad()
def test_float32_gives_transformers_greedy_tokens_and_logprobs(model, record_property):
    chats = [chat("Name three rivers."), chat("Why is the sky blue?")]
    with draftline.LLM(model, max_length=1024, engine=ENGINE, speculation={"method": "off"}) as llm:
        results = llm.generate(chats, temperature=0, max_tokens=16, prompt_logprobs=True)
    reference, errors = float32_reference(model), []
    for result in results:
        [row] = result.candidates
        tokens = torch.tensor(row.prompt_token_ids + row.token_ids)
        logits = reference(tokens[None, :-1], use_cache=False).logits[0]
        assert logits.dtype == torch.float32
        assert row.token_ids == logits[-len(row.token_ids) :].argmax(-1).tolist()
        expected = logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        errors.append((torch.tensor(row.prompt_logprobs + row.token_logprobs) - expected).abs().max().item())
    record_property("largest_logprob_error", max(errors))
    assert max(errors) < 1e-3


def test_a_job_and_the_endpoint_give_the_same_right_answer_in_int8(model, start, tmp_path):
    messages = chat("What is the capital of France?")
    no_thinking = {"enable_thinking": False} if "SmolLM3" in model else {}
    settings = {
        "model": {"name": model, "quantization": "int8", "max_length": 1024},
        "engine": ENGINE,
        "decoding": {"temperature": 0, "max_tokens": 12},
    }
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, "chat_template_kwargs": no_thinking}))
    assert start("run", settings, "--input", tmp_path / "rows.jsonl", "--output", tmp_path / "out").wait() == 0
    [row] = pq.read_table(tmp_path / "out").to_pylist()
    assert "Paris" in row["content"]

    port = free_port()
    server = start("serve", settings, "--port", port)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    [choice] = client.chat.completions.create(
        model=served_model(client, server),
        messages=messages,
        logprobs=True,
        extra_body={"chat_template_kwargs": no_thinking},
        **settings["decoding"],
    ).choices
    assert choice.message.content == row["content"]
    logprobs = [token.logprob for token in choice.logprobs.content]
    assert logprobs and logprobs == row["token_logprobs"][: len(logprobs)]
    server.send_signal(signal.SIGINT)
    server.wait()
