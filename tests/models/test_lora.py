"""Merged adapters, against the same adapter as PEFT loads and runs it."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from draftline.configs import ModelConfig
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.models.weights import Weights, check_weights
from tests.tiny import CHAT_TEMPLATE, make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.arange(40, 70)[None]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
DENSE = {
    "all-linear": {"target_modules": "all-linear"},
    "rslora": {"target_modules": ["q_proj", "down_proj"], "use_rslora": True},
    "patterns": {
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\.mlp\.up_proj": 6},
        "alpha_pattern": {r"layers\.0\..*_proj": 3, "o_proj": 20},
    },
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both-tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved-embedding": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "input_layernorm"]},
    "saved-head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    "saved-tied": {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def make_adapter(base, folder, seed=0, **options):
    torch.manual_seed(seed)
    model = peft.get_peft_model(load(base), peft.LoraConfig(r=4, lora_alpha=12, task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    return str(folder)


def edit_config(folder, **changes):
    path = Path(folder) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def open_checkpoint(base, adapter):
    return Checkpoint.open(ModelConfig(name=base, adapter=adapter))


def read_all(base, adapter):
    weights = Weights.open(open_checkpoint(base, adapter))
    shapes = {name: tensor.shape for name, tensor in load_file(Path(base) / "model.safetensors").items()}
    shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    return {name: weights.get(name, *shape) for name, shape in shapes.items() if name in weights}


@torch.no_grad()
def assert_merges_as_peft(base, adapter, folder):
    """Runs transformers on the merged tensors, so that this needs no decoder of ours."""
    tensors = read_all(base, adapter)
    shutil.copytree(base, folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    merged = transformers.AutoModelForCausalLM.from_pretrained(
        folder, tie_word_embeddings="lm_head.weight" not in tensors
    )
    expected = peft.PeftModel.from_pretrained(load(base), adapter)(TOKENS).logits
    assert (expected - load(base)(TOKENS).logits).abs().max() > 0.05
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def adapter_source(tiny, tmp_path_factory):
    return make_adapter(tiny(), tmp_path_factory.mktemp("adapter"), target_modules=["q_proj"])


@pytest.fixture
def adapter(adapter_source, tmp_path):
    return shutil.copytree(adapter_source, tmp_path / "adapter")


@pytest.mark.parametrize("kind", DENSE)
def test_a_lora_merges_as_peft_applies_it(tiny, tmp_path, kind):
    assert_merges_as_peft(tiny(), make_adapter(tiny(), tmp_path / "adapter", **DENSE[kind]), tmp_path / "merged")


def test_trained_biases_and_an_untied_head_are_taken(tiny, tmp_path):
    adapter = make_adapter(tiny("qwen2"), tmp_path / "adapter", target_modules=["q_proj", "lm_head"], bias="all")
    assert_merges_as_peft(tiny("qwen2"), adapter, tmp_path / "merged")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS, "alpha_pattern": {"down_proj": 5}}),
        ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "router.weight"]}),
    ],
)
def test_experts_merge_whether_stored_apart_or_stacked(tmp_path, model_type, options):
    # The fused gate and up projections are square, so only their values can show a transposed update.
    sizes = {"hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16, "num_local_experts": 3}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=80, initializer_range=0.2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    adapter = make_adapter(tmp_path / "base", tmp_path / "adapter", **options)
    assert_merges_as_peft(tmp_path / "base", adapter, tmp_path / "merged")


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_an_adapter_of_a_multimodal_model_changes_its_language_model(tiny, adapter, prefix):
    expected = read_all(tiny(), adapter)
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors = {name.replace("model.layers.", f"{prefix}layers."): tensor for name, tensor in tensors.items()}
    tensors["base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight"] = torch.ones(4, 8)
    save_file(tensors, adapter / "adapter_model.safetensors")
    torch.testing.assert_close(read_all(tiny(), adapter), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [3]},
        {"lora_bias": True},
        {"a_variant_from_next_year": {"on": True}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_other_kinds_of_adapter_are_refused_by_name(tiny, adapter, option):
    edit_config(adapter, **option)
    with pytest.raises(RefusedError, match=next(iter(option))):
        check_weights(open_checkpoint(tiny(), adapter))


@pytest.mark.parametrize(
    "names",
    [
        ["model.layers.7.self_attn.q_proj.lora_A.weight", "model.layers.7.self_attn.q_proj.lora_B.weight"],
        ["model.layers.0.self_attn.k_proj.lora_A.weight"],
        ["model.layers.0.self_attn.q_proj.lora_magnitude_vector"],
        ["score.weight"],
    ],
)
def test_a_tensor_that_nothing_would_use_is_refused(tiny, adapter, names):
    extra = {f"base_model.model.{name}": torch.ones(4, 4) for name in names}
    save_file(load_file(adapter / "adapter_model.safetensors") | extra, adapter / "adapter_model.safetensors")
    with pytest.raises(RefusedError, match=f"{names[0][:30]}.* no place"):
        Weights.open(open_checkpoint(tiny(), adapter))


def test_an_adapter_that_does_not_fit_is_refused(tiny, adapter):
    with pytest.raises(RefusedError, match="trained on another model"):
        read_all(tiny("qwen3"), adapter)
    edit_config(adapter, r=8)
    with pytest.raises(RefusedError, match="states rank 8"):
        read_all(tiny(), adapter)


def test_only_safetensors_adapters_are_read(tiny, adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(RefusedError, match="pickled"):
        check_weights(open_checkpoint(tiny(), adapter))


def test_an_adapter_given_as_the_model_is_told_where_it_goes(adapter):
    with pytest.raises(RefusedError, match=r"give it as model\.adapter"):
        Checkpoint.open(ModelConfig(name=adapter))


def test_the_revision_follows_the_adapters_contents_and_the_fingerprint_does_not(tiny, adapter, adapter_source):
    plain, before = open_checkpoint(tiny(), None), open_checkpoint(tiny(), adapter).revision
    assert plain.revision != before == open_checkpoint(tiny(), adapter_source).revision
    tensors = load_file(adapter / "adapter_model.safetensors")
    next(iter(tensors.values()))[-1, -1] += 1
    save_file(tensors, adapter / "adapter_model.safetensors", metadata={"format": "pt"})
    assert open_checkpoint(tiny(), adapter).revision != before
    assert open_checkpoint(tiny(), adapter).weights_fingerprint == plain.weights_fingerprint


def test_an_adapters_own_chat_template_is_used(tiny, adapter):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(adapter)
    assert open_checkpoint(tiny(), adapter).tokenizer.chat_template == tokenizer.chat_template
    (adapter / "chat_template.jinja").unlink()
    with pytest.raises(RefusedError, match="lacks its chat template"):
        _ = open_checkpoint(tiny(), adapter).tokenizer


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_chat_template_is_never_ignored_for_lack_of_a_tokenizer(tiny, adapter, file):
    def tokenizer_with(template):
        (adapter / file).write_text(json.dumps({"chat_template": template}) if file.endswith(".json") else template)
        return open_checkpoint(tiny(), adapter).tokenizer

    assert tokenizer_with(CHAT_TEMPLATE).chat_template == CHAT_TEMPLATE
    with pytest.raises(RefusedError, match=r"no tokenizer\.json"):
        tokenizer_with("{{ messages[0].content }}!")


def test_a_hub_adapter_is_pinned_to_its_commit(tiny, adapter, tmp_path, monkeypatch):
    commit, repository = "ab" * 20, tmp_path / "cache" / "models--someone--lora"
    shutil.copytree(adapter, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    checkpoint = open_checkpoint(tiny(), "someone/lora")
    assert checkpoint.adapter.pinned == f"someone/lora@{commit}"
    assert checkpoint.revision.endswith(commit)
    torch.testing.assert_close(read_all(tiny(), checkpoint.adapter.pinned), read_all(tiny(), adapter), atol=0, rtol=0)
    with pytest.raises(RefusedError, match=r"check model\.adapter"):
        check_weights(open_checkpoint(tiny(), "someone/lora@another-branch"))


@pytest.mark.parametrize(
    ("trained_on", "refused"),
    [
        ("maker/model-base", True),
        ("Maker/Model-Instruct", False),
        ("/data/model-base", False),
        ("./model-base", False),
        (None, False),
    ],
)
def test_an_adapter_for_another_hub_model_is_refused_unless_the_user_insists(tiny, adapter, trained_on, refused):
    edit_config(adapter, base_model_name_or_path=trained_on)

    def from_hub(**settings):
        return Checkpoint(
            ModelConfig(name="maker/model-instruct", adapter=adapter, **settings), Path(tiny()), "ab" * 20
        )

    if refused:
        with pytest.raises(RefusedError, match=r"trained on maker/model-base.*model\.adapter_any_base"):
            _ = from_hub().revision
    assert from_hub(adapter_any_base=refused).adapter.folder == adapter
    assert open_checkpoint(tiny(), adapter).adapter.folder == adapter  # a folder has no hub id to compare
