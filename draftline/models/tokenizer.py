"""Loading a checkpoint's tokenizer, and proving that it gives back the text that it is given."""

import atexit
import shutil
import tempfile
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypedDict

from draftline.errors import RefusedError
from draftline.models.file_cache import remembered, stamp
from draftline.models.hub import description_files

_SAMPLE = "a b\nc"


class _Loading(TypedDict):
    """How a folder's tokenizer is loaded."""

    class_name: str
    fix_mistral_regex: bool
    overrules_auto: bool
    """Whether `AutoTokenizer` would choose a class that garbles text."""


def load_tokenizer(folder: Path, name: str) -> Any:
    """The tokenizer in `folder`, which messages call `name`. It is shared by the whole process, so never change it."""
    return _open(folder, name)[0]


def portable_folder(folder: Path, name: str) -> Path:
    """A folder from which `AutoTokenizer` loads the same vocabulary and decoder: `folder`, or a temporary copy."""
    tokenizer, loading = _open(folder, name)
    if not loading["overrules_auto"]:
        return folder
    copy = tempfile.mkdtemp(prefix="draftline-tokenizer-")
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    tokenizer.save_pretrained(copy)
    # vLLM logs errors for a folder with no config. With this type, transformers keeps to the class that was saved.
    Path(copy, "config.json").write_text('{"model_type": "llama"}')
    return Path(copy)


def _open(folder: Path, name: str) -> tuple[Any, _Loading]:
    try:
        tokenizer, loading = _load(folder.resolve(), tuple(map(stamp, description_files(folder))))
    except Exception as error:  # transformers and tokenizers raise many types, plain Exception among them
        raise RefusedError(f"cannot load the tokenizer of {name}: {error}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one when files are missing
        raise RefusedError(f"{name} has no tokenizer files; add its tokenizer.json")
    if (returned := _round_trip(tokenizer)) != _SAMPLE:
        raise RefusedError(
            f"the tokenizer of {name} turns {_SAMPLE!r} into {returned!r}, so it would garble prompts and replies; "
            "give the model the tokenizer.json that it was trained with"
        )
    return tokenizer, loading


@lru_cache(maxsize=4)
def _load(folder: Path, stamps: tuple[Any, ...]) -> tuple[Any, _Loading]:
    """Loads a folder's tokenizer.

    `stamps` is only part of the cache's key, so that files that have changed are read again.
    """
    import transformers

    # AutoTokenizer imports PyTorch, which takes seconds. The classes that it chooses among do not.
    question = ["tokenizer", transformers.__version__]
    loading = remembered(question, description_files(folder), partial(_choose_loading, folder))
    chosen = getattr(transformers, loading["class_name"])
    return chosen.from_pretrained(folder, fix_mistral_regex=loading["fix_mistral_regex"]), loading


def _choose_loading(folder: Path) -> _Loading:
    """Chooses how to load a tokenizer.

    It follows transformers, so that tokens equal those of training and serving with it, but for two faults.
    """
    from transformers import AutoTokenizer, TokenizersBackend

    # Where mistral-common is installed, transformers would pick its tokenizer, which has no chat template.
    tokenizer = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False, fix_mistral_regex=False
    )
    # A model's class takes only the vocabulary from tokenizer.json, and splits text in its own way. A checkpoint that
    # names the wrong class, as DeepSeek-R1-Distill-Llama does, then loses its spaces. The base class follows the file.
    overrules_auto = (folder / "tokenizer.json").is_file() and _round_trip(tokenizer) != _SAMPLE
    if overrules_auto:
        tokenizer = TokenizersBackend.from_pretrained(folder, fix_mistral_regex=False)
    return _Loading(
        class_name=type(tokenizer).__name__, fix_mistral_regex=_is_tekken(tokenizer), overrules_auto=overrules_auto
    )


def _is_tekken(tokenizer: Any) -> bool:
    """Whether this is Mistral's byte-level tokenizer, which Nemo and Small 3 publish with a wrong regex.

    transformers goes by the model's type alone, and would give Mistral's regex to any other large vocabulary too.
    """
    from tokenizers.decoders import ByteLevel

    return (
        tokenizer.is_fast
        and isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)
        and "[INST]" in tokenizer.added_tokens_encoder
    )


def _round_trip(tokenizer: Any) -> str:
    """The sample, encoded and decoded again. Empty if it cannot be encoded at all."""
    try:
        return tokenizer.decode(tokenizer.encode(_SAMPLE, add_special_tokens=False))
    except Exception:  # the type that tokenizers raises for a character that has no token
        return ""
