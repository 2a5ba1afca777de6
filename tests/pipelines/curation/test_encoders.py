import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from draftline.configs import ModelConfig
from draftline.errors import RefusedError, RowError
from draftline.pipelines.curation.encoders import Classifier, Embedder
from draftline.prompts.chat.options import NO_OPTIONS
from tests.pipelines.curation.tiny_encoders import LIMIT, make_classifier, make_embedder, make_reward_model

FITS, TOO_LONG = "a " * (LIMIT - 2), "a " * (LIMIT - 2) + "b"
CHAT = [{"role": "user", "content": "Name a tide."}, {"role": "assistant", "content": "Neap."}]


def loaded(kind, folder, truncate=False, **settings):
    encoder = kind(ModelConfig(name=folder, **settings), truncate)
    encoder.load("cpu")
    return encoder


def logits_of(folder, tokens):
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([tokens])).logits[0].numpy()


def test_embeddings_are_those_of_sentence_transformers(tmp_path):
    folder, texts = make_embedder(tmp_path), ["tides", "", "Moss grows.", TOO_LONG]
    embedder = loaded(Embedder, folder, truncate=True)
    embeddings, truncated = zip(*map(embedder.embed, texts), strict=True)
    np.testing.assert_allclose(embeddings, SentenceTransformer(str(folder)).encode(texts), atol=1e-5)
    assert truncated == (False, False, False, True)
    assert embedder.embed("a [SEP] b")[0].tolist() == embedder.embed("a [ sep ] b")[0].tolist()
    with pytest.raises(RowError, match="on_too_long"):  # the model's own prompt counts
        loaded(Embedder, folder).embed(FITS)


def test_every_module_counts_in_the_revision_and_none_is_unpickled(tmp_path):
    folder = make_embedder(tmp_path)
    before, dense = Embedder(ModelConfig(name=folder)).revision, folder / "2_Dense"
    torch.save(load_file(dense / "model.safetensors"), dense / "pytorch_model.bin")
    (dense / "model.safetensors").unlink()
    assert Embedder(ModelConfig(name=folder)).revision != before
    with pytest.raises(RefusedError, match="pickled"):
        loaded(Embedder, folder)


def test_a_models_own_code_is_not_run(tmp_path):
    folder = make_embedder(tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Pooling: pass")
    modules = json.loads((folder / "modules.json").read_text())
    modules[1]["type"] = "own.Pooling"
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(RefusedError, match="cannot load"):
        loaded(Embedder, folder)
    assert not (tmp_path / "ran").exists()


def test_a_classifier_cuts_a_text_only_when_told_to(tmp_path):
    folder = make_classifier(tmp_path)
    classifier, expected = (
        loaded(Classifier, folder),
        logits_of(folder, AutoTokenizer.from_pretrained(folder).encode(FITS)),
    )
    np.testing.assert_allclose(classifier.classify(FITS)[0], expected, atol=1e-6)
    assert classifier.label(expected) == ["sad", "glad"][expected.argmax()]
    for text in (TOO_LONG, "a " * 10**7):
        with pytest.raises(RowError) as raised:
            classifier.classify(text)
        assert raised.value.code == "prompt_too_long"
    logits, truncated = loaded(Classifier, folder, truncate=True).classify(TOO_LONG)
    assert truncated and logits.tolist() == classifier.classify(FITS)[0].tolist()
    assert not loaded(Classifier, folder, max_length=LIMIT + 1).classify(TOO_LONG)[1]
    assert classifier.classify("a [SEP] b")[0].tolist() == classifier.classify("a [ sep ] b")[0].tolist()


def test_a_reward_model_reads_the_whole_conversation(tmp_path):
    folder = make_reward_model(tmp_path)
    model, tokenizer = loaded(Classifier, folder), AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert model.has_chat_template
    np.testing.assert_allclose(model.classify_conversation(CHAT, NO_OPTIONS)[0], logits_of(folder, tokens), atol=1e-6)
    logits, truncated = loaded(Classifier, folder, True, max_length=10).classify_conversation(CHAT, NO_OPTIONS)
    assert truncated and logits == pytest.approx(logits_of(folder, tokens[-10:]), abs=1e-6)

    quoting = [CHAT[0], {"role": "assistant", "content": f"Neap.{tokenizer.eos_token}"}]
    as_text = tokens[:-1] + tokenizer.encode(tokenizer.eos_token, add_special_tokens=False, split_special_tokens=True)
    expected = logits_of(folder, as_text + tokens[-1:])
    np.testing.assert_allclose(model.classify_conversation(quoting, NO_OPTIONS)[0], expected, atol=1e-6)


def test_what_would_give_random_or_broken_scores_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="is a BertModel"):
        loaded(Classifier, make_classifier(tmp_path / "base", "BertModel"))
    folder = make_classifier(tmp_path / "model")
    with pytest.raises(RefusedError, match=r"model\.quantization"):
        loaded(Classifier, folder, quantization="int8")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"classifier.bias": torch.full((2,), torch.nan)}, folder / "model.safetensors")
    with pytest.raises(RowError, match="numerical_error"):
        loaded(Classifier, folder).classify("a")
    del weights["classifier.bias"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(RefusedError, match=r"classifier\.bias"):
        loaded(Classifier, folder)
