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
"""Between them these have every part of the oldest families."""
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
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 64}
_LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.22,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_GRANITE4 = {**_GRANITE, "layer_types": ["attention"] * 2, "shared_intermediate_size": 40, "mamba_n_heads": 4}
_MINISTRAL3_ROPE = {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
_GEMMA = {
    "head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 20,
    "final_logit_softcapping": 5.0,
}
_GEMMA4 = {**_GEMMA, "hidden_size_per_layer_input": 0, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
_CONFIGS = {
    "llama": ("LlamaConfig", {"tie_word_embeddings": True}),
    "llama3": ("LlamaConfig", {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2Config", {}),
    "qwen3": ("Qwen3Config", {"head_dim": 64}),
    "qwen3_5": ("Qwen3_5TextConfig", _QWEN3_5),
    "qwen3_yarn": ("Qwen3Config", {"head_dim": 16, "rope_parameters": _YARN}),
    "qwen2_sliding": ("Qwen2Config", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3_moe": ("Qwen3MoeConfig", {"num_hidden_layers": 3, "mlp_only_layers": [1], **_EXPERTS}),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", {**_QWEN3_5, **_EXPERTS, "shared_expert_intermediate_size": 40}),
    "granite": ("GraniteConfig", _GRANITE),
    "granitemoe": ("GraniteMoeConfig", {**_GRANITE, "num_local_experts": 6, "num_experts_per_tok": 3}),
    "granite4": ("GraniteMoeHybridConfig", {**_GRANITE4, "num_local_experts": 0, "position_embedding_type": "rope"}),
    "granite4_moe": ("GraniteMoeHybridConfig", {**_GRANITE4, "num_local_experts": 6}),
    "ministral3": ("Ministral3Config", {"head_dim": 16, "rope_parameters": _YARN | _MINISTRAL3_ROPE}),
    "mistral": ("MistralConfig", {"sliding_window": 37}),
    "smollm3": ("SmolLM3Config", {"no_rope_layer_interval": 2, "pad_token_id": None}),
    "gemma2": ("Gemma2Config", {**_GEMMA, "query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3TextConfig", {**_GEMMA, "query_pre_attn_scalar": 20, "rope_scaling": _LINEAR_ROPE}),
    "gemma4": ("Gemma4TextConfig", {**_GEMMA4, "global_head_dim": 512, "attention_k_eq_v": True}),
    "gemma4_moe": ("Gemma4TextConfig", {**_GEMMA4, "global_head_dim": 32, **_GEMMA4_EXPERTS}),
    "gemma4_unified": ("Gemma4UnifiedTextConfig", {**_GEMMA, "global_head_dim": 32, "attention_k_eq_v": True}),
}
FAMILIES = list(_CONFIGS)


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
        for key, parameter in model.state_dict().items():
            if "norm" in key or key.endswith((".bias", "scale", "scalar")):  # constant at first, which hides mistakes
                parameter.add_(torch.randn_like(parameter) * 0.2)
        if loud:
            model.lm_head.weight.mul_(0.05)
            model.lm_head.weight[LOUD] = torch.randn(model.config.hidden_size) * torch.tensor([[0.8], [-0.8]])
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB" if architecture == "llama3" else "10GB")
    make_tokenizer().save_pretrained(folder)
    if architecture.startswith("qwen3_5"):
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
