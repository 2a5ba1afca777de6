import random
from collections import Counter

import pytest
import torch
import transformers

from tests.engines import assert_scores_match, make_engine, reference_model, request, run
from tests.tiny import EOS

PROMPT = random.Random(0).choices(range(60, 70), k=30)
# Ours, then transformers' spelling where it differs.
CASES = [
    ({"repetition_penalty": 1.7}, None),
    ({"repetition_penalty": 0.3}, None),
    ({"no_repeat_ngram_size": 1}, None),
    ({"no_repeat_ngram_size": 2, "repetition_penalty": 0.2}, None),
    (
        {"logit_bias": {61: 5.0, 5: -3.0}, "repetition_penalty": 1.2},
        {"sequence_bias": {(61,): 5.0, (5,): -3.0}, "repetition_penalty": 1.2},
    ),
    ({"logit_bias": {EOS: 50.0}, "min_tokens": 7}, {"sequence_bias": {(EOS,): 50.0}, "min_new_tokens": 7}),
    ({}, None),
]


def test_processors_mixed_in_one_batch_equal_transformers(tiny):
    results = run(make_engine(tiny()), *(request(PROMPT, temperature=0, max_tokens=30, **ours) for ours, _ in CASES))
    for (ours, theirs), result in zip(CASES, results, strict=True):
        expected = reference_model(tiny()).generate(
            torch.tensor([PROMPT]), do_sample=False, max_new_tokens=30, **theirs or ours
        )
        [candidate] = result.candidates
        assert candidate.token_ids == expected[0, len(PROMPT) :].tolist()
        assert set(candidate.sampling_logprobs) == {0}
        assert_scores_match(tiny(), candidate)
    assert all(result.candidates[0].token_ids != results[-1].candidates[0].token_ids for result in results[:-1])


def test_presence_and_frequency_count_the_output_only(tiny):
    bias = {61: 6.0, 62: 6.0, 63: 6.0}
    settings = {"presence_penalty": 0.7, "frequency_penalty": 0.3, "logit_bias": bias, "ignore_eos": True}
    [candidate] = run(make_engine(tiny()), request(PROMPT, max_tokens=30, **settings))[0].candidates
    assert max(Counter(candidate.token_ids).values()) > 2
    for step, scores in enumerate(assert_scores_match(tiny(), candidate)):
        scores[list(bias)] += 6
        for token, count in Counter(candidate.token_ids[:step]).items():
            scores[token] -= 0.7 + 0.3 * count
        expected = scores.log_softmax(0)[candidate.token_ids[step]].item()
        assert candidate.sampling_logprobs[step] == pytest.approx(expected, abs=1e-3)


def test_both_logprob_columns_match_a_direct_calculation(tiny):
    [result] = run(
        make_engine(tiny()), request(PROMPT, temperature=0.6, top_p=0.9, max_tokens=20, n=2, length_penalty=2)
    )
    for candidate in result.candidates:
        warped = transformers.TopPLogitsWarper(0.9)(None, assert_scores_match(tiny(), candidate) / 0.6).log_softmax(1)
        expected = warped.gather(1, torch.tensor(candidate.token_ids)[:, None])[:, 0]
        assert candidate.sampling_logprobs == pytest.approx(expected.tolist(), abs=1e-3)
        assert candidate.logprob == pytest.approx(sum(candidate.token_logprobs))
        assert candidate.score == pytest.approx(candidate.logprob / len(candidate.token_ids) ** 2)


@pytest.mark.parametrize("method", ["off", "lookup", "mtp"])
@pytest.mark.parametrize("settings", [{"n": 8}, {"strategy": "beam", "n": 4}, {"temperature": 0}])
def test_a_banned_ngram_never_comes(tiny, method, settings):
    a, b, c = 64, 65, 66
    engine = make_engine(tiny("qwen3_5", loud=True), method=method, adaptive=False)
    bias = {a: 20, b: 20, c: 24}
    [result] = run(engine, request([a, b, c, a, b], no_repeat_ngram_size=3, logit_bias=bias, max_tokens=16, **settings))
    for candidate in result.candidates:
        tokens = candidate.prompt_token_ids + candidate.token_ids
        trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
        assert candidate.token_ids[0] != c
        assert len(set(trigrams)) == len(trigrams)


def test_banning_every_token_fails_that_row_only(tiny):
    stuck, fine = run(make_engine(tiny()), request(range(300), no_repeat_ngram_size=1), request(PROMPT, max_tokens=3))
    assert (stuck.error_code, fine.error) == ("no_token_allowed", None)
