import json
import re
import sys
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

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


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    size: int = Field(ge=-(2**63), le=2**63 - 1)


class Branch(BaseModel):
    kind: Literal["branch", "twig"] = "branch"
    child: Annotated["Leaf | Branch", Field(discriminator="kind")]


class Tree(BaseModel):
    root: Annotated[Leaf | Branch, Field(discriminator="kind")]


def test_a_pydantic_tagged_union_with_default_tags_and_int64_bounds_gives_valid_output(llm):
    schema = Tree.model_json_schema()
    closing = {make_tokenizer().encode("}")[-1]: 8.0}  # the schema allows further properties without end
    candidates = llm.generate(["x"], n=40, json_schema=Tree, logit_bias=closing, max_tokens=300)[0].candidates
    finished = [candidate.text for candidate in candidates if candidate.finish_reason == "stop"]
    assert {type(Tree.model_validate_json(text).root) for text in finished} == {Leaf, Branch}
    for text in finished:
        jsonschema.validate(json.loads(text), schema)


def test_the_bounds_of_a_double_give_valid_numbers(llm):
    schema = {"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}
    for candidate in llm.generate(["x"], n=8, json_schema=schema)[0].candidates:
        jsonschema.validate(json.loads(candidate.text), schema)


def chained_references(count):
    links = {f"a{number}": {"$ref": f"#/$defs/a{number + 1}"} for number in range(count)}
    return {"$defs": {**links, f"a{count}": {"type": "null"}}, "$ref": "#/$defs/a0"}


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("json_schema", chained_references(40_000), "limit"),
        ("json_schema", chained_references(20_000), "nested too deeply"),  # within the limits; it overflows the stack
        ("json_schema", {"type": "string", "pattern": "a?" * 5_000}, "repetitions"),
        ("json_schema", {"type": "integer", "minimum": 2**70}, "64 bits"),
        ("json_schema", {"oneOf": [{"type": "object"}, {"required": ["a"]}]}, "use anyOf"),
        ("regex", "a?" * 20_000, "limit"),
        ("regex", "(" + "a" * 30_000, "unclosed"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_costly_or_unenforceable_grammar_gets_a_short_refusal_and_the_next_one_works(llm, field, value, cause):
    with pytest.raises(draftline.RefusedError, match=cause) as refusal:
        llm.generate(["x"], **{field: value})
    assert refusal.value.field == field
    assert len(str(refusal.value)) < 400
    assert llm.generate(["x"], choices=[cause])[0].candidates[0].text == cause


def test_a_long_chain_of_references_still_works(llm):
    assert llm.generate(["x"], json_schema=chained_references(100))[0].candidates[0].text == "null"


def test_a_grammar_that_fails_part_way_fails_its_row_with_or_without_drafts(llm):
    prefix = "q7" * 20
    for drafts in (None, 8):
        [result] = llm.generate([prefix], regex=prefix + "a?" * 1_000, prompt_lookup_num_tokens=drafts)
        assert result.error_code == "grammar_error"
        assert result.error_message.startswith("regex")
