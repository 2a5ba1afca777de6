"""Tokens, scores and stops mean the same on every backend."""

import math

import pytest
import torch

from tests.conformance.backends import CONTEXT, TOLERANCE, only
from tests.tiny import BOS, EOS

PROMPT = [BOS, 40, 41, 42, 43, 44]
PROMPTS = [PROMPT, [BOS], [BOS, *range(30, 130)], [BOS, *range(30, 120), 7]]


def letters(oracle, text="abc"):
    """A bias under which only these characters are sampled."""
    return dict.fromkeys(oracle.tokenizer.encode(text, add_special_tokens=False), 60.0)


def test_greedy_tokens_and_logprobs_equal_transformers(llm, oracle):
    results = llm.generate(PROMPTS, ids="wxyz", temperature=0, max_tokens=24, length_penalty=0.5)
    for prompt, row_id, result in zip(PROMPTS, "wxyz", results, strict=True):
        candidate = only([result])
        assert (candidate.id, candidate.index, candidate.prompt_token_ids) == (row_id, 0, prompt)
        assert candidate.token_ids == oracle.greedy(prompt, 24)
        assert candidate.text == oracle.text(candidate.token_ids)
        assert candidate.finish_reason == ("stop" if candidate.token_ids[-1] == EOS else "length")
        assert candidate.token_logprobs == oracle.logprobs(prompt, candidate.token_ids)
        assert candidate.sampling_logprobs == [0] * len(candidate.token_ids)
        assert candidate.logprob == pytest.approx(sum(candidate.token_logprobs))
        assert candidate.score == pytest.approx(candidate.logprob / math.sqrt(len(candidate.token_ids)))
        assert candidate.prompt_logprobs is candidate.top_token_ids is candidate.top_logprobs is None


def test_repetition_penalty_equals_transformers(llm, oracle):
    candidate = only(llm.generate([PROMPT], temperature=0, max_tokens=40, repetition_penalty=1.7))
    assert candidate.token_ids == oracle.greedy(PROMPT, 40, repetition_penalty=1.7)
    assert candidate.token_logprobs == oracle.logprobs(PROMPT, candidate.token_ids)


def test_presence_and_frequency_penalties_count_generated_tokens(llm, oracle):
    settings = {"presence_penalty": -0.7, "frequency_penalty": 0.4, "ignore_eos": True}
    tokens = only(llm.generate([PROMPT], temperature=0, max_tokens=40, **settings)).token_ids
    for position, logprobs in enumerate(oracle.distributions(PROMPT + tokens)[len(PROMPT) - 1 :]):
        counts = torch.bincount(torch.tensor(tokens[:position], dtype=torch.long), minlength=len(logprobs))
        assert tokens[position] == (logprobs + 0.7 * (counts > 0) - 0.4 * counts).argmax()


def test_top_and_prompt_logprobs_hold_after_a_prefix_hit(llm, oracle):
    prompt = PROMPTS[2]
    llm.generate([prompt], max_tokens=1)
    (result,) = llm.generate([prompt], n=2, max_tokens=5, top_logprobs=3, prompt_logprobs=True, ignore_eos=True)
    for candidate in result.candidates:
        best = oracle.distributions(prompt + candidate.token_ids).topk(3)
        assert candidate.prompt_logprobs == oracle.logprobs(prompt[:1], prompt[1:])
        assert result.prompt_top_token_ids + candidate.top_token_ids == best.indices.tolist()
        found = torch.tensor(result.prompt_top_logprobs + candidate.top_logprobs)
        assert torch.allclose(found, best.values, atol=TOLERANCE)


def test_samples_depend_on_seed_id_and_index(llm):
    def sample(ids, seed):
        results = llm.generate([PROMPT] * len(ids), ids=ids, n=3, seed=seed, max_tokens=12, ignore_eos=True)
        assert all([candidate.index for candidate in result.candidates] == [0, 1, 2] for result in results)
        return [tuple(candidate.token_ids) for result in results for candidate in result.candidates]

    together = sample(["a", "b"], seed=1)
    assert len({*together, *sample(["a"], seed=-1)}) == 9
    assert sample(["b"], seed=1) == together[3:]


def test_greedy_samples_repeat(llm):
    first, second = llm.generate([PROMPT], n=2, temperature=0, max_tokens=6)[0].candidates
    assert first.token_ids == second.token_ids


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_p": 0.4}, {"min_p": 0.5}, {"top_k": 9, "top_p": 0.6}, {}])
def test_samples_follow_the_filtered_distribution(llm, backend, oracle, settings):
    temperature = 0.8 if settings else 1.0
    probabilities, order = (oracle.distributions([*PROMPT, 0])[-1] / temperature).softmax(-1).sort(descending=True)
    probabilities[settings.get("top_k", len(order)) :] = 0
    probabilities /= probabilities.sum()
    probabilities[probabilities.cumsum(0) - probabilities >= settings.get("top_p", 2)] = 0
    probabilities[probabilities < settings.get("min_p", 0) * probabilities[0]] = 0
    expected = dict(zip(order.tolist(), (probabilities / probabilities.sum()).tolist(), strict=True))

    candidates = llm.generate([PROMPT], n=200, max_tokens=1, temperature=temperature, **settings)[0].candidates
    drawn = [candidate.token_ids[0] for candidate in candidates]
    assert all(expected[token] > 0 for token in drawn)
    assert drawn.count(order[0]) / 200 == pytest.approx(expected[order[0].item()], abs=0.15)
    assert candidates[0].token_logprobs == oracle.logprobs(PROMPT, drawn[:1])
    if backend == "vllm" and settings:
        assert candidates[0].sampling_logprobs is None
    else:
        assert candidates[0].sampling_logprobs == pytest.approx([math.log(expected[drawn[0]])], abs=TOLERANCE)


def test_eos_ends_a_row_but_not_before_min_tokens(llm, oracle):
    settings = {"temperature": 0, "max_tokens": 8, "logit_bias": {EOS: 90}}
    at_once = only(llm.generate([PROMPT], **settings))
    assert (at_once.token_ids, at_once.text, at_once.finish_reason) == ([EOS], "", "stop")
    assert at_once.token_logprobs == oracle.logprobs(PROMPT, [EOS])
    later = only(llm.generate([PROMPT], min_tokens=7, **settings))
    assert (later.token_ids.index(EOS), later.finish_reason) == (7, "stop")
    ignored = only(llm.generate([PROMPT], ignore_eos=True, min_tokens=4, **settings))
    assert (ignored.token_ids, ignored.text, ignored.finish_reason) == ([EOS] * 8, "", "length")


def test_a_stop_string_split_over_tokens(llm, oracle):
    settings = {"logit_bias": letters(oracle), "temperature": 2, "max_tokens": 30}
    whole = only(llm.generate([PROMPT], **settings))
    stop = whole.text[10:13]
    start = whole.text.index(stop)
    stopped = only(llm.generate([PROMPT], stop=["never", stop], **settings))
    assert (stopped.text, stopped.finish_reason) == (whole.text[:start], "stop")
    assert stopped.token_ids == whole.token_ids[: start + 3]
    assert stopped.token_logprobs == oracle.logprobs(PROMPT, stopped.token_ids)
    assert "".join(llm.stream(PROMPT, stop=["never", stop], **settings)) == stopped.text


def test_a_stop_on_the_last_allowed_token_says_stop_and_min_tokens_defers_it(llm, oracle):
    settings = {"logit_bias": letters(oracle, "a"), "temperature": 0, "stop": "aaa"}
    assert only(llm.generate([PROMPT], max_tokens=3, **settings)).finish_reason == "stop"
    assert only(llm.generate([PROMPT], max_tokens=2, **settings)).text == "aa"
    deferred = only(llm.generate([PROMPT], max_tokens=20, min_tokens=6, **settings))
    assert (len(deferred.token_ids), deferred.text) == (6, "aaa")


def test_a_stop_token_sequence_stays_and_may_begin_in_the_prompt(llm, oracle):
    tokens = oracle.greedy(PROMPT, 8)
    for sequence, length in ((tokens[2:5], 5), ([*PROMPT[-2:], tokens[0]], 1)):
        candidate = only(llm.generate([PROMPT], temperature=0, max_tokens=20, stop_token_sequences=[sequence]))
        assert (candidate.token_ids, candidate.finish_reason) == (tokens[:length], "stop")
        assert candidate.text == oracle.text(tokens[:length])


def test_streamed_pieces_join_to_the_plain_text(llm):
    settings = {"max_tokens": 60, "ignore_eos": True, "seed": 5}  # random bytes, so characters split over tokens
    pieces = list(llm.stream(PROMPT, id="row", **settings))
    assert len(pieces) > 1
    assert "".join(pieces) == only(llm.generate([PROMPT], ids=["row"], **settings)).text


def test_the_context_limit_ends_a_row_with_length(llm):
    prompts = [[BOS] + [50] * (length - 1) for length in (CONTEXT - 3, CONTEXT - 1)]
    results = llm.generate(prompts, max_tokens=20, min_tokens=10, ignore_eos=True)
    assert [(len(only([r]).token_ids), only([r]).finish_reason) for r in results] == [(3, "length"), (1, "length")]


def test_continuations_are_scored(llm, oracle):
    continuations = [[60, 61, 62], [63], [64, EOS, 65], [70] * (CONTEXT - len(PROMPT))]
    (result,) = llm.generate([PROMPT], continuations=[continuations], top_logprobs=2, prompt_logprobs=True)
    for index, (tokens, candidate) in enumerate(zip(continuations, result.candidates, strict=True)):
        assert (candidate.index, candidate.token_ids, candidate.finish_reason) == (index, tokens, "scored")
        assert (candidate.text, candidate.sampling_logprobs) == (oracle.text(tokens), None)
        assert candidate.token_logprobs == oracle.logprobs(PROMPT, tokens)
        assert candidate.prompt_logprobs == oracle.logprobs(PROMPT[:1], PROMPT[1:])
        best = oracle.distributions(PROMPT + tokens).topk(2).indices.tolist()
        assert result.prompt_top_token_ids + candidate.top_token_ids == best


@pytest.mark.parametrize("length", [2, 40, CONTEXT])
def test_a_prompt_alone_is_scored_from_its_second_token(llm, oracle, length):
    prompt = [BOS, *range(length - 1)]
    candidate = only(llm.generate([prompt], strategy="score", prompt_logprobs=True))
    assert (candidate.token_ids, candidate.prompt_token_ids) == (prompt[1:], prompt)
    assert candidate.text == oracle.text(prompt[1:])
    assert candidate.token_logprobs == candidate.prompt_logprobs == oracle.logprobs(prompt[:1], prompt[1:])
