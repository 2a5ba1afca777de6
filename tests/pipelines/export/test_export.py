"""Which rows and columns an export has, and where it may write them."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import DraftlineError, RefusedError
from draftline.pipelines.export.export import export_results
from draftline.pipelines.export.report import write_page
from tests.pipelines.export.support import SOLVE, command, conversation, exported, questions

FIXTURES = Path(__file__).parents[2] / "fixtures"
EVEN = SOLVE | {"keep": "finish_reason = 'stop' AND digit % 2 = 0"}


def test_a_recipe_exports_a_steps_kept_rows(inline):
    inline.write("a.jsonl", questions(9))
    inline.run(steps=[EVEN, {"name": "again", "template": "Why?"}], output__rows_per_part=2)
    kept = [row for row in inline.rows("solve") if row["kept"]]
    assert exported(inline, step="solve") == exported(inline, step="solve", name="x.parquet") == kept
    assert exported(inline) == inline.rows("again")
    inline.output /= "solve"
    assert exported(inline) == kept


def test_where_replaces_keep_and_columns_are_added_to_each_format(inline):
    inline.write("a.jsonl", [*questions(9), {"id": "bad", "question": ""}])
    inline.run(steps=[EVEN], output__rows_per_part=4)
    odd = [row for row in inline.rows("solve") if not row["error_code"] and row["digit"] % 2]
    options = {"where": "digit % 2 = 1", "column": {"level": "input.level", "twice": "2 * digit"}}
    added = [{"level": row["input"]["level"], "twice": 2 * row["digit"]} for row in odd]
    ids = [{"id": f"{row['id']}/{row['index']}"} for row in odd]
    assert len(odd) > 5
    for name in ("x.jsonl", "x.parquet"):
        assert exported(inline, name=name, **options) == list(map(dict.__or__, odd, added))
        assert exported(inline, "table", name=name, **options) == list(map(dict.__or__, ids, added))
        assert exported(inline, "messages", name=name, **options) == [
            key | {"messages": conversation(row)} | own
            for row, key, own in zip(odd, ids, added, strict=True)
            if row["finish_reason"] == "stop"
        ]
    assert len(exported(inline, where="true")) == 36
    digits = exported(inline, "table", column={"content": "digit"}, where="true", unique=True)
    assert [line["content"] for line in digits] == list(
        dict.fromkeys(row["digit"] for row in inline.rows("solve")[:-1])
    )


def test_where_brings_back_no_duplicate_unless_it_asks_for_them(inline):
    inline.write("a.jsonl", [{"id": name, "question": text} for name, text in zip("abc", "xyx", strict=True)])
    inline.run(steps=[{"name": "once", "kind": "dedup", "method": "exact", "keep": "id = 'a'"}])
    for where, ids in {"true": ["a", "b"], "duplicate_of IS NOT NULL": ["c"], "NOT kept": ["b", "c"]}.items():
        assert [line["id"] for line in exported(inline, "table", column={"n": "1"}, where=where)] == ids


def test_a_plain_jobs_table_leaves_out_replies_that_were_cut_off(inline):
    inline.write("a.jsonl", questions(12))
    inline.run(decoding__max_tokens=4)
    whole = [row["id"] for row in inline.rows() if row["finish_reason"] == "stop"]
    assert [line["id"] for line in exported(inline, "table", column={"answer": "content"})] == whole
    assert len(exported(inline, "table", column={"answer": "content"}, where="true")) == 12 > len(whole)
    assert len(exported(inline)) == 12


def test_set_changes_the_time_limit_of_export_publish_and_report(inline, capsys):
    inline.write("a.jsonl", questions(1))
    inline.run()
    endless = "(SELECT count(*) FROM range(100000000000000))"
    for name, sql in (("export", "--column=x="), ("publish", "--column=x="), ("report", "--by=")):
        flags = [name, inline.output, "--to", inline.folder / name, sql + endless]
        assert command(*flags, "--set", "functions.timeout_s=0.3") == 1
        assert "time limit of 0.3 s" in capsys.readouterr().err
    assert command(*flags, "--set", "decoding.n=2") == 2


def test_a_batch_result_needs_a_step_that_generates(inline):
    inline.write("a.jsonl", questions(1))
    inline.run(steps=[SOLVE, {"name": "more", "kind": "compute"}])
    with pytest.raises(RefusedError, match="step more generates nothing; give --step"):
        exported(inline, "openai-batch")


def test_the_flags_take_the_users_functions_and_stop_at_a_failure(inline, capsys):
    inline.write("a.jsonl", questions(3))
    inline.run()
    functions, target = inline.folder / "mine.py", inline.folder / "x.jsonl"
    functions.write_text("def inverse(level: str) -> float:\n    return 1 / (level == 'easy')\n")
    flags = ["export", inline.output, "--to", target, "--functions", functions, "--format", "table"]
    flags += ["--column", "x = inverse(input.level)", "--column", "same=id = 'q0'"]
    flags += ["--column", """parsed='{"a": [1]}'::JSON"""]
    assert command(*flags) == 1
    assert "--column x failed on row 'q1'" in capsys.readouterr().err
    assert not target.exists()
    assert command(*flags, "--where", "input.level = 'easy'") == 0
    assert list(map(json.loads, target.read_text().splitlines())) == [
        {"id": name, "x": 1.0, "same": name == "q0", "parsed": {"a": [1]}} for name in ("q0", "q2")
    ]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--format preference", 2, "needs --by"),
        ("--by score", 2, "--by needs --format preference"),
        ("--prompt text", 2, "--prompt needs --format messages or preference"),
        ("--format table", 2, "needs a --column"),
        ("--where true --where false", 2, "--where is given more than once"),
        ("--format=table --format jsonl", 2, "--format is given more than once"),
        ("--column a=1 --column A=2", 2, "names A twice"),
        ("--column content", 2, "needs a plain name and a value"),
        ("--column text=1", 2, "has a column of that name"),
        ("--format messages --column tools=1", 2, "has a column of that name"),
        ("--format messages --prompt 1", 2, "--prompt must give text"),
        ("--where text", 2, "must be true or false"),
        ("--where nothing", 2, "--where: "),
        ("--step nope", 2, "its steps are solve, again"),
        ("--where false", 1, "row(s) for which --where is not true"),
        ("--format preference --by 1 --step solve --where true", 1, "no line to write"),
    ],
)
def test_a_mistake_gets_its_cause_and_writes_nothing(tmp_path, capsys, flags, status, message):
    for name in ("x.jsonl", "x.parquet"):
        assert command("export", FIXTURES / "format-2/out", "--to", tmp_path / name, *flags.split()) == status
        assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_standard_output_on_a_full_disk_gets_a_message():
    with open("/dev/full", "w") as full:
        line = [sys.executable, "-m", "draftline.cli", "export", FIXTURES / "format-1/out", "--to", "-"]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: cannot write to standard output: No space left on device\n")


def test_a_date_that_python_cannot_hold_is_exported_as_text(inline):
    times = pa.array([0, 253402300800], pa.timestamp("s"))
    pq.write_table(pa.table({"question": ["a", "b"], "when": times}), inline.input / "a.parquet")
    inline.run()
    for values in (
        [line["input"]["when"] for line in exported(inline)],
        [line["when"] for line in exported(inline, "table", column={"when": "input.when"})],
    ):
        assert (values[0], values[1][:11]) == ("1970-01-01T00:00:00", "10000-01-01")


@pytest.mark.parametrize("folder", ["format-1/out", "format-1-alpaca/out", "format-2/out/solve", "format-2/out/again"])
def test_old_folders_export_every_stored_value(tmp_path, folder):
    stored = [row for row in pq.read_table(FIXTURES / folder).to_pylist() if row.get("kept", True)]
    with pytest.raises(DraftlineError, match="incomplete"):
        export_results(str(FIXTURES / folder), str(tmp_path / "x.parquet"))
    rows = pq.read_table(tmp_path / "x.parquet").to_pylist()
    assert len(rows) == len(stored) > 0
    assert all(map(holds, rows, stored))


def holds(value, stored):
    """Whether `value` has all that was stored. Today's rows have more columns."""
    if isinstance(stored, dict):
        return all(holds(value[key], item) for key, item in stored.items())
    return value == stored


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
