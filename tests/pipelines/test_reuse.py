"""`--reuse` gives a fresh run's rows, and generates only those that the old job lacks."""

import itertools

import pytest

from draftline import RefusedError
from draftline.actors.model import Loader, Model
from tests.pipelines.test_recipe import EXPLAIN, JUDGE, SOLVE, STEPS, drawn, everything, questions

BASE = {"decoding__n": 2, "decoding__max_tokens": 4, "output__rows_per_part": 3}


@pytest.fixture
def run(inline):
    """Runs a job into a new folder. Gives its report, its rows by step, and the candidates that were drawn."""
    inline.write("a.jsonl", questions(12))
    numbers = itertools.count()

    def run(**settings):
        inline.output = inline.folder / f"out-{next(numbers)}"
        report = inline.run(**settings)
        return report, everything(inline, settings.get("steps", [{"name": ""}])), drawn(inline)

    return run


def test_copied_tokens_do_not_count_towards_tokens_per_step(bench):
    bench.on_ray = False
    bench.write("a.jsonl", questions(6))
    first = bench.run(limit=4)
    bench.output = bench.folder / "more"
    report = bench.run(reuse=first.output, output__rows_per_part=3)
    assert (report.reused_candidates, report.tokens_per_step, first.tokens_per_step) == (4, 2, 2)


def test_a_row_that_needs_another_round_is_not_shown_as_done(run, monkeypatch):
    step = {"name": "solve", "keep": "index > 0 OR id < 'q3'", "decoding": {"n": 1}}
    old, rows, _ = run(steps=[step], output__rows_per_part=12)
    generate, shown = Model.generate, []

    def watched(model, name, make_batch):
        shown.append(make_batch.__self__._part.tally.rows_done)
        return generate(model, name, make_batch)

    monkeypatch.setattr(Model, "generate", watched)
    run(steps=[step | {"until": {"kept": 1, "max_n": 2}}], output__rows_per_part=12, reuse=old.output)
    assert shown == [0, sum(row["kept"] for row in rows["solve"])] != [0, 12]


def copyable(old, fresh):
    """By brute force: the candidates that came out the same in both."""

    def whole(row):
        return repr([row[key] for key in ("id", "index", "prompt_token_ids", "token_ids", "finish_reason")])

    had = {whole(row) for rows in old.values() for row in rows}
    return {(row["id"], row["index"]) for rows in fresh.values() for row in rows if whole(row) in had}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"limit": 5}, {"limit": 9, "output__rows_per_part": 4}),
        ({}, {"decoding__n": 5}),
        ({}, {"decoding__n": 1}),
        ({}, {"decoding__max_tokens": 7}),
        ({}, {"decoding__max_tokens": 3}),
        ({"steps": STEPS}, {"steps": [SOLVE | {"keep": "digit > 2"}, JUDGE, EXPLAIN]}),
        ({"steps": STEPS}, {"steps": [SOLVE | {"decoding": {"n": 3, "max_tokens": 8}}, JUDGE, EXPLAIN]}),
        ({"steps": STEPS[:2], "limit": 7}, {"steps": STEPS}),
        ({}, {"steps": [{"name": "now_a_recipe", "keep": "false", "until": {"kept": 1, "max_n": 3}}]}),
    ],
    ids=["limit", "more n", "less n", "more tokens", "fewer tokens", "keep", "until", "a step", "to a recipe"],
)
def test_it_equals_a_fresh_run_and_draws_nothing_that_it_could_copy(run, before, after):
    old_report, old, _ = run(**BASE | before)
    _, fresh, all_drawn = run(**BASE | after)
    report, reused, newly_drawn = run(**BASE | after, reuse=old_report.output)
    assert reused == fresh
    assert newly_drawn == [each for each in all_drawn if each not in copyable(old, fresh)]
    assert report.reused_candidates == len(copyable(old, fresh)) > 0


def test_more_input_in_another_order_copies_the_rows_that_are_the_same(run, inline):
    old, *_ = run(**BASE)
    rows = questions(15)[::-1]
    rows[5]["question"] = "Another"
    rows[6]["decoding"] = {"temperature": 0.5}
    rows[7]["note"] = "only carried along"
    inline.write("a.jsonl", rows)
    report, reused, newly_drawn = run(**BASE, reuse=old.output)
    assert reused == run(**BASE)[1]
    assert {row_id for row_id, _ in newly_drawn} == {"q14", "q13", "q12", "q9", "q8"}

    del rows[6]["decoding"]  # the old row's own settings count as well as the new row's
    inline.write("a.jsonl", rows)
    assert run(**BASE, reuse=report.output)[2] == [("q8", 0), ("q8", 1)]


@pytest.mark.parametrize(
    "change",
    [
        {"decoding__seed": 1},
        {"decoding__temperature": 0.5},
        {"input__template": "{{ question }}!"},
        {"input__system": "Be brief."},
        {"model__dtype": "bfloat16"},
        {"model__config_overrides": {"rms_norm_eps": 0.1}},
        {"model__quantization": "int8"},
        {"model__name": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_across_another_model_prompt_or_seed_nothing_is_copied(run, tiny, change):
    old, _, all_drawn = run(**BASE)
    change = {key: value or tiny(num_hidden_layers=1) for key, value in change.items()}
    report, _, newly_drawn = run(**BASE | change, reuse=old.output)
    assert (report.reused_candidates, newly_drawn) == (0, all_drawn)


@pytest.mark.parametrize(
    ("before", "after", "copies"),
    [
        ({"n": 2, "stop": ["e", "t", "a"]}, {"n": 3, "stop": ["e", "t", "a"], "max_tokens": 24}, True),
        ({"strategy": "beam", "n": 3}, {"strategy": "beam", "n": 2}, True),
        ({"strategy": "beam"}, {"strategy": "beam", "max_tokens": 13}, False),
    ],
)
def test_on_a_real_engine(run, inline, before, after, copies):
    inline.loader = Loader()
    common = {"max_tokens": 12, "top_logprobs": 2}
    old, *_ = run(decoding=common | before, engine__kv_cache_gib=0.02)
    report, reused, _ = run(decoding=common | after, engine__kv_cache_gib=0.02, reuse=old.output)
    assert reused == run(decoding=common | after, engine__kv_cache_gib=0.02)[1]
    assert bool(report.reused_candidates) == copies


def test_a_damaged_old_part_is_generated_and_a_wrong_folder_is_refused(run, inline):
    old, expected, _ = run(**BASE)
    inline.parts()[0].write_bytes(b"junk")
    with pytest.raises(RefusedError, match="this job's own folder"):
        inline.run(**BASE, reuse=old.output)
    report, rows, _ = run(**BASE, reuse=old.output)
    assert (report.reused_candidates, rows) == (18, expected)
    with pytest.raises(RefusedError, match="is not a job's output folder"):
        run(**BASE, reuse=inline.input)
