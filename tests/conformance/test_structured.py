"""Structured output on a random model that would never comply unaided."""

import json
import re

import jsonschema
import pytest

from draftline.errors import RefusedError
from tests.conformance.backends import SCHEMA, only
from tests.tiny import BOS, EOS

PROMPT = [BOS, 40, 41, 42]


def test_every_finished_row_validates(llm, oracle):
    candidates = llm.generate([PROMPT], n=12, json_schema=SCHEMA, max_tokens=200)[0].candidates
    finished = [candidate for candidate in candidates if candidate.finish_reason == "stop"]
    assert len(finished) >= 8
    for candidate in finished:
        jsonschema.validate(json.loads(candidate.text), SCHEMA)  # `loads` refuses raw control characters
        assert candidate.token_ids[-1] == EOS
        assert candidate.token_logprobs == oracle.logprobs(PROMPT, candidate.token_ids)


def test_regex_and_choices(llm):
    pattern, choices = r"[a-c]{2}/\d{1,3}", ["yes", "yes, and", 'say "no"', "é"]
    assert all(re.fullmatch(pattern, each.text) for each in llm.generate([PROMPT], n=6, regex=pattern)[0].candidates)
    assert {each.text for each in llm.generate([PROMPT], n=12, choices=choices)[0].candidates} <= set(choices)


def test_a_row_cut_off_says_length(llm):
    assert only(llm.generate([PROMPT], json_schema=SCHEMA, max_tokens=4)).finish_reason == "length"


@pytest.mark.parametrize("settings", [{"json_schema": {"type": "nonsense"}}, {"regex": "(unclosed"}])
def test_a_bad_grammar_is_refused_up_front(llm, settings):
    with pytest.raises(RefusedError):
        llm.generate([PROMPT], **settings)


def test_a_model_that_craves_whitespace_still_finishes(llm, oracle):
    bias = dict.fromkeys(oracle.tokenizer.encode(" \t\n", add_special_tokens=False), 50.0)
    schema = {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 1, "maxItems": 1}
    for candidate in llm.generate([PROMPT], n=4, json_schema=schema, logit_bias=bias, max_tokens=200)[0].candidates:
        assert candidate.finish_reason == "stop"
        jsonschema.validate(json.loads(candidate.text), schema)
