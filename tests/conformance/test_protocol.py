"""Errors, cancellation, deltas and figures behave alike on every backend."""

import pytest

from draftline.configs import DecodingConfig
from draftline.decoding.types import Request
from draftline.errors import RefusedError, RowError
from tests.conformance.backends import CONTEXT, only
from tests.tiny import BOS, VOCAB

PROMPT = [BOS, 40, 41, 42]


def request(row_id, stream=False, **decoding):
    return Request(row_id, PROMPT, DecodingConfig.parse(decoding), stream=stream)


def drain(engine):
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def test_a_bad_row_fails_alone(llm):
    results = llm.generate([PROMPT, [BOS] * CONTEXT, "", [VOCAB], PROMPT], max_tokens=3)
    assert [result.error_code for result in results] == [None, "prompt_too_long", "invalid_row", "invalid_row", None]


def test_a_bias_outside_the_vocabulary_is_refused_and_the_engine_goes_on(llm):
    with pytest.raises(RefusedError, match="logit_bias"):
        llm.generate([PROMPT], logit_bias={VOCAB: 1})
    with pytest.raises(RowError, match=r"invalid_row.*logit_bias"):
        llm._engine.add(request("row", n=2, logit_bias={VOCAB: 1}))
    assert not llm._engine.busy
    assert only(llm.generate([PROMPT], max_tokens=2)).token_ids


def test_a_cancelled_request_gets_no_update_and_frees_its_cache(llm, oracle):
    engine = llm._engine
    long = [request("same", stream=True, n=4, max_tokens=200, ignore_eos=True) for _ in range(3)]
    kept = request("same", temperature=0, max_tokens=12)
    for each in (*long, kept):
        engine.add(each)
    engine.cancel(long[0])  # before it has run
    seen = set()
    while not seen.issuperset(long[1:]):
        seen.update(update.request for update in engine.step())
    assert engine.stats()["pages_used"] > 0
    for each in (*long, request("unknown")):
        engine.cancel(each)

    (update,) = drain(engine)
    assert long[0] not in seen
    assert update.request is kept
    assert only([update.result]).token_ids == oracle.greedy(PROMPT, 12)
    stats = engine.stats()
    assert (stats["pages_used"], stats["running_requests"], stats["waiting_requests"]) == (0, 0, 0)
    assert engine.step() == []


def test_closing_a_stream_cancels_it(llm):
    pieces = llm.stream(PROMPT, max_tokens=200, ignore_eos=True)
    next(pieces)
    pieces.close()
    assert not llm._engine.busy
    assert llm.stats()["pages_used"] == 0


@pytest.mark.parametrize("settings", [{"stop": ["e", "t"]}, {"regex": "[a-z]{5}"}])
def test_deltas_join_to_their_candidates(llm, settings):
    llm._engine.add(request("row", stream=True, n=3, max_tokens=30, top_logprobs=2, **settings))
    updates = drain(llm._engine)
    assert [update.result is not None for update in updates] == [False] * (len(updates) - 1) + [True]
    for candidate in updates[-1].result.candidates:
        deltas = [delta for update in updates for delta in update.deltas if delta.index == candidate.index]
        assert "".join(delta.text for delta in deltas) == candidate.text
        for field in ("token_ids", "token_logprobs", "top_token_ids", "top_logprobs"):
            assert [item for delta in deltas for item in getattr(delta, field)] == getattr(candidate, field)
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [candidate.finish_reason]


def test_counters_follow_the_work(llm):
    prompt = [BOS, *range(100, 200)]
    before = llm.stats()
    for _ in range(2):
        (result,) = llm.generate([prompt], n=2, max_tokens=7, ignore_eos=True)
    change = {key: value - before[key] for key, value in llm.stats().items()}
    assert (change["prompt_tokens"], change["generated_tokens"]) == (2 * len(prompt), 28)
    assert 64 <= change["cached_prompt_tokens"] <= len(prompt)
    assert change["steps"] >= 14
    assert (result.verified_steps, result.drafted_tokens, result.accepted_tokens) == (14, 0, 0)


def test_what_only_the_native_engine_does_is_refused_elsewhere(llm, backend):
    (with_callable,) = llm.generate([PROMPT], stop_condition=lambda tokens: len(tokens) == 2, ignore_eos=True)
    if backend == "native":
        assert len(only([with_callable]).token_ids) == 2
        return
    assert "engine.backend: native" in with_callable.error
    for settings in ({"strategy": "beam"}, {"no_repeat_ngram_size": 2}):
        with pytest.raises(RefusedError, match=r"engine\.backend: native"):
            llm.generate([PROMPT], **settings)
