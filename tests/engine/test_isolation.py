"""Whatever one row asks for, the engine lives and the other rows are unchanged."""

import math
import queue
import random
import threading

import pytest

from draftline.configs import DecodingConfig
from draftline.decoding import processors
from draftline.decoding.stops import Stops
from draftline.decoding.types import Request
from draftline.engine.thread import EngineThread
from draftline.errors import RefusedError
from tests.engines import make_engine, request, run
from tests.thinker import CLOSE, OPEN, make_thinker
from tests.tiny import BOS, EOS

PATIENCE_S = 240
COUNTS = [0, 1, 2, 3, 7, 64, 256, 1000, 2**31 - 1, 2**31, 2**63, 10**20, 10**100]
REALS = [0, 1e-320, 1e-45, 1e-9, 0.5, 1, 2, 20, 3.5e38, 1e308, -1e-9, -1, -20, -1e308]
TEXTS = ["a", " ", "\0", "\ud800", "</s>", "🙂", "\\", '"', "é" * 1_024]
WRONG = [-1, 1.5, math.nan, math.inf, True, "", "x" * 10**5, [], [[]], [None], {}, {"a": [1]}, b"x", 10**5000]
FLAGS = [True, False]
VALUES = {
    **dict.fromkeys(["n", "max_tokens", "min_tokens", "max_thinking_tokens", "top_k", "seed"], COUNTS),
    **dict.fromkeys(["no_repeat_ngram_size", "num_beams", "top_logprobs", "prompt_lookup_num_tokens"], COUNTS),
    **dict.fromkeys(["temperature", "top_p", "min_p", "length_penalty"], REALS),
    **dict.fromkeys(["repetition_penalty", "presence_penalty", "frequency_penalty"], REALS),
    **dict.fromkeys(["ignore_eos", "prompt_logprobs", "skip_special_tokens"], FLAGS),
    "strategy": ["sample", "beam", "score"],
    "early_stopping": [*FLAGS, "never"],
    "logit_bias": [
        *({token: bias} for token in (0, EOS, OPEN, CLOSE + 1, 2**70) for bias in (-1e308, 5, 1e308)),
        *(dict.fromkeys(range(CLOSE + 1), bias) for bias in (-1e308, 3e38)),
    ],
    "stop": [*TEXTS, TEXTS, ["x"] * 1_024],
    "stop_token_sequences": [[count] for count in COUNTS] + [[[1] * 1_024], [[BOS, 40]]],
    "regex": [*TEXTS, "", ".*", "a{0}", "[^\\s\\S]", "(a?){99999}", ".?" * 300, "(?=a)", "a{99999999999}", "a/\n"],
    "choices": [[text] for text in TEXTS] + [TEXTS[:3]],
    "json_schema": [
        *({"const": text} for text in TEXTS),
        *({"type": "integer", "minimum": bound} for bound in (*COUNTS, *REALS, math.nan, "a")),
        *({"type": "array", "minItems": count} for count in COUNTS),
        *({keyword: value} for keyword in ("oneOf", "properties", "pattern", "x-guidance") for value in WRONG[:6]),
        {"$ref": "#"},
        {"not": {}},
        {"type": "number", "multipleOf": 1e-300},
        {"properties": {(1, 2): {}}},
        {"oneOf": [{"$ref": "#"}, 1], "discriminator": {"propertyName": "a"}},
    ],
}


def random_settings(rng):
    """Each value by itself, with and without beams, then mixtures."""
    for key, values in VALUES.items():
        for value in [*values, *WRONG]:
            yield {key: value}
        yield from ({"strategy": "beam", key: value} for value in rng.sample(values, min(len(values), 6)))
    for _ in range(1_000):
        yield {key: rng.choice(VALUES[key]) for key in rng.sample(list(VALUES), rng.randint(2, 4))}


def test_random_and_extreme_settings_each_give_a_result_or_a_row_error(tmp_path):
    thinker = make_thinker(tmp_path)
    assert set(VALUES) == set(DecodingConfig.model_fields)
    rng, results, rows = random.Random(0), queue.SimpleQueue(), []
    for settings in random_settings(rng):
        try:
            decoding = DecodingConfig(max_tokens=4).override(settings)
        except RefusedError as refusal:
            assert len(str(refusal)) < 500
            assert refusal.field in VALUES
        else:
            rows.append(Request("0", [BOS, 40, 40, rng.choice([40, OPEN])], decoding, stream=rng.random() < 0.3))
    bystanders = [request([BOS, 50], str(number), max_tokens=8) for number in range(0, len(rows), 20)]
    everyone = rng.sample(rows + bystanders, len(rows) + len(bystanders))

    engine = EngineThread(lambda: make_engine(thinker, max_length=16, sequences=64))
    for each in everyone:
        engine.submit(each, lambda update: getattr(update, "result", update) and results.put(update))
    ended = {update.request: update.result for update in (results.get(timeout=PATIENCE_S) for _ in everyone)}
    assert engine.failure is None
    engine.close()

    expected = {None, "invalid_row", "request_too_large", "no_token_allowed", "grammar_error"}
    assert [result.error for result in ended.values() if result.error_code not in expected] == []
    assert sum(result.error is None for result in ended.values()) > 400
    for result in ended.values():
        assert bool(result.candidates) != bool(result.error)
        assert not any(math.isnan(candidate.score) for candidate in result.candidates)
    assert [ended[each] for each in bystanders] == run(make_engine(thinker, max_length=16), *bystanders)
    assert engine.stats()["pages_used"] == 0


@pytest.mark.parametrize(
    ("owner", "name", "settings"),
    [
        (Stops, "__init__", {}),
        (Stops, "finish_reason", {}),
        (Stops, "text", {}),
        (processors, "_ngram_completions", {"no_repeat_ngram_size": 2}),
    ],
)
def test_an_unforeseen_exception_in_one_rows_work_fails_that_row_alone(tiny, monkeypatch, owner, name, settings):
    original, bystander = getattr(owner, name), request([BOS, 50], max_tokens=6)
    victim = request([BOS, 40], max_tokens=3, **settings)
    [alone] = run(make_engine(tiny()), bystander)

    def fails(*arguments):
        if settings or victim in (arguments[1], getattr(arguments[0], "_request", None)):
            raise OverflowError("too big")
        return original(*arguments)

    monkeypatch.setattr(owner, name, fails)
    engine, results = EngineThread(lambda: make_engine(tiny())), queue.SimpleQueue()
    for each in (bystander, victim):
        engine.submit(each, results.put)
    ended = {update.request: update.result for update in (results.get(timeout=PATIENCE_S) for _ in range(2))}
    engine.close()
    assert ended[bystander] == alone
    assert ended[victim].error == "engine_error: decoding this row raised OverflowError: too big"


def test_other_rows_run_while_a_grammar_compiles_and_a_cancelled_one_never_starts(tiny):
    engine, release, results = make_engine(tiny()), threading.Event(), queue.SimpleQueue()
    prepare = engine.prepare
    engine.prepare = lambda each: release.wait(PATIENCE_S) and prepare(each)
    thread = EngineThread(lambda: engine)
    cancelled, slow = (request([BOS, 40], choices=["yes"]) for _ in range(2))
    plain = request([BOS, 40], max_tokens=2)
    for each in (cancelled, slow):
        thread.submit(each, results.put)
    thread.cancel(cancelled)
    thread.submit(plain, results.put)
    assert results.get(timeout=PATIENCE_S).request is plain
    release.set()
    assert results.get(timeout=PATIENCE_S).result.candidates[0].text == "yes"
    thread.close()
    assert results.empty()
    assert thread.stats()["prompt_tokens"] == 4
