"""Callers share max_sequences, the pool and the prefill budget, and no row changes for it."""

import random
from dataclasses import replace

import pytest

from tests.engines import make_engine, request, run

LONG = {"max_tokens": 60, "ignore_eos": True}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def asked_by(caller, *arguments, **decoding):
    return replace(request(*arguments, **decoding), caller=caller)


def steps_until_done(engine, awaited, results):
    for steps in range(1, 5000):
        results |= {update.request: update.result for update in engine.step()}
        if awaited in results:
            return steps
    raise AssertionError("it never finished")


def finish_and_compare(folder, engine, requests, results):
    for each in requests:
        if each not in results:
            steps_until_done(engine, each, results)
    assert engine.stats()["pages_used"] == 0
    for each, alone in zip(
        requests, run(make_engine(folder), *(replace(r, caller=None) for r in requests)), strict=True
    ):
        assert results[each].error is None
        assert results[each].candidates == alone.candidates


CROWDS = {
    "samples": lambda: [asked_by("a", tokens(5, row), n=8, **LONG) for row in range(2)],
    "two callers": lambda: [asked_by(row, tokens(5, row), n=8, **LONG) for row in range(2)],
    "prompts": lambda: [asked_by("a", tokens(5, row), **LONG) for row in range(24)],
    "beams": lambda: [asked_by("a", tokens(5), strategy="beam", num_beams=16, **LONG)],
}


@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.parametrize(
    ("architecture", "pool"),
    [("llama", {}), ("llama", {"pages": 14}), ("qwen3_5", {"slots": 5})],
    ids=["sequences", "pages", "slots"],
)
def test_a_newcomer_runs_at_once_however_full_the_engine_is(tiny, architecture, pool, crowd):
    engine, heavy, results = make_engine(tiny(architecture), sequences=16, **pool), CROWDS[crowd](), {}
    for each in heavy:
        engine.add(each)
    for _ in range(10):
        assert engine.step() == []
    small = asked_by("b", tokens(7, 99), max_tokens=4, ignore_eos=True)
    engine.add(small)
    assert steps_until_done(engine, small, results) <= 6
    assert (engine.stats()["preemptions"] > 0) == bool(pool)
    finish_and_compare(tiny(architecture), engine, [*heavy, small], results)


def test_two_heavy_callers_advance_equally_within_max_sequences(tiny):
    engine = make_engine(tiny(), sequences=16)
    for caller in "ab":
        engine.add(replace(asked_by(caller, tokens(5), n=16, **LONG), stream=True))
        engine.step()
    for _ in range(5):
        assert {update.request.caller: len(update.deltas) for update in engine.step()} == {"a": 8, "b": 8}


def test_on_a_cpu_a_heavy_caller_keeps_steps_short_only_while_another_is_there(tiny):
    engine = make_engine(tiny())
    engine.add(replace(asked_by("a", tokens(5), n=200, **LONG), stream=True))
    engine.step()
    engine.add(asked_by("b", tokens(5), max_tokens=2, ignore_eos=True))
    assert [sum(len(update.deltas) for update in engine.step()) for _ in range(3)] == [64, 64, 200]


def test_a_short_prompt_does_not_wait_for_long_ones_which_still_share_their_prefix(tiny):
    engine, results = make_engine(tiny(), prefill=64), {}
    long = [asked_by(caller, tokens(640) + tokens(3, caller), max_tokens=1) for caller in range(4)]
    for each in long:
        engine.add(each)
    engine.step()
    small = asked_by("b", tokens(20, 99), max_tokens=1)
    engine.add(small)
    assert steps_until_done(engine, small, results) == 1
    finish_and_compare(tiny(), engine, [*long, small], results)
    assert engine.stats()["cached_prompt_tokens"] == 3 * 640


@pytest.mark.parametrize("seed", range(6))
def test_random_callers_in_a_tiny_pool_all_finish_unchanged(tiny, seed):
    rng, folder, results = random.Random(seed), tiny(["llama", "qwen3_5"][seed % 2]), {}
    engine = make_engine(
        folder, pages=rng.randint(3, 12), slots=rng.randint(1, 6), sequences=6, prefill=rng.randint(4, 64)
    )
    kinds = [{}, {"n": 6}, {"n": 2, "prompt_logprobs": True}, {"strategy": "beam", "num_beams": 4}]
    requests = []
    for row in range(24):
        prompt = tokens(rng.choice([2, 33, 64]), rng.randrange(2))
        requests.append(
            asked_by(rng.randrange(9), prompt, str(row), max_tokens=rng.randint(1, 12), **rng.choice(kinds))
        )
        engine.add(requests[-1])
        for _ in range(rng.randrange(3)):
            results |= {update.request: update.result for update in engine.step()}
    finish_and_compare(folder, engine, requests, results)
