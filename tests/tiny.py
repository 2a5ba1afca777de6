"""Tiny random checkpoints of each supported architecture, written by transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, VOCAB = 256, 257, 300
LOUD = [64, 65]
ARCHITECTURES = ["llama", "llama3", "qwen2", "qwen3", "qwen3_5"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "initializer_range": 0.2,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_CONFIGS = {
    "llama": ("LlamaConfig", {"tie_word_embeddings": True}),
    "llama3": ("LlamaConfig", {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2Config", {}),
    "qwen3": ("Qwen3Config", {"head_dim": 64}),
    "qwen3_5": ("Qwen3_5TextConfig", _QWEN3_5),
}


def make_tokenizer():
    """One token for each byte, BOS, EOS and some two-letter tokens. It and its chat template both add BOS."""
    vocab = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    vocab |= {"<s>": BOS, "</s>": EOS}
    merges = [(first, second) for first in "QXZJVW" for second in "qxzjvwk"]
    vocab |= {first + second: EOS + 1 + index for index, (first, second) in enumerate(merges)}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def make_checkpoint(
    folder, architecture="llama", *, seed=0, mtp_layers=1, dtype=torch.float32, loud=False, eos=(EOS,), **overrides
):
    """Write a checkpoint to `folder`. Qwen3.5 gets a random MTP head and the real checkpoints' tensor names.

    With `loud`, the tokens in LOUD dominate the LM head, so that even a random drafter is often right.
    """
    name, options = _CONFIGS[architecture]
    options = (
        options
        | {"eos_token_id": list(eos) if len(eos) > 1 else eos[0]}
        | ({"tie_word_embeddings": False} if loud else {})
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, name)(**_COMMON | options | overrides))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "norm" in key or key.endswith(".bias"):  # these start constant, which would hide mistakes
                parameter.add_(torch.randn_like(parameter) * 0.2)
        if loud:
            model.lm_head.weight.mul_(0.05)
            model.lm_head.weight[LOUD] = torch.randn(model.config.hidden_size) * torch.tensor([[0.8], [-0.8]])
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB" if architecture == "llama3" else "10GB")
    make_tokenizer().save_pretrained(folder)
    if architecture == "qwen3_5":
        _add_mtp_head(folder, model.config, mtp_layers)
    return str(folder)


def _add_mtp_head(folder, config, layers):
    stored = load_file(folder / "model.safetensors")
    tensors = {
        key.replace("model.language_model.", "model.").replace("model.", "model.language_model.", 1): value
        for key, value in stored.items()
    }
    last = f"model.language_model.layers.{config.num_hidden_layers - 1}."
    shapes = {
        f"layers.{layer}.{key.removeprefix(last)}": value.shape
        for layer in range(layers)
        for key, value in tensors.items()
        if key.startswith(last)
    }
    if layers:
        shapes["fc.weight"] = (config.hidden_size, 2 * config.hidden_size)
        for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            shapes[f"{norm}.weight"] = (config.hidden_size,)
    tensors |= {f"mtp.{key}": torch.randn(shape) * 0.2 for key, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    text = json.loads((folder / "config.json").read_text())
    # transformers reads the last two; real checkpoints state only the first.
    text |= {"mtp_num_hidden_layers": layers, "num_mtp_layers": layers, "mtp_layer_types": ["full_attention"] * layers}
    (folder / "config.json").write_text(json.dumps(text))
