"""Quantised checkpoints, against the decoding of the libraries that write them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from draftline.configs import ModelConfig
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.models.weights import Weights, check_weights

QUERY = "model.layers.0.self_attn.q_proj"
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 8}
SCHEMES = {
    "W8A8": ("int-quantized", {"strategy": "channel"}),
    "W8A8-asymmetric": ("int-quantized", {"strategy": "channel", "symmetric": False}),
    "FP8": ("float-quantized", {"type": "float", "strategy": "tensor"}),
    "FP8_DYNAMIC": ("float-quantized", {"type": "float", "strategy": "channel"}),
    # 48 and 80 are no multiples of 32, and two blocks over 48 rows could be mistaken for blocks of 24.
    "FP8_BLOCK": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [32, 32]}),
    "W4A16": ("pack-quantized", INT4),
    "W4A16-asymmetric": ("pack-quantized", INT4 | {"symmetric": False}),
    "W8A16": ("pack-quantized", {"strategy": "channel"}),
}


def rewritten(source, folder, tensors, quantization_config):
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))
    return str(folder)


def open_weights(folder):
    return Weights.open(Checkpoint.open(ModelConfig(name=folder)))


def assert_reads(folder, expected):
    weights = open_weights(folder)
    for name, tensor in expected.items():
        torch.testing.assert_close(weights.get(name, *tensor.shape), tensor, atol=0, rtol=0, msg=name)
    weights.refuse_unread("")


def ranges(weight, args):
    """The smallest and largest of the values that share each scale."""
    if args.strategy == "tensor":
        return weight.min()[None], weight.max()[None]
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    largest = lambda x: torch.nn.functional.max_pool2d(x[None], (rows, columns), ceil_mode=True)[0]  # noqa: E731
    return -largest(-weight), largest(weight)


def compress(source, folder, scheme_name):
    """Returns the folder, and the tensors as compressed-tensors decodes them."""
    layout, options = SCHEMES[scheme_name]
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=quantization.QuantizationArgs(**options))
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored, decoded = {}, load_file(Path(source) / "model.safetensors")
    for name, weight in decoded.items():
        if not name.endswith("proj.weight"):
            stored[name] = weight
            continue
        scale, zero_point = calculate_qparams(*ranges(weight, scheme.weights), scheme.weights)
        parts = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}, scheme)
        decoded[name] = compressor.decompress(parts, scheme)["weight"]
        assert 0 < (decoded[name] - weight).abs().max() < 0.1
        parts["input_scale"] = torch.ones(1)
        stored |= {name.replace("weight", part): tensor.contiguous() for part, tensor in parts.items()}
    stored["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"])
    return rewritten(source, folder, stored, config.model_dump(mode="json")), decoded


def to_fp8(source, folder, block, scale_name="weight_scale_inv", exponents=False):
    torch.manual_seed(0)
    tensors = load_file(Path(source) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        grid = [size // step for size, step in zip(tensors[name].shape, block, strict=True)] if block else []
        scale = torch.randint(118, 121, grid, dtype=torch.uint8) if exponents else (torch.rand(grid) + 1) / 256
        tensors |= {name: (tensors[name] * 200).to(torch.float8_e4m3fn), name.replace("weight", scale_name): scale}
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return rewritten(source, folder, tensors, config)


def decoded_by_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    return model.state_dict()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_decode_as_their_library_does(tiny, tmp_path, scheme):
    assert_reads(*compress(tiny("qwen2"), tmp_path / "model", scheme))


@pytest.mark.parametrize(("block", "exponents"), [([8, 16], False), ([8, 16], True), (None, False)])
def test_fp8_decodes_as_transformers_does(tiny, tmp_path, block, exponents):
    folder = to_fp8(tiny("qwen2"), tmp_path / "model", block, exponents=exponents)
    assert_reads(folder, decoded_by_transformers(folder))


def test_an_fp8_scale_multiplies_under_either_name(tiny, tmp_path):
    expected = decoded_by_transformers(to_fp8(tiny("qwen2"), tmp_path / "inverse", None))
    assert_reads(to_fp8(tiny("qwen2"), tmp_path / "plain", None, "weight_scale"), expected)


def test_stacked_fp8_experts_decode_as_transformers_does(tiny, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch.manual_seed(0)
    values, scale = torch.randn(3, 16, 32).to(torch.float8_e4m3fn), torch.rand(3, 2, 4)
    tensors = {"experts.down_proj": values, "experts.down_proj_scale_inv": scale}
    folder = rewritten(tiny(), tmp_path / "model", tensors, {"quant_method": "fp8", "weight_block_size": [8, 8]})
    expected = Fp8Dequantize(None).convert({"weight": values, "weight_scale_inv": scale})["weight"]
    assert_reads(folder, {"experts.down_proj": expected})


def test_reordered_groups_follow_their_index(tiny, tmp_path):
    """Moving a matrix's inputs, and noting each one's group, must move the decoded columns alike."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    folder, decoded = compress(tiny("qwen2"), tmp_path / "model", "W4A16-asymmetric")
    tensors = load_file(Path(folder) / "model.safetensors")
    order = torch.randperm(48, generator=torch.Generator().manual_seed(0))
    values = unpack_from_int32(tensors[f"{QUERY}.weight_packed"], 4, torch.Size([48, 48]))
    tensors |= {f"{QUERY}.weight_packed": pack_to_int32(values[:, order], 4), f"{QUERY}.weight_g_idx": order // 8}
    save_file(tensors, Path(folder) / "model.safetensors")
    assert_reads(folder, decoded | {f"{QUERY}.weight": decoded[f"{QUERY}.weight"][:, order]})


def compressed_config(layout="pack-quantized", weights=INT4, **extra):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"0": {"weights": weights}},
    } | extra


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        (compressed_config("nvfp4-pack-quantized"), "nvfp4"),
        (compressed_config("mixed-precision", {"type": "float", "num_bits": 4}), "float4"),
        (compressed_config(weights={"num_bits": 3}), "int3"),
        (compressed_config(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed_config(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
    ],
)
def test_other_formats_are_refused_from_the_config_alone(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(RefusedError, match=named):
        check_weights(Checkpoint.open(ModelConfig(name=tmp_path)))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"a.weight": torch.ones(8, 8).to(torch.float8_e4m3fn)}, "lacks its scale"),
        ({"a.weight": torch.ones(8, 8, dtype=torch.int8), "a.weight_scale": torch.ones(1)}, "stored as torch.int8"),
        ({"a.weight": torch.ones(8, 8).to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(3, 3)}, "does not fit"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tiny, tmp_path, tensors, message):
    folder = rewritten(tiny(), tmp_path / "model", tensors, {"quant_method": "fp8"})
    with pytest.raises(RefusedError, match=message):
        open_weights(folder).get("a.weight", 8, 8)
