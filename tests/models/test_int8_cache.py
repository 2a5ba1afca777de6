"""`model.kv_cache_dtype: int8`: attention against float64, whole models against transformers, and its refusals."""

from array import array

import pytest
import torch

import draftline
from draftline.configs import EngineSettings, ModelConfig
from draftline.engine.backends import Hardware, resolve
from draftline.engine.native.loading import load_decoder
from draftline.errors import RefusedError
from draftline.models.architecture import AttentionSpec
from draftline.models.batch import Batch, Span
from draftline.models.kernels.cpu.kernels import CpuKernels
from draftline.models.kernels.operands import AttentionOperands
from draftline.models.rope import Rope
from tests.engines import CPU, make_engine, reference_logprobs, request, run
from tests.models.test_precisions import bits, traffic
from tests.pretend_gpu import pretend_gpu

HEADS, KV_HEADS, LENGTH = 6, 2, 150
SHAPES = [(64, None, None), (6, None, None), (80, 37, None), (130, 1, None), (256, 64, 2.0)]
"""(head_dim, window, cap)."""


def attend(projected, chunks, head_dim, window=None, cap=None, first_position=0):
    """One sequence through the kernels in `chunks`, on scattered pages that start as NaN. RoPE turns by no angle."""
    kernels = CpuKernels(int8_cache=True)
    spec = AttentionSpec(HEADS, KV_HEADS, head_dim, Rope(()), head_dim**-0.5, window, cap)
    rotary = torch.tensor([1.0, 0.0])[None, :, None].repeat(LENGTH, 1, head_dim // 2)
    layer = AttentionOperands(spec, rotary, first_position=first_position)
    kv, start, outputs = torch.full((8, *kernels.page_shape(spec)), torch.nan), 0, []
    for part in projected.flatten(1).split(chunks):
        batch = Batch([Span([0] * len(part), start, array("i", [5, 2, 7, 0, 3]))], CPU)
        outputs.append(kernels.attention(part, layer, kv, batch))
        start += len(part)
    return torch.cat(outputs).unflatten(1, (HEADS, head_dim))


def exact_attention(projected, window=None, cap=None, first_position=0):
    queries, *cached = projected.double().split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    keys, values = (part.repeat_interleave(HEADS // KV_HEADS, dim=1) for part in cached)
    scores = torch.einsum("qhd,khd->hqk", queries, keys) / projected.shape[2] ** 0.5
    scores = cap * (scores / cap).tanh() if cap else scores
    query, key = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
    seen = (key <= query) & (key > query - (window or LENGTH)) & ((key >= first_position) | (key == query))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), values)


def random_heads(head_dim):
    return torch.randn(LENGTH, HEADS + 2 * KV_HEADS, head_dim, generator=torch.Generator().manual_seed(0))


def relative_errors(actual, expected):
    """Of each token, over all its heads."""
    return (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


@pytest.mark.parametrize("first_position", [0, 2])
@pytest.mark.parametrize(("head_dim", "window", "cap"), SHAPES)
def test_attention_is_near_float64_and_does_not_depend_on_the_chunks(head_dim, window, cap, first_position):
    projected = random_heads(head_dim)
    projected[:, -KV_HEADS:] *= torch.rand(LENGTH, 1, 1, generator=torch.Generator().manual_seed(1)) * 4 + 0.1
    whole = attend(projected, LENGTH, head_dim, window, cap, first_position)
    assert relative_errors(whole, exact_attention(projected, window, cap, first_position)).max() < 0.02
    for chunks in (1, 3, 23, [31, 2, 32, 85]):
        assert torch.equal(attend(projected, chunks, head_dim, window, cap, first_position), whole)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_values_of_any_size_keep_their_accuracy(size):
    projected = random_heads(64)
    projected[:, -KV_HEADS:] *= size
    assert relative_errors(attend(projected, LENGTH, 64), exact_attention(projected)).max() < 0.02


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("head", [0, HEADS, HEADS + KV_HEADS], ids=["query", "key", "value"])
def test_what_is_not_a_number_spoils_the_tokens_that_see_it_and_no_others(head, bad):
    projected = random_heads(80)
    clean = attend(projected, LENGTH, 80, window=37)
    projected[40, head, 3] = bad
    actual, spoilt = attend(projected, LENGTH, 80, window=37), torch.zeros(LENGTH, HEADS, dtype=torch.bool)
    spoilt[(slice(40, 77), slice(HEADS // KV_HEADS)) if head else (40, 0)] = True
    assert not actual[spoilt].isfinite().any()
    assert torch.equal(actual[~spoilt], clean[~spoilt])


@pytest.mark.parametrize(
    ("family", "products"),
    [("llama3", "int8"), ("qwen3_5", "int8"), ("qwen2_sliding", "float32"), ("gemma2", "bfloat16"), ("gemma4", "int8")],
)
def test_rows_keep_their_bits_across_batching_preemption_prefix_hits_and_drafts(tiny, family, products):
    folder, options = tiny(family, loud=True), {"precision": f"{products}+int8-cache", "device": CPU}
    alone = [run(make_engine(folder, **options), each)[0] for each in traffic()]
    method = "mtp" if family == "qwen3_5" else "lookup"
    crowded = make_engine(folder, pages=6, prefill=23, method=method, adaptive=False, **options)
    assert not any(result.error for result in alone)
    assert bits(run(crowded, *traffic())) == bits(alone)
    assert bits(run(make_engine(folder, **options), *traffic())) == bits(alone)
    stats = crowded.stats()
    assert min(stats["preemptions"], stats["cached_prompt_tokens"], stats["accepted_tokens"]) > 0


@pytest.mark.parametrize("family", ["llama3", "qwen3", "qwen3_5", "mistral", "gemma2", "gemma4"])
def test_a_model_stays_near_transformers(tiny, family):
    prompt, engine = list(range(70)), make_engine(tiny(family), precision="float32+int8-cache", device=CPU)
    [candidate] = run(engine, request(prompt, max_tokens=30, ignore_eos=True, top_logprobs=300))[0].candidates
    expected = reference_logprobs(tiny(family), prompt + candidate.token_ids)[len(prompt) - 1 : -1]
    expected = expected.gather(1, torch.tensor(candidate.top_token_ids)).double()
    assert 1e-6 < (expected.exp() * (expected - torch.tensor(candidate.top_logprobs))).sum(1).mean() < 2e-3


def test_llm_takes_it_and_then_has_more_pages_and_another_kernel_path(tiny):
    found = {}
    for cache in ("auto", "int8"):
        settings = {"engine": {"device": "cpu", "kv_cache_gib": 0.01}, "speculation": {"method": "off"}}
        with draftline.LLM(tiny("qwen3"), dtype="bfloat16", kv_cache_dtype=cache, **settings) as llm:
            found[cache] = llm.stats()["pages_total"], llm._engine.kernel_path
    assert found["int8"][0] == pytest.approx(found["auto"][0] * 128 / 68, abs=2)  # bytes for a head of 64
    assert found["int8"][1] == found["auto"][1] + " int8-cache"


def test_it_is_refused_by_name_where_it_has_no_kernels(tiny):
    model = {"name": tiny(), "kv_cache_dtype": "int8"}
    for other in ({"dtype": "float16"}, {"api": "http://localhost/v1"}):
        with pytest.raises(RefusedError, match="kv_cache_dtype"):
            ModelConfig.parse(model | other)
    with pytest.raises(RefusedError, match=r"vLLM does not support model\.kv_cache_dtype: int8"):
        resolve(EngineSettings.parse({"model": model, "engine": {"backend": "vllm"}}), hardware=Hardware(gpu=False))
    on_gpu = EngineSettings.parse({"model": model | {"dtype": "bfloat16"}, "engine": {"device": "cuda"}})
    with pretend_gpu(), pytest.raises(RefusedError, match=r"model\.kv_cache_dtype: int8 runs only on a CPU"):
        load_decoder(on_gpu)
