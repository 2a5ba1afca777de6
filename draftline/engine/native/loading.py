"""Building a native engine from settings: the weights, a cache and the cost of a step."""

import time
from contextlib import suppress

import numpy as np
import torch

from draftline.configs import DecodingConfig, EngineSettings
from draftline.decoding.types import Request
from draftline.devices import current_gpu, gpu_index
from draftline.engine.native.drafters.economics import StepCost
from draftline.engine.native.engine import EngineParts, NativeEngine
from draftline.engine.native.images import ImageEmbedder
from draftline.engine.native.picking.picker import has_invariant_sampler, sampler_for
from draftline.engine.native.sizing import PREFILL_TOKENS, sized_runner
from draftline.errors import RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.models.decoder import Decoder
from draftline.models.families import parse_architecture
from draftline.models.head_files import load_head
from draftline.models.kernels import select_kernels
from draftline.models.runner import ModelRunner
from draftline.models.weights import Weights


def load_engine(settings: EngineSettings) -> NativeEngine:
    with current_gpu(_device(settings.engine.device)):
        engine = NativeEngine(prepare_parts(settings, *load_decoder(settings)))
    # Kernels are compiled on first use. That belongs to loading, not to the first caller's request.
    engine.add(Request("", [0, 0], DecodingConfig(max_tokens=3, ignore_eos=True, prompt_lookup_num_tokens=1)))
    while engine.busy:
        engine.step()
    engine.reset()
    return engine


def load_decoder(settings: EngineSettings) -> tuple[Checkpoint, Decoder]:
    """`settings.model.dtype` must already be resolved."""
    checkpoint = Checkpoint.open(settings.model, weights=True)
    architecture = parse_architecture(checkpoint.text_config)
    kernels = select_kernels(_device(settings.engine.device), settings, architecture)
    if settings.engine.reproducible is True and not (kernels.reproducible and has_invariant_sampler(kernels.device)):
        raise RefusedError(
            f"engine.reproducible is true, but on {kernels.device} only PyTorch's kernels can run, with which a row "
            "can depend on its batch; mend the cause that the warning names, or set engine.reproducible: auto"
        )
    try:
        return checkpoint, Decoder(architecture, Weights.open(checkpoint), kernels, checkpoint.max_length)
    except torch.OutOfMemoryError:
        raise RefusedError(
            f"{settings.model.name} does not fit {kernels.device}; use a larger GPU, or several under vLLM"
        ) from None


def prepare_parts(settings: EngineSettings, checkpoint: Checkpoint, decoder: Decoder) -> EngineParts:
    method = settings.speculation.method
    head = load_head(checkpoint, decoder) if method in ("auto", "mtp") else None
    if method == "mtp" and head is None:
        raise RefusedError(f"{checkpoint.model.name} holds no mtp.* weights; train a head and set model.mtp_head")
    cost = None if method == "off" else StepCost(lambda tokens: _time_step(decoder, tokens), decoder.max_length)
    images = ImageEmbedder(checkpoint, decoder)
    if decoder.kernels.device.type == "cuda" and images.has_tower:
        with suppress(RefusedError):  # only a row that has an image need hear of it
            _ = images.tower  # now, since the cache is about to take the memory that is left
    return EngineParts(
        checkpoint,
        images=images,
        speculation=settings.speculation,
        cost=cost,
        runner=sized_runner(decoder, head, settings),
        max_sequences=settings.engine.max_sequences,
        prefill_tokens=PREFILL_TOKENS[decoder.kernels.device.type],
    )


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = gpu_index(name)
    if index >= torch.cuda.device_count():
        raise RefusedError(
            f"engine.device is {name}, but PyTorch sees {torch.cuda.device_count()} GPUs; use cpu or auto"
        )
    return torch.device("cuda", index)


@torch.inference_mode()
def _time_step(decoder: Decoder, tokens: int) -> float:
    runner = ModelRunner.for_one_sequence(decoder, tokens)
    runner.cache.fill(0, paged=True)  # so that first touching the memory is not timed
    # Varied tokens touch as many experts as a real step of this size would.
    span = runner.own_span(np.random.default_rng(0).integers(decoder.architecture.vocab_size, size=tokens).tolist())
    started = time.perf_counter()
    with decoder.kernels.stepping():
        sampler_for(runner.device).log_normaliser(runner.logits(runner.forward([span]).hidden)).cpu()
    return time.perf_counter() - started
