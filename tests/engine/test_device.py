"""The engine on a pretend GPU: no tensor is left on the host, and the host seldom waits for the device."""

from unittest import mock

import pytest
import torch

from draftline import LLM
from draftline.models.kernels import Kernels
from draftline.models.mtp import MtpHead
from tests.pretend_gpu import GPU, PretendGpu, on_pretend_gpu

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
LOOKUP = {"method": "lookup", "adaptive": False, "max_draft_tokens": 3}
MODES = {
    "greedy": ("qwen2", OFF, {"temperature": 0}),
    "processors": ("llama3", OFF, PROCESSORS),
    "beams": ("qwen3", OFF, {"strategy": "beam", "num_beams": 3, "n": 2, "repetition_penalty": 1.2}),
    "scoring": ("llama", OFF, {"continuations": [[[3, 4, 5], [6]]] * len(PROMPTS), "prompt_logprobs": True}),
    "grammar": ("llama", OFF, {"regex": "[a-f]{3}-[0-9]+"}),
    "lookup": ("llama", LOOKUP, {"logit_bias": {7: 30, 8: 30}}),
    "hybrid beams": ("qwen3_5", OFF, {"strategy": "beam", "num_beams": 2}),
    "hybrid lookup": ("qwen3_5", LOOKUP, {"logit_bias": {7: 30, 8: 30}}),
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
