"""`compute`, `explode`, `gather` and `union`, checked against plain Python over the dice engine's rolls."""

import json
import random
import time
from collections import defaultdict

import pytest

from draftline import JobConfig, RefusedError
from draftline.pipelines.driver.preview import preview_job
from draftline.pipelines.driver.run import Options
from tests.pipelines.test_recipe import drawn, everything, questions


def parity(reply: str) -> int:
    if reply.startswith("7"):
        raise ValueError("seven")
    return int(reply[0]) % 2


def doubled_parity(reply: str) -> int:
    if reply.startswith("7"):
        raise ValueError("seven")
    return int(reply[0]) * 3 % 2


doubled_parity.__name__ = "parity"

EVERY_KIND = [
    {
        "name": "clean",
        "kind": "compute",
        "columns": {"words": "string_split(input.question, ' ')"},
        "keep": "id <> 'q3'",
    },
    {"name": "word", "kind": "explode", "items": "words"},
    {"name": "a", "template": "{{ word.item }}", "decoding": {"n": 2}, "columns": {"odd": "parity(content)"}},
    {
        "name": "b",
        "from": "word",
        "template": "Again {{ word.item }}",
        "keep": "index > 0",
        "until": {"kept": 1, "max_n": 2},
    },
    {
        "name": "pair",
        "kind": "union",
        "from": ["a", "b"],
        "columns": {"best": "first_value(index) OVER (PARTITION BY id ORDER BY length(content) % 2)"},
    },
    {"name": "whole", "kind": "gather", "by": "clean", "columns": {"joined": "string_agg(step || content, ' ')"}},
    {"name": "last", "template": "{{ question }}: {{ whole.joined }}"},
]


def test_a_compute_step_keeps_ids_and_replies_and_changes_no_later_sample(inline):
    inline.write("a.jsonl", [row | {"decoding": {"n": 3}} for row in questions(6)])
    solve, judge = {"name": "solve"}, {"name": "judge", "template": "{{ solve.content }}?"}
    before = inline.run(steps=[solve, judge])
    expected = everything(inline, [solve, judge])
    drawn(inline)
    first = {"name": "first", "kind": "compute", "columns": {"size": "length(input.question)"}}
    check = {"name": "between", "kind": "compute", "columns": {"longer": "length(content) + size"}}
    inline.output = inline.folder / "inserted"
    report = inline.run(steps=[first, solve, check, judge], reuse=before.output)

    assert (drawn(inline), len(inline.loader.read("loads"))) == ([], 1)
    same = ("id", "index", "content", "token_ids", "prompt_token_ids")
    for name, step in (("solve", "solve"), ("solve", "between"), ("judge", "judge")):
        assert [[row[key] for key in same] for row in inline.rows(step)] == [
            [row[key] for key in same] for row in expected[name]
        ]
    assert [row["longer"] for row in inline.rows("between")] == [len(row["content"]) + 5 for row in expected["solve"]]
    assert report.generated_tokens == before.generated_tokens


def test_a_recipe_with_no_model_gives_each_dropped_row_its_reason(inline):
    inline.write("a.jsonl", [{"id": n, "n": n} for n in range(6)] + ["{broken"])
    step = {"name": "some", "kind": "compute", "keep": "input.n > 1 AND input.n % 2 = 0"}
    report = inline.run(model=None, steps=[step])
    reasons = ["input.n > 1", "input.n > 1", None, "input.n % 2 = 0", None, "input.n % 2 = 0", "invalid_row"]
    assert [row["drop_reason"] for row in inline.rows("some")] == reasons
    assert (report.rows_kept, report.errors, report.drop_reasons["input.n > 1"]) == (2, {"invalid_row": 1}, 2)
    assert not inline.loader.read("loads")


def test_explode_accounts_for_empty_and_overlong_lists(inline):
    lists = {"two": ["x", "y"], "none": [], "null": None, "many": ["a"] * 4, "one": ["z"]}
    inline.write("a.jsonl", [{"id": key, "parts": value} for key, value in lists.items()])
    steps = [
        {"name": "each", "kind": "explode", "items": "input.parts", "max_items": 3},
        {"name": "ask", "template": "{{ each.item }}"},
    ]
    report = inline.run(steps=steps)
    assert [(row["id"], row["index"], row["item"], row["drop_reason"]) for row in inline.rows("each")] == [
        ("two", 0, "x", None),
        ("two", 1, "y", None),
        ("none", 0, None, "no_items"),
        ("null", 0, None, "no_items"),
        ("many", 0, None, "invalid_row"),
        ("one", 0, "z", None),
    ]
    assert "more than max_items (3)" in inline.rows("each")[4]["error_message"]
    assert [row["id"] for row in inline.rows("ask")] == ["two/0", "two/1", "one/0"]
    assert (report.steps["each"].rows_done, report.steps["each"].rows_failed) == (5, 1)


def test_gather_joins_in_the_order_of_the_indices(inline):
    inline.write("a.jsonl", [{"id": n, "parts": [f"p{k}" for k in range(size)]} for n, size in enumerate([12, 0, 2])])
    steps = [
        {"name": "each", "kind": "explode", "items": "input.parts"},
        {"name": "ask", "template": "{{ each.item }}", "decoding": {"n": 2}},
        {"name": "pairs", "kind": "gather", "by": "each", "columns": {"pair": "string_agg(content, '+')"}},
        {"name": "whole", "kind": "gather", "by": "input", "columns": {"line": "string_agg(item || '=' || pair, ' ')"}},
    ]
    inline.run(steps=steps)
    replies = defaultdict(list)
    for row in inline.rows("ask"):
        replies[row["id"]].append(row["content"])
    lines = [
        " ".join(f"p{k}=" + "+".join(replies[f"{n}/{k}"]) for k in range(size)) for n, size in enumerate([12, 0, 2])
    ]
    assert [(row["id"], row["line"], row["drop_reason"]) for row in inline.rows("whole")] == [
        ("0", lines[0], None),
        ("1", None, "no_descendants"),
        ("2", lines[2], None),
    ]


def test_a_judge_sees_the_replies_of_two_models(inline, tiny):
    inline.write("a.jsonl", questions(5))
    rival = "coalesce(lead(content) OVER (PARTITION BY id), lag(content) OVER (PARTITION BY id))"
    steps = [
        {"name": "small", "keep": "id <> 'q0'", "columns": {"size": "length(content)"}},
        {"name": "large", "from": "input", "model": tiny(num_hidden_layers=1), "decoding": {"seed": 1}},
        {
            "name": "pair",
            "kind": "union",
            "from": ["small", "large"],
            "columns": {"rival": rival},
            "keep": "rival IS NOT NULL",
        },
        {"name": "judge", "template": "{{ pair.step }}: {{ pair.content }} or {{ pair.rival }}"},
    ]
    inline.run(steps=steps)
    small, large, pair, judge = everything(inline, steps).values()
    expected = [("q0", 0, "large", large[0]["token_ids"], None)]
    for one, other in zip(small[1:], large[1:], strict=True):
        expected += [
            (one["id"], 0, "small", one["token_ids"], one["size"]),
            (one["id"], 1, "large", other["token_ids"], None),
        ]
    assert [(row["id"], row["index"], row["step"], row["token_ids"], row["size"]) for row in pair] == expected
    assert (
        json.loads(judge[1]["prompt_messages"])[0]["content"]
        == f"large: {large[1]['content']} or {small[1]['content']}"
    )


def test_every_kind_together_is_the_same_for_any_part_size_lost_parts_and_reuse(inline, capsys):
    inline.write("a.jsonl", questions(16))
    first = inline.run(steps=EVERY_KIND, functions=[parity], output__rows_per_part=16)
    expected = everything(inline, EVERY_KIND)
    assert {row["error_code"] for row in expected["a"]} == {None, "function_error"}
    assert first.rows_kept == 15

    inline.output, rng = inline.folder / "small", random.Random(0)
    for _ in range(2):
        inline.run(steps=EVERY_KIND, functions=[parity], output__rows_per_part=3)
        assert everything(inline, EVERY_KIND) == expected
        for part in rng.sample(sorted(inline.output.glob("*/part-*")), 10):
            part.unlink()
    with pytest.raises(RefusedError, match="the functions are missing or have changed"):
        inline.run(steps=EVERY_KIND, functions=[doubled_parity])

    drawn(inline)
    inline.output = inline.folder / "other-function"
    inline.run(steps=EVERY_KIND, functions=[doubled_parity], reuse=first.output)
    assert (everything(inline, EVERY_KIND), drawn(inline)) == (expected, [])

    capsys.readouterr()
    preview_job(inline.config(steps=EVERY_KIND, output__path=None), Options(functions=[parity]))
    assert "[user]Sum 0: [whole.joined]" in capsys.readouterr().out


def test_both_executors_give_the_same_rows(inline, ray_cluster):
    inline.write("a.jsonl", questions(8))
    inline.run(steps=EVERY_KIND, functions=[parity])
    expected = everything(inline, EVERY_KIND)
    inline.output, inline.on_ray = inline.folder / "on-ray", True
    inline.run(steps=EVERY_KIND, functions=[parity], output__rows_per_part=3)
    assert everything(inline, EVERY_KIND) == expected


@pytest.mark.parametrize("seed", range(3))
def test_columns_verdicts_and_prompts_depend_on_no_part_size_limit_or_time_zone(inline, monkeypatch, seed):
    rng = random.Random(seed)
    rows = [
        {
            "id": n,
            "answer": rng.choice([4, 4, 2.5] if n > 5 else [4]),
            "meta": {rng.choice("ab"): n},
            "at": f"2024-01-0{1 + n % 9} 23:30:00+00",
        }
        for n in range(14)
    ]
    inline.write("a.jsonl", rows)
    columns = {
        "grade": "length(content) % 2",
        "first": "first_value(index) OVER (PARTITION BY id ORDER BY grade)",
        "running": "sum(score) OVER (PARTITION BY id ORDER BY grade ROWS BETWEEN 1 PRECEDING AND CURRENT ROW)",
        "seen": "string_agg(DISTINCT left(content, 1), '') OVER (PARTITION BY root_id)",
        "day": "input.at::TIMESTAMPTZ::DATE::VARCHAR",
        "shown": "input.answer::VARCHAR",
    }
    steps = [
        {
            "name": "a",
            "template": "{{ answer }} {{ meta }}",
            "decoding": {"n": 5, "seed": seed},
            "columns": columns,
            "keep": "index = first",
        },
        {"name": "b", "template": "{{ answer }} {{ meta }}"},
    ]
    runs = []
    for number, (limit, zone) in enumerate([(None, "UTC"), (None, "Asia/Tokyo"), (rng.randint(2, 6), "America/Lima")]):
        inline.output = inline.folder / f"out-{number}"
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            inline.run(steps=steps, limit=limit, output__rows_per_part=rng.randint(1, 14))
        time.tzset()
        runs.append(everything(inline, steps))
    assert runs[1] == runs[0]
    assert runs[2] == {name: rows[: len(runs[2][name])] for name, rows in runs[0].items()}
    prompts = [json.loads(row["prompt_messages"])[0]["content"] for row in runs[0]["b"]]
    assert prompts == [f"{row['answer']} {row['meta']}" for row in rows]


def test_a_json_column_reaches_a_later_template_as_its_value(inline):
    inline.write("a.jsonl", [{"reply": '{"grade": 3}'}, {"reply": '{"grade": 0}'}, {"reply": "no"}])
    steps = [
        {"name": "rate", "kind": "compute", "columns": {"result": "TRY_CAST(input.reply AS JSON)"}},
        {"name": "ask", "template": "{% if rate.result and rate.result.grade %}good{% else %}bad{% endif %}"},
    ]
    inline.run(steps=steps)
    assert [json.loads(row["prompt_messages"])[0]["content"] for row in inline.rows("ask")] == ["good", "bad", "bad"]


def test_by_default_a_reply_that_was_cut_off_goes_no_further(inline):
    inline.write("a.jsonl", questions(12))
    inline.run(steps=[{"name": "a", "decoding": {"max_tokens": 4}}, {"name": "b", "template": "{{ a.content }}"}])
    rows = inline.rows("a")
    assert {(row["finish_reason"], row["drop_reason"]) for row in rows} == {("stop", None), ("length", "cut_off")}
    assert [row["root_id"] for row in inline.rows("b")] == [row["id"] for row in rows if row["finish_reason"] == "stop"]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"name": "range"}, "step range: that name has a meaning of its own"),
        ({"name": "self"}, "has a meaning of its own"),
        ({"name": "Score"}, "has a meaning of its own"),
        ({"name": "content"}, "has a meaning of its own"),
        ({"from": ["a", "b"]}, "step c: from: give one step's name; .*kind: union"),
        ({"keep": "score > -1"}, "would generate a new reply for every row; set kind: compute"),
        ({"kind": "filter"}, "kind must be one of generate, compute"),
        ({"kind": "compute", "template": "x"}, "step c: unknown setting 'template'"),
        ({"kind": "explode"}, "step c: items: Field required"),
        ({"kind": "gather", "by": "c"}, "by must be one of input, a, b, not 'c'"),
        ({"kind": "union", "from": ["a", "b"]}, "made from the same rows"),
        ({"kind": "union", "from": ["a", "a"]}, "names a step twice"),
        ({"kind": "union", "from": "a"}, "step c: from: "),
    ],
)
def test_a_step_that_cannot_be_meant_is_refused_at_once(step, message):
    with pytest.raises(RefusedError, match=message):
        JobConfig.parse({"model": "m", "steps": [{"name": "a"}, {"name": "b"}, {"name": "c"} | step]})
