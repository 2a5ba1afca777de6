"""What real vLLM makes of a model's settings as it starts, and what the user hears when it cannot."""

import re
import shutil

import peft
import pytest
import torch
import transformers

from draftline import LLM, DraftlineError, RefusedError
from tests.conformance.backends import TOLERANCE, VLLM_ENVIRONMENT, engine_section, needs_vllm, only, open_llm

pytestmark = needs_vllm
PROMPT = list(range(5, 45))


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name, value in VLLM_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def test_the_cause_of_a_failure_in_vllms_own_process_is_in_the_error(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    for path in folder.glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DraftlineError, match=r"vLLM did not start: SafetensorError: .*not fully covered"):
        open_llm("vllm", folder)


def test_a_written_context_is_never_cut(model):
    engine = engine_section("vllm")
    engine["vllm_args"]["max_model_len"] = 64
    with pytest.raises(RefusedError, match=r"model\.max_length is 128.*context of 64"):
        LLM(model, max_length=128, engine=engine)


def test_logits_that_are_not_numbers_fail_their_row_alone(model, tmp_path):
    broken = transformers.AutoModelForCausalLM.from_pretrained(model, tie_word_embeddings=False)
    broken.lm_head.weight.data = torch.randn_like(broken.lm_head.weight)
    broken.get_input_embeddings().weight.data[99] = torch.nan
    broken.save_pretrained(shutil.copytree(model, tmp_path / "model"))
    with open_llm("vllm", tmp_path / "model") as llm:
        for decoding in ({"temperature": 0}, {"temperature": 1}, {"strategy": "score"}):
            limits = {} if "strategy" in decoding else {"max_tokens": 3, "logit_bias": {99: -100}}
            results = llm.generate([PROMPT, [5, 99, 6]], **decoding, **limits)
            assert [result.error_code for result in results] == [None, "numerical_error"]


def test_overrides_and_an_adapter_apply_and_a_context_too_long_for_the_cache_is_fitted(model, tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    overrides = {"rope_parameters": rope, "max_position_embeddings": 100_000}
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32", **overrides)
    lora = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
    oracle = peft.get_peft_model(base, lora).eval()
    oracle.save_pretrained(tmp_path)

    with pytest.warns(UserWarning, match=r"room for a context of [\d,]+ tokens, not the model's 100,000"):
        llm = open_llm("vllm", model, kv_cache_gib=0.005, adapter=tmp_path, config_overrides=overrides)
    with llm:
        assert 1000 < llm._engine.context_length < 100_000
        assert re.fullmatch(r"vllm [\d.]+\S* cpu \w+ float32", llm._engine.kernel_path)
        candidate = only(llm.generate([PROMPT], temperature=0, max_tokens=8, ignore_eos=True))
        assert llm.generate([PROMPT * 2000])[0].error_code == "prompt_too_long"
    with torch.no_grad():
        logprobs = oracle(torch.tensor([PROMPT + candidate.token_ids])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
    assert candidate.token_ids == logprobs.argmax(-1).tolist()
    assert candidate.token_logprobs == pytest.approx(logprobs.amax(-1).tolist(), abs=TOLERANCE)
