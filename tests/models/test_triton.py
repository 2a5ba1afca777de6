"""Each Triton kernel against the portable one, and the check that compares them at start-up."""

import math
import warnings
from array import array
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from draftline.decoding import sampler
from draftline.decoding.noise import candidate_key, streams
from draftline.engine.native.picking import picker
from draftline.models.architecture import Architecture, AttentionSpec, DeltaNetSpec, ExpertsSpec, LayerSpec, MlpSpec
from draftline.models.batch import Batch, Span
from draftline.models.kernels import Kernels
from draftline.models.kernels.cuda import KernelFallbackWarning, checked_kernels
from draftline.models.kernels.operands import AttentionOperands, DeltaNetOperands, Norm, RouterOperands
from draftline.models.rope import NO_ROPE, Rope
from tests.pretend_gpu import GPU
from tests.triton_gpu import count_waits, on_gpu

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Each sequence's (cached tokens, new tokens, drafts among them).
DECODE = [(0, 1, 0), (31, 1, 0), (32, 1, 0), (130, 1, 0), (64, 1, 0)]
VERIFY = [(30, 4, 3), (7, 1, 0), (62, 3, 2), (5, 2, 1)]
MIXED = [(0, 16, 0), (40, 1, 0), (49, 25, 0), (63, 5, 4), (0, 3, 0)]
STEPS = {"decode": DECODE, "verify": VERIFY, "mixed": MIXED}
SHORT_SPLITS = mock.patch("draftline.models.kernels.cuda.attention.SPLIT", 64)


def triton_kernels(dtype=torch.float32, **options):
    from draftline.models.kernels.cuda.kernels import TritonKernels

    torch.manual_seed(0)
    return TritonKernels(GPU, dtype, **options)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(GPU, dtype)


def norm(width):
    return Norm(1 + normal(width) / 4, 1e-6)


def assert_close(actual, expected, tolerance):
    """As a share of the largest value."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    torch.testing.assert_close(actual, expected, atol=tolerance * float(expected.abs().max()), rtol=0)


def make_batch(step, pages):
    pages = iter(pages)
    spans = [
        Span([0] * new, cached, array("i", [next(pages) for _ in range(0, cached + new, 32)]), 5 - index, drafts)
        for index, (cached, new, drafts) in enumerate(step)
    ]
    return Batch(spans, GPU)


def attention_layer(heads, kv_heads, head_dim, rotated=0.5, first_position=0, **options):
    spec = AttentionSpec(heads, kv_heads, head_dim, NO_ROPE, **{"scale": head_dim**-0.5} | options)
    norms = [norm(head_dim) if wanted else None for wanted in (spec.head_norms, spec.head_norms, spec.value_norm)]
    return AttentionOperands(spec, normal(256, 2, int(head_dim * rotated) // 2) / 2, *norms, first_position)


def projections(layer, count, dtype):
    spec = layer.spec
    return normal(count, (spec.heads * (1 + spec.gated) + 2 * spec.kv_heads) * spec.head_dim, dtype=dtype)


def compare_attention(kernels, layer, step, first_page=0):
    """Every cell of the cache that holds no token is NaN. For Triton, so is every one that the window hides."""
    spec, dtype = layer.spec, kernels.dtype
    batch = make_batch(step, (first_page + torch.randperm(16)).tolist())
    kv = torch.empty(first_page + 16, *kernels.page_shape(spec), dtype=dtype, device=GPU)
    kv[0] = kv[first_page:] = torch.nan
    cells = [(span, at) for span in batch.spans for at in range(span.start)]
    for span, at in cells:
        kv[span.block_table[at // 32], :, :, at % 32] = normal(2, spec.kv_heads, spec.head_dim)
    projected, before = projections(layer, len(batch.owners), dtype), kv[first_page:].clone()
    expected = Kernels(GPU, dtype).attention(projected, layer, kv, batch)
    kv[first_page:] = before
    for span, at in cells:
        if at <= span.start - (spec.window or math.inf):
            kv[span.block_table[at // 32], :, :, at % 32] = torch.nan
    with SHORT_SPLITS:
        assert_close(kernels.attention(projected, layer, kv, batch), expected, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("step", "dtype", "shape", "options"),
    [
        ("decode", torch.float32, (9, 3, 64), {}),
        ("mixed", torch.float32, (3, 1, 80), {"rotated": 1, "head_norms": True}),
        ("verify", torch.float32, (20, 1, 12), {"rotated": 0}),
        ("mixed", torch.float32, (2, 1, 32), {"window": 9, "cap": 2.0, "scale": 0.4}),
        ("decode", torch.float32, (2, 2, 32), {"window": 40, "gated": True}),
        ("mixed", torch.float32, (2, 1, 64), {"first_position": 2}),
        ("mixed", torch.float32, (2, 1, 64), {"first_position": 70}),
        ("verify", torch.float16, (7, 1, 96), {}),
        ("mixed", torch.bfloat16, (8, 2, 128), {"rotated": 1, "head_norms": True}),
        ("verify", torch.bfloat16, (4, 1, 256), {"rotated": 0.25, "gated": True, "head_norms": True}),
        ("verify", torch.bfloat16, (4, 1, 512), {"head_norms": True, "value_norm": True}),
    ],
    ids=str,
)
@on_gpu
def test_attention_matches_the_reference(step, dtype, shape, options):
    compare_attention(triton_kernels(dtype), attention_layer(*shape, **options), STEPS[step])


@on_gpu
def test_attention_reaches_pages_beyond_two_billion_elements():
    first_page = 2**31 // (2 * 32 * 64)  # the pages before it are never touched, so on a CPU they take no memory
    torch.utils.deterministic.fill_uninitialized_memory = False
    try:
        compare_attention(triton_kernels(torch.float16), attention_layer(2, 1, 64), VERIFY, first_page)
    finally:
        torch.utils.deterministic.fill_uninitialized_memory = True


@pytest.mark.parametrize("options", [{"gated": True}, {"window": 70, "cap": 3.0}], ids=str)
@on_gpu
def test_attention_gives_a_token_the_same_bits_in_a_prompt_alone_and_among_drafts(options):
    kernels, table = triton_kernels(), array("i", range(5))
    layer = attention_layer(3, 1, 32, **options)
    projected, kv = projections(layer, 140, torch.float32), normal(5, 2, 1, 32, 32)

    def attend(first, end):
        return kernels.attention(projected[first:end], layer, kv, Batch([Span([0] * (end - first), first, table)], GPU))

    with SHORT_SPLITS:
        with mock.patch("draftline.models.kernels.cuda.attention._ENOUGH_PROGRAMS", 0):  # one program takes all splits
            whole = attend(0, 140)
        for first, end in [(0, 1), (63, 64), (64, 65), (139, 140), (126, 131), (57, 80)]:
            assert torch.equal(attend(first, end), whole[first:end])


@pytest.mark.parametrize(
    ("step", "spec"),
    [
        ("decode", DeltaNetSpec(1, 1, 128, 128, 4)),
        ("verify", DeltaNetSpec(2, 6, 24, 40, 4)),
        ("mixed", DeltaNetSpec(1, 2, 16, 8, 3)),
    ],
    ids=["decode", "verify", "mixed"],
)
@on_gpu
def test_the_delta_net_and_what_it_stores_match_the_reference(step, spec):
    kernels, heads, batch = triton_kernels(), spec.value_heads, make_batch(STEPS[step], range(16))
    conv = normal(spec.conv_kernel, spec.channels)
    layer = DeltaNetOperands(spec, conv, normal(heads).abs() / 4, normal(heads), norm(spec.value_dim))
    projected = normal(len(batch.owners), spec.projected_width)
    actual = [normal(7, spec.conv_kernel - 1, spec.channels), normal(7, heads, spec.key_dim, spec.value_dim)]
    expected = [tensor.clone() for tensor in actual]
    actual.append(kernels.delta_net(projected, layer, *actual, batch))
    expected.append(Kernels(GPU, torch.float32).delta_net(projected, layer, *expected, batch))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@on_gpu
def test_a_product_is_near_float64_and_gives_a_row_the_same_bits_in_every_tile(dtype):
    kernels = triton_kernels(dtype)
    weight, bias, x = normal(70, 200, dtype=dtype), normal(70, dtype=dtype), normal(300, 200, dtype=dtype)
    matrix = kernels.pack(weight, bias)
    whole = matrix(x)
    assert_close(whole, x.double() @ weight.double().T + bias, TOLERANCES[dtype] / 4)
    for count in (1, 17, 130):
        assert torch.equal(matrix(x[3 : 3 + count]), whole[3 : 3 + count])


@pytest.mark.parametrize("options", [{}, {"reproducible": False}, {"int8": True}], ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
@on_gpu
def test_norms_activations_and_residuals_match_the_reference(activation, options):
    kernels = triton_kernels(**options)
    x, gate, own_norm, gate_up, down = normal(40, 72), normal(40, 1), norm(72), normal(100, 72) / 4, normal(72, 50)

    def run(kernels):
        total = x.clone()
        kernels.pack(down)(kernels.pack(gate_up)(x, norm=own_norm), activation=activation, residual=total)
        kernels.add(total, x, norm=own_norm, scale=3.0, gate=gate)
        return total

    assert_close(run(kernels), run(Kernels(GPU, torch.float32, int8=kernels.int8)), 3e-3 if kernels.int8 else 1e-5)


@pytest.mark.parametrize(("renormalise", "int8"), [(True, False), (False, False), (True, True)])
@on_gpu
def test_experts_match_the_reference_with_no_wait_and_keep_a_tokens_bits(renormalise, int8):
    kernels = triton_kernels(int8=int8)
    x, own_norm, router = normal(24, 40), norm(40), RouterOperands(3, renormalise, normal(7))
    logits = normal(24, 7).round()  # with many ties
    logits[:, 2], logits[:, 5] = -20, 4  # one expert gets nothing, and one gets more than a tile
    weights = normal(7, 48, 40) / 6, normal(7, 40, 24)

    def run(kernels, rows):
        gate_up, down = (kernels.pack_experts(stacked, 7) for stacked in weights)
        routing = kernels.route(logits[rows], router)
        inner = gate_up.project_tokens(x[rows], routing, own_norm)
        return kernels.combine(down.project_rows(inner, routing, "silu"), routing)

    with count_waits() as waits, mock.patch("draftline.models.kernels.cuda.experts._PAIRS", 32):
        whole = run(kernels, slice(None))
    assert not waits
    assert_close(whole, run(Kernels(GPU, torch.float32, int8=int8), slice(None)), 3e-3 if int8 else 1e-5)
    assert torch.equal(run(kernels, slice(20, 21)), whole[20:21])
    logits[0] = torch.nan
    assert torch.equal(run(kernels, slice(0, 3))[1:], whole[1:3])


FILTERS = [(1, 0, 1, 0), (0.6, 0, 0.9, 0), (1.5, 40, 1, 0), (0.8, 0, 1, 0.05), (1.3, 100, 0.8, 0.02), (1, 1, 1, 0)]
FILTERS += [(1, 5000, 1e-6, 0), (0, 3, 0.5, 0.1)]


def draws(settings, position=0):
    keys = [candidate_key(7, "row", index) for index in range(len(settings))]
    return sampler.SamplingParams(*np.array(settings, np.float64).T.copy(), streams(keys, [position] * len(keys)))


@on_gpu
def test_the_sampler_gives_the_tokens_of_version_1():
    from draftline.engine.native.picking import triton_sampler

    golden = (torch.arange(1000) * 37 % 101 / 20).repeat(7, 1) + torch.arange(1000) / 3001
    tokens, _ = triton_sampler.sample(golden.to(GPU), draws(FILTERS[:7], 1000))
    assert tokens.tolist() == [454, 87, 939, 420, 816, 939, 939]

    torch.manual_seed(0)
    logits = (2 * torch.randn(2 * len(FILTERS), 4500)).bfloat16().float()  # with many ties
    for actual, expected in zip(
        (*triton_sampler.sample(logits.to(GPU), draws(2 * FILTERS)), triton_sampler.log_normaliser(logits.to(GPU))),
        (*sampler.sample(logits, draws(2 * FILTERS)), logits.logsumexp(1)),
        strict=True,
    ):
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=0)


@on_gpu
def test_drafts_and_their_confidence_equal_the_references():
    from draftline.engine.native.picking import triton_sampler

    logits = 3 * torch.randn(len(FILTERS), 2500, generator=torch.Generator().manual_seed(0))
    logits[:, 1::3] = logits[:, 256:512] = -math.inf
    actual, expected = triton_sampler.draft(logits.to(GPU), draws(FILTERS)), sampler.draft(logits, draws(FILTERS))
    torch.testing.assert_close([part.cpu() for part in actual], list(expected), atol=1e-4, rtol=0)


@on_gpu
def test_the_sampler_flags_a_row_with_no_possible_token():
    from draftline.engine.native.picking import triton_sampler

    never = -math.inf
    logits = torch.tensor([[never] * 3, [never] * 3, [1, math.nan, 2], [never, 1, never], [2, 3, 1]]).to(GPU)
    settings = [(0, 0, 1, 0), (1, 2, 0.5, 0), (1, 0, 1, 0), (1, 2, 0.5, 0), (1e-40, 0, 1, 0)]
    tokens, logprobs = triton_sampler.sample(logits, draws(settings))
    np.testing.assert_array_equal(logprobs.cpu(), [np.nan, np.nan, np.nan, 0, 0])
    assert tokens[3:].tolist() == [1, 1]
    assert max(tokens.tolist()) < 3
    assert triton_sampler.log_normaliser(logits).isnan().tolist() == [True, True, True, False, False]


def test_the_best_tokens_come_in_a_stable_order():
    scores = torch.randn(5, 300, generator=torch.Generator().manual_seed(0)).mul(3).round() + 0.0
    scores[0, 20:] = -math.inf
    values, tokens = scores.sort(descending=True, stable=True)
    assert [part.tolist() for part in sampler.stable_topk(scores, 200)] == [
        values[:, :200].tolist(),
        tokens[:, :200].tolist(),
    ]


WINDOWED = AttentionSpec(2, 1, 16, Rope((1.0, 0.1)), 1.0, window=4096, head_norms=True, value_norm=True)
LAYERS = LayerSpec(WINDOWED, (MlpSpec(8),)), LayerSpec(DeltaNetSpec(1, 1, 8, 8, 4), (ExpertsSpec(2, 2, 8),))


def start_up(dtype, layers=LAYERS, int8=False):
    """The kernels that the start-up check leaves in use, and its warnings."""
    with warnings.catch_warnings(record=True) as caught, SHORT_SPLITS:
        warnings.simplefilter("always")
        chosen = checked_kernels(GPU, dtype, Architecture(8, 24, layers, 1e-6, False), int8)
    return chosen, [str(one.message) for one in caught if one.category is KernelFallbackWarning]


@pytest.mark.parametrize(
    ("dtype", "int8"), [(torch.float32, False), (torch.float16, False), (torch.bfloat16, True)], ids=str
)
@on_gpu
def test_the_start_up_check_passes_sound_kernels(dtype, int8):
    chosen, warned = start_up(dtype, int8=int8)
    assert (type(chosen).__name__, warned) == ("TritonKernels", []), warned


@on_gpu
def test_the_start_up_check_runs_its_reference_without_tf32_and_leaves_the_programs_choice():
    seen = []

    def noting(*operands, real=Kernels.delta_net):
        seen.append(torch.backends.cuda.matmul.fp32_precision)
        return real(*operands)

    torch.set_float32_matmul_precision("high")
    try:
        with mock.patch.object(Kernels, "delta_net", noting):
            assert start_up(torch.float32, LAYERS[1:])[1] == []
        assert (set(seen), torch.get_float32_matmul_precision()) == ({"ieee"}, "high")
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


FAULTS = {
    "no window": (
        "attention.paged_attention",
        lambda real: (
            lambda queries, projected, layer, *rest: real(
                queries, projected, replace(layer, spec=replace(layer.spec, window=None)), *rest
            )
        ),
        "attention differs",
    ),
    "NaN": ("attention.paged_attention", lambda real: lambda *operands: real(*operands) * torch.nan, "by nan"),
    "keeps drafts": (
        "delta_net.delta_net",
        lambda real: lambda *args: real(*args[:-1], args[-1]._replace(drafts=0 * args[-1].drafts)),
        "the delta-net differs",
    ),
    "wrong weights": (
        "experts.combine",
        lambda real: lambda outputs, routing: real(outputs, routing._replace(weights=routing.weights.flip(1))),
        "the experts' sum differs",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@on_gpu
def test_the_start_up_check_replaces_faulty_kernels(fault):
    from draftline.models.kernels.cuda import kernels

    target, spoil, complaint = FAULTS[fault]
    module, name = target.split(".")
    module = getattr(kernels, module)
    with mock.patch.object(module, name, spoil(getattr(module, name))):
        chosen, [warning] = start_up(torch.bfloat16, LAYERS[:1] if "attention" in name else LAYERS[1:])
    assert type(chosen) is Kernels
    assert complaint in warning


@on_gpu
def test_the_start_up_check_keeps_one_tile_if_tiles_round_differently():
    from draftline.models.kernels.cuda import products

    def by_height(tile, weight, real=products._constants):
        return real(tile, weight) | {"DEPTH": 16 if tile.rows == 16 else 32}

    with mock.patch.object(products, "_constants", by_height):
        chosen, [warning] = start_up(torch.float32, LAYERS[:1])
    assert len(chosen.tiles) == 1
    assert "only one size" in warning


@on_gpu
def test_the_start_up_check_replaces_a_faulty_sampler():
    from draftline.engine.native.picking import triton_sampler

    def other_seed(scores, own, real=triton_sampler.sample):
        return real(scores, own._replace(streams=own.streams[::-1]))

    assert picker.sampler_for(GPU) is triton_sampler
    with mock.patch.object(triton_sampler, "sample", other_seed), pytest.warns(KernelFallbackWarning, match="differ"):
        assert picker._gpu_sampler.__wrapped__(GPU) is sampler
