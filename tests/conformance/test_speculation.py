"""Drafts are made, and change no greedy token, score or stop."""

import json

import jsonschema
import pytest

from draftline.errors import RefusedError
from tests.conformance.backends import SCHEMA, only, open_llm, oracle_for
from tests.tiny import SMOL

PROMPT = "one two three four five six seven eight, one two three four five six seven eight, one two three"
MISLEADING = "The capital of France is Paris. The capital of Italy is Rome. The capital of"
EXAMPLES = '{"name": "Ada", "pets": [{"kind": "cat", "age": 3}]}\n' * 2


@pytest.fixture(scope="module")
def llm(backend):
    speculation = {"method": "lookup", "adaptive": False, "max_draft_tokens": 6}
    with open_llm(backend, SMOL, kv_cache_gib=0.2, max_length=512, speculation=speculation) as opened:
        yield opened


def test_a_real_model_equals_transformers_with_drafts_accepted_and_rejected(llm):
    oracle = oracle_for(SMOL)
    results = llm.generate([PROMPT, MISLEADING], temperature=0, max_tokens=16)
    for result in results:
        candidate = only([result])
        assert candidate.token_ids == oracle.greedy(candidate.prompt_token_ids, 16)
        assert candidate.token_logprobs == oracle.logprobs(candidate.prompt_token_ids, candidate.token_ids)
        assert candidate.text == oracle.text(candidate.token_ids)
    assert 0 < results[0].accepted_tokens <= results[0].drafted_tokens
    assert results[0].verified_steps < 16
    assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]


def test_stops_and_max_tokens_cut_an_accepted_draft(llm):
    stopped = only(llm.generate([PROMPT], temperature=0, max_tokens=5, stop=" six"))
    assert (stopped.text, stopped.finish_reason) == (" four five", "stop")
    assert len(stopped.token_ids) == len(stopped.token_logprobs) == 3
    cut = only(llm.generate([PROMPT], temperature=0, max_tokens=3))
    assert (cut.text, cut.finish_reason) == (" four five six", "length")


def assert_valid_with_drafts_accepted(result):
    assert result.accepted_tokens > 0
    for candidate in result.candidates:
        assert candidate.finish_reason == "stop"
        jsonschema.validate(json.loads(candidate.text), SCHEMA)
        assert candidate.token_logprobs == oracle_for(SMOL).logprobs(candidate.prompt_token_ids, candidate.token_ids)


def test_structured_rows_validate_under_speculation(llm):
    (result,) = llm.generate([EXAMPLES], temperature=0, json_schema=SCHEMA, max_tokens=80)
    assert_valid_with_drafts_accepted(result)


def test_sampled_rows_are_right_or_refused(backend, llm):
    settings = {"n": 3, "temperature": 0.7, "json_schema": SCHEMA, "max_tokens": 80}
    if backend == "native":
        assert_valid_with_drafts_accepted(llm.generate([EXAMPLES], **settings)[0])
        return
    with pytest.raises(RefusedError, match="speculation on CPU at a temperature above 0"):
        llm.generate([EXAMPLES], **settings)
