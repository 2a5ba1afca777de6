"""`_manifest.json`: what a job is, fixed before its first row runs. This is stored format 2."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from importlib import metadata
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from draftline import __version__
from draftline.configs import JobConfig
from draftline.configs.step import StepRules
from draftline.errors import RefusedError
from draftline.pipelines.input.plan import Plan, Unit

FORMAT_VERSION = 2
# Format 1 had none of these settings. These values do what it did.
FORMAT_1_SETTINGS: dict[str, dict[str, Any]] = {
    "input": {
        "quotes": True,
        "context_column": None,
        "tools_column": None,
        "chat_template_kwargs_column": None,
        "special_tokens": "parse",
        "final_assistant": "reply",
        "truncation": "tokens",
    },
    "decoding": {"constrain_reasoning": True},
}
_LIBRARIES = ("torch", "transformers", "tokenizers", "ray", "pyarrow", "numba", "vllm")
_SECRET_KEY = re.compile(r"(^|[_-])(token|secret|password|key|credentials?|authorization)$", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\?)\S*=\S*$")
_REDACTED = "<redacted>"


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Manifest(_Stored):
    format_version: int
    job_id: str
    sampler_version: int
    created_at: str
    model_revision: str
    backend_reason: str
    settings: dict[str, Any]
    versions: dict[str, str]
    plan: Plan
    """All steps of a recipe cut the source rows alike, so a row's descendants have its part's number."""
    step: StepRules | None = None
    path: tuple[str, ...] = ()
    """The steps that this step's rows came through."""

    @property
    def name(self) -> str:
        return self.step.name if self.step else ""

    def reads_batch(self, unit: Unit) -> bool:
        """Whether the unit's prompts and settings are those of OpenAI Batch requests."""
        own_prompts = self.step and self.config.input.template is not None
        return self.plan.files[unit.file].format == "openai-batch" and not own_prompts

    @cached_property
    def config(self) -> JobConfig:
        """The job's settings, with the backend, the dtype and a hub model's commit resolved."""
        old = FORMAT_1_SETTINGS if self.format_version == 1 else {}
        return JobConfig.parse(self.settings | {name: old[name] | self.settings.get(name, {}) for name in old})


class RecipeManifest(_Stored):
    format_version: int
    steps: Sequence[Manifest] = Field(min_length=1)


def parse_manifest(data: bytes, where: str) -> Manifest | RecipeManifest:
    try:
        stored = json.loads(data)
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise RefusedError(f"{where} has format version {version}, which needs a newer Draftline; upgrade it")
        return (RecipeManifest if version and "steps" in stored else Manifest).model_validate(stored)
    except (json.JSONDecodeError, UnicodeError, ValidationError):
        raise RefusedError(f"{where} is damaged or is not Draftline's; restore it, or use another folder") from None


def storable_settings(config: JobConfig) -> dict[str, Any]:
    settings = config.model_dump(mode="json", exclude={"serve", "steps"})
    settings["engine"]["vllm_args"] = _redact(settings["engine"]["vllm_args"])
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
