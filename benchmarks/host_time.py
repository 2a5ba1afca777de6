"""The host's time for one GPU decode step of 256 sampled rows, measured without a GPU.

    python benchmarks/host_time.py
    PYTHONPATH=/path/to/another/checkout python benchmarks/host_time.py

The engine takes its GPU path on a Qwen3 with Qwen3-8B's 36 layers and vocabulary, but only four values wide, so that
a PyTorch operation costs little more than its dispatch. Triton's launches run up to the call into the driver, and a
graph's replay costs nothing. The LM head and the sampler's arithmetic are left out; noise made on the host is not.
"""

import statistics
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from harness.random_models import SHAPES, write_random_model
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import draftline
from draftline.configs import DecodingConfig
from draftline.decoding.types import Request
from draftline.models.kernels.cuda.kernels import TritonKernels

ROWS, PROMPT_TOKENS, STEPS = 256, 16, 60
NARROW = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4}
SHAPE = SHAPES["qwen3-8b"] | NARROW
HAS_GRAPHS = find_spec("draftline.models.buckets") is not None


def nothing(*arguments):
    return None


def compile_nothing(kernel, key, signature, device, *arguments):
    stub = SimpleNamespace(launch_metadata=nothing, run=nothing, function=None, packed_metadata=None)
    kernel.device_caches[device][0][key] = stub
    return stub


def capture_nothing(buckets):
    buckets._replays = dict.fromkeys(buckets.sizes, nothing)


def sampler_without_arithmetic():
    """It launches the Triton sampler where there is one, but the answers are made up."""
    real = SimpleNamespace(sample=nothing, log_normaliser=nothing)
    if find_spec("draftline.engine.native.picking.triton_sampler"):
        from draftline.engine.native.picking import triton_sampler as real

    def sample(scores, draws):
        real.sample(scores, draws)
        return torch.randint(1, 1000, (len(scores),)), torch.zeros(len(scores))

    def log_normaliser(logits):
        real.log_normaliser(logits)
        return torch.zeros(len(logits))

    return SimpleNamespace(sample=sample, log_normaliser=log_normaliser)


def without_device_work() -> ExitStack:
    target, logits = GPUTarget("cuda", 90, 32), torch.empty(ROWS, SHAPE["vocab_size"])
    logits[:, :1000] = 0
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=nothing, get_current_target=lambda: target
    )
    sampler = sampler_without_arithmetic()
    replacements = {
        "draftline.engine.native.loading.select_kernels": lambda device, *_: TritonKernels(device, torch.float32),
        "draftline.models.decoder.Decoder.logits": lambda _, hidden: logits[: len(hidden)],
        "draftline.engine.native.picking.picker.sampler_for": lambda _: sampler,
        "draftline.engine.native.picking.picker._MIN_CHUNK_ROWS": ROWS,
    } | ({"draftline.models.buckets.Buckets.capture": capture_nothing} if HAS_GRAPHS else {})
    stack = ExitStack()
    for name, replacement in replacements.items():
        stack.enter_context(mock.patch(name, replacement))
    stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
    stack.enter_context(mock.patch.object(JITFunction, "_do_compile", compile_nothing))
    return stack


def decoding_engine(folder: str, **settings):
    """An engine whose rows have all read their prompts."""
    settings |= {"backend": "native", "device": "cpu", "kv_cache_gib": 0.1}
    engine = draftline.LLM(folder, dtype="float32", engine=settings, speculation={"method": "off"})._engine
    decoding = DecodingConfig(max_tokens=1000, ignore_eos=True, temperature=0.8, top_p=0.95)
    for row, prompt in enumerate(np.random.default_rng(0).integers(1, 1000, (ROWS, PROMPT_TOKENS)).tolist()):
        engine.add(Request(str(row), prompt, decoding))
    while engine.stats()["waiting_requests"]:
        engine.step()
    engine.step()
    return engine


def step_milliseconds(engine) -> float:
    """The median, in this thread's own processor time."""
    seconds, before = [], engine.stats()["generated_tokens"]
    for _ in range(STEPS):
        started = time.thread_time()
        engine.step()
        seconds.append(time.thread_time() - started)
    assert engine.stats()["generated_tokens"] - before == ROWS * STEPS
    return 1000 * statistics.median(seconds)


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # no kernel writes its output, and what the memory holds must not slow PyTorch
    modes = {"eager": {}} | ({"cuda_graphs": {"cuda_graphs": True}} if HAS_GRAPHS else {})
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(folder, SHAPE, "cpu", "float32")
        with without_device_work():
            for mode, settings in modes.items():
                print(f"{mode:<12}{step_milliseconds(decoding_engine(folder, **settings)):6.2f} ms a step", flush=True)


if __name__ == "__main__":
    main()
