"""Choosing a backend and building its engine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from draftline.configs import DecodingConfig, EngineSettings
from draftline.engine.protocol import Engine
from draftline.errors import RefusedError


@dataclass(frozen=True)
class Choice:
    backend: Literal["native", "vllm"]
    dtype: str
    reason: str
    """Shown to the user and recorded in a job's manifest."""

    def pin(self, settings: EngineSettings) -> EngineSettings:
        """`settings` with no `auto` left for the backend or the dtype."""
        return settings.model_copy(
            update={
                "engine": settings.engine.model_copy(update={"backend": self.backend}),
                "model": settings.model.model_copy(update={"dtype": self.dtype}),
            }
        )


def choose_backend(settings: EngineSettings, decodings: Iterable[DecodingConfig], *, on_gpu: bool) -> Choice:
    """Resolve `auto`, or refuse what the backend cannot honour. Loads no weights."""
    from draftline.engine.native.checks import check_native

    if settings.engine.backend == "vllm":
        raise RefusedError("engine.backend: vllm is not available")
    check_native(settings, decodings)
    dtype = settings.model.dtype
    return Choice("native", ("bfloat16" if on_gpu else "float32") if dtype == "auto" else dtype, "the only backend")


def uses_gpu(settings: EngineSettings) -> bool:
    """Whether an engine built in this process would run on a GPU."""
    import torch

    return settings.engine.device != "cpu" and (settings.engine.device != "auto" or torch.cuda.is_available())


def create_engine(settings: EngineSettings) -> Engine:
    from draftline.engine.native.engine import NativeEngine

    return NativeEngine.load(choose_backend(settings, [], on_gpu=uses_gpu(settings)).pin(settings))
