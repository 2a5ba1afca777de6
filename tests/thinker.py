"""A tiny random checkpoint whose tokenizer has thinking markers."""

from tests.tiny import VOCAB, make_checkpoint, make_tokenizer

OPEN, CLOSE = VOCAB, VOCAB + 1


def make_thinker(folder):
    make_checkpoint(folder, loud=True, vocab_size=VOCAB + 2)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return str(folder)
