import json
import re

import jsonschema
import pytest

import draftline
from tests.tiny import EOS, make_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 3},
        "size": {
            "type": "object",
            "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "ok": {"type": "boolean"}},
            "required": ["n", "ok"],
            "additionalProperties": False,
        },
    },
    "required": ["name", "tags", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(tiny):
    with draftline.LLM(tiny(), speculation={"method": "off"}) as llm:
        yield llm


def test_every_finished_sample_validates_with_speculation_on_and_off(llm):
    prompt = json.dumps({"name": "ab", "tags": ["a", "b"], "size": {"n": 1, "ok": True}})
    plain, drafted = (
        llm.generate([prompt], n=200, json_schema=SCHEMA, prompt_lookup_num_tokens=k)[0] for k in (None, 4)
    )
    assert plain.candidates == drafted.candidates
    assert 0 < drafted.accepted_tokens < drafted.drafted_tokens
    finished = [candidate for candidate in plain.candidates if candidate.finish_reason == "stop"]
    assert len(finished) > 190
    for candidate in finished:
        jsonschema.validate(json.loads(candidate.text), SCHEMA)


def test_a_model_that_loves_whitespace_and_control_characters_still_ends_validly(llm):
    bias = {make_tokenizer().encode(char)[-1]: 30.0 + rank for rank, char in enumerate("\n \t\r\x01")}
    [candidate] = llm.generate(["x"], json_schema=SCHEMA, logit_bias=bias, max_tokens=1000)[0].candidates
    assert candidate.finish_reason == "stop"
    jsonschema.validate(json.loads(candidate.text), SCHEMA)


def test_beams_follow_the_grammar(llm):
    candidates = llm.generate(["x"], strategy="beam", n=4, regex=r"[0-9]{2}-[a-f]{1,3}")[0].candidates
    assert len({candidate.text for candidate in candidates}) == 4
    assert all(re.fullmatch(r"[0-9]{2}-[a-f]{1,3}", candidate.text) for candidate in candidates)


def test_choices_are_plain_text(llm):
    choices = ['a.*"', "né | (x)", "\\d\n", "🙂"]
    candidates = llm.generate(["x"], n=100, choices=choices, temperature=5, min_tokens=20)[0].candidates
    assert {(c.text, c.finish_reason, c.token_ids[-1]) for c in candidates} == {(text, "stop", EOS) for text in choices}


def test_a_row_cut_short_says_length(llm):
    assert llm.generate(["x"], json_schema=SCHEMA, max_tokens=5)[0].candidates[0].finish_reason == "length"


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": {"type": "strung"}},
        {"json_schema": {"$ref": "#/nowhere"}},
        {"json_schema": "{"},
        {"regex": "(a"},
        {"choices": []},
    ],
)
def test_a_bad_constraint_is_refused_up_front(llm, constraint):
    with pytest.raises(draftline.RefusedError, match=next(iter(constraint))):
        llm.generate(["x"], **constraint)
