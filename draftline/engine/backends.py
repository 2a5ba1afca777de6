"""Resolving engine settings once: the checkpoint, the backend, the device and the dtype."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from draftline.configs import DecodingConfig, EngineSettings
from draftline.engine.checks import check_decoding
from draftline.engine.protocol import Engine
from draftline.engine.vllm.checks import check_vllm, decoding_gaps, vllm_gaps, vllm_installed
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

Backend = Literal["native", "vllm"]


@dataclass(frozen=True)
class Hardware:
    """What an engine will run on, as far as its settings depend on it."""

    gpu: bool
    bfloat16: bool = True
    """False for a GPU older than Ampere, such as a T4."""

    @classmethod
    def here(cls, settings: EngineSettings) -> "Hardware":
        """For an engine built in this process."""
        device = settings.engine.device
        if device == "cpu":
            return cls(gpu=False)
        import torch

        if not torch.cuda.is_available():
            return cls(gpu=device != "auto")
        index = int(device.partition(":")[2] or 0)
        is_old = index < torch.cuda.device_count() and torch.cuda.get_device_capability(index) < (8, 0)
        return cls(gpu=True, bfloat16=not is_old)


@dataclass(frozen=True)
class ResolvedSettings:
    """Its checkpoint is a folder on this machine, so send another process `settings`, and resolve them there."""

    settings: EngineSettings
    """With no `auto` left for the backend, the device or the dtype."""
    checkpoint: Checkpoint
    reason: str
    """Why this backend. Shown to the user and recorded in a job's manifest."""

    @property
    def backend(self) -> str:
        return self.settings.engine.backend

    @property
    def dtype(self) -> str:
        return self.settings.model.dtype

    @property
    def on_gpu(self) -> bool:
        return self.settings.engine.device != "cpu"

    def check(self, decoding: DecodingConfig) -> None:
        """Raise `RefusedError` unless this backend and model can honour a row's settings."""
        if self.backend == "vllm":
            _refuse_gaps(list(decoding_gaps(self.settings, decoding, on_gpu=self.on_gpu)))
        check_decoding(decoding, self.checkpoint)

    def create_engine(self) -> Engine:
        if self.backend == "vllm":
            from draftline.engine.vllm.engine import VllmEngine

            return VllmEngine(self.settings, on_gpu=self.on_gpu)
        from draftline.engine.native.loading import load_engine
        from draftline.models.kernels.cpu.processor import faster_setting

        is_default = not self.on_gpu and self.dtype == "float32" and self.settings.model.quantization == "none"
        if is_default and (advice := faster_setting()):
            logger.info("%s", advice)
        return load_engine(self.settings)


def resolve(
    settings: EngineSettings, decodings: Iterable[DecodingConfig] = (), hardware: Hardware | None = None
) -> ResolvedSettings:
    """Settle each `auto` so that all of `decodings` can run, or refuse. Loads no weights.

    `hardware` is this process's own unless given.
    """
    hardware, wanted = hardware or Hardware.here(settings), list(decodings)
    check_vllm(settings)
    backend, reason = _choose_backend(settings, wanted, hardware.gpu)
    if backend == "vllm":
        reason += "; the reproducibility promise does not hold on vLLM"
    elif settings.engine.vllm_args:
        reason += "; engine.vllm_args is not used"
    device, dtype = settings.engine.device, settings.model.dtype
    if device == "auto":
        device = "cuda" if hardware.gpu else "cpu"
    if dtype == "auto":
        dtype = "bfloat16" if hardware.gpu or settings.model.quantization == "int8" else "float32"
        if backend == "vllm" and not hardware.bfloat16:  # PyTorch emulates it there, but vLLM refuses
            dtype = "float16"
    engine = settings.engine.model_copy(update={"backend": backend, "device": device})
    model = settings.model.model_copy(update={"dtype": dtype})
    resolved = ResolvedSettings(
        settings.model_copy(update={"engine": engine, "model": model}), Checkpoint.open(model), reason
    )
    for decoding in wanted:
        resolved.check(decoding)
    return resolved


def create_engine(settings: EngineSettings) -> Engine:
    return resolve(settings).create_engine()


def _choose_backend(settings: EngineSettings, decodings: list[DecodingConfig], on_gpu: bool) -> tuple[Backend, str]:
    if settings.engine.backend == "auto":
        return _choose_for_auto(settings, decodings, on_gpu)
    if settings.engine.backend == "native":
        _require_native(settings)
    else:
        _refuse_gaps(vllm_gaps(settings, decodings, on_gpu=on_gpu))
        if not vllm_installed():
            raise RefusedError("engine.backend is vllm, but vLLM is not installed; run: pip install 'draftline[vllm]'")
    return settings.engine.backend, "set by engine.backend"


def _choose_for_auto(settings: EngineSettings, decodings: list[DecodingConfig], on_gpu: bool) -> tuple[Backend, str]:
    if not vllm_installed():
        _require_native(settings)
        return "native", "vLLM is not installed" if on_gpu else "there is no GPU"
    gaps = "; ".join(vllm_gaps(settings, decodings, on_gpu=on_gpu))
    if on_gpu and not gaps:
        return "vllm", "vLLM is installed, there is a GPU, and it covers these settings"
    try:
        _require_native(settings)
    except RefusedError as refusal:
        if gaps:
            raise RefusedError(f"{refusal} (and vLLM does not support {gaps})") from None
        return "vllm", f"the native engine refused ({refusal})"
    return "native", f"vLLM does not support {gaps}" if on_gpu else "there is no GPU"


def _require_native(settings: EngineSettings) -> None:
    from draftline.engine.native.checks import check_native

    check_native(settings)


def _refuse_gaps(gaps: list[str]) -> None:
    if gaps:
        raise RefusedError(f"vLLM does not support {'; '.join(gaps)}; remove that, or set engine.backend: native")


def require_device(device: str) -> None:
    """For an actor, whose device was planned on another machine. Ray counts a GPU that PyTorch cannot use."""
    if not device.startswith("cuda"):
        return
    import torch

    if torch.cuda.is_available():
        return
    if torch.version.cuda is None:
        cause = "this PyTorch is built without CUDA"
    else:
        cause = f"check with nvidia-smi that there is one, and that its driver supports CUDA {torch.version.cuda}"
    raise RefusedError(
        f"the plan gave this worker a GPU, but PyTorch sees 0 GPUs on its machine: {cause}. "
        "To run on the CPU, set engine.device: cpu"
    )
