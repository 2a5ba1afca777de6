"""Embedding models, sequence classifiers and reward models, run through their own libraries.

Each text has a forward pass to itself. In a batch, the padding and the shapes of the matrix products would let a
text's neighbours change the last bits of its values, and with them a rank or a verdict.
"""

import abc
import contextlib
import importlib.util
import json
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.configs import ModelConfig
from draftline.console import first_line
from draftline.errors import DraftlineError, RefusedError, RowError, invalid_row
from draftline.models import hub
from draftline.models.checkpoint import Checkpoint
from draftline.models.digests import files_digest
from draftline.prompts.chat.messages import Message
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.chat.template import ChatTemplate

Values = tuple[NDArray[np.float32], bool]
"""An embedding or logits, and whether the text was truncated."""

_MODEL_KEYS = {"name", "revision", "dtype", "max_length"}
_MODULES_WITH_WEIGHTS = ("Dense", "LayerNorm", "WeightedLayerPooling")
_MOST_CHARACTERS_PER_TOKEN = 200  # more than any vocabulary has, so that a huge text need not be tokenised whole


class EncoderModel(abc.ABC):
    """What the two kinds of model share. One thread at a time may use it."""

    def __init__(self, model: ModelConfig, truncate: bool) -> None:
        """Reads only the model's description. Raises `RefusedError`."""
        if unused := sorted(model.model_dump(exclude_defaults=True).keys() - _MODEL_KEYS):
            raise RefusedError(f"model.{unused[0]} is only for models that generate; remove it", f"model.{unused[0]}")
        self._checkpoint = Checkpoint.open(model)
        self._truncate = truncate
        self._model: Any = None
        self._tokenizer: Any = None
        self._limit = 0

    @property
    def pinned(self) -> ModelConfig:
        """The model's settings as any worker can follow them: a hub model's commit, or a folder's absolute path."""
        model, commit = self._checkpoint.model, self._checkpoint.commit
        name = model.name if commit else os.path.abspath(self._checkpoint.folder)
        return model.model_copy(update={"name": name, "revision": commit})

    @cached_property
    def revision(self) -> str:
        """The hub commit, or a digest of a folder's weights and descriptions, those of its modules included."""
        if self._checkpoint.commit:
            return self._checkpoint.commit
        modules = [self._checkpoint.folder / module["path"] for module in self._modules() if module["path"]]
        files = [*self._checkpoint.weight_files, *hub.description_files(self._checkpoint.folder)]
        files += [path for folder in modules for path in sorted(folder.glob("*")) if path.is_file()]
        return f"sha256-{files_digest(files)}"

    @property
    def kernel_path(self) -> str:
        """Once loaded: what about the device can change a value's bits, as in `transformers cuda sm90 bfloat16`."""
        import torch

        from draftline.devices import cpu_name

        weights = next(self._model.parameters())
        gpu = weights.is_cuda and "cuda sm{}{}".format(*torch.cuda.get_device_capability(weights.device))
        return f"transformers {gpu or cpu_name()} {str(weights.dtype).removeprefix('torch.')}"

    @abc.abstractmethod
    def load(self, device: str) -> None:
        """Downloads the weights if need be, and loads them. Raises `RefusedError`."""

    def _modules(self) -> list[dict[str, str]]:
        """The layers that sentence-transformers stacks: the transformer, then pooling and so on."""
        file = self._checkpoint.folder / "modules.json"
        with self._loading():
            return list(json.loads(file.read_bytes())) if file.is_file() else []

    def _download(self) -> Path:
        """The folder, with its weights."""
        checkpoint = Checkpoint.open(self.pinned, weights=True)
        return checkpoint.weight_files[0].parent

    def _model_options(self, device: str) -> dict[str, Any]:
        dtype = self._checkpoint.model.dtype
        return {"use_safetensors": True, "dtype": "float32" if dtype == "auto" and device == "cpu" else dtype}

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except DraftlineError:
            raise
        except Exception as error:  # the libraries raise many kinds for a folder that they cannot read
            raise RefusedError(f"cannot load {self._checkpoint.model.name}: {first_line(error)}", "model") from None

    def _set_limit(self, usual: int) -> None:
        """`usual` is the length that the model's authors give, which `model.max_length` replaces."""
        positions = self._checkpoint.text_config.get("max_position_embeddings") or usual
        self._limit = self._checkpoint.max_length if self._checkpoint.model.max_length else min(usual, positions)

    def _checked_text(self, text: str) -> tuple[str, bool]:
        """As much of `text` as may fit, and whether it is too long. Raises `RowError`."""
        start = text[: self._limit * _MOST_CHARACTERS_PER_TOKEN]
        tokens = self._tokenizer(start, split_special_tokens=True, return_special_tokens_mask=True, verbose=False)
        if not tokens["input_ids"]:
            raise invalid_row("the text has no tokens", "text")
        # A Unigram vocabulary has control tokens among its pieces, so it can spell one even from split text.
        own = {
            token for token, added in zip(tokens["input_ids"], tokens["special_tokens_mask"], strict=True) if not added
        }
        if spelled := (own & set(self._tokenizer.all_special_ids)) - {self._tokenizer.unk_token_id}:
            name = self._tokenizer.convert_ids_to_tokens(min(spelled))
            raise invalid_row(f"the text holds {name}, which this model can only read as a control token", "text")
        return start, self._is_cut(len(tokens["input_ids"]) > self._limit or len(start) < len(text))

    def _is_cut(self, too_long: bool) -> bool:
        if too_long and not self._truncate:
            message = f"the text has more than the {self._limit:,} tokens that the model reads"
            raise RowError("prompt_too_long", f"{message}; shorten it, or set the step's on_too_long: truncate", "text")
        return too_long


class Embedder(EncoderModel):
    def __init__(self, model: ModelConfig, truncate: bool = False) -> None:
        if not importlib.util.find_spec("sentence_transformers"):
            raise RefusedError("an embed step needs sentence-transformers; run pip install 'draftline[embed]'", "kind")
        super().__init__(model, truncate)

    def load(self, device: str) -> None:
        from sentence_transformers import SentenceTransformer

        name, commit, folder = self.pinned.name, self.pinned.revision, self._download()
        modules = [module for module in self._modules() if module["type"].endswith(_MODULES_WITH_WEIGHTS)]
        weights = [f"{module['path']}/model.safetensors" for module in modules]
        if commit and weights:
            hub.download_files(name, commit, weights)
        for file in weights:
            if not (folder / file).is_file():
                raise RefusedError(f"{name} lacks {file}; pickled weights are never loaded", "model")
        with self._loading():
            options = self._model_options(device)
            self._model = SentenceTransformer(str(folder), device=device, local_files_only=True, model_kwargs=options)
        # Others would put a text through a chat template, or take one that looks like a URL for an image to fetch.
        if self._model.modalities != ["text"]:
            raise RefusedError(f"{name} reads more than plain text; choose a text embedding model", "model")
        self._tokenizer = self._model.eval().tokenizer
        self._set_limit(self._model.max_seq_length)

    def embed(self, text: str) -> Values:
        """Raises `RowError`."""
        import torch
        from sentence_transformers.util import batch_to_device

        prompt = self._model.prompts.get(self._model.default_prompt_name) or ""
        start, truncated = self._checked_text(prompt + text)
        options = {"text": {"split_special_tokens": True, "truncation": True, "max_length": self._limit}}
        features = self._model.preprocess([start[len(prompt) :]], prompt=prompt or None, processing_kwargs=options)
        with torch.inference_mode():
            embedding = self._model(batch_to_device(features, self._model.device))["sentence_embedding"]
        return _finite(embedding[0, : self._model.truncate_dim]), truncated


class Classifier(EncoderModel):
    def __init__(self, model: ModelConfig, truncate: bool = False) -> None:
        super().__init__(model, truncate)
        kinds = self._checkpoint.config.get("architectures") or ["model of no stated kind"]
        if not kinds[0].endswith("ForSequenceClassification"):
            raise RefusedError(f"{model.name} is a {kinds[0]}; classify needs a sequence classifier", "model")

    @cached_property
    def has_chat_template(self) -> bool:
        file = self._checkpoint.folder / "tokenizer_config.json"
        with self._loading():
            is_in_config = file.is_file() and json.loads(file.read_bytes()).get("chat_template")
        return bool(is_in_config) or any(self._checkpoint.folder.glob("chat_template.*"))

    def load(self, device: str) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        name, folder = self.pinned.name, self._download()
        with self._loading():
            model, report = AutoModelForSequenceClassification.from_pretrained(
                folder, trust_remote_code=False, output_loading_info=True, **self._model_options(device)
            )
            # A chat model's tokenizer gets the same checks as in generation. An encoder's may lose case and spacing.
            if self.has_chat_template:
                self._tokenizer = self._checkpoint.tokenizer
            else:
                self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if report["missing_keys"]:
            raise RefusedError(
                f"{name} lacks the weights {min(report['missing_keys'])}, which would be random", "model"
            )
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise RefusedError(f"{name} has no tokenizer files; add its tokenizer.json", "model")
        self._model = model.to(device).eval()
        self._set_limit(self._tokenizer.model_max_length)

    def classify(self, text: str) -> Values:
        """The logits. Truncation keeps a text's beginning. Raises `RowError`."""
        start, truncated = self._checked_text(text)
        features = self._tokenizer(start, split_special_tokens=True, truncation=True, max_length=self._limit)
        return self._logits(features), truncated

    def classify_conversation(self, messages: list[Message], options: ChatOptions) -> Values:
        """The logits. Truncation keeps a conversation's end, where a reward is read. Raises `RowError`."""
        rendered = self._template.render(messages, options, finished=True)
        tokens = self._template.encode(rendered.text, quotes_tokens=rendered.quotes_tokens)
        truncated = self._is_cut(len(tokens) > self._limit)
        return self._logits({"input_ids": tokens[-self._limit :]}), truncated

    def label(self, logits: NDArray[np.float32]) -> str:
        return str(self._model.config.id2label[int(logits.argmax())])

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def _logits(self, features: Any) -> NDArray[np.float32]:
        import torch

        inputs = {name: torch.tensor([values], device=self._model.device) for name, values in features.items()}
        with torch.inference_mode():
            return _finite(self._model(**inputs).logits[0])


def _finite(tensor: Any) -> NDArray[np.float32]:
    values: NDArray[np.float32] = tensor.float().cpu().numpy()
    if not np.isfinite(values).all():
        raise RowError("numerical_error", "the model gave a value that is not finite; try model.dtype: float32")
    return values
