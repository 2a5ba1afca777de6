"""`_manifest.json`: what a job is, fixed before its first row runs."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib import metadata
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from draftline import __version__
from draftline.configs import InputConfig, Sections, Settings
from draftline.configs.step import INPUT
from draftline.errors import RefusedError
from draftline.pipelines.input.plan import Plan, Unit
from draftline.pipelines.store.migrations import migrate_manifest
from draftline.pipelines.store.parts import FORMAT_VERSION

FUNCTIONS = "functions"
"""The key of the functions' digest in a manifest's fingerprint."""
_LIBRARIES = (
    "torch",
    "transformers",
    "tokenizers",
    "ray",
    "pyarrow",
    "duckdb",
    "math-verify",
    "numba",
    "pillow",
    "vllm",
)
_SECRET_KEY = re.compile(r"(^|[_-])(token|secret|password|key|credentials?|authorization)$", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\?)\S*=\S*$")
_UNORDERED = ("logit_bias", "chat_template_kwargs")  # the order of their own keys changes nothing
_REDACTED = "<redacted>"


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class StoredStep(_Stored, extra="allow"):
    """A step's settings. The keys of its kind are kept as they are, so that a folder opens whatever they were."""

    name: str
    kind: str
    sources: list[str]
    """The steps that it reads, or `input`."""
    columns: dict[str, str] = {}
    keep: str | None = None


class Manifest(_Stored):
    format_version: int
    job_id: str
    sampler_version: int
    created_at: str
    model_revision: str = ""
    backend_reason: str = ""
    reproducible: bool = True
    settings: dict[str, Any]
    removed_settings: dict[str, Any] = {}
    """Those that an earlier format stored, and that no longer exist."""
    fingerprint: dict[str, Any] = {}
    """What decides the rows besides the settings, such as the digest of the user's functions."""
    versions: dict[str, str]
    warnings: list[str] = []
    plan: Plan
    """All steps of a recipe cut the source rows alike, so a row's descendants have its part's number."""
    step: StoredStep | None = None
    path: tuple[str, ...] = ()
    """The steps that this step's rows came through."""
    depth: int = 0
    """How many `/index` endings its ids have. At 0 they are the source rows' own."""
    whole_set: bool = False
    """Whether each part depends on all the parts that the step reads, and not only on the one of its number."""

    @property
    def name(self) -> str:
        return self.step.name if self.step else ""

    @property
    def kind(self) -> str:
        return self.step.kind if self.step else "generate"

    @property
    def sources(self) -> list[str]:
        """The earlier steps that it reads. A step that reads the input has none."""
        return [name for name in self.step.sources if name != INPUT] if self.step else []

    @property
    def has_model(self) -> bool:
        return "model" in self.settings

    @cached_property
    def config(self) -> Settings:
        """With `has_model`: the settings, with the backend, the dtype and a hub model's commit resolved."""
        return Settings.parse(self.settings)

    @cached_property
    def input(self) -> InputConfig:
        return InputConfig.parse(self.settings["input"])

    def updated(self, **fields: Any) -> "Manifest":
        """A copy with other values. `model_copy` would keep the settings that were parsed from the old ones."""
        return Manifest(**{name: getattr(self, name) for name in Manifest.model_fields} | fields)

    def reads_batch(self, unit: Unit) -> bool:
        """Whether the unit's prompts and settings are those of OpenAI Batch requests."""
        return self.plan.has_batch_requests(unit) and not (self.step and self.input.template is not None)


class RecipeManifest(_Stored):
    format_version: int
    steps: Sequence[Manifest] = Field(min_length=1)


def parse_manifest(data: bytes, where: str) -> Manifest | RecipeManifest:
    try:
        stored = json.loads(data)
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise RefusedError(f"{where} has format version {version}, which needs a newer Draftline; upgrade it")
        if "steps" in stored:
            return RecipeManifest.model_validate(stored | {"steps": list(map(migrate_manifest, stored["steps"]))})
        return Manifest.model_validate(migrate_manifest(stored))
    except (json.JSONDecodeError, UnicodeError, ValidationError, LookupError, TypeError, AttributeError):
        raise RefusedError(f"{where} is damaged or is not Draftline's; restore it, or use another folder") from None


def section_changes(name: str, before: BaseModel, now: BaseModel, ignored: Sequence[str] = ()) -> Iterator[str]:
    """Says how each key of a stored section differs."""
    old, new = (section.model_dump(mode="json", exclude=set(ignored)) for section in (before, now))
    for key in new:
        values = (dict(sorted(each[key].items())) if key in _UNORDERED else each[key] for each in (old, new))
        yield from changed(f"{name}.{key}", *values)


def changed(name: str, old: Any, new: Any) -> Iterator[str]:
    """Says how a value differs, if it does. The order of keys counts, since a prompt or a grammar follows it."""
    before, now = ("unset" if value is None else json.dumps(value, ensure_ascii=False) for value in (old, new))
    if before != now:
        yield (
            f"{name} has its keys in another order"
            if old == new
            else f"{name} was {before[:200]} and is now {now[:200]}"
        )


def storable_settings(config: Sections) -> dict[str, Any]:
    settings = config.model_dump(mode="json", exclude={"serve"})
    settings["engine"]["vllm_args"] = _redact(settings["engine"]["vllm_args"])
    if isinstance(config, Settings) and config.model.api:  # what is not written is the server's to decide
        settings["decoding"] = config.decoding.model_dump(mode="json", exclude_unset=True)
    return settings


def library_versions() -> dict[str, str]:
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return {"draftline": __version__, **installed}


def _redact(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _REDACTED if _SECRET_KEY.search(key) else _redact(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact(item) for item in value]
    return _URL_SECRETS.sub(_REDACTED, value) if isinstance(value, str) else value
