"""Whether a command continues the job that an output folder holds."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from draftline.configs import JobConfig, ModelConfig
from draftline.decoding.noise import SAMPLER_VERSION
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.output.folder import OutputFolder
from draftline.pipelines.output.manifest import Manifest, Plan

# The vLLM arguments that change what the model computes. The others, like the rest of `engine`, only tune it.
_VLLM_MODEL_ARGS = ("quantization", "kv_cache_dtype", "hf_overrides")
_MOST_CHANGES_SHOWN = 6


def refuse_changes(folder: OutputFolder, config: JobConfig, files: Sequence[InputFile], limit: int | None) -> None:
    manifest = folder.manifest
    changes = [
        *_model_changes(manifest, config.model),
        *_setting_changes(manifest.config, config),
        *_input_changes(manifest.plan, files, limit),
    ]
    if changes:
        more = f"; and {len(changes) - _MOST_CHANGES_SHOWN} more" if len(changes) > _MOST_CHANGES_SHOWN else ""
        raise RefusedError(
            f"cannot resume the job in {folder.location}: {'; '.join(changes[:_MOST_CHANGES_SHOWN])}{more}. "
            "Undo the change, or choose another output folder"
        )


def refuse_other_sampler(folder: OutputFolder) -> None:
    manifest = folder.manifest
    if manifest.sampler_version != SAMPLER_VERSION and manifest.config.engine.backend == "native":
        raise RefusedError(
            f"the job in {folder.location} has sampler_version {manifest.sampler_version}, but this Draftline has "
            f"{SAMPLER_VERSION}; finish it with Draftline {manifest.versions.get('draftline')}"
        )


def keep_resolved(manifest: Manifest, config: JobConfig) -> JobConfig:
    """`config`, with each `auto` resolved as it was when the job began."""
    before = manifest.config
    model = config.model.model_copy(update={"dtype": before.model.dtype, "revision": before.model.revision})
    engine = config.engine.model_copy(update={"backend": before.engine.backend})
    return config.model_copy(update={"model": model, "engine": engine})


def _model_changes(manifest: Manifest, model: ModelConfig) -> Iterator[str]:
    """A folder is known by its contents, so it may move. A hub model stays at the commit that the job began with."""
    before = manifest.config.model
    same_name = before.name in (model.name, os.path.abspath(os.path.expanduser(model.name)))
    is_folder = os.path.isdir(os.path.expanduser(model.name))
    revision = None
    if is_folder or (same_name and model.revision not in (None, before.revision)):
        with contextlib.suppress(RefusedError):  # a finished job needs no model; any other reports this later
            revision = Checkpoint.open(model).revision
    if revision == manifest.model_revision:
        return
    if not same_name:
        yield _changed("model.name", before.name, model.name)
    elif is_folder and revision:
        yield f"the files of the model {model.name} have changed"
    elif not is_folder and model.revision not in (None, before.revision):
        yield _changed("model.revision", before.revision, model.revision)


def _setting_changes(before: JobConfig, now: JobConfig) -> Iterator[str]:
    fixed = {
        "model": ["max_length", *(["dtype"] if now.model.dtype != "auto" else [])],
        "input": [key for key in type(now.input).model_fields if key != "paths"],
        "decoding": list(type(now.decoding).model_fields),
        "engine": ["backend"] if now.engine.backend != "auto" else [],
    }
    for section, keys in fixed.items():
        for key in keys:
            old, new = (getattr(getattr(config, section), key) for config in (before, now))
            if old != new:
                yield _changed(f"{section}.{key}", old, new)
    for key in _VLLM_MODEL_ARGS if before.engine.backend == "vllm" else ():
        old, new = (config.engine.vllm_args.get(key) for config in (before, now))
        if old != new:
            yield _changed(f"engine.vllm_args.{key}", old, new)


def _input_changes(plan: Plan, files: Sequence[InputFile], limit: int | None) -> Iterator[str]:
    whole_input = plan.limit is None and (limit is None or limit >= plan.rows_total)
    if limit != plan.limit and not whole_input:
        yield _changed("--limit", plan.limit, limit)
        return
    files = files if whole_input else files[: len(plan.files)]
    before, now = [file.name for file in plan.files], [file.name for file in files]
    if before != now:
        yield from (f"the input file {name} is new" for name in sorted(set(now) - set(before)))
        yield from (f"the input file {name} is gone" for name in sorted(set(before) - set(now)))
        if set(before) == set(now):
            yield "the input files are in another order"
        return
    for old, new in zip(plan.files, files, strict=True):
        if old.size != new.size or (old.stamp != new.stamp and old.digest != new.digest()):
            yield f"the input file {new.name} has changed"


def _changed(name: str, old: Any, new: Any) -> str:
    old, new = ("unset" if value is None else json.dumps(value, ensure_ascii=False)[:200] for value in (old, new))
    return f"{name} was {old} and is now {new}"
