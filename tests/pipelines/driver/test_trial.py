"""`draftline try`."""

import json

from draftline.pipelines.driver.executors import LocalExecutor
from draftline.pipelines.driver.run import Options
from draftline.pipelines.driver.trial import try_job
from tests.pipelines.test_recipe import STEPS, questions


def test_it_gives_the_first_rows_of_a_run_and_leaves_nothing(inline, capsys):
    inline.write("a.jsonl", questions(9))
    try_job(LocalExecutor(inline.loader), inline.config(steps=STEPS), Options(3), as_json=True)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert not inline.output.exists()
    inline.run(steps=STEPS)
    rows = [{"step": step["name"]} | row for step in STEPS for row in inline.rows(step["name"])]
    assert lines == [row for row in rows if row["root_id"] in ("q0", "q1", "q2")]


def test_it_shows_prompts_replies_columns_and_verdicts(inline, capsys):
    inline.write("a.jsonl", questions(2))
    steps = [{"name": "ask", "columns": {"size": "length(content)"}, "keep": "id = 'q0'"}]
    try_job(LocalExecutor(inline.loader), inline.config(steps=steps), Options(5))
    printed = capsys.readouterr().out
    inline.run(steps=steps)
    reply = inline.rows("ask")[1]["content"]
    for text in (
        "ask (generate): 1 of 2 kept",
        "[user] Sum 1",
        "dropped: id = 'q0'",
        f"content: {reply}",
        f"size: {len(reply)}",
    ):
        assert text in printed
