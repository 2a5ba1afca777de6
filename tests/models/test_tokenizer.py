"""Stand-ins for published tokenizers, with their file names and keys, against what the tokenizers library reads."""

import json

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from draftline.configs import ModelConfig
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from tests.tiny import SMOL

TEXT = "Two  words,\n\tcafé 12 iPhone"


def byte_level(special=("<s>", "</s>"), size=0):
    """It splits only at spaces, and has a token that spans the change of case in "iPhone"."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "iP", *(f"unused{number}" for number in range(size))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("i", "P")]))
    split = pre_tokenizers.Split(Regex(r" ?\S+|\s"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([split, as_bytes]), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def published(folder, tokenizer, model_type, tokenizer_class):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": tokenizer_class, "bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    settings |= {"legacy": True, "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "transformers_version": "4.43.0"}))
    return Checkpoint.open(ModelConfig(name=folder))


def test_a_byte_level_file_that_names_llamas_class_keeps_its_spaces(tmp_path):
    """As in DeepSeek-R1-Distill-Llama."""
    file = byte_level()
    checkpoint = published(tmp_path, file, "llama", "LlamaTokenizerFast")
    for tokenizer in (checkpoint.tokenizer, transformers.AutoTokenizer.from_pretrained(checkpoint.tokenizer_folder)):
        ids = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}])["input_ids"]
        assert ids == file.encode(f"<s>{TEXT}").ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == TEXT


def test_a_file_is_followed_whichever_wrong_class_it_names(tmp_path):
    file = byte_level()
    checkpoint = published(tmp_path, file, "llama", "GemmaTokenizerFast")
    assert checkpoint.tokenizer_folder != tmp_path
    for tokenizer in (checkpoint.tokenizer, transformers.AutoTokenizer.from_pretrained(checkpoint.tokenizer_folder)):
        assert tokenizer.encode(TEXT) == file.encode(TEXT).ids


@pytest.mark.parametrize("fault", ["no decoder", "no line breaks", "no files"])
def test_a_tokenizer_that_cannot_give_text_back_is_refused_by_name(tmp_path, fault):
    file = byte_level()
    if fault == "no decoder":
        file.decoder = None
    file.normalizer = normalizers.Replace("\n", " ") if fault == "no line breaks" else None
    checkpoint = published(
        tmp_path, file, "llama", "LlamaTokenizerFast" if fault == "no files" else "TokenizersBackend"
    )
    if fault == "no files":
        (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(RefusedError, match=rf"{tmp_path.name} (turns 'a b\\nc' into|has no tokenizer files)"):
        _ = checkpoint.tokenizer


@pytest.mark.parametrize(
    ("model_type", "marker", "mended"),
    [
        ("mistral", "[INST]", True),
        ("mistral3", "[INST]", True),
        ("mistral", "<|user|>", False),
        ("llama", "[INST]", False),
    ],
)
def test_mistrals_regex_is_mended_in_its_own_tokenizer_only(tmp_path, model_type, marker, mended):
    """Mistral's true regex starts a word at a capital. transformers mends only vocabularies above 100,000."""
    file = byte_level(["<s>", "</s>", marker], size=100_000)
    tokenizer = published(tmp_path, file, model_type, "PreTrainedTokenizerFast").tokenizer
    assert tokenizer.tokenize("iPh") == (["i", "P", "h"] if mended else ["iP", "h"])
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_a_sound_tokenizer_gives_transformers_tokens():
    checkpoint = Checkpoint.open(ModelConfig(name=SMOL))
    assert checkpoint.tokenizer.encode(TEXT) == transformers.AutoTokenizer.from_pretrained(checkpoint.folder).encode(
        TEXT
    )
    assert checkpoint.tokenizer_folder == checkpoint.folder
