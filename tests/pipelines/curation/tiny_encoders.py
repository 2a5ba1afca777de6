"""Tiny random encoders, written by their own libraries."""

import string

import torch
import transformers

from tests.tiny import VOCAB, make_tokenizer

LIMIT = 32
_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"[].", *string.ascii_lowercase, *string.digits]
_PIECES += [f"##{character}" for character in string.ascii_lowercase + string.digits]
_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def make_classifier(folder, kind="BertForSequenceClassification"):
    torch.manual_seed(0)
    labels = {"id2label": {0: "sad", 1: "glad"}, "initializer_range": 0.5}
    config = transformers.BertConfig(vocab_size=len(_PIECES), max_position_embeddings=2 * LIMIT, **labels, **_SIZES)
    getattr(transformers, kind)(config).save_pretrained(folder)
    vocabulary = {piece: token for token, piece in enumerate(_PIECES)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=LIMIT).save_pretrained(folder)
    return folder


def make_embedder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    modules = [Transformer(str(make_classifier(folder / "base", "BertModel"))), Pooling(16), Dense(16, 8)]
    prompts = {"prompts": {"passage": "p. "}, "default_prompt_name": "passage"}
    SentenceTransformer(modules=modules, **prompts).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def make_reward_model(folder):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=VOCAB, num_labels=1, max_position_embeddings=128, **_SIZES)
    transformers.LlamaForSequenceClassification(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
