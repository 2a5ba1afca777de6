import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from draftline.configs import ModelConfig
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.models.families import parse_architecture
from draftline.models.weights import Weights

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}
OLD_STYLE = {"model_type": "qwen3", "max_position_embeddings": 1000, "rope_theta": 5e5, "rope_scaling": None}
NEW_STYLE = {
    "model_type": "qwen3",
    "max_position_embeddings": 1000,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
}
NESTED = {
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "text_config": NEW_STYLE | {"model_type": "qwen3_5_text"},
}


def overridden(folder, config, overrides, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint.open(ModelConfig(name=folder, config_overrides=overrides, **settings))


def as_transformers_reads(checkpoint):
    return transformers.AutoConfig.for_model(**checkpoint.config).get_text_config()


@pytest.mark.parametrize("config", [OLD_STYLE, NEW_STYLE, NESTED], ids=["old", "new", "nested"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": YARN},
        {"rope_parameters": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "max_position_embeddings": 4000},
        {"text_config": {"rope_parameters": YARN}},
    ],
)
def test_yarn_in_any_spelling_keeps_the_base_frequency_and_extends_the_context(tmp_path, config, overrides):
    checkpoint = overridden(tmp_path, config, overrides)
    rope = as_transformers_reads(checkpoint).rope_parameters
    assert rope.items() >= (YARN | {"rope_theta": 5e5}).items()
    assert checkpoint.max_length == 4000
    changes = {"rope_parameters": rope, "max_position_embeddings": 4000}
    assert checkpoint.config_changes == ({"text_config": changes} if config is NESTED else changes)
    assert overridden(tmp_path, config, overrides, max_length=3000).max_length == 3000
    with pytest.raises(RefusedError, match="context of 4000"):
        _ = overridden(tmp_path, config, overrides, max_length=4001).max_length


def test_yarn_written_into_the_config_extends_the_context_too(tmp_path):
    assert overridden(tmp_path, OLD_STYLE | {"rope_scaling": YARN}, {}).max_length == 4000
    assert overridden(tmp_path, OLD_STYLE, {}).config_changes == {}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": {"factor": 2.0}}, YARN | {"factor": 2.0, "rope_theta": 5e5}),
        ({"rope_theta": 1e3}, YARN | {"rope_theta": 1e3}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5e5}),
    ],
)
def test_one_rope_parameter_changes_and_the_rest_stay(tmp_path, overrides, expected):
    checkpoint = overridden(tmp_path, OLD_STYLE | {"rope_scaling": YARN}, overrides)
    assert as_transformers_reads(checkpoint).rope_parameters == expected


def test_scaling_goes_to_the_global_layers_unless_a_layer_type_is_named(tmp_path):
    config = {"model_type": "gemma3_text", "rope_theta": 5e5, "rope_local_base_freq": 77.0}
    rope = as_transformers_reads(overridden(tmp_path, config, {"rope_scaling": YARN})).rope_parameters
    assert rope["full_attention"] == YARN | {"rope_theta": 5e5}
    assert rope["sliding_attention"] == {"rope_type": "default", "rope_theta": 77.0}
    overrides = {"rope_parameters": {"sliding_attention": {"rope_theta": 9.0}}}
    rope = as_transformers_reads(overridden(tmp_path, config, overrides)).rope_parameters
    assert [rope[kind]["rope_theta"] for kind in ("full_attention", "sliding_attention")] == [5e5, 9.0]


def test_a_key_goes_wherever_the_config_keeps_it(tmp_path):
    checkpoint = overridden(tmp_path, NESTED, {"rms_norm_eps": 0.5, "tie_word_embeddings": False})
    assert checkpoint.config_changes == {"tie_word_embeddings": False, "text_config": {"rms_norm_eps": 0.5}}
    assert checkpoint.text_config.items() >= {"rms_norm_eps": 0.5, "tie_word_embeddings": False}.items()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scalling": YARN}, "'rope_scalling'.*did you mean 'rope_scaling'"),
        ({"text_config": {"rms_norm_epsilon": 1}}, "did you mean 'rms_norm_eps'"),
        ({"rope_scaling": {"rope_type": "yarn", "facter": 4}}, "did you mean 'factor'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "needs a factor"),
        ({"rope_scaling": {"factor": 4}}, "no rope_type"),
        ({"rope_scaling": {"rope_type": "yran", "factor": 4}}, "did you mean 'yarn'"),
        ({"rope_scaling": "yarn"}, "must be a mapping"),
        ({"max_position_embeddings": "long"}, "max_position_embeddings"),
    ],
)
@pytest.mark.parametrize("config", [OLD_STYLE, NESTED], ids=["flat", "nested"])
def test_a_mistaken_override_is_refused(tmp_path, config, overrides, message):
    with pytest.raises(RefusedError, match=message):
        _ = overridden(tmp_path, config, overrides).config


def test_a_nested_config_that_omits_its_defaults_gives_the_vocabulary_and_context(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": {"model_type": "siglip_vision_model"}}
    checkpoint = overridden(tmp_path, config, {})
    assert (checkpoint.vocab_size, checkpoint.max_length) == (262208, 131072)
    assert parse_architecture(checkpoint.text_config).vocab_size == 262208
    assert checkpoint.config_changes == {}
    with pytest.raises(RefusedError, match=r"set model\.max_length"):
        _ = overridden(tmp_path, {"model_type": "unheard_of"}, {}).max_length


def test_the_tokenizer_is_loaded_again_only_when_its_files_change(tiny, tmp_path):
    model = ModelConfig(name=shutil.copytree(tiny(), tmp_path / "model"))
    assert Checkpoint.open(model).tokenizer is Checkpoint.open(model).tokenizer
    (tmp_path / "model" / "chat_template.jinja").write_text("changed")
    assert Checkpoint.open(model).tokenizer.chat_template == "changed"


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ("model.language_model.norm.weight", "model.norm.weight"),
        ("language_model.model.norm.weight", "model.norm.weight"),
        ("language_model.lm_head.weight", "lm_head.weight"),
    ],
)
def test_multimodal_prefixes_are_dropped(stored, name):
    assert Weights({stored: lambda: torch.ones(2)}).get(name, 2).tolist() == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_a_tensor_maps_no_file(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a": torch.ones(4096)}, path)
    weights = Weights.from_files([path])
    tensor = weights.get("a", 4096).mul_(2)
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert (tensor.sum(), weights.get("a", 4096).sum()) == (8192, 4096)


def test_weights_that_are_overwritten_in_use_are_refused_and_replaced_ones_are_still_read(tmp_path):
    path, other = tmp_path / "model.safetensors", tmp_path / "other.safetensors"
    save_file({"a": torch.ones(2)}, path)
    save_file({"a": torch.zeros(2)}, other)
    replaced = Weights.from_files([path])
    other.replace(path)
    assert replaced.get("a", 2).tolist() == [1, 1]
    os.utime(path, (0, 0))
    overwritten = Weights.from_files([path])
    path.write_bytes(path.read_bytes()[:-1] + b"\x3f")
    with pytest.raises(RefusedError, match="overwritten"):
        overwritten.get("a", 2)
