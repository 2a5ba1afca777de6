"""A model's files, from a folder or the hub. Only JSON and safetensors are read, and no code is run."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from draftline.configs import ModelConfig
from draftline.errors import RefusedError
from draftline.models.adapter import Adapter
from draftline.models.config_overrides import apply_overrides, differences, with_defaults
from draftline.models.digests import files_digest, sampled_weights_digest
from draftline.models.hub import description_files, download, indexed_shards
from draftline.models.tokenizer import load_tokenizer, portable_folder

_WHOLE_DIGEST, _SAMPLED_DIGEST = "sha256-", "local-"


@dataclass(frozen=True)
class Checkpoint:
    model: ModelConfig
    folder: Path
    commit: str | None
    """The hub commit, or None for a local folder."""

    @classmethod
    def open(cls, model: ModelConfig, *, weights: bool = False) -> "Checkpoint":
        """Find the model. From the hub, weights are downloaded only if asked for."""
        folder = Path(model.name).expanduser()
        commit = None
        if not folder.is_dir():
            folder = download(model.name, model.revision, weights)
            commit = folder.name
        if not (folder / "config.json").is_file():
            if (folder / "adapter_config.json").is_file():
                raise RefusedError(f"{model.name} is an adapter; give it as model.adapter, and its base as model.name")
            raise RefusedError(f"{model.name} has no config.json; model.name takes a hub id or a checkpoint folder")
        return cls(model, folder, commit)

    @cached_property
    def adapter(self) -> Adapter | None:
        if not self.model.adapter:
            return None
        adapter = Adapter.open(self.model.adapter)
        base = adapter.hub_base
        if self.commit and base and base.lower() != self.model.name.lower() and not self.model.adapter_any_base:
            raise RefusedError(
                f"the adapter {adapter.name} was trained on {base}, but model.name is {self.model.name}; "
                "use that base, or set model.adapter_any_base: true to merge it into this model anyway"
            )
        return adapter

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, with `model.config_overrides` merged in."""
        return apply_overrides(self._read_json("config.json"), self.model.config_overrides)

    @property
    def config_changes(self) -> dict[str, Any]:
        """Where `config` differs from config.json, for a library that reads that file itself."""
        return differences(self._read_json("config.json"), self.config)

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of the config, which multimodal checkpoints nest."""
        return {**self.config, **(self.config.get("text_config") or {})}

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, or its adapter's if that has one. The whole process shares it, so never change it."""
        tokenizer = load_tokenizer(self.folder, self.model.name)
        if self.adapter and self.adapter.has_tokenizer:
            own = load_tokenizer(self.adapter.folder, self.adapter.name)
            if tokenizer.chat_template and not own.chat_template:
                raise RefusedError(f"the adapter {self.adapter.name} has a tokenizer but lacks its chat template")
            return own
        if self.adapter and self.adapter.chat_template not in (None, tokenizer.chat_template):
            raise RefusedError(
                f"the adapter {self.adapter.name} has a chat template of its own but no tokenizer.json; "
                "add the one that it was trained with, which is its base model's unless tokens were added"
            )
        return tokenizer

    @cached_property
    def tokenizer_folder(self) -> Path:
        """Where a library that loads the tokenizer for itself, as vLLM does for grammars, finds the right one."""
        if self.adapter and self.adapter.has_tokenizer:
            return portable_folder(self.adapter.folder, self.adapter.name)
        return portable_folder(self.folder, self.model.name)

    @cached_property
    def vocab_size(self) -> int:
        return int(self._stated_or_default("vocab_size") or len(self.tokenizer))

    @cached_property
    def max_length(self) -> int:
        """The context limit: prompt and output together."""
        trained, wanted = self._stated_or_default("max_position_embeddings"), self.model.max_length
        if wanted and trained and wanted > trained:
            raise RefusedError(f"model.max_length is {wanted}, but {self.model.name} has a context of {trained}")
        if not (limit := wanted or trained):
            raise RefusedError(f"{self.model.name} does not state its context length; set model.max_length")
        return int(limit)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        has_generation_config = (self.folder / "generation_config.json").is_file()
        stated = self._read_json("generation_config.json").get("eos_token_id") if has_generation_config else None
        if stated is None:
            stated = self.text_config.get("eos_token_id")
        ids = [*(stated if isinstance(stated, list) else [stated]), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if token is not None and token < self.vocab_size)

    @cached_property
    def revision(self) -> str:
        """Names this exact model: the hub commit or a digest of a folder's contents, then the same for its adapter."""
        if self.commit:
            return self._with_adapter(self.commit)
        return self._with_adapter(_WHOLE_DIGEST + files_digest([*self.weight_files, *description_files(self.folder)]))

    def matches(self, stored_revision: str) -> bool:
        """Whether this is the model that a job recorded. Output formats 1 and 2 sampled a folder's weights."""
        if self.commit or not stored_revision.startswith(_SAMPLED_DIGEST):
            return stored_revision == self.revision
        digest = hashlib.sha256(self.weights_fingerprint.encode())
        for path in description_files(self.folder):
            if path.suffix in (".json", ".jinja") or path.name in ("merges.txt", "tokenizer.model"):  # all they read
                digest.update(path.name.encode() + path.read_bytes())
        return stored_revision == self._with_adapter(_SAMPLED_DIGEST + digest.hexdigest()[:32])

    @cached_property
    def weight_files(self) -> list[Path]:
        names = indexed_shards(self.folder)
        if names is None:
            names = sorted(path.name for path in self.folder.glob("*.safetensors"))
        if not names:
            raise RefusedError(f"{self.model.name} has no safetensors weights; pickled ones are never loaded")
        for name in names:
            if not (self.folder / name).is_file():
                raise RefusedError(f"{self.model.name} lacks the weight shard {name}; download it again")
        return [self.folder / name for name in names]

    @cached_property
    def weights_fingerprint(self) -> str:
        """Ties a trained MTP head to its model. A sample will do, since a head's drafts never change a result."""
        return sampled_weights_digest(self.weight_files)

    def _with_adapter(self, base: str) -> str:
        return f"{base}+adapter-{self.adapter.revision}" if self.adapter else base

    def _stated_or_default(self, key: str) -> Any:
        """A value of the language model. A nested config, such as Gemma 3's, omits what equals its class's default."""
        if key in self.text_config:
            return self.text_config[key]
        text = self.config.get("text_config") or self.config
        return with_defaults(text, self.text_config.get("model_type")).get(key)

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes(), object_hook=_special_float))
        except (OSError, ValueError, TypeError) as error:
            raise RefusedError(f"cannot read {name} of {self.model.name}: {error}") from None


def _special_float(value: dict[str, Any]) -> Any:
    """Reads infinity, which JSON lacks, and which transformers saves as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
