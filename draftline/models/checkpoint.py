"""A model's files, from a folder or the hub. Only JSON and safetensors are read, and no code is run."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from draftline.configs import ModelConfig
from draftline.errors import RefusedError
from draftline.models.adapter import Adapter
from draftline.models.config_overrides import apply_overrides, differences
from draftline.models.hub import DESCRIPTION_FILES, download

_FINGERPRINT_BYTES = 4096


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
        return Adapter.open(self.model.adapter) if self.model.adapter else None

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
        """Shared by the whole process, so never change it. An adapter that was saved with its own uses that."""
        tokenizer = _tokenizer(self.folder, self.model.name)
        if self.adapter and (self.adapter.folder / "tokenizer.json").is_file():
            own = _tokenizer(self.adapter.folder, self.adapter.name)
            if tokenizer.chat_template and not own.chat_template:
                raise RefusedError(f"the adapter {self.adapter.name} has a tokenizer but lacks its chat template")
            return own
        return tokenizer

    @property
    def vocab_size(self) -> int:
        return int(self.text_config.get("vocab_size") or len(self.tokenizer))

    @cached_property
    def max_length(self) -> int:
        """The context limit: prompt and output together."""
        trained, wanted = self.text_config.get("max_position_embeddings"), self.model.max_length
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
        base = self.commit or self._folder_digest()
        return f"{base}+adapter-{self.adapter.revision}" if self.adapter else base

    def _folder_digest(self) -> str:
        digest = hashlib.sha256(self.weights_fingerprint.encode())
        for path in _description_files(self.folder):
            digest.update(path.name.encode() + path.read_bytes())
        return f"local-{digest.hexdigest()[:32]}"

    @cached_property
    def weight_files(self) -> list[Path]:
        if (self.folder / "model.safetensors.index.json").is_file():
            names = sorted(set(self._read_json("model.safetensors.index.json").get("weight_map", {}).values()))
        else:
            names = sorted(path.name for path in self.folder.glob("*.safetensors"))
        if not names:
            raise RefusedError(f"{self.model.name} has no safetensors weights; pickled ones are never loaded")
        for name in names:
            if not (self.folder / name).is_file():
                raise RefusedError(f"{self.model.name} lacks the weight shard {name}; download it again")
        return [self.folder / name for name in names]

    @cached_property
    def weights_fingerprint(self) -> str:
        """A digest of every tensor's name, shape and first bytes: quick, and the same however it is sharded."""
        digests = []
        for path in self.weight_files:
            with path.open("rb") as file:
                size = min(int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size)
                try:
                    header = json.loads(file.read(size))
                except ValueError:
                    raise RefusedError(f"{path} is not a safetensors file; download it again") from None
                header.pop("__metadata__", None)
                for name, entry in header.items():
                    start, end = entry["data_offsets"]
                    file.seek(8 + size + start)
                    sample = file.read(min(end - start, _FINGERPRINT_BYTES))
                    digests.append(hashlib.sha256(f"{name}{entry['shape']}".encode() + sample).digest())
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes(), object_hook=_special_float))
        except (OSError, ValueError, TypeError) as error:
            raise RefusedError(f"cannot read {name} of {self.model.name}: {error}") from None


def _special_float(value: dict[str, Any]) -> Any:
    """transformers saves infinity, which JSON lacks, as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _description_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in DESCRIPTION_FILES for path in folder.glob(pattern)})


def _tokenizer(folder: Path, name: str) -> Any:
    stamps = tuple((path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in _description_files(folder))
    try:
        tokenizer = _load_tokenizer(folder.resolve(), stamps)
    except Exception as error:
        raise RefusedError(f"cannot load the tokenizer of {name}: {error}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one when files are missing
        raise RefusedError(f"{name} has no tokenizer files; add its tokenizer.json")
    return tokenizer


@lru_cache(maxsize=4)
def _load_tokenizer(folder: Path, stamps: tuple[tuple[str, int, int], ...]) -> Any:
    """`stamps` is only part of the cache's key, so that files that have changed are read again."""
    from transformers import AutoTokenizer

    # Where mistral-common is installed, transformers would pick its tokenizer, which has no chat template.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
