"""Thinking budgets, and grammars that begin after the reasoning."""

import json
import random
import re

import numpy as np
import pytest
from llguidance import LLMatcher

from draftline.configs import ModelConfig
from draftline.decoding.grammar import Grammars, json_rule
from draftline.decoding.thinking import Markers
from draftline.decoding.types import Request
from draftline.errors import RowError
from draftline.models.checkpoint import Checkpoint
from tests.engines import assert_scores_match, make_engine, request, run
from tests.thinker import CLOSE, OPEN, make_thinker
from tests.tiny import BOS, EOS, LOUD, make_tokenizer

NEWLINE = make_tokenizer().encode("\n")[-1]
PLAIN, OPENED, CLOSED = [BOS, 40, 41], [BOS, 40, OPEN, NEWLINE], [BOS, 40, OPEN, NEWLINE, CLOSE, NEWLINE]
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 22]}}, "required": ["n"], "additionalProperties": False}
CONSTRAINTS = [
    ({"json_schema": SCHEMA}, lambda text: json.loads(text) in ({"n": 1}, {"n": 22})),
    ({"regex": "[a-c]{2}/[0-9]"}, lambda text: re.fullmatch("[a-c]{2}/[0-9]", text)),
    ({"choices": ["yes", "no"]}, lambda text: text in ("yes", "no")),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_thinker(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module")
def checkpoint(folder):
    return Checkpoint.open(ModelConfig(name=folder))


def candidates(folder, prompt, **decoding):
    [result] = run(make_engine(folder), request(prompt, **decoding))
    assert result.error is None
    return result.candidates


def answer(candidate):
    return candidate.text.rpartition("</think>")[2].removeprefix("\n")


def test_only_the_prompts_last_turn_can_leave_the_reasoning_open(checkpoint):
    markers = Markers.find(checkpoint.tokenizer)
    assert (markers.open, markers.close, markers.line_breaks) == (OPEN, CLOSE, {NEWLINE})
    quoted_by_the_user = [BOS, OPEN, 40, EOS, BOS, 41]
    assert [markers.left_open(p) for p in (PLAIN, OPENED, CLOSED, quoted_by_the_user)] == [False, True, False, False]
    assert Markers.find(make_tokenizer()) is None


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_budget_closes_the_reasoning_and_changes_nothing_before_that(folder, budget):
    settings = {"n": 4, "max_tokens": 12, "logit_bias": {CLOSE: -1e9, OPEN: -1e9}, "ignore_eos": True}
    free = candidates(folder, OPENED, **settings)
    for whole, cut in zip(free, candidates(folder, OPENED, max_thinking_tokens=budget, **settings), strict=True):
        assert cut.token_ids[: budget + 1] == [*whole.token_ids[:budget], CLOSE]
        assert (len(cut.token_ids), cut.token_ids.count(CLOSE), cut.sampling_logprobs[budget]) == (12, 1, 0)
        assert_scores_match(folder, cut)  # the forced token keeps the model's own logprob


def test_the_budget_covers_every_block_that_the_model_opens(folder):
    [candidate] = candidates(folder, PLAIN, max_thinking_tokens=2, max_tokens=8, logit_bias={OPEN: 100})
    assert candidate.token_ids == [OPEN, OPEN, OPEN, CLOSE, OPEN, CLOSE, OPEN, CLOSE]


def test_a_budget_leaves_a_reply_without_reasoning_alone(folder):
    settings = {"n": 3, "max_tokens": 10, "logit_bias": {OPEN: -100}}
    assert candidates(folder, CLOSED, max_thinking_tokens=0, **settings) == candidates(folder, CLOSED, **settings)


def test_a_budget_is_refused_where_it_could_not_hold(tiny):
    with pytest.raises(RowError, match="thinking markers") as refusal:
        make_engine(tiny()).add(request(PLAIN, max_thinking_tokens=4))
    assert refusal.value.field == "max_thinking_tokens"


@pytest.mark.parametrize("strategy", ["sample", "beam"])
@pytest.mark.parametrize("prompt", [PLAIN, OPENED], ids=["model opens", "prompt opens"])
@pytest.mark.parametrize(("constraint", "fits"), CONSTRAINTS, ids=["json_schema", "regex", "choices"])
def test_a_constraint_begins_after_the_reasoning(folder, constraint, fits, prompt, strategy):
    bias = {OPEN: 30, CLOSE: -100, EOS: 60}  # it wants to think, and to end before it has answered
    for candidate in candidates(
        folder, prompt, strategy=strategy, n=2, max_thinking_tokens=5, logit_bias=bias, **constraint
    ):
        assert candidate.token_ids.index(CLOSE) == 5 + (prompt is PLAIN)
        assert candidate.finish_reason == "stop"
        assert fits(answer(candidate))


def test_a_model_may_close_its_reasoning_by_itself_and_leave_one_line_break(folder):
    found = candidates(folder, OPENED, n=40, choices=["yes"], logit_bias={CLOSE: 6, NEWLINE: 2})
    assert {candidate.text.partition("</think>")[2] for candidate in found} == {"yes", "\nyes"}
    assert len({candidate.token_ids.index(CLOSE) for candidate in found}) > 2


def test_a_line_break_that_the_grammar_asks_for_is_its_own(folder):
    [candidate] = candidates(folder, OPENED, choices=["\nyes"], max_thinking_tokens=0, logit_bias={NEWLINE: 50})
    assert candidate.text == "</think>\nyes"


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        (CLOSED, {"logit_bias": {OPEN: 100}}),
        (PLAIN, {"logit_bias": {OPEN: -100}}),
    ],
)
def test_without_reasoning_a_constraint_holds_from_the_first_token(folder, prompt, settings):
    assert {each.text for each in candidates(folder, prompt, n=8, choices=["yes", "no"], **settings)} <= {"yes", "no"}


def random_request(rng, name):
    settings = rng.choice([{"n": 2}, {"temperature": 0}, {"strategy": "beam", "num_beams": 3, "n": 2}])
    settings |= rng.choice([{}, {"regex": "[ab]{6,9}"}, *(constraint for constraint, _ in CONSTRAINTS)])
    bias = {OPEN: rng.choice([0, 5, 9]), CLOSE: rng.choice([0, 5]), NEWLINE: rng.choice([0, 4])}
    # The prompt shows closed blocks, so that lookup drafts markers too.
    shown = [token for _ in range(3) for token in (OPEN, *rng.choices(LOUD, k=3), CLOSE, NEWLINE, *LOUD)]
    prompt = [*shown, *rng.choice([PLAIN, OPENED, CLOSED])]
    budget = rng.choice([None, 0, 3, 9])
    return request(prompt, name, max_tokens=30, max_thinking_tokens=budget, logit_bias=bias, **settings)


def test_drafts_and_preemption_change_no_row(folder):
    rng = random.Random(0)
    requests = [random_request(rng, str(number)) for number in range(60)]
    pressed = make_engine(folder, method="lookup", adaptive=False, pages=7, prefill=16, sequences=12)
    for plain, drafted in zip(run(make_engine(folder), *requests), run(pressed, *requests), strict=True):
        assert plain.error is None
        assert plain.candidates == drafted.candidates
    stats = pressed.stats()
    assert stats["preemptions"] > 0
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]


def allowed(mask):
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: CLOSE + 1]).tolist())


def test_the_single_lark_grammar_allows_what_the_matcher_does(checkpoint):
    rng, grammars, compared = random.Random(1), Grammars(checkpoint), 0
    for number in range(60):
        each = random_request(rng, str(number))
        if number % 5 == 0:
            call = f'start: "call" <[{BOS}]> arguments\narguments: {json_rule(SCHEMA)}'
            each = Request(each.id, each.prompt_token_ids, each.decoding.with_tool_grammar(call))
        if (lark := grammars.lark_for(each)) is None:
            continue
        single, matcher, tokens = LLMatcher(grammars._tokenizer, lark), grammars.start(each), []
        while EOS not in tokens and len(tokens) < 30:
            options = allowed(single.compute_bitmask())
            assert not single.is_error(), single.get_error()
            if matcher.forced is not None:
                assert options == {CLOSE}
            elif each.decoding.constrained:
                mask = matcher.mask()
                assert options == (allowed(mask) if mask else set(range(CLOSE + 1)) - {EOS})
            marks = sorted(options & {OPEN, CLOSE, NEWLINE})
            tokens.append(rng.choice(marks if marks and rng.random() < 0.4 else sorted(options)))
            single.consume_token(tokens[-1])
            matcher.consume(tokens[-1:])
        assert grammars.start(each).count_allowed(tokens) == len(tokens)
        compared += 1
    assert compared > 25
