"""A checkpoint's own MTP head drafts on both backends, and changes no greedy token or score."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.conformance.backends import CONTEXT, Oracle, only, open_llm
from tests.tiny import BOS, make_checkpoint

PROMPTS = [[BOS, 5, 6, 7], [BOS, *range(40, 80)]]
SHAPE = {"head_dim": 32, "max_position_embeddings": CONTEXT, "loud": True}


def make_mimo(folder):
    """Qwen2 with a head, in MiMo's layout: vLLM's Qwen3.5 imports torchvision, which its environment lacks."""
    make_checkpoint(folder, "qwen2", **SHAPE | {"hidden_size": 128})
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    hidden, layer = config["hidden_size"], "model.layers.0."
    shapes = {name.removeprefix(layer): tensor.shape for name, tensor in tensors.items() if name.startswith(layer)}
    shapes |= {f"{norm}_layernorm.weight": (hidden,) for norm in ("token", "hidden", "final")}
    shapes["input_proj.weight"] = (hidden, 2 * hidden)
    tensors |= {f"model.mtp_layers.0.{name}": torch.randn(shape) * 0.2 for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture
def model_with_head(backend, tiny, tmp_path):
    return make_mimo(tmp_path) if backend == "vllm" else tiny("qwen3_5", **SHAPE)


def test_the_head_drafts_and_the_rows_equal_transformers(backend, model_with_head):
    oracle = Oracle(model_with_head)
    speculation = {"method": "mtp", "adaptive": False, "max_draft_tokens": 2}
    with open_llm(backend, model_with_head, speculation=speculation) as llm:
        for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, temperature=0, max_tokens=24), strict=True):
            candidate = only([result])
            assert candidate.token_ids == oracle.greedy(prompt, 24)
            assert candidate.token_logprobs == oracle.logprobs(prompt, candidate.token_ids)
        assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]
