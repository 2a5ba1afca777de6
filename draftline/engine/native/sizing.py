"""How many pages and recurrent-state slots the KV cache gets."""

import os
from array import array
from contextlib import suppress

import torch

from draftline.configs import DecodingConfig, EngineSettings
from draftline.decoding.query import Kind, Query
from draftline.decoding.types import Request
from draftline.engine.native.drafters.speculator import most_drafts
from draftline.engine.native.host_memory import HostMemory, host_memory
from draftline.engine.native.picking.picker import Picker
from draftline.errors import RefusedError
from draftline.models.batch import Span
from draftline.models.buckets import MOST_TOKENS
from draftline.models.decoder import Decoder
from draftline.models.kernels.cuda import warn_on_failure
from draftline.models.mtp import MtpHead
from draftline.models.runner import ModelRunner, cache_layout

PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_GIB = 1 << 30
# Cached prefixes fill whatever they are given, so a CPU's cache takes no more than the larger of these.
_CPU_CACHE_BYTES, _CPU_CACHE_TOKENS = 4 * _GIB, 64 * 2048
_SPARE_SLOTS = 16  # for snapshots of shared prefixes


def sized_runner(decoder: Decoder, head: MtpHead | None, settings: EngineSettings) -> ModelRunner:
    config, layout = settings.engine, cache_layout(decoder, head)
    budget = int(config.kv_cache_gib * _GIB) if config.kv_cache_gib else _default_budget(decoder, head, settings)
    per_page, per_slot = max(layout.page_bytes, 1), layout.slot_bytes
    # Recurrent state gets up to half of the budget, its blank slot included.
    slots = max(1, min(config.max_sequences + _SPARE_SLOTS, budget // 2 // per_slot - 1)) if per_slot else 0
    useful = config.max_sequences * (decoder.max_length // decoder.kernels.page_size + 2)
    pages = min((budget - (slots + 1) * per_slot) // per_page, useful)
    if pages < 1:
        needed = (per_page + 2 * per_slot) / _GIB
        raise RefusedError(
            f"the cache has {budget / _GIB:.2g} GiB but needs over {needed:.2g}; raise engine.kv_cache_gib"
        )
    try:
        runner = ModelRunner(decoder, head, pages, slots, _bucket_tokens(decoder, settings))
    except (OSError, torch.OutOfMemoryError):
        raise RefusedError(
            f"there is no room for a cache of {budget / _GIB:.3g} GiB; lower engine.kv_cache_gib"
        ) from None
    if runner.buckets:
        buckets, runner.buckets = runner.buckets, None
        with warn_on_failure("CUDA graphs cannot be used, so each step's kernels will be launched one by one"):
            buckets.capture()
            runner.buckets = buckets
    return runner


def cpu_cache_bytes(memory: HostMemory, engines: int, token_bytes: int) -> int:
    """Half of what one of a machine's `engines` has left. The rest is for steps, rows in flight and other programs.

    A cache takes memory only as it fills, and other engines may have yet to load, so `memory.free` overstates the room.
    """
    room = min(memory.free // engines, memory.total // engines - memory.held)
    if room <= 0:
        raise RefusedError(
            f"{engines} engine(s) of {memory.held / _GIB:.3g} GiB each leave none of the {memory.total / _GIB:.3g} GiB "
            "of memory for a cache; lower cluster.actors, set model.quantization: int8, or set engine.kv_cache_gib"
        )
    return min(room // 2, max(_CPU_CACHE_BYTES, _CPU_CACHE_TOKENS * token_bytes))


def gpu_cache_bytes(*, total: int, free: int, held: int, share: float, workspace: int) -> int:
    """What is left of an engine's `share` of a GPU on which it already has `held` bytes, its weights.

    A tenth stays free, for the allocator's fragments and the CUDA context. `workspace` includes any graphs.
    """
    room = min(int(total * share) - held, free)
    budget = room * 9 // 10 - workspace
    if budget <= 0:
        raise RefusedError(
            f"the weights leave {max(room, 0) / _GIB:.3g} GiB of this engine's {total * share / _GIB:.3g} on the GPU, "
            f"and a step needs {workspace / _GIB:.3g} before any cache; lower engine.max_sequences, or give it more"
        )
    return budget


@torch.inference_mode()
def measure_workspace(decoder: Decoder, head: MtpHead | None, settings: EngineSettings) -> int:
    """The most GPU memory that the largest step takes: a full prefill budget, and every sequence with its drafts."""
    device, length = decoder.kernels.device, decoder.max_length
    runner = ModelRunner(decoder, head, pages=1, slots=0)
    for paged in (True, False):
        runner.cache.fill(0, paged=paged)

    def span(tokens: int, drafts: int = 0) -> Span:
        table = array("i", [0] * -(-tokens // runner.cache.page_size))  # only sizes matter, so all share one page
        return Span([0] * tokens, 0, table, runner.cache.blank_slot, drafts)

    prefill, drafts = PREFILL_TOKENS[device.type], min(_most_drafts(settings), length - 1)
    spans = [span(min(length, prefill - start)) for start in range(0, prefill, length)]
    spans += [span(1 + drafts, drafts)] * settings.engine.max_sequences
    request = Request("", [0], DecodingConfig(top_p=0.9, top_logprobs=1, logit_bias={0: 1.0}))

    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = runner.forward(spans)
    asked = [(row, Query(Kind.SAMPLE, request, 0)) for row in range(len(result.hidden))]
    Picker(runner.logits, decoder.architecture.vocab_size, device).answer(result.hidden, asked)
    runner.accept(result, [span.drafts for span in spans])
    return torch.cuda.max_memory_allocated(device) - before


def measure_graphs(decoder: Decoder, settings: EngineSettings) -> int:
    """The GPU memory that CUDA graphs keep for themselves, found by capturing them over the smallest cache."""
    device, tokens = decoder.kernels.device, _bucket_tokens(decoder, settings)
    if not tokens:
        return 0
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)  # unlike the GPU's free memory, it leaves out other processes
    buckets = ModelRunner(decoder, None, pages=1, slots=0, bucket_tokens=tokens).buckets
    assert buckets
    with suppress(Exception):  # the capture over the real cache then fails too, and says why
        buckets.capture()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device) - before


def _bucket_tokens(decoder: Decoder, settings: EngineSettings) -> int:
    """The size of the largest step that is replayed as a graph. 0 without graphs."""
    if not (settings.engine.cuda_graphs and decoder.kernels.capturable):
        return 0
    return min(settings.engine.max_sequences * (1 + _most_drafts(settings)), MOST_TOKENS)


def _most_drafts(settings: EngineSettings) -> int:
    return 0 if settings.speculation.method == "off" else most_drafts(settings.speculation)


def _default_budget(decoder: Decoder, head: MtpHead | None, settings: EngineSettings) -> int:
    device = decoder.kernels.device
    if device.type == "cpu":
        token_bytes = cache_layout(decoder, head).page_bytes // decoder.kernels.page_size
        return cpu_cache_bytes(host_memory(), _engines_per_machine(), token_bytes)
    try:
        workspace = measure_workspace(decoder, head, settings) + measure_graphs(decoder, settings)
    except torch.OutOfMemoryError:
        raise RefusedError(
            f"the weights leave too little of {device} for a step; lower engine.max_sequences, or use a larger GPU"
        ) from None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    held = torch.cuda.memory_reserved(device)
    return gpu_cache_bytes(total=total, free=free, held=held, share=settings.memory_share, workspace=workspace)


def _engines_per_machine() -> int:
    """A pool of actors sets this for each of them."""
    given = os.environ.get("DRAFTLINE_ENGINES_PER_MACHINE") or "1"
    if not (given.isdecimal() and int(given)):
        raise RefusedError(f"DRAFTLINE_ENGINES_PER_MACHINE must be a whole number above 0, not {given!r}")
    return int(given)
