"""The settings of a step that generates: what it may say, how that overrides the job's, and what a resume keeps."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from draftline.configs import DecodingConfig, InputConfig, ModelConfig, Sections, Settings, SpeculationConfig
from draftline.configs.limits import LIMITS
from draftline.configs.section import Section
from draftline.configs.step import StepConfig
from draftline.engine.api.requests import decoding_fields
from draftline.engine.backends import Hardware, ResolvedSettings, fingerprint, resolve
from draftline.engine.source import ModelSource
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.manifest import Manifest, changed

_MOST_TURNS = 1000
# These keys of `model` say which model it is, or change only its speed. Any other may change its tokens.
_NOT_OF_THE_ENGINE = ("name", "api", "revision", "adapter", "adapter_any_base", "mtp_head")

StepModel = Annotated[ModelConfig, BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)]
"""A step's own model, which may be given by its name alone."""


class UntilConfig(Section):
    kept: PositiveInt
    max_n: int = Field(ge=1, le=LIMITS["n"].value)

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.kept > self.max_n:
            raise ValueError(f"kept ({self.kept}) cannot exceed max_n ({self.max_n})")
        return self


class GenerateConfig(StepConfig):
    overrides: ClassVar[tuple[str, ...]] = (
        *("model", "decoding", "speculation", "engine", "cluster"),
        *("template", "system", "image_column", "tools", "chat_template_kwargs"),
    )

    history: str | None = None
    continuations: list[str] | None = Field(None, min_length=1)
    until: UntilConfig | None = None
    call_tools: list[str] | None = Field(None, min_length=1)
    max_turns: int = Field(8, ge=1, le=_MOST_TURNS)
    template: str | None = None
    system: str | None = None
    image_column: str | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    model: StepModel | None = None
    # These stay raw, since each holds only the keys that override the top-level section.
    decoding: dict[str, Any] | None = None
    speculation: dict[str, Any] | None = None
    engine: dict[str, Any] | None = None
    cluster: dict[str, Any] | None = None

    @field_validator("call_tools", mode="before")
    @classmethod
    def _one_tool(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("continuations", mode="before")
    @classmethod
    def _continuations_as_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [str(each) if type(each) is int else each for each in value]
        return [value] if isinstance(value, str) else value


def step_settings(
    job: Sections, model: ModelConfig | None, own: GenerateConfig, *, is_later: bool, continued: InputConfig | None
) -> Settings:
    """The job's settings with the step's on top. `continued` is the input section of the step that `history` names."""
    if (model := own.model or model) is None:
        raise RefusedError("no model is named; give --model, or model.name in a settings file", "model")
    sections = {name: _overridden(job, name, getattr(own, name)) for name in ("speculation", "engine", "cluster")}
    sections |= {"input": _input(job.input, own, is_later, continued), "decoding": _decoding(job.decoding, own)}
    if model.api:
        sections |= _for_server(sections, own)
    return Settings.model_construct(**dict(job) | sections, model=model)  # type: ignore[arg-type]


def precision(model: ModelConfig) -> str:
    """Such as `bfloat16`, `int8` or `bfloat16, int8 cache`."""
    weights = model.dtype if model.quantization == "none" else model.quantization
    return weights if model.kv_cache_dtype == "auto" else f"{weights}, {model.kv_cache_dtype} cache"


def choose_backend(settings: Settings, decodings: Sequence[DecodingConfig], hardware: Hardware) -> ResolvedSettings:
    """A backend that covers the rows' own `decodings` too. Those that no backend covers become error rows."""
    engine, covered = settings.engine_settings(), [settings.decoding]
    resolved = resolve(engine, covered, hardware)
    for decoding in decodings:
        with contextlib.suppress(RefusedError):
            resolved = resolve(engine, [*covered, decoding], hardware)
            covered.append(decoding)
    return resolved


def pinned(settings: Settings, source: ModelSource, resolved: ResolvedSettings) -> Settings:
    """`settings` as every worker and every resume must understand them, whatever their working folder or the date."""
    model = source.pins()
    if settings.model.mtp_head:
        model["mtp_head"] = str(Location.parse(settings.model.mtp_head))
    resolved_model = resolved.settings.model.model_copy(update=model)
    return settings.model_copy(update={"model": resolved_model, "engine": resolved.settings.engine})


def as_begun(settings: Settings, before: Settings) -> Settings:
    """`settings`, with whatever they leave open settled as it was when the job began."""
    model, old = settings.model, before.model
    if model.api or old.api:  # a server leaves nothing open but the backend
        engine = settings.engine.model_copy(update={"backend": "api" if model.api else "native"})
        return settings.model_copy(update={"engine": engine}) if settings.engine.backend == "auto" else settings
    same_adapter = old.adapter and old.adapter.rpartition("@")[0] == model.adapter
    kept = {
        "model": {
            "dtype": old.dtype if model.dtype == "auto" else model.dtype,
            "revision": model.revision or old.revision,
            "adapter": old.adapter if same_adapter else model.adapter,
        },
        "engine": {"backend": before.engine.backend} if settings.engine.backend == "auto" else {},
        "decoding": {} if "max_tokens" in settings.decoding.written() else {"max_tokens": before.decoding.max_tokens},
    }
    return settings.model_copy(update={key: getattr(settings, key).model_copy(update=kept[key]) for key in kept})


def engine_changes(before: Settings, now: Settings) -> Iterator[str]:
    """The settings that make one checkpoint compute other tokens."""
    for key in ModelConfig.model_fields:
        was, is_now = getattr(before.model, key), getattr(now.model, key)
        if key not in _NOT_OF_THE_ENGINE and was != is_now:
            yield from changed(f"model.{key}", was, is_now)
    yield from changed("engine.backend", before.engine.backend, now.engine.backend)
    old, new = (fingerprint(each.engine_settings()) for each in (before, now))
    for key in old if before.engine.backend == now.engine.backend else ():
        yield from changed(key, old[key], new.get(key))


def model_changes(stored: Manifest, now: Settings) -> Iterator[str]:
    """How the model differs from the one that a job began with."""
    before = stored.config
    if not (before.model.api and now.model.api):
        yield from () if before.model.api or now.model.api else _checkpoint_changes(stored, now.model)
        return  # `engine_changes` reports a move between a server and a checkpoint
    yield from changed("model.name", before.model.name, now.model.name)
    old, new = (dict(sorted(api.extra_body.items())) for api in (before.model.api, now.model.api))
    yield from changed("model.api.extra_body", old, new)
    # Writing a default is a change here, since a server is sent only what is written.
    yield from changed("what decoding sends", *(sorted(decoding_fields(each.decoding)) for each in (before, now)))


def _checkpoint_changes(stored: Manifest, model: ModelConfig) -> Iterator[str]:
    """How the checkpoint differs. A folder is known by its contents, and a hub model by its name and commit."""
    before = stored.config.model
    same_name, same_adapter = _same_place(before.name, model.name), _same_place(before.adapter, model.adapter)
    is_folder = os.path.isdir(os.path.expanduser(model.name))
    other_commit = not is_folder and model.revision != before.revision
    matches = None
    if is_folder or (same_name and (other_commit or model.adapter)):
        with contextlib.suppress(RefusedError):  # a finished job needs no model, and any other reports this later
            matches = Checkpoint.open(model).matches(stored.model_revision)
    if matches:
        return
    if not same_adapter:
        yield from changed("model.adapter", before.adapter, model.adapter)
    elif not same_name:
        yield from changed("model.name", before.name, model.name)
    elif other_commit:
        yield from changed("model.revision", before.revision, model.revision)
    elif matches is not None:
        yield f"the files of the model {model.name}{' or of its adapter' if model.adapter else ''} have changed"


def _same_place(stored: str | None, given: str | None) -> bool:
    return stored == given or (given is not None and stored == os.path.abspath(os.path.expanduser(given)))


def _for_server(sections: Mapping[str, Any], own: GenerateConfig) -> dict[str, Section]:
    """The sections for a model behind a URL, whose workers take no GPU.

    If the step itself names the server, the job's backend and drafts are left to the job's other models.
    """
    engine = sections["engine"].model_copy(update={"device": "cpu"})
    found = {"engine": engine, "cluster": sections["cluster"].model_copy(update={"gpus_per_actor": 0})}
    if own.model:
        found["engine"] = engine.model_copy(update={"backend": (own.engine or {}).get("backend", "auto")})
        found["speculation"] = SpeculationConfig.parse(own.speculation)
    return found


def _input(base: InputConfig, own: GenerateConfig, is_later: bool, continued: InputConfig | None) -> InputConfig:
    """The step's input section. A source row's tools and template arguments apply only to its own conversation."""
    chat = continued or base
    values = base.model_dump(exclude_unset=True) | {
        "tools": chat.tools,
        "chat_template_kwargs": chat.chat_template_kwargs | (own.chat_template_kwargs or {}),
    }
    values |= {name: getattr(own, name) for name in own.model_fields_set & {"system", "tools", "image_column"}}
    if own.template is not None:
        values |= {"template": own.template, "prompt_column": None}
    if is_later and own.template is not None:
        values |= {
            name: continued and getattr(continued, name) for name in ("tools_column", "chat_template_kwargs_column")
        }
    if continued:  # its messages have them already
        values |= {"system_column": None, "history_column": None}
    return InputConfig.parse(values)


def _decoding(base: DecodingConfig, own: GenerateConfig) -> DecodingConfig:
    """The step's decoding over the job's, merged as a row's own is, except that null restores a key's default."""
    if not own.decoding:
        return base
    try:
        cleared = {key for key, value in base.resolve_aliases(own.decoding).items() if value is None}
        inherited = {key: value for key, value in base.written().items() if key not in cleared}
        return base.parse(inherited).override(own.decoding)
    except RefusedError as refusal:
        raise RefusedError(f"decoding: {refusal}", refusal.field) from None


def _overridden(job: Sections, name: str, own: Mapping[str, Any] | None) -> Section:
    base: Section = getattr(job, name)
    try:
        return base.parse(base.model_dump(exclude_unset=True) | dict(own)) if own else base
    except RefusedError as refusal:
        raise RefusedError(f"{name}: {refusal}", refusal.field) from None
