import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import draftline
from draftline.models.decoder import Decoder
from draftline.models.families import parse_architecture
from draftline.models.kernels import Kernels
from draftline.models.mtp import MtpHead
from draftline.models.weights import Weights
from tests.engines import assert_scores_match, make_engine, request, run
from tests.tiny import FAMILIES, VOCAB


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


@pytest.mark.parametrize("page_size", [None, 5], ids=["tuned", "portable"])
@pytest.mark.parametrize("architecture", FAMILIES)
def test_greedy_tokens_and_whole_distributions_equal_transformers(tiny, architecture, page_size):
    folder = tiny(architecture)
    settings = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "prompt_logprobs": True, "top_logprobs": VOCAB}
    requests = [request(random_tokens(length, length), **settings) for length in (2, 31, 32, 170)]
    for result in run(make_engine(folder, page_size=page_size, prefill=100), *requests):
        [candidate] = result.candidates
        expected = assert_scores_match(folder, candidate)
        assert candidate.token_ids == expected.argmax(1).tolist()
        ours = torch.tensor(candidate.top_logprobs)
        torch.testing.assert_close(ours, expected.gather(1, torch.tensor(candidate.top_token_ids)), atol=1e-3, rtol=0)
        assert (ours.diff() <= 0).all()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_sixteen_bit_checkpoints_lose_nothing_in_float32(tiny, stored):
    folder = tiny("qwen3", dtype=stored)
    [result] = run(make_engine(folder), request(random_tokens(40), max_tokens=8))
    assert_scores_match(folder, result.candidates[0])


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
def test_bfloat16_stays_near_float32(tiny, architecture):
    scores = []
    for dtype in ("float32", "bfloat16"):
        with draftline.LLM(tiny(architecture), dtype=dtype) as llm:
            scores.append(llm.generate([random_tokens(50)], strategy="score")[0].candidates[0].score)
    assert scores[0] != scores[1]
    assert scores[0] == pytest.approx(scores[1], abs=0.1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "gpt_oss"}, "gpt_oss"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"model_type": "gemma4_text"}, "hidden_size_per_layer_input"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"], "mamba_n_heads": 4}, "Mamba"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({"num_attention_heads": "many"}, "num_attention_heads"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"intermediate_size": 64}, "gate_proj"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(tiny, tmp_path, change, named):
    config = Path(shutil.copytree(tiny(), tmp_path / "model")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(draftline.RefusedError, match=named):
        draftline.LLM(config.parent)


def test_pickled_weights_and_missing_shards_are_refused(tiny, tmp_path):
    pickled = Path(shutil.copytree(tiny(), tmp_path / "pickled"))
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with pytest.raises(draftline.RefusedError, match="safetensors"):
        draftline.LLM(pickled)
    shard = sorted(Path(shutil.copytree(tiny("llama3"), tmp_path / "sharded")).glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(draftline.RefusedError, match=shard.name):
        draftline.LLM(shard.parent)


def test_a_multimodal_qwen3_5_folder_gives_the_text_models_results(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny("qwen3_5"), tmp_path / "model"))
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text, "vision_config": {}}))
    tensors = load_file(folder / "model.safetensors") | {"model.visual.blocks.0.attn.qkv.weight": torch.zeros(3, 3)}
    shard = "model.safetensors-00001-of-00001.safetensors"
    save_file(tensors, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
    with draftline.LLM(folder, speculation={"method": "mtp"}) as llm:
        assert_scores_match(tiny("qwen3_5"), llm.generate(["hello"], max_tokens=8)[0].candidates[0])


@pytest.mark.parametrize(
    ("architecture", "model_type", "prefix", "omitted"),
    [
        ("gemma3", "gemma3", "language_model.model.", ["max_position_embeddings", "rms_norm_eps", "hidden_activation"]),
        ("ministral3", "mistral3", "language_model.model.", []),
        ("gemma4_unified", "gemma4_unified", "model.language_model.", []),
    ],
)
def test_a_published_multimodal_layout_gives_the_text_models_results(
    tiny, tmp_path, architecture, model_type, prefix, omitted
):
    folder = Path(shutil.copytree(tiny(architecture), tmp_path / "model"))
    text = {key: value for key, value in json.loads((folder / "config.json").read_text()).items() if key not in omitted}
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type, "text_config": text, "vision_config": {}})
    )
    tensors = {
        name.replace("model.", prefix).replace("lm_head", "language_model.lm_head"): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {"vision_tower.ln_pre.weight": torch.zeros(3)}, folder / "model.safetensors")
    with draftline.LLM(folder, engine={"kv_cache_gib": 0.05}, speculation={"method": "off"}) as llm:
        [candidate] = llm.generate([random_tokens(90)], max_tokens=8)[0].candidates
    assert_scores_match(tiny(architecture), candidate)


def test_the_layout_of_qwen3_5_0_8b_loads():
    config = {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "vocab_size": 248320,
        "num_hidden_layers": 24,
        "full_attention_interval": 4,
        "tie_word_embeddings": True,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "mtp_num_hidden_layers": 1,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    }
    common = {"input_layernorm": [1024], "post_attention_layernorm": [1024], "mlp.down_proj": [1024, 3584]}
    common |= {"mlp.gate_proj": [3584, 1024], "mlp.up_proj": [3584, 1024]}
    attention = {"q_proj": [4096, 1024], "k_proj": [512, 1024], "v_proj": [512, 1024], "o_proj": [1024, 2048]}
    attention = {f"self_attn.{k}": v for k, v in (attention | {"q_norm": [256], "k_norm": [256]}).items()}
    delta = {"in_proj_qkv": [6144, 1024], "in_proj_z": [2048, 1024], "in_proj_a": [16, 1024], "in_proj_b": [16, 1024]}
    delta |= {"conv1d": [6144, 1, 4], "A_log": [16], "dt_bias": [16], "norm": [128], "out_proj": [1024, 2048]}
    delta = {f"linear_attn.{k}": v for k, v in delta.items()}
    text = {"embed_tokens": [248320, 1024], "norm": [1024]}
    for layer in range(24):
        text |= {f"layers.{layer}.{k}": v for k, v in (common | (attention if layer % 4 == 3 else delta)).items()}
    mtp = {"fc": [1024, 2048], "pre_fc_norm_embedding": [1024], "pre_fc_norm_hidden": [1024], "norm": [1024]}
    mtp |= {f"layers.0.{k}": v for k, v in (common | attention).items()}
    assert [sum(torch.Size(shape).numel() for shape in part.values()) for part in (text, mtp)] == [
        752_393_024,
        20_452_864,
    ]

    shapes = {f"model.language_model.{k}": v for k, v in text.items()} | {f"mtp.{k}": v for k, v in mtp.items()}
    read = set()

    def reader(name, shape):
        return lambda: read.add(name) or torch.empty(shape, dtype=torch.bfloat16, device="meta")

    names = {name: name if name.endswith(("A_log", "dt_bias")) else f"{name}.weight" for name in shapes}
    weights = Weights({names[name]: reader(name, shape) for name, shape in shapes.items()})
    architecture = parse_architecture(config)
    decoder = Decoder(architecture, weights, Kernels(torch.device("meta"), torch.bfloat16), 64)
    MtpHead(decoder, weights, architecture.mtp_layers)
    assert read == set(shapes)
    assert decoder.loader.rotary(architecture.layers[3].mixer.rope).shape == (64, 2, 32)
