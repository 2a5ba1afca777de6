"""Recipes, checked against plain Python over the dice engine's rolls."""

import json
import math
import random
import shutil

import pyarrow.parquet as pq
import pytest

from draftline import DraftlineError, JobConfig, RefusedError
from draftline.actors.model import Loader
from draftline.pipelines.driver.preview import preview_job
from draftline.pipelines.driver.run import Options
from draftline.pipelines.driver.shared_paths import with_absolute_paths
from draftline.pipelines.export.status import _seconds, read_report
from draftline.pipelines.store.folder import Inventory
from draftline.pipelines.store.parts import Footer, Totals
from tests.pipelines.dice import Dice, roll

SOLVE = {
    "name": "solve",
    "template": "{{ question }}",
    "decoding": {"n": 2, "max_tokens": 6},
    "columns": {"guess": "left(content, 1)", "digit": "guess::INT"},
    "keep": "finish_reason = 'stop' AND digit % 2 = input.parity",
    "until": {"kept": 2, "max_n": 5},
}
JUDGE = {
    "name": "judge",
    "template": "{{ question }} {{ solve.content }}?",
    "decoding": {"strategy": "score"},
    "continuations": ["Yes", "No {{ solve.guess }}"],
    "columns": {"p": "exp(logprob) / sum(exp(logprob)) OVER (PARTITION BY id)"},
    "keep": "index = 0 AND row_number() OVER (PARTITION BY root_id, index ORDER BY digit DESC) = 1",
}
EXPLAIN = {"name": "explain", "history": "solve", "template": "Why?", "system": "Be brief."}
STEPS = [SOLVE, JUDGE, EXPLAIN]


def questions(count):
    return [{"id": f"q{n}", "question": f"Sum {n}", "parity": n % 2} for n in range(count)]


def everything(bench, steps=STEPS):
    return {step["name"]: bench.rows(step["name"]) for step in steps}


def drawn(bench):
    """And forget them."""
    found = sorted((row_id, index) for row_id, indices in Dice(bench.folder).read("drawn") for index in indices)
    (bench.folder / "drawn").unlink(missing_ok=True)
    return found


def test_three_steps_sample_judge_and_continue(inline):
    inline.write("a.jsonl", [*questions(20), {"id": "empty", "parity": 0}])
    report = inline.run(steps=STEPS, output__rows_per_part=6)
    solve, judge, explain = everything(inline).values()

    expected = []
    for question in questions(20):
        prompt = next(row["prompt_token_ids"] for row in solve if row["id"] == question["id"])
        rolls = [roll(0, question["id"], index, prompt) for index in range(5)]
        good = [length <= 6 and digit % 2 == question["parity"] for length, digit in rolls]
        count = next((count for count in (2, 4) if sum(good[:count]) >= 2), 5)
        expected += [(question["id"], index, rolls[index][1], good[index]) for index in range(count)]
    assert [(row["id"], row["index"], row["digit"], row["kept"]) for row in solve[:-1]] == expected
    assert {row["index"] for row in solve} == set(range(5))
    assert [each for each in drawn(inline) if "/" not in each[0]] == sorted(each[:2] for each in expected)
    assert [solve[-1][key] for key in ("error_code", "root_id", "guess", "kept")] == [
        "invalid_row",
        "empty",
        None,
        False,
    ]

    kept = [row for row in solve if row["kept"]]
    assert [(row["id"], row["root_id"]) for row in judge[::2]] == [(f"{r['id']}/{r['index']}", r["id"]) for r in kept]
    for parent, yes, no in zip(kept, judge[::2], judge[1::2], strict=True):
        assert yes["p"] == pytest.approx(1 / (1 + math.exp(no["logprob"] - yes["logprob"])))
        assert json.loads(yes["prompt_messages"])[0]["content"] == f"{parent['input']['question']} {parent['text']}?"
        assert len(no["token_ids"]) == len("No 1")

    best = [max((r for r in kept if r["id"] == root), key=lambda r: r["digit"]) for root in {r["id"]: 0 for r in kept}]
    assert [row["id"] for row in explain] == [f"{row['id']}/{row['index']}/0" for row in best]
    assert json.loads(explain[0]["prompt_messages"]) == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": best[0]["input"]["question"]},
        {"role": "assistant", "content": best[0]["text"]},
        {"role": "user", "content": "Why?"},
    ]

    assert len(inline.loader.read("loads")) == 1
    assert read_report(inline.output) == report
    assert read_report(inline.output / "judge") == report.steps["judge"]
    status = report.as_dict()
    assert (status["state"], status["rows_done"], status["rows_failed"]) == ("complete", 21, 1)
    assert [(step["rows_total"], step["rows_kept"]) for step in status["steps"].values()] == [
        (21, len(kept)),
        (len(kept), len(best)),
        (len(best), len(best)),
    ]
    assert status["steps"]["solve"]["finish_reasons"]["length"] == sum(r["finish_reason"] == "length" for r in solve)
    assert "were cut off" in report.describe()
    assert report.seconds == pytest.approx(sum(step.seconds for step in report.steps.values()))
    assert sorted(path.name for path in inline.output.iterdir()) == ["_manifest.json", "explain", "judge", "solve"]


def test_the_result_does_not_depend_on_the_parts_and_survives_any_lost_ones(inline):
    inline.write("a.jsonl", questions(30))
    inline.run(steps=STEPS, output__rows_per_part=30)
    expected = everything(inline)
    inline.output = inline.folder / "small-parts"
    rng = random.Random(0)
    for _ in range(4):
        inline.run(steps=STEPS, output__rows_per_part=1)  # some parts of the later steps are empty
        assert everything(inline) == expected
        for part in rng.sample(sorted(inline.output.glob("*/part-*")), 20):
            part.unlink()
        assert read_report(inline.output).state == "incomplete"


def test_a_retried_row_gets_its_descendants_and_nothing_else_runs(inline):
    inline.write("a.jsonl", [*questions(3), {"id": "flaky", "question": "Sum", "parity": 0}])
    steps = [SOLVE | {"keep": None}, JUDGE, EXPLAIN]
    assert inline.run(steps=steps, output__rows_per_part=4).errors == {"flaky": 1}
    outdated = (inline.output / "judge/part-000000.parquet").read_bytes()
    inline.signal("fixed")
    drawn(inline)
    assert inline.run(steps=steps, retry_failed=True).errors == {}
    assert {row_id.split("/")[0] for row_id, _ in drawn(inline)} == {"flaky"}
    retried = everything(inline)

    (inline.output / "judge/part-000000.parquet").write_bytes(outdated)  # as if killed between the two commits
    assert read_report(inline.output / "judge").state == "incomplete"
    inline.run(steps=steps)
    assert everything(inline) == retried
    inline.output = inline.folder / "fresh"
    inline.run(steps=steps)
    assert everything(inline) == retried


def test_another_model_is_loaded_for_its_step_and_branches_read_the_input(inline, tiny):
    inline.write("a.jsonl", [row | {"decoding": {"n": 3}} for row in questions(2)])
    steps = [
        {"name": "first"},
        {"name": "other", "from": "input", "template": "Again {{ question }}"},
        {"name": "check", "from": "first", "model": tiny(num_hidden_layers=1), "template": "{{ first.text }}"},
    ]
    report = inline.run(steps=steps)
    assert [step.candidates for step in report.steps.values()] == [6, 6, 6]
    assert len(inline.loader.read("loads")) == 2
    assert "other" not in inline.rows("check")[0]["input"]


def test_an_expression_that_fails_on_a_candidate_costs_only_that_one(inline):
    inline.write("a.jsonl", questions(12))
    step = {"name": "s", "decoding": {"n": 4}, "columns": {"tiny": "text::TINYINT"}, "keep": "tiny >= 0"}
    report = inline.run(steps=[step], output__rows_per_part=12)
    rows = inline.rows("s")
    fits = [int(row["text"]) <= 127 for row in rows]
    assert [row["kept"] for row in rows] == fits
    assert [row["tiny"] for row in rows] == [
        int(row["text"]) if ok else None for row, ok in zip(rows, fits, strict=True)
    ]
    assert {row["error_code"] for row in rows if not row["kept"]} == {"expression_error"}
    assert report.rows_failed == sum(not any(fits[start : start + 4]) for start in range(0, 48, 4))
    assert f"failed on {fits.count(False)} candidate(s)" in report.describe()


def test_a_rows_text_is_neither_sql_nor_a_template(inline):
    text = "'); DROP TABLE _part; -- {{ 7 * 7 }}"
    inline.write("a.jsonl", [{"question": text}])
    steps = [
        {"name": "a", "columns": {"same": "input.question -- a comment"}},
        {"name": "b", "template": "{{ a.same }}"},
    ]
    inline.run(steps=steps)
    assert json.loads(inline.rows("b")[0]["prompt_messages"])[0]["content"] == text


def test_a_step_that_keeps_nothing_says_so_and_one_whose_rows_all_fail_ends_the_run(inline):
    inline.write("a.jsonl", questions(2))
    report = inline.run(steps=[SOLVE | {"keep": False}, JUDGE])
    assert (report.state, report.steps["judge"].rows_total, inline.rows("judge")) == ("complete", 0, [])
    assert "solve: no candidate was kept" in report.warnings
    shutil.rmtree(inline.output)
    with pytest.raises(DraftlineError, match="every row of step b failed"):
        inline.run(steps=[{"name": "a"}, {"name": "b", "template": "{{ a.reasoning }}"}])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keep": "gues = '1'"}, r"step judge: keep: .*gues.*the columns are .*guess"),
        ({"keep": "input.nope"}, "nope"),
        ({"keep": "length(text)"}, "keep must be true or false"),
        ({"keep": "true; SELECT 1"}, "one SQL expression"),
        ({"keep": "true FROM range(3)"}, "one SQL expression"),
        ({"keep": "true) AS x, (1"}, "not an SQL expression"),
        ({"keep": "random() < 0.5"}, "differs from run to run"),
        ({"keep": "score > avg(score) OVER ()"}, "PARTITION BY id or root_id"),
        ({"keep": "score > avg(score)"}, "keep: "),
        ({"keep": "score > (SELECT avg(score) FROM _part)"}, "only its own rows"),
        ({"columns": {"x": "(SELECT content FROM read_text('a.jsonl'))"}}, "columns.x: .*cannot read"),
        ({"columns": {"x": "(SELECT 1 FROM 'a.jsonl')"}}, "cannot read"),
        ({"columns": {"x": "unnest(token_ids)"}}, "one value for each row"),
        ({"columns": {"x": "INTERVAL 1 DAY"}}, "Parquet cannot store"),
        ({"columns": {"Score": "1"}}, "has a column of that name"),
        ({"template": "{{ solve.contents }}"}, "solve.contents, which that step lacks"),
        ({"template": "{{ explain.text }}"}, "'explain', which is no column and no step"),
        ({"template": "{{ a"}, "step judge: template is not valid Jinja"),
        ({"template": None}, "needs a template"),
        ({"continuations": ["{{ nope }}"]}, r"continuations\[0\] uses 'nope'"),
        ({"decoding": {"n": 2}}, "continuations need decoding.strategy: score"),
        ({"decoding": {"temprature": 1}}, "step judge: decoding: .*did you mean"),
        ({"until": {"kept": 1, "max_n": 2}}, "cannot be used with strategy: score"),
        ({"from": "explain"}, "from must be one of input, solve"),
        ({"from": "input", "history": "solve"}, "history must name a step"),
        ({"name": "Solve"}, "another step has this name"),
        ({"name": "../up"}, "not a plain name"),
        ({"name": "parity"}, "the input has a column 'parity'"),
    ],
)
def test_a_mistake_is_refused_before_any_model_loads(inline, change, message):
    inline.write("a.jsonl", questions(1))
    steps = [SOLVE, JUDGE | change, EXPLAIN]
    with pytest.raises(RefusedError, match=message):
        inline.run(steps=steps)
    with pytest.raises(RefusedError, match=message):
        preview_job(inline.config(steps=steps), Options())
    assert not inline.output.exists()
    assert not inline.loader.read("loads")


def test_a_changed_recipe_does_not_resume(inline):
    inline.write("a.jsonl", questions(2))
    inline.run(steps=STEPS)
    for settings, message in [
        ({"steps": [SOLVE | {"keep": "true"}, JUDGE, EXPLAIN]}, "in step solve, keep was"),
        ({"steps": [SOLVE, JUDGE, EXPLAIN | {"template": "How?"}]}, "in step explain, input.template was"),
        ({"steps": STEPS, "decoding__seed": 1}, r": decoding.seed was 0 and is now 1\. Undo"),
        ({"steps": STEPS[:2]}, "steps was"),
        ({}, "steps was .* and is now unset"),
    ]:
        with pytest.raises(RefusedError, match=message):
            inline.run(**settings)
    assert inline.run(steps=[SOLVE | {"engine": {"max_sequences": 4}}, JUDGE, EXPLAIN]).state == "complete"


def test_the_model_settings_may_not_change_on_a_resume(inline, tmp_path):
    import peft
    import transformers

    def train_adapter(rank):
        model = transformers.AutoModelForCausalLM.from_pretrained(inline.model)
        peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=["q_proj"])).save_pretrained(
            tmp_path / "lora"
        )

    inline.write("a.jsonl", questions(1))
    train_adapter(2)
    begun = {"model__adapter": str(tmp_path / "lora")}
    old = inline.run(**begun)
    assert inline.run(**begun) == old
    for change, message in [
        ({"model__adapter": None}, "model.adapter was .* and is now unset"),
        ({"model__quantization": "int8"}, 'model.quantization was "none" and is now "int8"'),
        ({"model__config_overrides": {"rms_norm_eps": 0.1}}, "model.config_overrides was"),
    ]:
        with pytest.raises(RefusedError, match=message):
            inline.run(**begun | change)
    train_adapter(4)
    with pytest.raises(RefusedError, match="or of its adapter have changed"):
        inline.run(**begun)
    inline.output = tmp_path / "retrained"
    assert inline.run(**begun, reuse=old.output).reused_candidates == 0


def test_a_step_over_batch_requests_uses_its_own_template(inline):
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 2}
    inline.write("a.jsonl", [{"custom_id": "a", "url": "/v1/chat/completions", "body": body}])
    again = {"template": "Again {{ body.messages[0].content }}"}
    inline.run(steps=[{"name": "asked"}, {"name": "later", **again}, {"name": "beside", "from": "input", **again}])
    prompts = {
        name: [json.loads(row["prompt_messages"])[0]["content"] for row in inline.rows(name)]
        for name in ("asked", "later", "beside")
    }
    assert prompts == {"asked": ["Hi"] * 2, "later": ["Again Hi"] * 2, "beside": ["Again Hi"]}


def test_steps_override_key_by_key_and_travel_to_a_cluster_whole(bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    steps = [
        {"name": "a", "decoding": {"max_new_tokens": 9, "regex": None}, "engine": {"max_sequences": 3}, "system": None},
        {"name": "b", "from": "input", "model": "./model", "decoding": {"strategy": "score"}},
    ]
    config = bench.config(steps=steps, decoding={"n": 2, "regex": "a"}, engine__kv_cache_gib=1, input__system="Hi")
    shipped = JobConfig.parse(with_absolute_paths(config).model_dump(mode="json", exclude_unset=True))
    first, second = (step.settings for step in shipped.build_steps())
    assert first.decoding.model_dump(exclude_defaults=True) == {"n": 2, "max_tokens": 9}
    assert (first.engine.max_sequences, first.engine.kv_cache_gib, first.input.system) == (3, 1, None)
    assert second.decoding.model_dump(exclude_defaults=True) == {"strategy": "score"}
    assert (second.model.name, second.input.system) == (bench.model, "Hi")


def test_overlapping_steps_share_the_time_by_how_long_each_was_at_work():
    def parts(*times):
        footers = [Footer(job_id="", unit=0, totals=Totals(), started=a, ended=b, waited=c) for a, b, c in times]
        return Inventory(dict(enumerate(footers)))

    assert _seconds([parts((0, 10, 7.5), (100, 101, 0)), parts((0, 10, 0))]) == pytest.approx([2 + 1, 8])


def test_a_dry_run_shows_every_steps_prompt(inline, capsys):
    inline.write("a.jsonl", questions(2))
    preview_job(inline.config(steps=STEPS), Options())
    printed = capsys.readouterr().out
    assert "[user]Sum 0 [solve.content]?" in printed
    assert "[assistant][solve.content]\n[user]Why?" in printed
    assert not inline.output.exists()


def test_until_draws_the_samples_that_a_larger_n_would_on_a_real_engine(inline):
    inline.loader = Loader()
    inline.write("a.jsonl", questions(3))
    step = {"name": "s", "decoding": {"n": 2}, "keep": "index = 4", "until": {"kept": 1, "max_n": 5}}
    settings = {"decoding__max_tokens": 5, "engine__kv_cache_gib": 0.02}
    inline.run(steps=[step], **settings)
    rounds = inline.rows("s")
    inline.output = inline.folder / "plain"
    inline.run(decoding__n=5, **settings)
    assert [{key: row[key] for key in inline.rows()[0]} for row in rounds] == inline.rows()


def test_a_killed_recipe_on_two_actors_equals_an_undisturbed_one(bench, ray_cluster):
    steps = [
        {"name": "a", "decoding": {"n": 2}, "keep": "hash(text) % 3 = 0", "until": {"kept": 1, "max_n": 6}},
        {"name": "b", "template": "{{ gate }} {{ a.text }}", "columns": {"size": "length(text)"}},
        {"name": "c", "template": "{{ b.size }}", "keep": "row_number() OVER (PARTITION BY root_id) = 1"},
    ]
    bench.write("a.jsonl", [{"id": n, "prompt": "x", "gate": "WAIT" if n >= 20 else "-"} for n in range(40)])
    driver = bench.start(steps=steps, output__rows_per_part=5, cluster={"address": ray_cluster, "actors": 2})
    bench.wait_until(lambda: len(list(bench.output.glob("c/part-*"))) == 4)
    driver.kill()
    driver.wait()
    assert read_report(bench.output).rows_done == 20
    bench.signal("go")
    bench.run(steps=steps)
    killed, bench.output = everything(bench, steps), bench.folder / "undisturbed"
    bench.run(steps=steps, output__rows_per_part=40)
    assert killed == everything(bench, steps)
    assert len(pq.read_table(bench.output / "c")) > 30
