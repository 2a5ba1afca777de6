"""The backends, and resolving engine settings once: the backend, the device and the dtype."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from draftline.configs import DecodingConfig, EngineSettings, Sections
from draftline.engine.api import requests as api_requests
from draftline.engine.api.constraints import check_constraint
from draftline.engine.checks import check_decoding
from draftline.engine.native.checks import check_native
from draftline.engine.protocol import Engine
from draftline.engine.vllm.arguments import OUTPUT_ARGUMENTS
from draftline.engine.vllm.checks import check_vllm, decoding_gaps, vllm_gaps, vllm_installed
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """What an engine will run on, as far as its settings depend on it."""

    gpu: bool
    bfloat16: bool = True
    """False for a GPU older than Ampere, such as a T4."""

    @classmethod
    def here(cls, settings: EngineSettings | Sections) -> "Hardware":
        """Finds the hardware for an engine that is built in this process."""
        device = settings.engine.device
        if device == "cpu":
            return cls(gpu=False)
        import torch

        from draftline.devices import gpu_index

        if not torch.cuda.is_available():
            return cls(gpu=device != "auto")
        index = gpu_index(device)
        is_old = index < torch.cuda.device_count() and torch.cuda.get_device_capability(index) < (8, 0)
        return cls(gpu=True, bfloat16=not is_old)


@dataclass(frozen=True)
class ResolvedSettings:
    """Its checkpoint is a folder on this machine, so send another process `settings`, and resolve them there."""

    settings: EngineSettings
    """With the backend, the device and the dtype settled. The dtype stays `auto` only where vLLM must choose it.

    `engine.reproducible` stays as it was written, so that resolving these again does not turn `auto` into a demand.
    """
    reason: str
    """Why this backend, and why not reproducible. Shown to the user and recorded in a job's manifest."""
    reproducible: bool
    """Whether rows are promised to be independent of their batch. A loaded `Engine` has the last word."""

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The model's files. Only a backend that runs the model itself has any."""
        return Checkpoint.open(self.settings.model)

    @property
    def backend(self) -> str:
        return self.settings.engine.backend

    @property
    def dtype(self) -> str:
        return self.settings.model.dtype

    @property
    def on_gpu(self) -> bool:
        return self.settings.engine.device != "cpu"

    def gaps(self, decoding: DecodingConfig) -> list[str]:
        """The settings of a row that this backend does not support. Quick, unlike `check`."""
        return BACKENDS[self.backend].decoding_gaps(self.settings, decoding, self.on_gpu)

    def check(self, decoding: DecodingConfig) -> None:
        """Raise `RefusedError` unless this backend and model can honour a row's settings."""
        backend = BACKENDS[self.backend]
        backend.refuse_gaps(self.gaps(decoding))
        backend.check_decoding(self, decoding)

    def create_engine(self) -> Engine:
        return BACKENDS[self.backend].create(self)


class Backend(ABC):
    """One value of `engine.backend`. Only `create` may load weights or import the backend's library."""

    title: str
    """What messages call it."""

    @abstractmethod
    def require(self, settings: EngineSettings) -> None:
        """Raise `RefusedError` if the backend is missing, or cannot run this model."""

    def gaps(self, settings: EngineSettings, decodings: Sequence[DecodingConfig], on_gpu: bool) -> list[str]:
        """The settings that it would refuse, ignore or give another meaning."""
        return []

    def decoding_gaps(self, settings: EngineSettings, decoding: DecodingConfig, on_gpu: bool) -> list[str]:
        """As `gaps`, for one row's settings alone."""
        return []

    def refuse_gaps(self, gaps: list[str]) -> None:
        if gaps:
            missing = "; ".join(gaps)
            raise RefusedError(f"{self.title} does not support {missing}; remove that, or set engine.backend: native")

    def check_decoding(self, resolved: ResolvedSettings, decoding: DecodingConfig) -> None:
        """Raise `RefusedError` unless the model can honour a row's settings."""
        check_decoding(decoding, resolved.checkpoint)

    def default_dtype(self, settings: EngineSettings, hardware: Hardware) -> str:
        return "bfloat16" if hardware.gpu or settings.model.quantization == "int8" else "float32"

    def not_reproducible(self, settings: EngineSettings, hardware: Hardware) -> str | None:
        """What keeps rows from being reproducible, as in "on vLLM". None if they are."""
        return f"on {self.title}"

    @abstractmethod
    def fingerprint(self, settings: EngineSettings) -> dict[str, Any]:
        """The dotted keys of the `engine` section that change this backend's output, with their values."""

    @abstractmethod
    def create(self, resolved: ResolvedSettings) -> Engine:
        """Load an engine."""


class _Native(Backend):
    title = "the native engine"

    def require(self, settings: EngineSettings) -> None:
        check_native(settings)

    def not_reproducible(self, settings: EngineSettings, hardware: Hardware) -> str | None:
        if settings.engine.reproducible is False:
            return "with engine.reproducible: false"
        # In the other two cases PyTorch's kernels run, whose rounding follows the batch.
        if hardware.gpu:
            return None if hardware.bfloat16 else "on a GPU of compute capability below 8.0"
        return "with model.dtype: float16 on a CPU" if settings.model.dtype == "float16" else None

    def fingerprint(self, settings: EngineSettings) -> dict[str, Any]:
        """`reproducible: false` selects other matrix products on a GPU, and changes nothing on a CPU."""
        return {"engine.reproducible": settings.engine.reproducible is not False or settings.engine.device == "cpu"}

    def create(self, resolved: ResolvedSettings) -> Engine:
        from draftline.engine.native.loading import load_engine
        from draftline.models.kernels.cpu.processor import faster_setting

        model = resolved.settings.model
        is_default = not resolved.on_gpu and model.dtype == "float32" and model.quantization == "none"
        if is_default and (advice := faster_setting()):
            logger.info("%s", advice)
        return load_engine(resolved.settings)


class _Vllm(Backend):
    title = "vLLM"

    def require(self, settings: EngineSettings) -> None:
        if not vllm_installed():
            raise RefusedError("engine.backend is vllm, but vLLM is not installed; run: pip install 'draftline[vllm]'")
        Checkpoint.open(settings.model)

    def gaps(self, settings: EngineSettings, decodings: Sequence[DecodingConfig], on_gpu: bool) -> list[str]:
        return vllm_gaps(settings, decodings, on_gpu=on_gpu)

    def decoding_gaps(self, settings: EngineSettings, decoding: DecodingConfig, on_gpu: bool) -> list[str]:
        return list(decoding_gaps(settings, decoding, on_gpu=on_gpu))

    def default_dtype(self, settings: EngineSettings, hardware: Hardware) -> str:
        """Without bfloat16, vLLM takes float16, or float32 for the families that overflow in it, such as Gemma."""
        return super().default_dtype(settings, hardware) if hardware.bfloat16 else "auto"

    def fingerprint(self, settings: EngineSettings) -> dict[str, Any]:
        return {f"engine.vllm_args.{key}": settings.engine.vllm_args.get(key) for key in OUTPUT_ARGUMENTS}

    def create(self, resolved: ResolvedSettings) -> Engine:
        from draftline.engine.vllm.engine import VllmEngine

        return VllmEngine(resolved.settings, on_gpu=resolved.on_gpu)


class _Api(Backend):
    title = "a model behind a URL"

    def require(self, settings: EngineSettings) -> None:
        if not settings.model.api:
            raise RefusedError("engine.backend is api, but no server is named; set model.api.url", "model.api")

    def gaps(self, settings: EngineSettings, decodings: Sequence[DecodingConfig], on_gpu: bool) -> list[str]:
        method = settings.speculation.method
        gaps = [] if method in ("auto", "off") else [f"speculation.method: {method}"]
        return list(dict.fromkeys(gaps + [gap for each in decodings for gap in api_requests.decoding_gaps(each)]))

    def decoding_gaps(self, settings: EngineSettings, decoding: DecodingConfig, on_gpu: bool) -> list[str]:
        return list(api_requests.decoding_gaps(decoding))

    def refuse_gaps(self, gaps: list[str]) -> None:
        if gaps:
            raise RefusedError(f"{self.title} does not support {'; '.join(gaps)}; remove that, or run a local model")

    def check_decoding(self, resolved: ResolvedSettings, decoding: DecodingConfig) -> None:
        decoding.check_limits()
        check_constraint(decoding)

    def default_dtype(self, settings: EngineSettings, hardware: Hardware) -> str:
        return "auto"

    def not_reproducible(self, settings: EngineSettings, hardware: Hardware) -> str | None:
        return f"for {self.title}"

    def fingerprint(self, settings: EngineSettings) -> dict[str, Any]:
        return {}

    def create(self, resolved: ResolvedSettings) -> Engine:
        from draftline.engine.api.engine import ApiEngine

        return ApiEngine(resolved.settings)


BACKENDS: dict[str, Backend] = {"native": _Native(), "vllm": _Vllm(), "api": _Api()}


def resolve(
    settings: EngineSettings, decodings: Iterable[DecodingConfig] = (), hardware: Hardware | None = None
) -> ResolvedSettings:
    """Settle each `auto` so that all of `decodings` can run, or refuse. Loads no weights.

    `hardware` is this process's own unless given.
    """
    hardware = Hardware(gpu=False) if settings.model.api else hardware or Hardware.here(settings)
    wanted = list(decodings)
    check_vllm(settings)
    name, reason = _choose_backend(settings, wanted, hardware.gpu)
    backend, device = BACKENDS[name], settings.engine.device
    if device == "auto":
        device = "cuda" if hardware.gpu else "cpu"
    dtype = backend.default_dtype(settings, hardware) if settings.model.dtype == "auto" else settings.model.dtype
    engine = settings.engine.model_copy(update={"backend": name, "device": device})
    model = settings.model.model_copy(update={"dtype": dtype})
    settings = settings.model_copy(update={"engine": engine, "model": model})

    if hardware.gpu and model.kv_cache_dtype == "int8":
        message = "model.kv_cache_dtype: int8 runs only on a CPU; remove it, or set engine.device: cpu"
        raise RefusedError(message, "model.kv_cache_dtype")
    if obstacle := backend.not_reproducible(settings, hardware):
        no_promise = f"the reproducibility promise does not hold {obstacle}"
        if engine.reproducible is True:
            raise RefusedError(f"engine.reproducible is true, but {no_promise}; change that, or set it to auto")
        reason += f"; {no_promise}"
    if engine.vllm_args and name != "vllm":
        reason += "; engine.vllm_args is not used"
    resolved = ResolvedSettings(settings, reason, reproducible=not obstacle)
    for decoding in wanted:
        resolved.check(decoding)
    return resolved


def create_engine(settings: EngineSettings) -> Engine:
    return resolve(settings).create_engine()


def fingerprint(settings: EngineSettings) -> dict[str, Any]:
    """The dotted keys of the `engine` section that change the output. `settings` must name their backend."""
    return BACKENDS[settings.engine.backend].fingerprint(settings)


def _choose_backend(settings: EngineSettings, decodings: list[DecodingConfig], on_gpu: bool) -> tuple[str, str]:
    """The backend's name, and the reason for it."""
    name, reason = settings.engine.backend, "set by engine.backend"
    if settings.model.api:
        if name not in ("auto", "api"):
            raise RefusedError(f"engine.backend: {name} cannot run a model behind a URL; remove it, or model.api")
        name, reason = "api", "model.api is set"
    if name == "auto":
        return _choose_for_auto(settings, decodings, on_gpu)
    backend = BACKENDS[name]
    backend.refuse_gaps(backend.gaps(settings, decodings, on_gpu))
    backend.require(settings)
    return name, reason


def _choose_for_auto(settings: EngineSettings, decodings: list[DecodingConfig], on_gpu: bool) -> tuple[str, str]:
    native, vllm = BACKENDS["native"], BACKENDS["vllm"]
    if not vllm_installed():
        native.require(settings)
        return "native", "vLLM is not installed" if on_gpu else "there is no GPU"
    gaps = "; ".join(vllm.gaps(settings, decodings, on_gpu))
    if on_gpu and not gaps:
        vllm.require(settings)
        return "vllm", "vLLM is installed, there is a GPU, and it covers these settings"
    try:
        native.require(settings)
    except RefusedError as refusal:
        if gaps:
            raise RefusedError(f"{refusal} (and vLLM does not support {gaps})") from None
        vllm.require(settings)
        return "vllm", f"the native engine refused ({refusal})"
    return "native", f"vLLM does not support {gaps}" if on_gpu else "there is no GPU"


def require_device(device: str) -> None:
    """Refuses a GPU that PyTorch cannot use. An actor's device was planned elsewhere, and Ray counts such GPUs too."""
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
