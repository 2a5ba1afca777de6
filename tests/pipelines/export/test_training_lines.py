"""Conversations and preference pairs, as `datasets` loads them and chat templates render them."""

import json
import shutil
from pathlib import Path

import pytest

from draftline import DraftlineError, RefusedError
from draftline.pipelines.export.export import export_results
from draftline.pipelines.export.json_lines import with_type_hints, write_json_lines
from tests.chat_models import CLOCK, TEMPLATE, TIDE, make_model, make_tokenizer
from tests.pipelines.export.support import (
    JUDGE,
    SOLVE,
    assistant,
    conversation,
    exported,
    loaded,
    questions,
    script,
    user,
)

FIXTURES = Path(__file__).parents[2] / "fixtures"
THOUGHT = "<think>\nThe moon.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Bergen"}}\n</tool_call>'
SHOWS_REASONING = TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.KEY %}<think>\n{{ message.KEY }}\n</think>\n\n{% endif %}{{ message.content }}",
)
CONTENT_ONLY = TEMPLATE.replace("message.tool_calls is defined", "false")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("thinker"), "byte_level")


@pytest.fixture
def thinker(inline, weights, monkeypatch):
    """`thinker(template, say)` gives the bench a model with that chat template, which replies `say(id, index)`."""

    def use(template, say, name="thinker"):
        tokenizer = make_tokenizer("byte_level", template + "{# <tool_call> #}")
        inline.model = shutil.copytree(weights, inline.folder / name)
        tokenizer.save_pretrained(inline.model)
        script(monkeypatch, tokenizer, say)
        return tokenizer

    return use


def rendered(tokenizer, line):
    """As TRL's trainers render it."""
    options = line.get("chat_template_kwargs", {})
    return tokenizer.apply_chat_template(line["messages"], tools=line.get("tools"), tokenize=False, **options)


def test_messages_leave_out_and_count_what_is_cut_off_failed_or_repeated(inline, capsys):
    inline.write("a.jsonl", [{"question": "Same"}] * 10 + [{"question": ""}])
    inline.run(decoding={"n": 4, "max_tokens": 3}, output__rows_per_part=3)
    whole = [row for row in inline.rows() if row["finish_reason"] == "stop"]
    capsys.readouterr()
    lines = [{"id": f"{row['id']}/{row['index']}", "messages": conversation(row)} for row in whole]
    assert exported(inline, "messages") == lines
    printed = capsys.readouterr().err
    assert f"Left out 1 error row(s)\nLeft out {40 - len(whole)} reply(ies) that were cut off" in printed
    assert exported(inline, "messages", name="x.parquet") == lines
    texts = [line["messages"][-1]["content"] for line in exported(inline, "messages", unique=True)]
    assert texts == list(dict.fromkeys(row["text"] for row in whole))
    assert len(texts) < len(whole)


def test_a_conversation_is_left_out_if_any_generated_turn_was_cut_off(inline):
    inline.write("a.jsonl", questions(40))
    short = {"decoding": {"max_tokens": 6}, "keep": "true"}
    inline.run(
        steps=[
            {"name": "first"} | short,
            {"name": "aside", "template": "Grade it.", "decoding": {"max_tokens": 1}, "keep": "true"},
            {"name": "ask", "template": "Ask about {{ first.content }}"} | short,
            {"name": "second", "history": "first", "template": "{{ ask.content }}"} | short,
        ]
    )
    expected = []
    for row in inline.rows("second"):
        turns = [row["input"]["first"], row["input"]["ask"], row]
        by_chance = row["input"]["aside"]["finish_reason"] == "length" and row["input"]["aside"]["text"] in [
            turn["text"] for turn in turns[:2]
        ]
        if all(turn["finish_reason"] == "stop" for turn in turns) and not by_chance:
            expected.append([row["input"]["question"], *(turn["text"] for turn in turns)])
    assert [[turn["content"] for turn in line["messages"]] for line in exported(inline, "messages")] == expected
    assert 5 < len(expected) < sum(row["finish_reason"] == "stop" for row in inline.rows("second"))


def test_prompt_replaces_the_first_user_turn_and_one_reply_keeps_its_rows_id(inline):
    inline.write("a.jsonl", questions(3))
    inline.run(input__template="{{ question }} Think like a teacher.", input__system="Be brief.")
    system = {"role": "system", "content": "Be brief."}
    assert exported(inline, "messages", prompt="CASE WHEN id != 'q1' THEN input.question END") == [
        {"id": row["id"], "messages": [system, *conversation(row)]} for row in inline.rows()[::2]
    ]


def test_a_continued_turn_is_exported_whole(inline):
    inline.write("a.jsonl", [{"messages": [user("Hi"), assistant("So")]}])
    inline.run(input__final_assistant="continue")
    [line], [row] = exported(inline, "messages"), inline.rows()
    assert [turn["content"] for turn in line["messages"]] == ["Hi", "So" + row["text"]]


def test_preference_pairs_take_the_reply_from_one_step_and_the_rank_from_another(inline):
    inline.write("a.jsonl", questions(30))
    inline.run(steps=[SOLVE, {"name": "same", "kind": "compute"}, JUDGE])
    verdicts = {row["id"]: row["p"] for row in inline.rows("judge") if row["index"] == 0}

    def pairs(value):
        for question in questions(30):
            rows = [r for r in inline.rows("solve") if r["id"] == question["id"] and r["finish_reason"] == "stop"]
            if rows and value(best := max(rows, key=value)) > value(worst := min(rows, key=value)):
                (prompt, chosen), (_, rejected) = conversation(best), conversation(worst)
                if chosen != rejected:
                    yield {"id": best["id"], "prompt": [prompt], "chosen": [chosen], "rejected": [rejected]}

    by_verdict = list(pairs(lambda row: verdicts[f"{row['id']}/{row['index']}"]))
    assert len(by_verdict) > 10
    assert exported(inline, "preference", by="p") == exported(inline, "preference", reply="same", by="p") == by_verdict
    assert exported(inline, "preference", reply="solve", by="p", name="x.parquet") == by_verdict
    assert exported(inline, "preference", step="same", by="score") == list(pairs(lambda row: row["score"]))
    assert exported(inline, "preference", by="-length(solve.text)") == list(pairs(lambda row: -len(row["text"])))
    assert exported(inline, "messages") == exported(inline, "messages", step="solve")
    with pytest.raises(DraftlineError, match=r"no line to write.*replies tie"):
        exported(inline, "preference", by="1")
    for options, message in [
        ({"reply": "nope", "by": "p"}, "--reply must name a step"),
        ({"by": "text"}, "must give a number"),
        ({"by": "(SELECT 1 FROM 'a.csv')"}, "cannot read"),
    ]:
        with pytest.raises(RefusedError, match=message):
            exported(inline, "preference", **options)


@pytest.mark.parametrize("votes", [1, 3])
def test_two_models_replies_are_paired_by_their_judge(inline, tiny, votes):
    inline.write("a.jsonl", questions(20))
    other = {
        "other": "max(content) OVER (PARTITION BY id ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING EXCLUDE CURRENT ROW)"
    }
    inline.run(
        steps=[
            {"name": "small"},
            {"name": "large", "from": "input", "model": tiny("qwen3"), "decoding": {"seed": 5}},
            {"name": "two", "kind": "union", "from": ["small", "large"], "columns": other},
            {
                "name": "judge",
                "template": "Rate {{ two.content }} beside {{ two.other }}",
                "decoding": {"n": votes},
                "columns": {"grade": "left(content, 1)::INTEGER"},
            },
        ]
    )
    expected = []
    for small, large in zip(inline.rows("small"), inline.rows("large"), strict=True):
        grades = [sum(r["grade"] for r in inline.rows("judge") if r["id"] == f"{small['id']}/{n}") for n in (0, 1)]
        if grades[0] != grades[1] and small["text"] != large["text"]:
            expected.append([small["text"], large["text"]][:: 1 if grades[0] > grades[1] else -1])
    if votes > 1:  # the judge's own replies could be paired too
        with pytest.raises(RefusedError, match="add --reply with one of two, judge"):
            exported(inline, "preference", by="grade")
    pairs = exported(inline, "preference", by="grade", reply="two" if votes > 1 else None)
    assert [[line[side][0]["content"] for side in ("chosen", "rejected")] for line in pairs] == expected
    assert len(expected) > 10


@pytest.mark.parametrize(
    ("template", "keys"),
    [
        (SHOWS_REASONING.replace("KEY", "reasoning_content"), {"reasoning_content", "tool_calls"}),
        (SHOWS_REASONING.replace("KEY", "reasoning"), {"reasoning", "tool_calls"}),
        (TEMPLATE, {"tool_calls"}),
        (CONTENT_ONLY, set()),
    ],
    ids=["fields", "another key", "calls only", "content only"],
)
def test_an_export_rendered_by_its_models_template_gives_back_what_was_generated(inline, thinker, template, keys):
    said = {"call": THOUGHT + CALL, "answer": THOUGHT + "At noon.", "plain": "At one."}
    tokenizer = thinker(template, lambda row_id, index: said[row_id])
    tools = {"call": [TIDE, CLOCK], "answer": [CLOCK], "plain": None}
    inline.write("a.jsonl", [{"id": name, "prompt": "When?", "tools": tools[name]} for name in said])
    inline.run()
    prompts = [tokenizer.decode(row["prompt_token_ids"]) for row in inline.rows()]
    assert exported(inline, "messages")[0]["messages"][1].keys() == {"role", "content", *keys}
    exported(inline, "messages", name="export.parquet")
    for name in ("export.jsonl", "export.parquet"):
        assert [rendered(tokenizer, line) for line in loaded(inline.folder / name)] == [
            f"{prompt}{text}<|im_end|>\n" for prompt, text in zip(prompts, said.values(), strict=True)
        ]


def test_reasoning_that_the_template_strips_is_refused_until_its_form_is_chosen(inline, thinker):
    """As in DeepSeek's R1 distills, whose prompt also opens the reasoning."""
    opening = "{% set opens_thinking = true %}"
    strips = TEMPLATE.replace("{{ message.content }}", "{{ message.content.split('</think>')[-1] }}")
    thinker(opening + strips, lambda row_id, index: "The moon.\n</think>\n\nAt noon.")
    inline.write("a.jsonl", questions(1))
    inline.run()
    with pytest.raises(RefusedError, match=r"drops a reply's reasoning.*--replies inline"):
        exported(inline, "messages")
    assert exported(inline, "messages", replies="inline")[0]["messages"][1] == assistant(THOUGHT + "At noon.")
    shutil.rmtree(inline.model)
    with pytest.raises(RefusedError, match=r"cannot be read.*--replies fields"):
        exported(inline, "messages")
    [line] = exported(inline, "messages", replies="fields")
    assert line["messages"][1] == assistant("At noon.") | {"reasoning_content": "The moon."}


def test_two_models_whose_templates_disagree_are_not_mixed(inline, thinker):
    steps = []
    for name, template in {"a": SHOWS_REASONING.replace("KEY", "reasoning_content"), "b": TEMPLATE}.items():
        thinker(template, lambda row_id, index: THOUGHT + "At noon.", name)
        steps.append({"name": name, "from": "input", "model": str(inline.model)})
    inline.write("a.jsonl", questions(1))
    inline.run(steps=[*steps, {"name": "two", "kind": "union", "from": ["a", "b"]}])
    with pytest.raises(RefusedError, match="read replies in different ways"):
        exported(inline, "messages")
    assert [line["id"] for line in exported(inline, "messages", replies="inline")] == ["q0/0", "q0/1"]


def test_template_arguments_are_exported_for_every_line_if_any_has_them(inline, thinker):
    tokenizer = thinker("{{ documents | default([]) | tojson }}" + TEMPLATE, lambda row_id, index: "Yes.")
    arguments = [None, {"enable_thinking": False}, {"documents": [{"title": "Tides"}, {"text": "High at noon"}]}]
    inline.write("a.jsonl", [{"prompt": "When?", "chat_template_kwargs": each} for each in arguments])
    inline.run()
    for name in ("x.jsonl", "x.parquet"):
        exported(inline, "messages", name=name)
        for line, row, given in zip(loaded(inline.folder / name), inline.rows(), arguments, strict=True):
            assert line["chat_template_kwargs"] == (given or {})
            prompt = rendered(tokenizer, line | {"messages": line["messages"][:1]})
            assert tokenizer.decode(row["prompt_token_ids"]).startswith(prompt)


def test_a_batch_request_keeps_its_tools_and_gets_its_call(inline, thinker):
    from openai.types.chat import ChatCompletion

    thinker(TEMPLATE, lambda row_id, index: CALL)
    body = {"messages": [user("When?")], "tools": [TIDE]}
    inline.write("a.jsonl", [{"custom_id": "b", "url": "/v1/chat/completions", "body": body}])
    inline.run()
    [line] = exported(inline, "messages")
    assert (line["tools"], line["messages"][1]["tool_calls"][0]["function"]["arguments"]) == (
        [TIDE],
        {"port": "Bergen"},
    )
    [choice] = ChatCompletion.model_validate(exported(inline, "openai-batch")[0]["response"]["body"]).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == (
        "tool_calls",
        '{"port": "Bergen"}',
    )


@pytest.mark.parametrize("early", [{}, {"tools": [CLOCK], "chat_template_kwargs": {"enable_thinking": False}}])
def test_datasets_loads_keys_that_first_come_after_ten_megabytes(tmp_path, early):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oslo"}}}
    late = {
        "messages": [user("When?"), assistant("") | {"reasoning_content": "Hm.", "tool_calls": [call]}],
        "chosen": [assistant("Now.") | {"reasoning_content": "Hm."}],
        "tools": [TIDE],
        "chat_template_kwargs": {"documents": [{"title": "Tides"}]},
    }
    plain = {
        "messages": [user("x" * 2**15), assistant("No.")],
        "chosen": [assistant("No.")],
        "chat_template_kwargs": {},
    }
    lines = [plain | early] * 340 + [late]
    with (tmp_path / "x.jsonl").open("wb") as file:
        write_json_lines(file, with_type_hints(lambda: lines))
    rows = loaded(tmp_path / "x.jsonl")
    assert rows[-1] == late
    assert [rows[0]["tools"] or None, rows[0]["chat_template_kwargs"]] == [
        early.get("tools"),
        early.get("chat_template_kwargs", {}),
    ]
    assert list(with_type_hints(lambda: lines[:-1])) == lines[:-1]


def test_a_reply_that_an_old_folder_handed_on_keeps_its_tools(tmp_path):
    output = shutil.copytree(FIXTURES / "format-2/out", tmp_path / "out")
    manifest = json.loads((output / "_manifest.json").read_text())
    manifest["steps"][0]["settings"]["input"]["tools"] = [TIDE]
    (output / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DraftlineError, match="incomplete"):
        export_results(str(output), str(tmp_path / "x.jsonl"), "messages", reply="solve")
    lines = map(json.loads, (tmp_path / "x.jsonl").read_text().splitlines())
    assert [(line["messages"][0], line["tools"]) for line in lines] == [(user("Sum a"), [TIDE])] * 2
