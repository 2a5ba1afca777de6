"""Quantised checkpoints, adapters and config overrides through a whole engine."""

import peft
import pytest
import torch
import transformers

import draftline
from draftline.errors import RefusedError
from tests.models.test_dequantization import compress, decoded_by_transformers, to_fp8
from tests.models.test_lora import DENSE, EXPERTS, edit_config, load, make_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = list(range(40, 110))


@torch.no_grad()
def logprob_error(reference, folder, **settings):
    """The largest difference from `reference`, over a prompt's tokens and those generated after it."""
    with draftline.LLM(folder, engine={"backend": "native", "device": "cpu"}, **settings) as llm:
        row = llm.generate([PROMPT], max_tokens=8, ignore_eos=True, prompt_logprobs=True)[0].candidates[0]
    tokens = torch.tensor(PROMPT + row.token_ids)
    expected = reference(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    return (torch.tensor(row.prompt_logprobs + row.token_logprobs) - expected).abs().max()


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *(("llama", DENSE[kind]) for kind in ("patterns", "embedding", "head", "saved-embedding")),
        ("qwen3_5", DENSE["all-linear"]),
        ("qwen3_moe", DENSE["all-linear"]),
        ("qwen3_5_moe", {"target_modules": ["q_proj", "up_proj"], "target_parameters": EXPERTS}),
        ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "router.weight"]}),
        ("gemma3", {"target_modules": ["embed_tokens", "v_proj"]}),
    ],
)
def test_an_adapter_gives_pefts_logprobs(tiny, tmp_path, architecture, options):
    base = tiny(architecture)
    adapter = make_adapter(base, tmp_path, **options)
    assert logprob_error(peft.PeftModel.from_pretrained(load(base), adapter), base, adapter=adapter) < 1e-3


@pytest.mark.parametrize(("architecture", "scheme"), [("qwen2", "W8A8"), ("qwen3_moe", "W4A16-asymmetric")])
def test_compressed_tensors_give_the_logprobs_of_their_decoding(tiny, tmp_path, architecture, scheme):
    folder, decoded = compress(tiny(architecture), tmp_path / "model", scheme)
    plain = load(tiny(architecture))
    assert logprob_error(type(plain).from_pretrained(None, config=plain.config, state_dict=decoded), folder) < 1e-3


def test_an_adapter_on_an_fp8_checkpoint_runs_in_every_precision(tiny, tmp_path):
    folder = to_fp8(tiny("qwen2"), tmp_path / "model", [8, 16])
    adapter = make_adapter(tiny("qwen2"), tmp_path / "adapter", **DENSE["all-linear"])
    base = load(tiny("qwen2"))
    base.load_state_dict(decoded_by_transformers(folder))
    unadapted = logprob_error(base, folder, adapter=adapter)
    reference = peft.PeftModel.from_pretrained(base, adapter)
    assert logprob_error(reference, folder, adapter=adapter) < 1e-3
    for precision in ({"dtype": "bfloat16"}, {"quantization": "int8"}):
        assert logprob_error(reference, folder, adapter=adapter, **precision) < unadapted / 8


def test_an_adapter_with_a_resized_embedding_needs_its_vocabulary_stated(tiny, tmp_path):
    torch.manual_seed(0)
    base = load(tiny())
    base.resize_token_embeddings(320, mean_resizing=False)
    reference = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    reference.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(RefusedError, match=r"has shape \[320"):
        draftline.LLM(tiny(), adapter=tmp_path, engine={"backend": "native"})
    assert logprob_error(reference, tiny(), adapter=tmp_path, config_overrides={"vocab_size": 320}) < 1e-3


def test_yarn_from_overrides_gives_transformers_logprobs_past_the_trained_context(tiny):
    folder = tiny("qwen3", max_position_embeddings=32)
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, rope_parameters=rope, max_position_embeddings=128
    )
    assert logprob_error(reference, folder, config_overrides={"rope_scaling": {"type": "yarn", "factor": 4.0}}) < 1e-3


def test_refusals_need_no_weights(tiny, tmp_path):
    weightless = tmp_path / "model"
    transformers.AutoConfig.from_pretrained(tiny()).save_pretrained(weightless)
    transformers.AutoTokenizer.from_pretrained(tiny()).save_pretrained(weightless)
    adapter = make_adapter(tiny(), tmp_path / "adapter", target_modules=["q_proj"])
    edit_config(adapter, use_dora=True)
    with pytest.raises(RefusedError, match="use_dora"):
        draftline.LLM(weightless, adapter=adapter, engine={"backend": "native"})
    awq = {"quantization_config": {"quant_method": "awq"}}
    with pytest.raises(RefusedError, match="awq"):
        draftline.LLM(weightless, config_overrides=awq, engine={"backend": "native"})
