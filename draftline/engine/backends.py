"""Choosing a backend and building its engine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from draftline.configs import DecodingConfig, EngineSettings
from draftline.engine.checks import check_decoding
from draftline.engine.protocol import Engine
from draftline.engine.vllm.checks import check_vllm, vllm_gaps, vllm_installed
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint

Backend = Literal["native", "vllm"]


@dataclass(frozen=True)
class Choice:
    backend: Backend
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
    backend, wanted = settings.engine.backend, list(decodings)
    check_vllm(settings)
    reason = "set by engine.backend"
    if backend == "auto":
        backend, reason = _choose_for_auto(settings, wanted, on_gpu)
    elif backend == "vllm":
        _require_vllm(settings, wanted, on_gpu)
    else:
        _require_native(settings, wanted)
    if backend == "vllm":
        reason += "; the reproducibility promise does not hold on vLLM"
    elif settings.engine.vllm_args:
        reason += "; engine.vllm_args is not used"
    dtype = settings.model.dtype
    return Choice(backend, ("bfloat16" if on_gpu else "float32") if dtype == "auto" else dtype, reason)


def uses_gpu(settings: EngineSettings) -> bool:
    """Whether an engine built in this process would run on a GPU."""
    import torch

    return settings.engine.device != "cpu" and (settings.engine.device != "auto" or torch.cuda.is_available())


def create_engine(settings: EngineSettings) -> Engine:
    on_gpu = uses_gpu(settings)
    settings = choose_backend(settings, [], on_gpu=on_gpu).pin(settings)
    if settings.engine.backend == "vllm":
        from draftline.engine.vllm.engine import VllmEngine

        return VllmEngine(settings, on_gpu=on_gpu)
    from draftline.engine.native.loading import load_engine

    return load_engine(settings)


def _choose_for_auto(settings: EngineSettings, decodings: list[DecodingConfig], on_gpu: bool) -> tuple[Backend, str]:
    if not vllm_installed():
        _require_native(settings, decodings)
        return "native", "vLLM is not installed" if on_gpu else "there is no GPU"
    gaps = "; ".join(vllm_gaps(settings, decodings, on_gpu=on_gpu))
    if on_gpu and not gaps:
        _check_decodings(settings, decodings)
        return "vllm", "vLLM is installed, there is a GPU, and it covers these settings"
    try:
        _require_native(settings, decodings)
    except RefusedError as refusal:
        if gaps:
            raise RefusedError(f"{refusal} (and vLLM does not support {gaps})") from None
        _check_decodings(settings, decodings)
        return "vllm", f"the native engine refused ({refusal})"
    return "native", f"vLLM does not support {gaps}" if on_gpu else "there is no GPU"


def _require_native(settings: EngineSettings, decodings: list[DecodingConfig]) -> None:
    from draftline.engine.native.checks import check_native

    check_native(settings, decodings)


def _require_vllm(settings: EngineSettings, decodings: list[DecodingConfig], on_gpu: bool) -> None:
    if gaps := vllm_gaps(settings, decodings, on_gpu=on_gpu):
        raise RefusedError(f"vLLM does not support {'; '.join(gaps)}; remove that, or set engine.backend: native")
    if not vllm_installed():
        raise RefusedError("engine.backend is vllm, but vLLM is not installed; run: pip install 'draftline[vllm]'")
    _check_decodings(settings, decodings)


def _check_decodings(settings: EngineSettings, decodings: list[DecodingConfig]) -> None:
    checkpoint = Checkpoint.open(settings.model)
    for decoding in decodings:
        check_decoding(decoding, checkpoint)
