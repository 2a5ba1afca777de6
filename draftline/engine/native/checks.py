"""What the native backend refuses, found without loading weights."""

from collections.abc import Iterable

from draftline.configs import DecodingConfig, EngineSettings
from draftline.errors import RefusedError


def check_native(settings: EngineSettings, decodings: Iterable[DecodingConfig]) -> None:
    if settings.gpus > 1:
        raise RefusedError("the native engine uses one GPU per actor; set gpus_per_actor: 1 or engine.backend: vllm")
