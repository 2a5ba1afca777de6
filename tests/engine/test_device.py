"""The engine on a pretend GPU: no tensor is left on the host, and the host seldom waits for the device."""

import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from draftline import LLM
from draftline.models.kernels import Kernels
from draftline.models.mtp import MtpHead

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# These give the host a value, or give a tensor whose shape depends on values.
READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"}
READS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


class PretendGpu(TorchFunctionMode):
    """Computes on the CPU, but tracks which memory would be on `cuda:0` and holds it to CUDA's rules."""

    def __init__(self):
        super().__init__()
        self.waits = []
        """The name of each call that would have made the host wait."""
        self._storages = weakref.WeakSet()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_gpu = any(map(self._holds, tensors))
        if function == Tensor.device.__get__:
            return GPU if on_gpu else CPU
        if name == "pin_memory":
            return args[0]
        named = [kwargs.get("device"), *(args[1:2] if name == "to" else ()), CPU if name == "cpu" else None]
        target = next((torch.device(one) for one in named if isinstance(one, str | torch.device)), None)
        to_gpu = on_gpu if target is None else target.type == "cuda"
        moves = to_gpu != on_gpu and (name in ("to", "cpu", "tensor", "as_tensor"))
        if on_gpu:
            self._inspect(name, args, kwargs, tensors)
        if moves and not (to_gpu and kwargs.get("non_blocking")):
            self.waits.append(name)
        args, kwargs = tree_map(lambda leaf: CPU if isinstance(leaf, torch.device) else leaf, (args, kwargs))
        result = function(*args, **kwargs)
        if moves:
            result = result.clone()
        for leaf in tree_leaves(result) if to_gpu else ():
            if isinstance(leaf, Tensor):
                self._storages.add(leaf.untyped_storage())
        return result

    def _holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    def _inspect(self, name, args, kwargs, tensors):
        if name in ("numpy", "__array__") or any(tensor.dim() and not self._holds(tensor) for tensor in tensors):
            pytest.fail(f"{name} mixes the host's memory with the GPU's")  # which the engine cannot catch
        waits = name in READS or (name == "where" and len(args) == 1)
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            waits = any(
                index.dtype == torch.bool or not index.dim()
                if isinstance(index, Tensor)
                else hasattr(index, "__len__")  # a list or an array is uploaded first
                for index in indices
            )
        if waits or (name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs):
            self.waits.append(name)


def portable_kernels(device, settings, architecture):
    return Kernels(device, getattr(torch, settings.model.dtype), int8=settings.model.quantization == "int8")


@contextmanager
def on_pretend_gpu(folder, speculation, dtype="float32"):
    with (
        mock.patch.multiple(
            torch.cuda, device_count=lambda: 1, set_device=mock.DEFAULT, mem_get_info=lambda _: (64 << 20, 80 << 20)
        ),
        mock.patch("draftline.engine.native.loading.select_kernels", portable_kernels),
        PretendGpu() as gpu,
        LLM(folder, dtype=dtype, engine={"backend": "native", "device": "cuda"}, speculation=speculation) as llm,
    ):
        gpu.waits.clear()
        yield llm, gpu


PROMPTS = [[*range(10, 50), row, 7, 8, 7] for row in range(5)]
OFF, MTP = {"method": "off"}, {"method": "mtp", "adaptive": False, "max_draft_tokens": 3}
PROCESSORS = {
    "n": 2,
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.2,
    "logit_bias": {5: 2.0},
    "no_repeat_ngram_size": 2,
    "min_tokens": 3,
    "top_logprobs": 3,
    "logits_processor": lambda tokens, scores: scores * 1.5,
}
MODES = {
    "greedy": ("qwen2", OFF, {"temperature": 0}),
    "processors": ("llama3", OFF, PROCESSORS),
    "beams": ("qwen3", OFF, {"strategy": "beam", "num_beams": 3, "n": 2, "repetition_penalty": 1.2}),
    "scoring": ("llama", OFF, {"continuations": [[[3, 4, 5], [6]]] * len(PROMPTS), "prompt_logprobs": True}),
    "grammar": ("llama", OFF, {"regex": "[a-f]{3}-[0-9]+"}),
    "lookup": ("llama", {"prompt_lookup_num_tokens": 3}, {"logit_bias": {7: 30, 8: 30}}),
    "hybrid beams": ("qwen3_5", OFF, {"strategy": "beam", "num_beams": 2}),
    "hybrid lookup": ("qwen3_5", {"prompt_lookup_num_tokens": 3}, {"logit_bias": {7: 30, 8: 30}}),
    "mtp": ("qwen3_5", MTP, {}),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_gpu_gives_the_cpus_rows_with_one_wait_a_step_and_one_a_link(tiny, mode):
    architecture, speculation, decoding = MODES[mode]
    folder = tiny(architecture)
    with LLM(folder, engine={"backend": "native", "device": "cpu"}, speculation=OFF) as llm:
        expected = llm.generate(PROMPTS, max_tokens=6, **decoding)
    with (
        on_pretend_gpu(folder, speculation) as (llm, gpu),
        mock.patch.object(MtpHead, "draft", autospec=True, side_effect=MtpHead.draft) as link,
    ):
        actual = llm.generate(PROMPTS, max_tokens=6, **decoding)
        stats = llm.stats()

    assert len(gpu.waits) == stats["steps"] + link.call_count, gpu.waits
    assert (stats["drafted_tokens"] > 0, link.called) == (speculation != OFF, speculation == MTP)
    assert [row.error for row in actual] == [None] * len(PROMPTS)
    for row, reference in zip(actual, expected, strict=True):
        for candidate, wanted in zip(row.candidates, reference.candidates, strict=True):
            assert candidate.token_ids == wanted.token_ids
            assert candidate.token_logprobs == pytest.approx(wanted.token_logprobs, abs=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.3), ("float16", 0.05)])
@pytest.mark.parametrize("architecture", ["llama3", "qwen3_5"])
def test_half_precision_stays_close_to_float32(tiny, architecture, dtype, tolerance):
    folder = tiny(architecture)
    with on_pretend_gpu(folder, MTP if architecture == "qwen3_5" else {}, dtype) as (llm, _):
        sampled = [row.candidates[0] for row in llm.generate(PROMPTS[:2], max_tokens=5, ignore_eos=True, top_p=0.9)]
    with LLM(folder, engine={"backend": "native", "device": "cpu"}, speculation=OFF) as llm:
        scored = llm.generate(PROMPTS[:2], continuations=[[candidate.token_ids] for candidate in sampled])
    for candidate, row in zip(sampled, scored, strict=True):
        assert candidate.token_logprobs == pytest.approx(row.candidates[0].token_logprobs, abs=tolerance)


def test_blocks_are_copied_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("draftline.models.kernels.portable._COPY_BYTES", 32)  # two blocks
    with PretendGpu() as gpu:
        blocks = torch.arange(12, device=GPU).view(2, 6)
        Kernels(GPU, torch.float32).copy_blocks(blocks, [(0, 3), (0, 5), (2, 4)])
    assert (blocks.tolist(), gpu.waits) == ([[0, 1, 2, 0, 2, 0], [6, 7, 8, 6, 8, 6]], [])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.arange(3),
        lambda x: x[torch.zeros(2, dtype=torch.int64)],
        lambda x: torch.cat([x[1:], torch.from_numpy(x.cpu().numpy())]),
        lambda x: x.exp().numpy(),
    ],
)
def test_the_pretend_gpu_catches_a_tensor_on_the_host(mistake):
    with PretendGpu(), pytest.raises(pytest.fail.Exception, match="mixes"):
        mistake(torch.ones(3, device=GPU))


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.cpu(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.ones(3).to(x.device),
    ],
)
def test_the_pretend_gpu_counts_a_wait(wait):
    with PretendGpu() as gpu:
        wait(torch.ones(3, device=GPU))
    assert len(gpu.waits) == 1
