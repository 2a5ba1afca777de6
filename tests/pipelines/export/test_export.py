"""Export's formats and targets, `--verify`, and the report page."""

import json
import os
import shutil
import threading
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import pyarrow.parquet as pq
import pytest

from draftline import DraftlineError, RefusedError
from draftline.decoding.types import ToolCall
from draftline.pipelines.export.export import export_results
from draftline.pipelines.export.report import write_page
from draftline.pipelines.export.status import duration, read_report
from tests.pipelines.test_recipe import EXPLAIN, JUDGE, SOLVE, drawn, questions

JUDGED = [{"name": "solve", "decoding": {"n": 4, "max_tokens": 6}}, JUDGE | {"continuations": ["Yes", "No"]}]
JUDGED[1]["keep"] = "index = 0"


def exported(bench, *arguments, name="export.jsonl", **options):
    target = bench.folder / name
    export_results(str(bench.output), str(target), *arguments, **options)
    if name.endswith(".parquet"):
        return pq.read_table(target).to_pylist()
    return [json.loads(line) for line in target.read_text().splitlines()]


def user(row):
    return {"role": "user", "content": row["input"]["question"]}


def assistant(row):
    return {"role": "assistant", "content": row["text"]}


def test_a_recipe_exports_a_steps_kept_rows(inline):
    inline.write("a.jsonl", questions(9))
    inline.run(steps=[SOLVE, EXPLAIN], output__rows_per_part=2)
    kept = [row for row in inline.rows("solve") if row["kept"]]
    assert exported(inline, step="solve") == exported(inline, step="solve", name="x.parquet") == kept
    assert exported(inline) == inline.rows("explain")
    conversations = [
        [user(first), assistant(first), {"role": "user", "content": "Why?"}, assistant(second)]
        for first, second in zip(kept, inline.rows("explain"), strict=True)
    ]
    assert [line["messages"][1:] for line in exported(inline, "messages")] == conversations
    assert exported(inline, "messages", name="x.parquet") == exported(inline, "messages")
    inline.output /= "solve"
    assert exported(inline) == kept


def test_messages_leave_out_and_count_what_is_cut_off_failed_or_repeated(inline, capsys):
    inline.write("a.jsonl", [{"question": "Same"}] * 10 + [{"question": ""}])
    inline.run(decoding={"n": 4, "max_tokens": 3})
    whole = [row for row in inline.rows() if row["finish_reason"] == "stop"]
    capsys.readouterr()
    assert exported(inline, "messages") == [{"id": row["id"], "messages": [user(row), assistant(row)]} for row in whole]
    assert (
        f"Left out 1 error row(s)\nLeft out {40 - len(whole)} reply(ies) that were cut off" in capsys.readouterr().err
    )
    texts = [line["messages"][-1]["content"] for line in exported(inline, "messages", unique=True)]
    assert texts == list(dict.fromkeys(row["text"] for row in whole))
    assert len(texts) < len(whole)


def test_preference_pairs_take_the_reply_from_one_step_and_the_rank_from_another(inline):
    inline.write("a.jsonl", questions(30))
    inline.run(steps=JUDGED)
    verdicts = {row["id"]: row["p"] for row in inline.rows("judge") if row["index"] == 0}

    def pairs(value):
        for question in questions(30):
            rows = [r for r in inline.rows("solve") if r["id"] == question["id"] and r["finish_reason"] == "stop"]
            if rows and value(best := max(rows, key=value)) > value(worst := min(rows, key=value)):
                turns = {"prompt": [user(best)], "chosen": [assistant(best)], "rejected": [assistant(worst)]}
                yield from [{"id": best["id"], **turns}] if best["text"] != worst["text"] else []

    by_verdict = list(pairs(lambda row: verdicts[f"{row['id']}/{row['index']}"]))
    assert exported(inline, "preference", reply="solve", by="p") == by_verdict
    assert exported(inline, "preference", reply="solve", by="p", name="x.parquet") == by_verdict
    assert exported(inline, "preference", step="solve") == list(pairs(lambda row: row["score"]))
    assert exported(inline, "preference", reply="solve", by="-length(solve.text)") == list(
        pairs(lambda row: -len(row["text"]))
    )
    assert len(by_verdict) > 10
    assert exported(inline, "preference", step="solve", by="1") == []
    for options, message in [
        ({}, "only scores; add --reply solve"),
        ({"reply": "nope"}, "--reply must name a step"),
        ({"step": "nope"}, "its steps are solve, judge"),
        ({"reply": "solve", "by": "text"}, "must give a number"),
        ({"reply": "solve", "by": "(SELECT 1 FROM 'a.csv')"}, "cannot read"),
    ]:
        with pytest.raises(RefusedError, match=message):
            exported(inline, "preference", **options)


def test_tools_calls_and_reasoning_are_exported_as_trainers_and_batch_readers_take_them(inline, monkeypatch, tmp_path):
    import datasets
    from openai.types.chat import ChatCompletion

    def finish(self, request, result):
        calls = [ToolCall(name=request.id, arguments=json.dumps({f"{request.id}_x": 1}))]
        reply = replace(result.candidates[0], content="", reasoning="Hm.", tool_calls=calls)
        return replace(result, candidates=[reply], prompt_messages=request.prompt_messages)

    monkeypatch.setattr("draftline.prompts.rows.RowEncoder.finish", finish)
    inline.model = shutil.copytree(inline.model, tmp_path / "with-tools")
    template = inline.model / "chat_template.jinja"
    template.write_text("{{ tools | tojson }}" + template.read_text())
    tools = {
        name: [{"type": "function", "function": {"name": name, "parameters": {f"{name}_x": {}}}}] for name in ("a", "b")
    }
    inline.write("a.jsonl", [{"id": name, "prompt": "Hi", "tools": tools[name]} for name in tools])
    inline.run()
    call = {"type": "function", "function": {"name": "b", "arguments": {"b_x": 1}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    expected = {"id": "b", "messages": [{"role": "user", "content": "Hi"}, reply], "tools": tools["b"]}
    assert exported(inline, "messages")[1] == expected
    flat = exported(inline, "messages", name="export.parquet")[1]
    assert json.loads(flat["tools"]) == tools["b"]
    assert json.loads(flat["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {"b_x": 1}
    for read, name in ((datasets.Dataset.from_json, "export.jsonl"), (datasets.Dataset.from_parquet, "export.parquet")):
        loaded = read(str(tmp_path / name), cache_dir=str(tmp_path / "cache"))
        assert (loaded.column_names, loaded[1]["messages"][1]["reasoning_content"]) == (list(expected), "Hm.")

    body = {"messages": expected["messages"][:1], "tools": tools["b"]}
    inline.write("a.jsonl", [{"custom_id": "b", "url": "/v1/chat/completions", "body": body}])
    inline.output = tmp_path / "batch"
    inline.run()
    assert exported(inline, "messages") == [expected]
    [choice] = ChatCompletion.model_validate(exported(inline, "openai-batch")[0]["response"]["body"]).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("tool_calls", '{"b_x": 1}')


def test_a_continued_turn_is_exported_whole(inline):
    inline.write("a.jsonl", [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]}])
    inline.run(input__final_assistant="continue")
    [line], [row] = exported(inline, "messages"), inline.rows()
    assert [turn["content"] for turn in line["messages"]] == ["Hi", "So" + row["text"]]


def test_export_never_writes_over_what_the_job_needs(inline):
    inline.write("a.jsonl", questions(2))
    inline.run()
    prompts = (inline.input / "a.jsonl").read_text()
    (inline.folder / "link.jsonl").symlink_to(inline.input / "a.jsonl")
    (inline.folder / "alias").symlink_to(inline.output)
    os.link(inline.input / "a.jsonl", inline.folder / "hard.jsonl")
    for name, message in {
        "in/a.jsonl": "inside the job's input",
        "in/new.jsonl": "inside the job's input",
        "link.jsonl": "inside the job's input",
        "hard.jsonl": "holds the job's input",
        "alias/part-000000.parquet": "inside the job's folder",
        "x.csv": r"the formats are JSON Lines \(.jsonl\) and Parquet",
        "x.jsonl.gz": "cannot write .gz",
    }.items():
        with pytest.raises(RefusedError, match=message):
            exported(inline, name=name)
    with pytest.raises(RefusedError, match="inside the job's input"):
        write_page(str(inline.output), str(inline.input / "a.jsonl"))
    assert (os.listdir(inline.input), (inline.input / "a.jsonl").read_text()) == (["a.jsonl"], prompts)

    inline.output = inline.folder / "from-a-glob"
    inline.run(input__paths=[f"{inline.input}/a*.jsonl"])
    with pytest.raises(RefusedError, match="would be read too"):
        exported(inline, name="in/all.jsonl")
    assert len(exported(inline, name="in/results.jsonl")) == 2


def test_links_pipes_and_standard_output_are_written_through(inline, capfd):
    inline.write("a.jsonl", questions(2))
    inline.run()
    link, pipe, received = inline.folder / "link.jsonl", inline.folder / "pipe", []
    link.symlink_to(inline.folder / "real.jsonl")
    assert (exported(inline, name="link.jsonl"), link.is_symlink()) == (inline.rows(), True)
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    export_results(str(inline.output), str(pipe))
    reader.join(60)
    assert (received, pipe.is_fifo()) == ([link.read_text()], True)
    capfd.readouterr()
    export_results(str(inline.output), "-")
    assert capfd.readouterr().out == link.read_text()


def test_damage_inside_a_part_is_found_and_mended_by_verify(inline):
    inline.write("a.jsonl", questions(200))
    inline.run(output__rows_per_part=100)
    rows, part = inline.rows(), inline.parts()[1]
    sound = part.read_bytes()
    pages_end = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")
    for start in range(4, pages_end - 500, 250):
        part.write_bytes(sound[:start] + bytes(500) + sound[start + 500 :])
        assert read_report(inline.output).state == "complete"
        assert read_report(inline.output, verify=True).problems == [
            "part-000001.parquet is damaged; running the job again with --verify replaces it"
        ]
    with pytest.raises(DraftlineError, match="is damaged"):
        exported(inline)
    assert not (inline.folder / "export.jsonl").exists()
    drawn(inline)
    assert inline.run(verify=True).state == "complete"
    assert (inline.rows(), len(drawn(inline))) == (rows, 100)


def test_the_summary_warns_projects_and_shows_escapes_spelled_out(inline, capsys):
    bad = {"id": "b", "question": "x", "decoding": {"\x1b]0;title\x07": 1}}
    inline.write("a\x1b[2J.jsonl", [{"id": "\x1b[31m", "question": "x"}, bad, *questions(98)])
    report = inline.run(limit=10, decoding__max_tokens=2)
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed
    assert r"a\x1b[2J.jsonl line 2" in printed
    assert f"{report.finish_reasons['length']} of 9 replies" in printed
    assert "rows/s" in printed
    assert f"the whole input would take about {duration(report.seconds / 10 * 100)} (100 rows)" in printed


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_has_each_steps_figures_and_keeps_text_as_text(inline):
    attack = "</pre><script>alert(1)</script><img src=//127.0.0.1/x> {{ 7 * 7 }}"
    inline.write("a.jsonl", [{"id": f'">{attack}{n}', "question": attack} for n in range(30)] + [{"id": attack}])
    inline.run(steps=JUDGED, output__rows_per_part=7)
    write_page(str(inline.output))
    page = Page((inline.output / "_report.html").read_text())
    assert (page.tags["section"], page.tags["article"], page.tags["script"], page.tags["img"]) == (2, 18, 0, 0)
    assert [value for name, value in page.attributes if name in ("src", "href")] == ["data:,"]
    assert attack in page.text
    assert "invalid_row: 1 row(s)" in page.text
    rows = inline.rows("solve")[:-1]
    assert f"{120 - len({row['text'] for row in rows})} repeat an earlier text" in page.text
    titles = [value for name, value in page.attributes if name == "title"]
    lengths = Counter(len(row["token_ids"]) for row in rows)
    assert titles[:6] == [f"{size}: {lengths[size]}, of which {lengths[size]} kept" for size in range(1, 7)]
    best = max(rows, key=lambda row: row["score"])
    assert page.text.split("Best rows by score")[1].strip().startswith(f"{best['id']}, index {best['index']}")
    assert read_report(inline.output).state == "complete"
