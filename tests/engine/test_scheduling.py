import random

import pytest

from draftline.errors import RowError
from draftline.models.decoder import Decoder
from tests.engines import assert_scores_match, make_engine, request, run
from tests.tiny import LOUD

KINDS = [
    {"temperature": 0},
    {"n": 3},
    {"n": 2, "prompt_logprobs": True},
    {"strategy": "beam", "num_beams": 3, "n": 2},
    {"strategy": "score"},
]


def tokens(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def assert_holders_add_up(cache):
    allocations = cache.allocations.values()
    for pool, held in (
        (cache.pages, [page for allocation in allocations for page in allocation.block_table]),
        (cache.slots, [allocation.slot for allocation in allocations if allocation.slot >= 0]),
    ):
        assert [pool.holders(block) for block in range(pool.size)] == [held.count(block) for block in range(pool.size)]
        assert pool.free == pool.size - len(set(held))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("page_size", [None, 4], ids=["tuned", "portable"])
@pytest.mark.parametrize(("architecture", "method"), [("llama", "lookup"), ("qwen3_5", "mtp")])
def test_random_traffic_in_a_tiny_pool_matches_a_cacheless_reference(tiny, architecture, method, page_size, seed):
    folder, rng, size = tiny(architecture, loud=True), random.Random(seed), page_size or 32
    options = {
        "pages": rng.randint(8, 10) if page_size else rng.randint(4, 6),
        "slots": rng.randint(1, 6),
        "sequences": 8,
    }
    engine = make_engine(
        folder, method=method, adaptive=False, page_size=page_size, prefill=rng.randint(3, 2 * size), **options
    )
    stems = [rng.choices([*LOUD, 1, 2], k=2 * size + 3) for _ in range(2)]
    arrivals = []
    for number in range(16):
        kind = rng.choice(KINDS)
        prompt = rng.choice(stems)[: rng.choice([2, size, 2 * size, 2 * size + 3])] + rng.choices(
            LOUD, k=rng.randint(0, 3)
        )
        continuations = [rng.choices(LOUD, k=rng.randint(1, 9)) for _ in range(3)] if kind == KINDS[-1] else None
        arrivals.append(request(prompt, str(number), continuations, max_tokens=rng.randint(1, 14), **kind))

    live, results = [], {}
    for _ in range(5000):
        if arrivals and rng.random() < 0.4:
            live.append(arrivals.pop())
            engine.add(live[-1])
        if live and rng.random() < 0.02:
            engine.cancel(live.pop(rng.randrange(len(live))))
        for update in engine.step():
            live.remove(update.request)
            results[update.request] = update.result
        assert_holders_add_up(engine._blocks)
        if not (arrivals or engine.busy):
            break
    assert not live
    assert not engine._blocks.allocations
    assert len(results) >= 8
    for each, result in results.items():
        [alone] = run(make_engine(folder), each)
        assert [c.token_ids for c in result.candidates] == [c.token_ids for c in alone.candidates]
        assert_scores_match(folder, result.candidates[-1])


def test_a_seeded_row_is_the_same_to_the_bit_alone_among_others_and_reordered(tiny):
    requests = [request(tokens(64) + tokens(7 * i, i), str(i), seed=5, n=2, max_tokens=30) for i in range(20)]
    together = run(make_engine(tiny()), *requests)
    assert run(make_engine(tiny(), prefill=13), *reversed(requests))[::-1] == together
    assert run(make_engine(tiny()), requests[7]) == [together[7]]


def test_seed_id_and_index_each_change_a_sample(tiny):
    requests = [request(tokens(5), str(row), seed=seed, n=2, max_tokens=12) for row in range(16) for seed in (0, 1)]
    samples = [tuple(c.token_ids) for result in run(make_engine(tiny()), *requests) for c in result.candidates]
    assert len(set(samples)) == 64


def test_requests_that_arrive_together_share_their_prefix(tiny):
    engine = make_engine(tiny())
    results = run(engine, *(request(tokens(100) + tokens(5, i), n=4, max_tokens=1) for i in range(1, 9)))
    assert (engine.stats()["cached_prompt_tokens"], engine.stats()["steps"]) == (7 * 96, 1)
    assert_scores_match(tiny(), results[-1].candidates[0])


def test_a_prefix_that_ends_inside_a_page_is_reused_to_its_last_token(tiny):
    engine = make_engine(tiny())
    run(engine, request(tokens(80), max_tokens=1))
    for shared in (20, 45):
        before = engine.stats()["cached_prompt_tokens"]
        [result] = run(engine, request([*tokens(shared), 299, 298], max_tokens=20))
        assert engine.stats()["cached_prompt_tokens"] - before == shared
        assert_scores_match(tiny(), result.candidates[0])


def test_a_recurrent_model_reuses_a_prefix_from_its_third_request(tiny):
    engine = make_engine(tiny("qwen3_5"))
    results = run(engine, *(request(tokens(100) + tokens(5, i), max_tokens=4) for i in range(1, 9)))
    assert engine.stats()["cached_prompt_tokens"] == 6 * 96
    for result in results:
        assert_scores_match(tiny("qwen3_5"), result.candidates[0])


def test_short_rows_keep_refilling_beside_a_long_one(tiny):
    engine = make_engine(tiny(), sequences=4)
    run(engine, *(request(tokens(5, i), max_tokens=10 if i else 100, ignore_eos=True) for i in range(31)))
    assert engine.stats()["steps"] == 100


def test_a_request_that_can_never_fit_is_an_error_and_not_a_hang(tiny):
    engine = make_engine(tiny(), pages=2, sequences=4)
    for impossible in (request(tokens(65)), request([1], n=5), request([1], strategy="beam", num_beams=5)):
        with pytest.raises(RowError, match="request_too_large"):
            engine.add(impossible)
    results = run(
        engine, *(request(tokens(40, i), max_tokens=count, ignore_eos=True) for i, count in enumerate([5, 99, 20]))
    )
    assert [result.error_code for result in results] == [None, "request_too_large", None]
    assert "kv_cache_gib" in results[1].error


def test_an_interrupted_step_leaves_no_unwritten_page_to_reuse(tiny, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine, first = make_engine(tiny()), request(tokens(80))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Decoder, "forward", interrupt)
        run(engine, first)
    engine.cancel(first)
    assert_scores_match(tiny(), run(engine, request(tokens(80), max_tokens=3))[0].candidates[0])
