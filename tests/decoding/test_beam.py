import itertools
import math
import random
from types import SimpleNamespace

import pytest
import torch

from draftline.configs import DecodingConfig
from draftline.decoding.strategies import BeamSearch
from draftline.engine.native.picking.picker import Picker
from draftline.errors import RefusedError
from tests.engines import CPU, assert_beams_match, assert_scores_match, make_engine, request, run
from tests.tiny import BOS, EOS, make_tokenizer

MANY_EOS = (EOS, *range(100, 130))  # with these, beams of a random model end at many different lengths


def prompt(length, seed=0):
    return random.Random(seed).choices(range(100), k=length)


@pytest.fixture
def ending(tiny):
    return lambda architecture="llama", eos=MANY_EOS: tiny(architecture, eos=eos)


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("eos", [(EOS,), MANY_EOS], ids=["one-eos", "many-eos"])
def test_beams_equal_transformers(ending, eos, early_stopping):
    folder = ending(eos=eos)
    requests = [
        request(
            prompt(9, width),
            strategy="beam",
            num_beams=width,
            n=width,
            length_penalty=penalty,
            early_stopping=early_stopping,
            max_tokens=14,
        )
        for width, penalty in itertools.product([2, 3, 8, 16], [0.0, 0.6, 1.0, 3.0])
    ]
    results = run(make_engine(folder), *requests)
    for each, result in zip(requests, results, strict=True):
        assert_beams_match(folder, result, each.decoding)
    assert len(eos) == 1 or {c.finish_reason for result in results for c in result.candidates} >= {"stop"}


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("pages", [2, 5])
def test_beams_with_processors_survive_preemption(ending, architecture, pages):
    folder = ending(architecture)
    engine = make_engine(folder, pages=pages, slots=pages)
    options = [
        {"repetition_penalty": 1.6},
        {"no_repeat_ngram_size": 1, "min_tokens": 9},
        {"num_beams": 7, "length_penalty": 2},
    ]
    requests = [request(prompt(28, i), strategy="beam", n=3, max_tokens=12, **own) for i, own in enumerate(options)]
    for each, result in zip(requests, run(engine, *requests), strict=True):
        assert_beams_match(folder, result, each.decoding)
        assert [candidate.index for candidate in result.candidates] == [0, 1, 2]
        assert result.candidates[0].sampling_logprobs is None
        assert_scores_match(folder, result.candidates[-1])
    assert engine.stats()["preemptions"] > 0


@pytest.mark.parametrize("penalty", [0, 1, 3])
def test_length_excludes_the_prompt_and_neighbours_change_nothing(ending, penalty):
    requests = [
        request(prompt(length), strategy="beam", n=4, length_penalty=penalty, max_tokens=10) for length in (5, 500)
    ]
    neighbours = [request(prompt(20), n=3, max_tokens=9), request(prompt(7), continuations=[[1, 2]], strategy="score")]
    together = run(make_engine(ending()), *requests, *neighbours)
    for each, result in zip(requests, together, strict=False):
        assert [result] == run(make_engine(ending()), each)
        for candidate in result.candidates:
            assert candidate.score == pytest.approx(candidate.logprob / len(candidate.token_ids) ** penalty)


def test_beams_obey_a_stop_string_and_two_eos_ids(ending):
    folder, tokenizer = ending(eos=(EOS, 70)), make_tokenizer()
    enders = {tokenizer.convert_tokens_to_ids("#"): 3.5, EOS: 2.0, 70: 2.0}
    bias = enders | {BOS: -99.0}  # transformers matches stop strings against special tokens too, which our text omits
    requests = [
        request(prompt(6, seed), strategy="beam", n=4, stop="###", logit_bias=bias, max_tokens=12) for seed in range(16)
    ]
    endings = set()
    for each, result in zip(requests, run(make_engine(folder), *requests), strict=True):
        sequence_bias = {(token,): value for token, value in bias.items()}
        assert_beams_match(
            folder, result, each.decoding, stop_strings=["###"], tokenizer=tokenizer, sequence_bias=sequence_bias
        )
        endings |= {candidate.token_ids[-1] for candidate in result.candidates if candidate.finish_reason == "stop"}
        assert not any("###" in candidate.text for candidate in result.candidates)
    assert endings == set(enders)


def test_the_prompts_pages_are_stored_once(tiny):
    engine = make_engine(tiny())
    run(engine, request(prompt(10 * 32), strategy="beam", num_beams=16, max_tokens=20))
    assert engine.stats()["pages_peak"] <= 10 + 16


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("penalty", [0, 1, 2])
def test_a_wide_beam_finds_what_brute_force_finds(seed, penalty):
    """Scripted scores and no model. Token 0 is EOS."""
    vocabulary, depth = 4, 4

    def scripted(output):
        rng = random.Random(f"{seed}{list(output)}")
        return torch.tensor([rng.gauss(0, 2) for _ in range(vocabulary)]).log_softmax(0)

    def finish_reason(output):
        return "stop" if output[-1] == 0 else "length" if len(output) == depth else None

    stops = SimpleNamespace(eos=frozenset([0]), max_tokens=depth, finish_reason=finish_reason, text=str)
    search = BeamSearch(request([1], strategy="beam", num_beams=128, n=10, length_penalty=penalty), stops)
    picker = Picker(lambda logits: logits, vocabulary, CPU)
    while search.sequences:
        for beam in search.sequences:
            [query] = search.ask(beam, len(beam.tokens), [])
            picker.answer(scripted(beam.output)[None], [(0, query)])
            outcome = search.extend(beam, len(beam.tokens), [query], [])
        children = [(parent.fork(), extension) for parent, extensions in outcome.items() for extension in extensions]
        search.sequences = [child.extend(extension) or child for child, extension in children]

    paths = [path for length in range(1, depth + 1) for path in itertools.product(range(vocabulary), repeat=length)]
    scores = {
        path: math.fsum(scripted(path[:i])[token] for i, token in enumerate(path)) / len(path) ** penalty
        for path in paths
        if finish_reason(path) and 0 not in path[:-1]
    }
    assert [tuple(c.token_ids) for c in search.result().candidates] == sorted(scores, key=scores.get, reverse=True)[:10]


@pytest.mark.parametrize("setting", [{"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}, {"n": 5}])
def test_a_sampling_setting_with_beams_is_refused(setting):
    with pytest.raises(RefusedError, match=next(iter(setting))):
        DecodingConfig.parse({"strategy": "beam", **setting})
