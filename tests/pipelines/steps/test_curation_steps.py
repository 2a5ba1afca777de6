import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from draftline.errors import RefusedError
from tests.pipelines.curation.sets import families
from tests.pipelines.curation.tiny_encoders import make_classifier, make_embedder, make_reward_model

TIDES = "How many times does the tide come in on one day at the harbour of a small town?"
MOSS = "Why does moss grow on the north side of a wall more often than on its south side?"


def run_step(bench, records, **step):
    bench.write("a.jsonl", records)
    bench.run(steps=[{"name": "step", **step}], output__max_error_fraction=1)
    return bench.rows("step")


def column(rows, name):
    return [row[name] for row in rows]


def chat(question, system="Be brief.", *more):
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": question}, *more]}


def test_a_recipe_gives_the_same_rows_for_any_parts_and_the_same_samples_without_its_curation(inline, tmp_path):
    texts = families(0, 60, 60)
    inline.write("a.jsonl", [{"id": f"q{n}", "question": text} for n, text in enumerate(texts)])
    (tmp_path / "test.jsonl").write_text(json.dumps({"question": texts[0]}))
    solve = {"name": "solve", "template": "{{ question }}", "decoding": {"n": 3}}
    steps = [
        {"name": "unique", "kind": "dedup"},
        {"name": "clean", "kind": "decontaminate", "against": str(tmp_path / "test.jsonl")},
        solve,
        {"name": "distinct", "kind": "dedup", "method": "exact"},
        {"name": "best", "kind": "select", "by": "score", "fraction": 0.5},
    ]
    outputs = []
    for size in (7, 60):
        inline.output = tmp_path / f"out-{size}"
        inline.run(steps=steps, output__rows_per_part=size)
        outputs.append({step["name"]: inline.rows(step["name"]) for step in steps})
    assert outputs[0] == outputs[1]
    rows = outputs[0]
    for name, reason in {"unique": "duplicate", "clean": "contaminated", "best": "not_selected"}.items():
        assert set(column(rows[name], "drop_reason")) == {None, reason}
    contents = {(row["id"], row["index"]): row["content"] for row in rows["distinct"] if row["kept"]}
    for row in rows["distinct"]:
        assert row["kept"] or contents[row["duplicate_of"], row["duplicate_of_index"]] == row["content"]

    inline.output = tmp_path / "plain"
    inline.run(steps=[solve])
    plain = {(row["id"], row["index"]): row["token_ids"] for row in inline.rows("solve")}
    assert all(row["token_ids"] == plain[row["id"], row["index"]] for row in rows["best"])


def test_rows_without_a_text_are_error_rows(inline):
    records = [{"n": "1", "q": TIDES}, {"n": "x", "q": TIDES}, {"n": "1"}, "{broken", {"n": "1", "q": TIDES.upper()}]
    rows = run_step(inline, records, kind="dedup", text="input.q || CAST(input.n AS INTEGER)")
    assert column(rows, "drop_reason") == [None, "expression_error", "invalid_row", "invalid_row", "duplicate"]
    assert "null" in rows[2]["error_message"] and "line 4" in rows[3]["error_message"]
    assert (rows[4]["duplicate_of"], rows[4]["similarity"]) == ("a.jsonl:1", 1)


@pytest.mark.parametrize(("method", "kept"), [("minhash", [True, True, False, False]), ("exact", [True] * 3 + [False])])
def test_a_conversation_is_compared_by_its_user_turns_or_exactly(inline, method, kept):
    system = families(0, 1, 400)[0]
    records = [chat(TIDES, system), chat(MOSS, system), chat(TIDES), chat(TIDES)]
    assert column(run_step(inline, records, kind="dedup", method=method), "kept") == kept


def test_a_templates_own_wording_makes_no_duplicates(inline):
    inline.write("a.jsonl", [{"topic": topic} for topic in ("tides", "moss", "Tides")])
    template = families(0, 1, 400)[0] + " {{ topic }}."
    inline.run(input__template=template, steps=[{"name": "step", "kind": "dedup"}])
    assert column(inline.rows("step"), "kept") == [True, True, False]


@pytest.mark.parametrize("method", ["minhash", "exact"])
def test_one_question_about_two_images_is_no_duplicate(inline, method):
    for name, colour in {"a": "red", "b": "blue", "c": "red"}.items():
        Image.new("RGB", (4, 4), colour).save(inline.input / f"{name}.png")
    records = [{"prompt": TIDES, "image": f"{name}.png"} for name in "abc"]
    assert column(run_step(inline, records, kind="dedup", method=method), "drop_reason") == [None, None, "duplicate"]


def test_parts_with_no_kept_row(inline):
    inline.write("a.jsonl", [{"prompt": text} for text in (TIDES, MOSS, MOSS)])
    steps = [
        {"name": "few", "kind": "compute", "keep": "input.prompt LIKE 'Why%'"},
        {"name": "unique", "kind": "dedup", "keep": "false"},
        {"name": "best", "kind": "select", "by": 1, "top": 1},
        {"name": "again", "kind": "dedup"},
        {"name": "close", "kind": "dedup", "method": "embedding", "vector": "[1, 2]"},
        {"name": "clean", "kind": "decontaminate", "against": str(inline.input)},
    ]
    assert inline.run(steps=steps, output__rows_per_part=1).state == "complete"
    assert column(inline.rows("unique"), "drop_reason") == ["false", "duplicate"]


def test_vectors_from_the_input(inline):
    vectors = [[1, 0], [0, 1], [0.9, 0.1], [0, 0], None, [1, None], []]
    rows = run_step(inline, [{"v": each} for each in vectors], kind="dedup", method="embedding", vector="input.v")
    assert column(rows, "drop_reason") == [None, None, "duplicate", *["invalid_row"] * 4]


def test_decontaminate_reads_any_test_file_and_holds_a_resume_to_its_items(inline, tmp_path):
    (tests := tmp_path / "tests").mkdir()
    (tests / "a.csv").write_text(f"\ufeffQuestion,answer\r\n,0\r\n{TIDES},2\r\n")
    pq.write_table(pa.Table.from_pylist([{"id": "m/1", **chat(MOSS)}]), tests / "b.parquet")
    step = {"kind": "decontaminate", "against": str(tests)}
    records = [{"prompt": text} for text in (f"Quiz! {TIDES.lower()} Go.", MOSS[:46], MOSS[:36], "Be brief.", None)]
    rows = run_step(inline, records, **step)
    assert column(rows, "contaminated_by") == ["a.csv:2", "b.parquet:m/1", None, None, None]
    assert column(rows, "overlap") == [1, 11 / 18, 8 / 18, 0, None]
    assert rows[0]["contaminated_text"] == TIDES

    step["against"] = shutil.move(tests, str(tmp_path / "moved"))
    assert run_step(inline, records, **step) == rows
    (tmp_path / "moved" / "a.csv").write_text(f"question\n{MOSS}\n")
    with pytest.raises(RefusedError, match="against was"):
        run_step(inline, records, **step)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"problem": "a"}', "set column"),
        ('{"question": "a"}\n{"question": ', "record 2 of test.jsonl cannot be read"),
        ('{"question": {"a": 1}}', "neither text nor a conversation"),
        ('{"question": ""}', "no test item"),
    ],
)
def test_a_test_set_that_would_let_items_through_is_refused(inline, tmp_path, content, message):
    (tmp_path / "test.jsonl").write_text(content)
    with pytest.raises(RefusedError, match=message):
        run_step(inline, [{"prompt": TIDES}], kind="decontaminate", against=str(tmp_path / "test.jsonl"))


def test_select_never_takes_a_row_without_a_value(inline):
    records = [
        {"g": grade, "t": topic} for grade, topic in zip(["9", "10", "nan", None, "x", "1"], "aaaaab", strict=True)
    ]
    rows = run_step(inline, records, kind="select", by="CAST(input.g AS DOUBLE)", per="input.t", top=3)
    assert column(rows, "rank") == [2, 1, None, None, None, 1]
    assert column(rows, "drop_reason") == [None, None, "not_selected", "not_selected", "expression_error", None]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"kind": "select", "by": "input.body", "top": 1}, "by must be a number"),
        ({"kind": "select", "by": 1}, "either top"),
        ({"kind": "select", "by": 1, "top": 1, "fraction": 0.5}, "either top"),
        ({"kind": "dedup"}, "no prompt column; set text"),
        ({"kind": "dedup", "text": "length(input.body)"}, "text must be text"),
        ({"kind": "dedup", "method": "exact", "threshold": 0.9}, "threshold has no effect"),
        ({"kind": "dedup", "method": "embedding"}, "kind: embed"),
        ({"kind": "dedup", "threshold": 80}, "threshold"),
        ({"kind": "embed"}, "model"),
    ],
)
def test_refusals(inline, step, message):
    with pytest.raises(RefusedError, match=message):
        run_step(inline, [{"body": TIDES}], **step)
    assert not inline.output.exists()


def test_embed_then_dedup(inline, tmp_path):
    texts = ["add 2 eggs", "add 3 eggs", "add 2 eggs", TIDES]
    inline.write("a.jsonl", [{"q": text} for text in texts])
    steps = [
        {"name": "embedding", "kind": "embed", "model": str(make_embedder(tmp_path / "e")), "text": "input.q"},
        {"name": "unique", "kind": "dedup", "method": "embedding", "threshold": 0.05},
    ]
    inline.run(steps=steps, output__rows_per_part=2)
    rows = inline.rows("embedding")
    assert column(rows, "drop_reason") == [None, None, None, "prompt_too_long"]
    assert len(rows[0]["embedding"]) == 8 and rows[0]["embedding"] == rows[2]["embedding"]
    assert column(inline.rows("unique"), "kept") == [True, True, False]


def test_classify_holds_a_resume_to_its_model(inline, tmp_path):
    folder, records = make_classifier(tmp_path / "c"), [{"prompt": "moss"}, {"prompt": TIDES}]
    rows = run_step(inline, records, kind="classify", model=str(folder), on_too_long="truncate")
    assert column(rows, "label") == [["sad", "glad"][np.argmax(row["logits"])] for row in rows]
    assert column(rows, "text_truncated") == [False, True]
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("sad", "low"))
    with pytest.raises(RefusedError, match=r"model\.revision was"):
        run_step(inline, records, kind="classify", model=str(folder), on_too_long="truncate")


def test_a_reward_model_scores_given_and_generated_conversations(inline, tmp_path):
    folder, given = make_reward_model(tmp_path / "r"), chat("Hi", "Sys", {"role": "assistant", "content": "Hello"})
    inline.write("a.jsonl", [given])
    reward = {"kind": "classify", "model": str(folder)}
    best = {"name": "best", "kind": "select", "by": "logits[1]", "top": 1}
    steps = [{"name": "given", **reward}, {"name": "reply", "decoding": {"n": 2}}, {"name": "made", **reward}, best]
    inline.run(input__final_assistant="drop", steps=steps)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row in inline.rows("given") + inline.rows("made"):
        messages = [*given["messages"][:2], {"role": "assistant", "content": row["content"] or "Hello"}]
        with torch.no_grad():
            expected = model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits[0].tolist()
        assert row["logits"] == pytest.approx(expected, abs=1e-6)
    rewards = column(inline.rows("made"), "logits")
    assert column(inline.rows("best"), "kept") == [each == max(rewards) for each in rewards]


def test_a_retry_decides_again_for_every_part(inline, tmp_path):
    """The best row fails at first. Once it has a value, it takes the place of a row in another part."""
    fixed, functions = tmp_path / "fixed", tmp_path / "mine.py"
    functions.write_text(
        f"import os\ndef worth(n: int) -> int:\n    assert n < 5 or os.path.exists({str(fixed)!r})\n    return n\n"
    )
    inline.write("a.jsonl", [{"id": str(n), "n": n} for n in range(6)])
    steps = [{"name": "best", "kind": "select", "by": "worth(input.n)", "top": 2}, {"name": "after", "kind": "compute"}]
    settings = {"steps": steps, "functions": [functions], "output__rows_per_part": 2}
    inline.run(**settings)
    assert column(inline.rows("after"), "id") == ["3", "4"]
    fixed.touch()
    inline.run(**settings, retry_failed=True)
    assert column(inline.rows("best"), "rank") == [6, 5, 4, 3, 2, 1]
    assert column(inline.rows("after"), "id") == ["4", "5"]


@pytest.mark.parametrize("step", [{"kind": "dedup"}, {"kind": "decontaminate", "against": "test.jsonl"}])
def test_a_judges_yes_is_not_taken_for_the_rows_text(inline, step, monkeypatch):
    monkeypatch.chdir(inline.folder)
    (inline.folder / "test.jsonl").write_text(json.dumps({"question": TIDES}))
    inline.write("a.jsonl", [{"question": MOSS}])
    judge = {"name": "judge", "template": "Right?", "decoding": {"strategy": "score"}, "continuations": ["Yes"]}
    with pytest.raises(RefusedError, match=r"judge only scores.* text: solve.content"):
        inline.run(steps=[{"name": "solve"}, judge, {"name": "last", **step}])
    inline.run(steps=[{"name": "solve"}, judge, {"name": "last", "text": "solve.content", **step}])
