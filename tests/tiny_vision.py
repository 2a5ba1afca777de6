"""Tiny random checkpoints that see, pictures to show them, and transformers as the reference."""

import base64
import io
import json
from functools import cache

import numpy as np
import PIL.Image
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import _COMMON, _QWEN3_5, EOS, LOUD, VOCAB, make_tokenizer

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_TILE_NAMES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILE_NAMES],
    "qwen3_5": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
}
_MARKERS = {"idefics3": "<image>", "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>"}
VISION_FAMILIES = list(_TOKENS)


def picture(seed, width=40, height=24):
    """Coloured blocks, which differ with `seed`."""
    blocks = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(blocks).resize((width, height), PIL.Image.Resampling.NEAREST)


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def ask(*content):
    """One user's turn, from texts and images."""
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}
        for each in content
    ]
    return [{"role": "user", "content": parts}]


def make_vision_checkpoint(folder, family):
    """Qwen3.5 gets a random MTP head, and an LM head that two tokens dominate, so that its drafts are often right."""
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _TOKENS[family]})
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", _MARKERS[family])
    text = _COMMON | {"vocab_size": len(tokenizer), "eos_token_id": EOS, "head_dim": 32}  # vLLM's smallest
    tower = {"hidden_size": 64, "intermediate_size": 48, "patch_size": 4, "initializer_range": 0.2}
    if family == "idefics3":
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
        config = transformers.Idefics3Config(
            text_config=text | {"model_type": "llama"}, vision_config=tower, image_token_id=VOCAB, pad_token_id=EOS
        )
        processor = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 48}, max_image_size={"longest_edge": 16}
        )
    else:
        tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 16}
        text |= _QWEN3_5 | {"tie_word_embeddings": False, "mtp_num_hidden_layers": 1}
        config = transformers.Qwen3_5Config(text_config=text, vision_config=tower, image_token_id=VOCAB)
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=64 * 64)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for key, parameter in model.state_dict().items():
            if "norm" in key or key.endswith(".bias"):  # constant at first, which hides mistakes
                parameter.add_(torch.randn_like(parameter) * 0.2)
        if family == "qwen3_5":
            model.lm_head.weight.mul_(0.3)
            model.lm_head.weight[LOUD] = torch.randn(48) * torch.tensor([[0.8], [-0.8]])
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    if family == "qwen3_5":
        _add_mtp_head(folder)
    else:
        (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    return str(folder)


def _add_mtp_head(folder):
    tensors, last = load_file(folder / "model.safetensors"), "model.language_model.layers.3."
    shapes = {f"layers.0.{key.removeprefix(last)}": each.shape for key, each in tensors.items() if key.startswith(last)}
    shapes |= {f"{norm}.weight": (48,) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    tensors |= {f"mtp.{key}": torch.randn(shape) * 0.2 for key, shape in (shapes | {"fc.weight": (48, 96)}).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@cache
def reference_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def reference_inputs(folder, messages):
    """The model's inputs for messages from `ask`, made by transformers alone."""
    images = [part["image"] for message in messages for part in message["content"] if "image" in part]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    with open(f"{folder}/config.json") as file:
        family = json.load(file)["model_type"]
    if family == "idefics3":
        pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4)
        return dict(processor(images=[images], text=text, add_special_tokens=False, return_tensors="pt"))
    # Qwen's whole processor needs torchvision, for videos. This is what it does with images.
    inputs = dict(transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
    counts, pieces = (inputs["image_grid_thw"].prod(1) // 4).tolist(), text.split("<|image_pad|>")
    text = "".join(piece + "<|image_pad|>" * count for piece, count in zip(pieces, [*counts, 0], strict=True))
    inputs |= tokenizer(text, add_special_tokens=False, return_tensors="pt")
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == VOCAB).int()}


@torch.no_grad()
def assert_scores_match(folder, messages, candidate, atol=1e-3):
    """Checks the prompt's tokens and every logprob against one pass with no cache."""
    inputs = reference_inputs(folder, messages)
    assert candidate.prompt_token_ids == inputs["input_ids"][0].tolist()
    tokens = torch.tensor([candidate.prompt_token_ids + candidate.token_ids])
    inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = (tokens == VOCAB).int()
    logprobs = reference_model(folder)(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
    own, split = logprobs.gather(1, tokens[0, 1:, None])[:, 0], len(candidate.prompt_token_ids) - 1
    torch.testing.assert_close(torch.tensor(candidate.token_logprobs), own[split:], atol=atol, rtol=0)
    if candidate.prompt_logprobs is not None:
        torch.testing.assert_close(torch.tensor(candidate.prompt_logprobs), own[:split], atol=atol, rtol=0)
