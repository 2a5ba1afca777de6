"""How many pages and recurrent-state slots the KV cache gets."""

import psutil
import torch

from draftline.configs import EngineSettings
from draftline.errors import RefusedError
from draftline.models.decoder import Decoder
from draftline.models.mtp import MtpHead
from draftline.models.runner import ModelRunner, cache_layout

PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_GIB = 1 << 30
_CPU_CACHE_BYTES = 4 * _GIB
_GPU_WORKSPACE_BYTES = 3 * _GIB  # left free for activations and a chunk of logits
_SPARE_SLOTS = 16  # for snapshots of shared prefixes


def sized_runner(decoder: Decoder, head: MtpHead | None, settings: EngineSettings) -> ModelRunner:
    config, layout = settings.engine, cache_layout(decoder, head)
    budget = int(config.kv_cache_gib * _GIB) if config.kv_cache_gib else _default_budget(decoder.kernels.device)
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
        return ModelRunner(decoder, head, pages, slots)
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
