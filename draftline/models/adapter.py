"""A PEFT adapter's files, from a folder or the hub."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from draftline.errors import RefusedError
from draftline.models.hub import DESCRIPTION_FILES, download_adapter

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    name: str
    """The folder or the hub id, without a revision."""
    folder: Path
    commit: str | None
    """The hub commit, or None for a local folder."""

    @classmethod
    def open(cls, name: str) -> "Adapter":
        folder = Path(name).expanduser()
        commit = None
        if not folder.is_dir():
            name, _, revision = name.partition("@")
            folder = download_adapter(name, revision or None)
            commit = folder.name
        if not (folder / _CONFIG).is_file():
            raise RefusedError(f"{name} has no {_CONFIG}; model.adapter takes a PEFT LoRA's folder or hub id")
        if not (folder / _WEIGHTS).is_file():
            raise RefusedError(f"the adapter {name} has no {_WEIGHTS}; pickled weights are never loaded")
        return cls(name, folder, commit)

    @property
    def weight_file(self) -> Path:
        return self.folder / _WEIGHTS

    @property
    def pinned(self) -> str:
        """A value of `model.adapter` that means this adapter from any directory, however its branch moves."""
        return f"{self.name}@{self.commit}" if self.commit else str(self.folder.absolute())

    @cached_property
    def config(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / _CONFIG).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise RefusedError(f"cannot read {_CONFIG} of {self.name}: {error}") from None

    @property
    def rank(self) -> int:
        """The largest rank of any layer."""
        return int(max([self.config.get("r", 8), *(self.config.get("rank_pattern") or {}).values()]))

    @cached_property
    def revision(self) -> str:
        """The hub commit, or a digest of a folder's contents. Two steps of one training run differ only in values."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256()
        for path in sorted({path for pattern in [*DESCRIPTION_FILES, _WEIGHTS] for path in self.folder.glob(pattern)}):
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        return f"local-{digest.hexdigest()[:32]}"
