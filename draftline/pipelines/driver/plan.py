"""Planning a new job: its backend, and the commits that it stays at."""

import contextlib
import os
from collections.abc import Sequence

from draftline.configs import DecodingConfig, JobConfig
from draftline.engine.backends import Hardware, ResolvedSettings, resolve
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.pipelines.input.columns import check_prompt_source
from draftline.pipelines.input.hub import locate
from draftline.pipelines.input.source import Input, Map, Survey, map_here
from draftline.pipelines.store.locations import Location


def choose(config: JobConfig, row_decodings: Sequence[DecodingConfig], hardware: Hardware) -> ResolvedSettings:
    """A backend that covers the rows' own settings too. Those that no backend covers become error rows."""
    settings = config.engine_settings()
    resolved, covered = resolve(settings, [config.decoding], hardware), [config.decoding]
    for decoding in row_decodings:
        with contextlib.suppress(RefusedError):
            resolved = resolve(settings, [*covered, decoding], hardware)
            covered.append(decoding)
    return resolved


def refuse_on_any_hardware(config: JobConfig) -> None:
    """What no backend could run is refused before the input is read and the cluster is known."""
    try:
        choose(config, [], Hardware(gpu=False))
    except RefusedError:
        choose(config, [], Hardware(gpu=True))


def checked_survey(
    source: Input, config: JobConfig, limit: int | None, staging: Location | None = None, spread: Map = map_here
) -> Survey:
    survey = source.survey(config.decoding, limit, staging, spread)
    if not any(file.format == "openai-batch" for file in survey.files):
        check_prompt_source(config.input, survey.schema.names)
    return survey


def pin(config: JobConfig, checkpoint: Checkpoint, resolved: ResolvedSettings) -> JobConfig:
    """`config` as every worker and every resume must understand it, whatever their working folder or the date."""
    model = {"revision": checkpoint.commit} if checkpoint.commit else {"name": os.path.abspath(checkpoint.folder)}
    if config.model.mtp_head:
        model["mtp_head"] = str(Location.parse(config.model.mtp_head))
    if checkpoint.adapter:
        model["adapter"] = checkpoint.adapter.pinned
    paths = [str(locate(path)) for path in config.input.paths]
    return config.model_copy(
        update={
            "model": resolved.settings.model.model_copy(update=model),
            "engine": resolved.settings.engine,
            "input": config.input.model_copy(update={"paths": paths}),
        }
    )
