"""The Triton kernels under Triton's interpreter, against the portable kernels."""

import multiprocessing
import os
import warnings
from array import array
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch

from draftline import LLM
from draftline.models.architecture import AttentionSpec, DeltaNetSpec
from draftline.models.batch import Batch, Span
from draftline.models.families import parse_architecture
from draftline.models.kernels import Kernels
from draftline.models.kernels.cuda import KernelFallbackWarning, checked_kernels
from draftline.models.kernels.operands import AttentionOperands, DeltaNetOperands, Norm
from draftline.models.rope import NO_ROPE

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
# Each sequence's (cached tokens, new tokens, drafts among them).
DECODE = [(0, 1, 0), (31, 1, 0), (32, 1, 0), (130, 1, 0), (64, 1, 0)]
VERIFY = [(30, 4, 3), (7, 1, 0), (62, 3, 2), (5, 2, 1)]
MIXED = [(0, 16, 0), (40, 1, 0), (29, 45, 0), (63, 5, 4), (0, 3, 0)]
HYBRID = {
    "model_type": "qwen3_5_text",
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 4,
}


def start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    # The interpreter holds bfloat16 as integers, and would multiply those.
    def widened(operand):
        if operand.dtype != tl.bfloat16:
            return operand
        return TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    dot = InterpreterBuilder.create_dot
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


@pytest.fixture(scope="module")
def interpreted():
    """Calls a function in another process: Triton chooses between interpreting and compiling when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def triton_kernels(dtype):
    from draftline.models.kernels.cuda.kernels import TritonKernels

    return TritonKernels(CPU, dtype)


def make_batch(step, pages):
    pages = iter(pages)
    spans = [
        Span([0] * new, cached, array("i", [next(pages) for _ in range(0, cached + new, 32)]), 5 - index, drafts)
        for index, (cached, new, drafts) in enumerate(step)
    ]
    return Batch(spans, CPU)


def attend(step, dtype, heads, kv_heads, head_dim, first_position=0, first_page=0):
    """Triton's result and the reference's. Every cell of the cache that holds no token is NaN."""
    torch.manual_seed(0)
    batch = make_batch(step, (first_page + torch.randperm(16)).tolist())
    kv = torch.empty(first_page + 16, 2, kv_heads, 32, head_dim, dtype=dtype)
    kv[0] = kv[first_page:] = torch.nan
    for span in batch.spans:
        for position in range(span.start):
            kv[span.block_table[position // 32], :, :, position % 32] = torch.randn(2, kv_heads, head_dim)
    rotary = torch.rand(256, 2, head_dim // 4)
    spec = AttentionOperands(
        AttentionSpec(heads, kv_heads, head_dim, NO_ROPE, head_dim**-0.5), rotary, first_position=first_position
    )
    projected = torch.randn(len(batch.owners), (heads + 2 * kv_heads) * head_dim).to(dtype)
    return [kernels.attention(projected, spec, kv, batch) for kernels in (triton_kernels(dtype), Kernels(CPU, dtype))]


@pytest.mark.parametrize("step", [DECODE, VERIFY, MIXED], ids=["decode", "verify", "mixed"])
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim"),
    [
        (torch.float32, 9, 3, 64),
        (torch.float32, 2, 2, 80),
        (torch.float32, 4, 1, 256),
        (torch.float32, 20, 1, 12),
        (torch.float16, 7, 1, 96),
        (torch.bfloat16, 8, 2, 128),
        (torch.bfloat16, 4, 1, 256),
    ],
    ids=str,
)
def test_attention_matches_the_reference(interpreted, step, dtype, heads, kv_heads, head_dim):
    actual, expected = interpreted(attend, step, dtype, heads, kv_heads, head_dim)
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("first_position", [1, 2, 70])
def test_attention_hides_what_is_before_the_first_position(interpreted, first_position):
    actual, expected = interpreted(attend, MIXED, torch.float32, 2, 1, 64, first_position)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_attention_reaches_pages_beyond_two_billion_elements(interpreted):
    first_page = 2**31 // (2 * 32 * 64)  # the pages before it are never touched, so they take no memory
    actual, expected = interpreted(attend, VERIFY, torch.float16, 2, 1, 64, 0, first_page)
    torch.testing.assert_close(actual, expected, atol=3e-3, rtol=0)


def recur(step, shape):
    """The output and every slot's state, from Triton and from the reference."""
    torch.manual_seed(0)
    heads, batch = shape.value_heads, make_batch(step, range(16))
    conv, norm = torch.randn(shape.conv_kernel, shape.channels), Norm(torch.randn(shape.value_dim), 1e-6)
    spec = DeltaNetOperands(shape, conv, torch.rand(heads) / 4, torch.randn(heads), norm)
    projected = torch.randn(len(batch.owners), shape.channels + heads * (shape.value_dim + 2))
    history = torch.randn(7, shape.conv_kernel - 1, shape.channels)
    states = torch.randn(7, heads, shape.key_dim, shape.value_dim).repeat(2, 1, 1, 1, 1)
    return [
        (kernels.delta_net(projected, spec, history.clone(), state, batch), state)
        for kernels, state in zip((triton_kernels(torch.float32), Kernels(CPU, torch.float32)), states, strict=True)
    ]


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (DECODE, DeltaNetSpec(2, 2, 128, 128, 4)),
        (VERIFY, DeltaNetSpec(2, 6, 24, 40, 4)),
        (MIXED, DeltaNetSpec(1, 2, 16, 8, 4)),
    ],
    ids=["decode", "verify", "mixed"],
)
def test_the_delta_net_and_its_stored_state_match_the_reference(interpreted, step, shape):
    actual, expected = interpreted(recur, step, shape)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def generate(folder, use_triton):
    kernels = triton_kernels(torch.float32) if use_triton else Kernels(CPU, torch.float32)
    engine = {"backend": "native", "device": "cpu", "kv_cache_gib": 0.01}
    with (
        mock.patch("draftline.engine.native.loading.select_kernels", return_value=kernels),
        mock.patch("draftline.engine.native.loading._time_step", return_value=1.0),  # slow when interpreted
        LLM(folder, engine=engine, speculation={"method": "mtp", "adaptive": False, "max_draft_tokens": 2}) as llm,
    ):
        prompts = [list(range(10, 40)), [7, 8, 7]]
        sampled = llm.generate(prompts, max_tokens=4, ignore_eos=True)
        copied = llm.generate(prompts[1:], max_tokens=6, logit_bias={7: 100}, prompt_lookup_num_tokens=2)
    return [*sampled, *copied]


def test_an_engine_gives_the_same_rows_on_both_sets_of_kernels(interpreted, tiny):
    folder = tiny("qwen3_5", linear_num_key_heads=1, linear_num_value_heads=1)  # interpreting is slow
    actual, expected = (interpreted(generate, folder, use_triton) for use_triton in (True, False))
    assert 0 < sum(row.accepted_tokens for row in actual) < sum(row.drafted_tokens for row in actual)
    for row, reference in zip(actual, expected, strict=True):
        assert row.candidates[0].token_ids == reference.candidates[0].token_ids
        assert row.candidates[0].token_logprobs == pytest.approx(reference.candidates[0].token_logprobs, abs=1e-4)


def start_up(dtype, fault=None):
    """The name of the kernels that the start-up check leaves in use, and its warnings."""
    from draftline.models.kernels.cuda import kernels

    attention, rule = kernels.paged_attention, kernels.delta_rule
    faults = {
        None: {"delta_rule": rule},
        "sees too much": {"paged_attention": lambda queries, kv, batch, _: attention(queries, kv, batch, 0)},
        "gives NaN": {"paged_attention": lambda *operands: attention(*operands) * torch.nan},
        "keeps drafts": {"delta_rule": lambda *args: rule(*args[:-1], args[-1]._replace(drafts=0 * args[-1].drafts))},
    }
    with mock.patch.multiple(kernels, **faults[fault]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = checked_kernels(CPU, dtype, parse_architecture(HYBRID))
    return type(chosen).__name__, [str(one.message) for one in caught if one.category is KernelFallbackWarning]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_start_up_check_passes_sound_kernels(interpreted, dtype):
    assert interpreted(start_up, dtype) == ("TritonKernels", [])


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("sees too much", "attention differs"), ("gives NaN", "by nan"), ("keeps drafts", "delta-net's state differs")],
)
def test_the_start_up_check_replaces_faulty_kernels(interpreted, fault, complaint):
    chosen, [warning] = interpreted(start_up, torch.bfloat16, fault)
    assert chosen == "Kernels"
    assert complaint in warning
