"""A PEFT adapter's files, from a folder or the hub."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from draftline.errors import RefusedError
from draftline.models.digests import files_digest
from draftline.models.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, description_files, download_adapter

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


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
        if not (folder / ADAPTER_CONFIG).is_file():
            raise RefusedError(f"{name} has no {ADAPTER_CONFIG}; model.adapter takes a PEFT LoRA's folder or hub id")
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise RefusedError(f"the adapter {name} has no {ADAPTER_WEIGHTS}; pickled weights are never loaded")
        return cls(name, folder, commit)

    @property
    def weight_file(self) -> Path:
        return self.folder / ADAPTER_WEIGHTS

    @property
    def pinned(self) -> str:
        """A value of `model.adapter` that means this adapter from any directory, however its branch moves."""
        return f"{self.name}@{self.commit}" if self.commit else str(self.folder.absolute())

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._read_json(ADAPTER_CONFIG)

    @property
    def chat_template(self) -> str | None:
        """The template that it was saved with, if any."""
        if (path := self.folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8")
        has_settings = (self.folder / "tokenizer_config.json").is_file()
        stated = self._read_json("tokenizer_config.json").get("chat_template") if has_settings else None
        return stated if isinstance(stated, str) else None

    @property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer.json").is_file()

    @property
    def hub_base(self) -> str | None:
        """The hub id of the model that it was trained on. None if its config names a folder, or nothing."""
        base = str(self.config.get("base_model_name_or_path"))
        return base if _HUB_ID.fullmatch(base) and not Path(base).is_dir() else None

    @property
    def rank(self) -> int:
        """The largest rank of any layer."""
        return int(max([self.config.get("r", 8), *(self.config.get("rank_pattern") or {}).values()]))

    @cached_property
    def revision(self) -> str:
        """The hub commit, or a digest of a folder's contents. Two steps of one training run differ only in values."""
        return self.commit or f"local-{files_digest(sorted([*description_files(self.folder), self.weight_file]))}"

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise RefusedError(f"cannot read {name} of {self.name}: {error}") from None
