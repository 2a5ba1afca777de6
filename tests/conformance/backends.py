"""What the suite needs to run either backend, and transformers as the oracle that both must agree with."""

from functools import cache

import pytest
import torch
import transformers

import draftline
from draftline.engine.vllm.checks import vllm_installed

CONTEXT = 256
TOLERANCE = 1e-3
needs_vllm = pytest.mark.skipif(not vllm_installed(), reason="vLLM is not installed; `make test-vllm` runs this")
BACKENDS = ["native", pytest.param("vllm", marks=needs_vllm)]
VLLM_ENVIRONMENT = {
    "TORCH_COMPILE_DISABLE": "1",  # even in eager mode it would spend most of a minute compiling its sampler
    "OMP_NUM_THREADS": "1",  # or its rotary table can be inexact (pytorch/pytorch#188792)
}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "pets": {
            "type": "array",
            "maxItems": 2,
            "items": {
                "type": "object",
                "properties": {
                    "kind": {"enum": ["cat", "dog"]},
                    "age": {"type": "integer", "minimum": 0, "maximum": 30},
                },
                "required": ["kind", "age"],
                "additionalProperties": False,
            },
        },
    },
    "required": ["name", "pets"],
    "additionalProperties": False,
}


def engine_section(backend, kv_cache_gib=0.05):
    vllm_args = {"enforce_eager": True} if backend == "vllm" else {}
    return {"backend": backend, "device": "cpu", "kv_cache_gib": kv_cache_gib, "vllm_args": vllm_args}


def open_llm(backend, model, *, kv_cache_gib=0.05, **options):
    return draftline.LLM(model, engine=engine_section(backend, kv_cache_gib), **options)


class Oracle:
    def __init__(self, model):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    @torch.no_grad()
    def distributions(self, tokens):
        """Row j holds the log-probabilities of token j + 1."""
        return self._model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)

    def logprobs(self, prompt, tokens):
        rows = self.distributions(prompt + tokens)[len(prompt) - 1 :]
        return pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=TOLERANCE)

    def greedy(self, prompt, max_tokens, **options):
        tokens = self._model.generate(torch.tensor([prompt]), max_new_tokens=max_tokens, do_sample=False, **options)
        return tokens[0, len(prompt) :].tolist()

    def text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


oracle_for = cache(Oracle)


def only(results):
    (result,) = results
    assert result.error is None
    (candidate,) = result.candidates
    return candidate
