"""Building a native engine from settings: the weights, a cache sized from its budget, and the cost of a step."""

import time
from array import array

import psutil
import torch

from draftline.configs import DecodingConfig, EngineConfig, EngineSettings
from draftline.decoding.drafters.economics import StepCost
from draftline.decoding.picking.picker import sampler_for
from draftline.decoding.types import Request
from draftline.engine.native.engine import NativeEngine, Parts
from draftline.errors import RefusedError
from draftline.models.architecture import Architecture
from draftline.models.batch import Batch, Span
from draftline.models.checkpoint import Checkpoint
from draftline.models.decoder import Decoder
from draftline.models.head_files import load_head
from draftline.models.kernels import select_kernels
from draftline.models.memory import Memory, page_bytes, slot_bytes
from draftline.models.weights import Weights

_GIB = 1 << 30
_PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_CPU_CACHE_BYTES = 4 * _GIB
_GPU_WORKSPACE_BYTES = 3 * _GIB  # left free for activations and a chunk of logits
_SPARE_SLOTS = 16  # for snapshots of shared prefixes


def load_engine(settings: EngineSettings) -> NativeEngine:
    engine = NativeEngine(prepare_parts(settings, *load_decoder(settings)))
    # Kernels are compiled on first use. That belongs to loading, not to the first caller's request.
    engine.add(Request("", [0], DecodingConfig(max_tokens=3, ignore_eos=True, prompt_lookup_num_tokens=1)))
    while engine.busy:
        engine.step()
    engine.reset()
    return engine


def load_decoder(settings: EngineSettings) -> tuple[Checkpoint, Decoder, Weights]:
    """`settings.model.dtype` must already be resolved."""
    checkpoint = Checkpoint.open(settings.model, weights=True)
    architecture = Architecture.parse(checkpoint.text_config)
    kernels = select_kernels(_device(settings.engine.device), getattr(torch, settings.model.dtype), architecture)
    weights = Weights.from_files(checkpoint.weight_files)
    try:
        return checkpoint, Decoder(architecture, weights, kernels, checkpoint.max_length), weights
    except torch.OutOfMemoryError:
        raise RefusedError(
            f"{settings.model.name} does not fit {kernels.device}; use a larger GPU, or several under vLLM"
        ) from None


def prepare_parts(settings: EngineSettings, checkpoint: Checkpoint, decoder: Decoder, weights: Weights) -> Parts:
    method = settings.speculation.method
    head = load_head(checkpoint, decoder, weights) if method in ("auto", "mtp") else None
    if method == "mtp" and head is None:
        raise RefusedError(f"{checkpoint.model.name} holds no mtp.* weights; train a head and set model.mtp_head")
    return Parts(
        checkpoint,
        decoder,
        head,
        speculation=settings.speculation,
        cost=None if method == "off" else StepCost(lambda tokens: _time_step(decoder, tokens), decoder.max_length),
        memory=_allocate(decoder, len(head.layers) if head else 0, settings.engine),
        max_sequences=settings.engine.max_sequences,
        prefill_tokens=_PREFILL_TOKENS[decoder.kernels.device.type],
    )


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = torch.device("cuda" if name == "auto" else name).index or 0
    if index >= torch.cuda.device_count():
        raise RefusedError(
            f"engine.device is {name}, but PyTorch sees {torch.cuda.device_count()} GPUs; use cpu or auto"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _allocate(decoder: Decoder, head_layers: int, config: EngineConfig) -> Memory:
    architecture, kernels = decoder.architecture, decoder.kernels
    budget = int(config.kv_cache_gib * _GIB) if config.kv_cache_gib else _default_budget(kernels.device)
    per_page, per_slot = max(page_bytes(architecture, kernels, head_layers), 1), slot_bytes(architecture)
    # Recurrent state gets up to half of the budget, its blank slot included.
    slots = max(1, min(config.max_sequences + _SPARE_SLOTS, budget // 2 // per_slot - 1)) if per_slot else 0
    useful = config.max_sequences * (decoder.max_length // kernels.page_size + 2)
    pages = min((budget - (slots + 1) * per_slot) // per_page, useful)
    if pages < 1:
        needed = (per_page + 2 * per_slot) / _GIB
        raise RefusedError(
            f"the cache has {budget / _GIB:.2g} GiB but needs over {needed:.2g}; raise engine.kv_cache_gib"
        )
    try:
        return Memory(architecture, kernels, head_layers, pages, slots)
    except (OSError, torch.OutOfMemoryError):
        raise RefusedError(
            f"there is no room for a cache of {budget / _GIB:.3g} GiB; lower engine.kv_cache_gib"
        ) from None


def _default_budget(device: torch.device) -> int:
    if device.type == "cpu":
        return min(_CPU_CACHE_BYTES, int(psutil.virtual_memory().available) // 3)
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return max(free * 9 // 10 - _GPU_WORKSPACE_BYTES, free // 4)


@torch.inference_mode()
def _time_step(decoder: Decoder, tokens: int) -> float:
    kernels = decoder.kernels
    pages = -(-tokens // kernels.page_size)
    memory = Memory(decoder.architecture, kernels, 0, pages, slots=0)
    for kv in memory.kv:
        kv.zero_()  # so that first touching the memory is not timed
    started = time.perf_counter()
    batch = Batch([Span([0] * tokens, 0, array("i", range(pages)), memory.blank_slot)], kernels.device)
    logits = decoder.logits(decoder.forward(batch, memory).hidden)
    sampler_for(kernels.device).log_normaliser(logits).cpu()
    return time.perf_counter() - started
