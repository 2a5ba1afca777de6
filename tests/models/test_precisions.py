"""Every family in every precision: a row keeps its bits however it is run, and stays near float32."""

import random

import pytest
import torch

import draftline
from draftline.models.kernels.cpu import linear
from draftline.models.kernels.matrices import Int8Matrix
from tests.engines import CPU, PRECISIONS, assert_scores_match, make_engine, reference_logprobs, request, run
from tests.tiny import FAMILIES, LOUD

KINDS = [{"n": 2}, {"temperature": 0, "prompt_logprobs": True}, {"strategy": "beam", "num_beams": 2}, {"top_p": 0.9}]
MOST_PARTS = ["llama3", "qwen3_5_moe", "granitemoe", "gemma2", "gemma4_moe"]


def traffic():
    rng = random.Random(0)
    prefix = rng.choices(range(256), k=45)
    prompts = [prefix[: rng.choice([0, 33, 45])] + rng.choices([*LOUD, 7], k=rng.randint(1, 30)) for _ in range(8)]
    return [
        request(prompt, str(row), max_tokens=48, ignore_eos=True, **KINDS[row % 4])
        for row, prompt in enumerate(prompts)
    ]


def bits(results):
    return [[(c.token_ids, c.token_logprobs, c.prompt_logprobs, c.score) for c in r.candidates] for r in results]


@pytest.mark.parametrize(
    ("family", "precision"),
    [(family, "float32") for family in FAMILIES] + [(f, p) for f in MOST_PARTS for p in ("bfloat16", "int8")],
)
def test_rows_keep_their_bits_across_batching_preemption_prefix_hits_and_drafts(tiny, family, precision):
    folder = tiny(family, loud=True)
    alone = [run(make_engine(folder, precision=precision), each)[0] for each in traffic()]
    method = "mtp" if family.startswith("qwen3_5") else "lookup"
    crowded = make_engine(folder, precision=precision, pages=6, prefill=23, method=method, adaptive=False)
    assert bits(run(crowded, *traffic())) == bits(alone)
    assert bits(run(make_engine(folder, precision=precision), *traffic())) == bits(alone)
    stats = crowded.stats()
    assert min(stats["preemptions"], stats["cached_prompt_tokens"], stats["accepted_tokens"]) > 0
    for result in alone if precision == "float32" else ():
        assert_scores_match(folder, result.candidates[0])


def median_kl(folder, precision, prompt):
    [result] = run(make_engine(folder, precision=precision), request(prompt, max_tokens=30, top_logprobs=300))
    [candidate] = result.candidates
    expected = reference_logprobs(folder, prompt + candidate.token_ids)[len(prompt) - 1 : -1]
    expected = expected.gather(1, torch.tensor(candidate.top_token_ids))
    return float((expected.exp() * (expected - torch.tensor(candidate.top_logprobs))).sum(1).median())


@pytest.mark.parametrize("family", MOST_PARTS)
def test_narrow_precisions_stay_near_transformers_in_float32(tiny, family):
    exact, bfloat16, int8 = (median_kl(tiny(family), precision, list(range(40))) for precision in PRECISIONS)
    assert abs(exact) < 1e-6 < bfloat16 < 2e-3
    assert bfloat16 < int8 < 5e-2


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_int8_scores_a_second_token_with_the_checkpoints_own_layers(tiny, family):
    prompts = [[first, 9, 9] for first in range(20)]
    scores = {}
    for quantization in ("none", "int8"):
        with draftline.LLM(tiny(family), dtype="float32", quantization=quantization) as llm:
            rows = llm.generate(prompts, max_tokens=1, prompt_logprobs=True)
        scores[quantization] = torch.tensor([row.candidates[0].prompt_logprobs for row in rows])
    first, second = (scores["int8"] - scores["none"]).abs().mean(0).tolist()
    assert 0 < first < second / 2  # only the LM head is left to round


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 5), (33, 70), (96, 2100)])
def test_pytorchs_integer_product_is_near_float64_and_does_not_depend_on_the_batch(outputs, inputs):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(50, inputs)
    matrix = Int8Matrix(weight, bias, CPU, torch.float32)
    whole = matrix(x)
    assert (whole - (x.double() @ weight.double().T + bias)).abs().max() < 0.07 * inputs**0.5
    assert all(torch.equal(matrix(x[3 : 3 + count]), whole[3 : 3 + count]) for count in (1, 16, 17, 40))
    torch.testing.assert_close(matrix.rows(torch.arange(outputs)), weight, atol=0.06, rtol=0)


@pytest.mark.parametrize("page_format", [linear.WIDENED, linear.BFLOAT16])
def test_both_16_bit_page_layouts_keep_their_bits_across_chunks(tiny, page_format, monkeypatch):
    """Whichever of the two this processor has no instruction for runs in generic vector code."""
    folder, rows = tiny("llama3", loud=True), []
    for prefill in (512, 23):
        engine = make_engine(folder, precision="bfloat16", prefill=prefill, device=CPU)
        monkeypatch.setattr(engine._runner.decoder.kernels, "_page_format", page_format)
        rows.append(run(engine, *traffic()))
    assert bits(rows[0]) == bits(rows[1])
    candidate = rows[0][0].candidates[0]
    expected = reference_logprobs(folder, candidate.prompt_token_ids + candidate.token_ids)
    expected = expected[len(candidate.prompt_token_ids) - 1 : -1].gather(1, torch.tensor(candidate.token_ids)[:, None])
    assert (expected[:, 0] - torch.tensor(candidate.token_logprobs)).abs().mean() < 0.05
