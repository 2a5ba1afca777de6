"""Whole engines on the Triton kernels: against transformers, against themselves, and in CUDA graphs."""

import random
import warnings
from array import array
from unittest import mock

import pytest
import torch

from draftline import LLM
from draftline.configs import EngineSettings
from draftline.engine.native import sizing
from draftline.engine.native.loading import load_decoder
from draftline.models.batch import Batch, Span
from draftline.models.buckets import Buckets
from draftline.models.decoder import Decoder
from draftline.models.kernels.cuda import KernelFallbackWarning
from draftline.models.runner import ModelRunner
from tests.engines import assert_scores_match, make_engine, make_parts, reference_logprobs, request, run
from tests.pretend_gpu import GPU
from tests.tiny import LOUD
from tests.triton_gpu import Recorder, count_waits, on_gpu, on_host

SHORT_SPLITS = mock.patch("draftline.models.kernels.cuda.attention.SPLIT", 64)
NO_START_UP_CHECK = mock.patch.multiple(
    "draftline.models.kernels.cuda.check", check_kernels=mock.DEFAULT, check_tiles=mock.DEFAULT
)
# Interpreting takes a while for each head and layer.
SMALL = {"num_key_value_heads": 1, "num_attention_heads": 2}
HYBRID = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_hidden_layers": 2}
HYBRID |= {"layer_types": None, "full_attention_interval": 2}


@pytest.fixture
def folder(tiny, family):
    return tiny(family, loud=True, **SMALL | (HYBRID if family.startswith("qwen3_5") else {}))


def assert_matches_transformers(folder, candidate):
    with on_host():
        assert_scores_match(folder, candidate)


def bits(results):
    return [[(c.token_ids, c.token_logprobs, c.prompt_logprobs) for c in result.candidates] for result in results]


@pytest.mark.parametrize("family", ["llama3", "smollm3", "granitemoe", "gemma2", "gemma4", "qwen3_5_moe"])
@on_gpu
def test_an_engine_matches_transformers(family, folder):
    prompt = random.Random(0).choices(range(256), k=35)
    [result] = run(make_engine(folder, device=GPU), request(prompt, max_tokens=3, prompt_logprobs=True))
    assert_matches_transformers(folder, result.candidates[0])


def traffic():
    """Three rows with a page in common, which all outgrow their second page."""
    rng = random.Random(0)
    prefix, kinds = rng.choices(range(256), k=32), [{}, {"temperature": 0}, {"temperature": 3}]
    prompts = [prefix + rng.choices(LOUD, k=31) for _ in kinds]
    return [request(prompts[row], str(row), max_tokens=7, ignore_eos=True, **kinds[row]) for row in range(3)]


@pytest.mark.parametrize(
    ("family", "precision"), [("qwen3", "bfloat16"), ("qwen3_moe", "float32"), ("qwen3_5", "float32")]
)
@on_gpu
def test_rows_keep_their_bits_across_batching_chunking_preemption_and_drafts(family, folder, precision):
    options = {"device": GPU, "precision": precision}
    method, pages = ("mtp", 6) if family == "qwen3_5" else ("lookup", 5)
    with SHORT_SPLITS:
        plain = make_engine(folder, **options)
        alone = [run(plain, each)[0] for each in traffic()]
        crowded = make_engine(
            folder, pages=pages, prefill=50, method=method, adaptive=False, max_draft_tokens=2, **options
        )
        assert bits(run(crowded, *traffic())) == bits(alone)
        [first] = alone[0].candidates
        [scored] = run(plain, request(first.prompt_token_ids, continuations=[first.token_ids], strategy="score"))
    assert scored.candidates[0].token_logprobs == first.token_logprobs
    stats = crowded.stats()
    assert min(stats["preemptions"], stats["cached_prompt_tokens"], stats["accepted_tokens"]) > 0, stats
    assert stats["accepted_tokens"] < stats["drafted_tokens"]
    for result in alone if precision == "float32" else ():
        assert_matches_transformers(folder, result.candidates[0])


def load(folder, speculation=None, quantization="none", **engine):
    engine = {"backend": "native", "device": "cuda", "kv_cache_gib": 0.01, "max_sequences": 2, **engine}
    model = {"dtype": "float32", "quantization": quantization, "max_length": 64}
    with warnings.catch_warnings(), NO_START_UP_CHECK:
        warnings.simplefilter("error", KernelFallbackWarning)
        return LLM(folder, **model, engine=engine, speculation=speculation or {"method": "off"})


@pytest.mark.parametrize("family", ["qwen3_moe"])
@on_gpu
def test_int8_stays_near_float32_keeps_its_bits_and_waits_once_a_step(family, folder):
    prompts, decoding = [[5, 6, 7, 8], [9, 10]], {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
    with load(folder, quantization="int8") as llm:
        with count_waits() as waits, mock.patch("torch._int_mm", side_effect=torch._int_mm) as product:
            together = llm.generate(prompts, **decoding)
        assert product.called
        assert len(waits) == llm.stats()["steps"], waits
        assert bits(llm.generate(prompts[1:], **decoding)) == bits(together[1:])
    [candidate] = together[0].candidates
    with on_host():
        exact = reference_logprobs(folder, prompts[0] + candidate.token_ids)[range(3, 6), candidate.token_ids]
    assert 1e-5 < (exact - torch.tensor(candidate.token_logprobs)).abs().max() < 0.2


@pytest.mark.parametrize("family", ["qwen3_5_moe"])
@on_gpu
def test_replayed_graphs_give_the_bits_of_eager_passes(family, folder):
    prompts, decoding = [[5, *LOUD, 7, 8], [9]], {"max_tokens": 6, "logit_bias": {7: 100}}
    with load(folder) as llm:
        expected = llm.generate(prompts, **decoding)
    with load(folder, {"method": "mtp", "adaptive": False, "max_draft_tokens": 2}, cuda_graphs=True) as llm:
        with mock.patch.object(Decoder, "forward", side_effect=AssertionError("an eager pass")):
            assert bits(llm.generate(prompts, prompt_lookup_num_tokens=2, **decoding)) == bits(expected)
        assert llm.stats()["accepted_tokens"] > 0


@pytest.mark.parametrize("family", ["qwen3_5"])
@on_gpu
def test_the_memory_that_graphs_keep_is_measured_and_left_out_of_the_cache(family, folder):
    engine = {"device": "cuda", "max_sequences": 2, "cuda_graphs": True}
    values = {"model": {"name": folder, "dtype": "float32", "max_length": 64}, "speculation": {"method": "off"}}
    settings = EngineSettings.parse({**values, "engine": engine})
    with NO_START_UP_CHECK:
        _, decoder = load_decoder(settings)
    with mock.patch.object(Buckets, "capture"):
        buffers = sizing.measure_graphs(decoder, settings)
    with (
        mock.patch.object(sizing, "measure_workspace", return_value=0),
        mock.patch.object(sizing, "gpu_cache_bytes", return_value=1 << 20) as budget,
    ):
        assert sizing.sized_runner(decoder, None, settings).buckets
    assert budget.call_args.kwargs["workspace"] > buffers


@pytest.mark.parametrize("family", ["llama"])
@on_gpu
def test_a_graph_that_holds_a_value_from_its_capture_is_not_used(family, folder):
    def from_the_host(decoder, batch, cache, forward=Decoder.forward):
        hidden, draft_inputs = forward(decoder, batch, cache)
        return hidden + float(batch.token_ids[0]), draft_inputs

    engine = {"backend": "native", "device": "cuda", "kv_cache_gib": 0.01, "max_sequences": 2, "cuda_graphs": True}
    with (
        NO_START_UP_CHECK,
        mock.patch.object(Decoder, "forward", from_the_host),
        pytest.warns(KernelFallbackWarning, match="replay of a step of 2 tokens differs"),
    ):
        llm = LLM(folder, dtype="float32", engine=engine, speculation={"method": "off"})
    with llm, mock.patch.object(Buckets, "forward", side_effect=AssertionError("a bucket")):
        assert_matches_transformers(folder, llm.generate([[5]], max_tokens=2)[0].candidates[0])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe"])
@on_gpu
@torch.inference_mode()
def test_a_buckets_pass_touches_the_same_buffers_and_launches_the_same_work_whatever_its_rows(family, folder):
    runner = make_parts(folder, device=GPU, bucket_tokens=8).runner
    steps = [
        [Span([row], 3 + row, array("i", [row]), row) for row in range(8)],
        [Span([1, 2, 3], 1500, array("i", range(47)), 9, drafts=2), Span([4, 5], 31, array("i", [50, 60]), 2, 1)],
        [Span([7] * 7, 0, array("i", [3]), 1)],
    ]
    passes = []
    for spans in steps:
        padded = runner.buckets._load(Batch(spans, GPU), 8)
        with count_waits() as waits, Recorder() as recorder:
            runner.buckets._run(padded)
        assert not waits
        passes.append((recorder, recorder.describe()))  # the recorder keeps its memory from being used again
    assert "multiply_group_tile" in recorder.work
    assert passes[0][1] == passes[1][1] == passes[2][1]


@pytest.mark.parametrize(
    ("family", "reproducible", "operations"),
    [("qwen3", True, 9), ("qwen3", False, 11), ("llama3", True, 9), ("granite", True, 11), ("gemma3", True, 11)],
)
@on_gpu
@torch.inference_mode()
def test_a_dense_layers_decode_step_issues_at_most_twelve_operations(family, folder, reproducible, operations):
    model, engine = {"name": folder, "dtype": "bfloat16"}, {"device": "cuda", "reproducible": reproducible}
    with NO_START_UP_CHECK:
        _, decoder = load_decoder(EngineSettings.parse({"model": model, "engine": engine}))
    cache = ModelRunner(decoder, None, pages=64, slots=0).cache
    for pages, merges in [(4, 0), (64, 1)]:  # a few long rows have their keys split, and need a merge
        batch = Batch([Span([1], 32 * pages - 1, array("i", range(pages)))] * 4, GPU)
        x = decoder.embed(batch.tensors.token_ids)
        with Recorder() as recorder:
            decoder._layers[0](x, cache.layers[0], batch)
        assert len(recorder.work) == operations + merges <= 12, recorder.work
