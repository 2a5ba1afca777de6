"""Small tokenizers of each kind with the markup of a model that thinks and calls tools, and checkpoints for them."""

import json
from functools import cache
from pathlib import Path

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from draftline.configs import ModelConfig
from draftline.models.checkpoint import Checkpoint

# `metaspace` adds its space before a text's first word, as Mistral does; `prepend` after every control token too.
KINDS = ["byte_level", "metaspace", "prepend"]
SPECIAL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>", "<|sep|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The next high tide at a port",
        "parameters": {
            "type": "object",
            "properties": {
                "port": {"enum": ["Bergen", "Oslo"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["port"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
# Like Qwen3's, it skips roles that it does not know. `opens_thinking` makes it end as Qwen3.5's does.
TEMPLATE = """
{%- if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages if message.role in ("system", "user", "assistant", "tool") %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- if message.tool_calls is defined %}{% for call in message.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% else %}(an empty list){% endfor %}{% endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% elif opens_thinking %}<think>
{% endif %}{% endif %}"""
_CORPUS = [
    "The light house keeper said that the tide is high, and the high water rose over the harbour wall.",
    "A lighthouse shows ships the way. Name a lake, a river or a port: yes or no?",
    'def tide(port):\n    if port:\n        return {"name": "tide", "arguments": {"port": "Bergen"}}\n',
    "system user assistant tool tools",
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def make_tokenizer(kind, template=TEMPLATE, special=(), markers=MARKERS, **options):
    backend = _byte_level() if kind == "byte_level" else _sentencepiece(kind)
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=template, **options
    )


def describe(tokenizer, context=512):
    """A checkpoint with no files, for what needs only a tokenizer."""
    checkpoint = Checkpoint(ModelConfig(name="described"), Path("described"), None)
    config = {"vocab_size": len(tokenizer), "max_position_embeddings": context}
    vars(checkpoint).update(tokenizer=tokenizer, text_config=config, eos_token_ids=frozenset([tokenizer.eos_token_id]))
    return checkpoint


@cache
def described(kind, context=512):
    return describe(make_tokenizer(kind), context)


def make_model(folder, kind, **config):
    """A random model with that kind of tokenizer."""
    from tests.tiny import make_checkpoint

    tokenizer = make_tokenizer(kind)
    make_checkpoint(folder, eos=(tokenizer.eos_token_id,), vocab_size=len(tokenizer), bos_token_id=1, **config)
    tokenizer.save_pretrained(folder)
    return str(folder)


def spelled(tokenizer, text):
    """Tokens that add exactly `text` to a prompt, found without the code under test."""
    backend, tokens = tokenizer.backend_tokenizer, []
    added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
    while text:
        piece = next((name for name in added if text.startswith(name)), text[0])
        if piece in added or "<0x00>" not in tokenizer.get_vocab():
            tokens += backend.encode(piece, add_special_tokens=False).ids
        elif (token := backend.token_to_id(piece.replace(" ", "▁"))) is not None:
            tokens.append(token)
        else:
            tokens += [backend.token_to_id(f"<0x{byte:02X}>") for byte in piece.encode()]
        text = text[len(piece) :]
    return tokens


def saying(tokenizer, text):
    """A logits processor that makes a model say `text`, then EOS."""
    tokens = [*spelled(tokenizer, text), tokenizer.eos_token_id]

    def force(output, logits):
        forced = logits.new_full(logits.shape, float("-inf"))
        forced[tokens[len(output)]] = 0
        return forced

    return force


def _byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_CORPUS, trainer)
    return backend


def _sentencepiece(kind):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([text.replace("\n", " ") for text in _CORPUS], trainers.BpeTrainer(show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(model["vocab"]), "▁▁"]
    merges = [*map(tuple, model["merges"]), ("▁", "▁")]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(SPECIAL)
    if kind == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend
