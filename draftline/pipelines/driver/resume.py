"""Whether a command continues the job that an output folder holds."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from draftline.configs import JobConfig, ModelConfig
from draftline.configs.recipe import Step
from draftline.decoding.noise import SAMPLER_VERSION
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.input.source import Input
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.job_output import JobOutput
from draftline.pipelines.store.locations import Location
from draftline.pipelines.store.manifest import FORMAT_1_SETTINGS, Manifest

# The vLLM arguments that change what the model computes. The others, like the rest of `engine`, only tune it.
_VLLM_MODEL_ARGS = ("quantization", "kv_cache_dtype", "hf_overrides")
_STEP_KEYS = ("parent", "history", "continuations", "columns", "keep", "until")
_MOST_CHANGES_SHOWN = 6


def find_input(steps: Sequence[Step], location: Location | None, output: JobOutput | None) -> tuple[list[Step], Input]:
    """The steps with any hub dataset at one commit, the files to read, and the names of those skipped."""
    manifest = output.folders[0].manifest if output else None
    first = as_begun(manifest, steps[0].config) if manifest else steps[0].config
    source = Input.find(first.input, location, manifest.config.input if manifest else None)
    inputs = [step.config.input.model_copy(update={"paths": source.config.paths}) for step in steps]
    configs = [step.config.model_copy(update={"input": each}) for step, each in zip(steps, inputs, strict=True)]
    return list(map(Step.with_config, steps, configs)), source


def refuse_changes(output: JobOutput, steps: Sequence[Step], source: Input, limit: int | None) -> None:
    manifests = [folder.manifest for folder in output.folders]
    before, now = [each.name for each in manifests if each.step], [step.rules.name for step in steps if step.rules]
    if before != now:
        changes = [_changed("steps", before or None, now or None)]
    elif now and not output.is_recipe:
        changes = ["it is one step's folder, and the recipe's is the one above it"]
    else:
        found = [list(_step_changes(manifest, step)) for manifest, step in zip(manifests, steps, strict=True)]
        shared = [change for change in found[0] if all(change in each for each in found)]
        own = [
            f"in step {manifest.name}, {change}"
            for manifest, each in zip(manifests, found, strict=True)
            for change in each
            if change not in shared
        ]
        changes = [*shared, *own]
    changes += source.changes(manifests[0].plan, limit)
    if changes:
        more = f"; and {len(changes) - _MOST_CHANGES_SHOWN} more" if len(changes) > _MOST_CHANGES_SHOWN else ""
        raise RefusedError(
            f"cannot resume the job in {output.location}: {'; '.join(changes[:_MOST_CHANGES_SHOWN])}{more}. "
            "Undo the change, or choose another output folder; --reuse then copies from this one what is unchanged"
        )


def as_begun(manifest: Manifest, config: JobConfig) -> JobConfig:
    """`config`, where a job of format 1 keeps the behaviour that it began with unless the user says otherwise."""
    sections = {}
    for name, old in FORMAT_1_SETTINGS.items() if manifest.format_version == 1 else ():
        section = getattr(config, name)
        sections[name] = section.model_copy(update={key: old[key] for key in old.keys() - section.model_fields_set})
    return config.model_copy(update=sections)


def model_differences(old: Manifest, new: Manifest) -> Iterator[str]:
    """Why the same prompt and settings may give other tokens in one job than in the other."""
    if old.model_revision != new.model_revision:
        yield "it used another model"
    if old.sampler_version != new.sampler_version:
        yield _changed("sampler_version", old.sampler_version, new.sampler_version)
    yield from _setting_changes(old.config, new.config, ("model", "engine"))
    if old.config.engine.reproducible != new.config.engine.reproducible:
        yield _changed("engine.reproducible", old.config.engine.reproducible, new.config.engine.reproducible)


def refuse_other_sampler(folder: OutputFolder) -> None:
    manifest = folder.manifest
    if manifest.sampler_version != SAMPLER_VERSION and manifest.config.engine.backend == "native":
        raise RefusedError(
            f"the job in {folder.location} has sampler_version {manifest.sampler_version}, but this Draftline has "
            f"{SAMPLER_VERSION}; finish it with Draftline {manifest.versions.get('draftline')}"
        )


def keep_resolved(manifest: Manifest, config: JobConfig) -> JobConfig:
    """`config`, with each `auto` resolved as it was when the job began."""
    before, config = manifest.config, as_begun(manifest, config)
    resolved = {"dtype": before.model.dtype, "revision": before.model.revision}
    model = config.model.model_copy(update=resolved | {"adapter": _pinned_adapter(before.model, config.model)})
    engine = config.engine.model_copy(update={"backend": before.engine.backend})
    return config.model_copy(update={"model": model, "engine": engine})


def _pinned_adapter(before: ModelConfig, now: ModelConfig) -> str | None:
    """A hub adapter stays at the commit that the job began with."""
    return before.adapter if before.adapter and before.adapter.rpartition("@")[0] == now.adapter else now.adapter


def _step_changes(manifest: Manifest, step: Step) -> Iterator[str]:
    yield from _model_changes(manifest, step.config.model)
    yield from _setting_changes(manifest.config, as_begun(manifest, step.config))
    for key in _STEP_KEYS if manifest.step and step.rules else ():
        old, new = (rules and rules.model_dump()[key] for rules in (manifest.step, step.rules))
        if old != new:
            yield _changed("from" if key == "parent" else key, old, new)


def _model_changes(manifest: Manifest, model: ModelConfig) -> Iterator[str]:
    """A folder is known by its contents, so it may move. A hub model stays at the commit that the job began with."""
    before, adapter = manifest.config.model, _pinned_adapter(manifest.config.model, model)
    same_name, same_adapter = _same_place(before.name, model.name), _same_place(before.adapter, adapter)
    is_folder = os.path.isdir(os.path.expanduser(model.name))
    other_commit = not is_folder and model.revision not in (None, before.revision)
    revision = None
    if is_folder or (same_name and (other_commit or adapter)):
        pinned = model.model_copy(update={"adapter": adapter, "revision": model.revision or before.revision})
        with contextlib.suppress(RefusedError):  # a finished job needs no model; any other reports this later
            revision = Checkpoint.open(pinned).revision
    if revision == manifest.model_revision:
        return
    if not same_adapter:
        yield _changed("model.adapter", before.adapter, model.adapter)
    elif not same_name:
        yield _changed("model.name", before.name, model.name)
    elif other_commit:
        yield _changed("model.revision", before.revision, model.revision)
    elif revision:
        yield f"the files of the model {model.name}{' or of its adapter' if adapter else ''} have changed"


def _same_place(stored: str | None, given: str | None) -> bool:
    return stored == given or (given is not None and stored == os.path.abspath(os.path.expanduser(given)))


def _setting_changes(
    before: JobConfig, now: JobConfig, sections: Sequence[str] = ("model", "input", "decoding", "engine")
) -> Iterator[str]:
    fixed = {
        "model": ["max_length", "quantization", "config_overrides", *(["dtype"] if now.model.dtype != "auto" else [])],
        "input": [key for key in type(now.input).model_fields if key != "paths"],
        "decoding": list(type(now.decoding).model_fields),
        "engine": ["backend"] if now.engine.backend != "auto" else [],
    }
    for section in sections:
        for key in fixed[section]:
            old, new = (getattr(getattr(config, section), key) for config in (before, now))
            if old != new:
                yield _changed(f"{section}.{key}", old, new)
    for key in _VLLM_MODEL_ARGS if before.engine.backend == "vllm" else ():
        old, new = (config.engine.vllm_args.get(key) for config in (before, now))
        if old != new:
            yield _changed(f"engine.vllm_args.{key}", old, new)


def _changed(name: str, old: Any, new: Any) -> str:
    old, new = ("unset" if value is None else json.dumps(value, ensure_ascii=False)[:200] for value in (old, new))
    return f"{name} was {old} and is now {new}"
