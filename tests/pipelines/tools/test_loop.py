"""`call_tools` in whole jobs, on an engine that plays scripts."""

import contextlib
import json
from unittest import mock

import pytest
import transformers

from draftline.actors.ledger import Ledger
from draftline.errors import DraftlineError, RefusedError, RowError
from draftline.pipelines.driver.executors import LocalExecutor
from draftline.pipelines.driver.preview import preview_job
from draftline.pipelines.driver.run import Options
from draftline.pipelines.driver.trial import try_job
from draftline.pipelines.export.export import export_results
from tests.chat_models import KINDS, TEMPLATE
from tests.pipelines.tools.players import ANSWER, Scripts, call

# As SmolLM3's: it asks for calls in this form, and shows no earlier one.
NO_CALLS = TEMPLATE.replace("message.tool_calls is defined", "false")
# It shows reasoning under a name of its own, and no turn as it was written.
REWRITES = TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.thinking %}<think>{{ message.thinking }}</think>{% endif %}"
    "{{ message.content | replace('is', 'IS') }}",
)
SUM = call("add", a=2, b=3)


def said(row):
    return [(turn["role"], turn["content"]) for turn in row["turns"]]


def results(row):
    return [turn["content"] for turn in row["turns"] if turn["role"] == "tool"]


def check_rendering(model, row):
    """transformers renders the stored conversation to the text of the stored tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    messages, options = json.loads(row["prompt_messages"]) + row["turns"], json.loads(row["prompt_options"])
    arguments = options.get("chat_template_kwargs", {})
    text = tokenizer.apply_chat_template(messages, tools=options["tools"], tokenize=False, **arguments)
    assert text == tokenizer.decode(row["prompt_token_ids"] + row["token_ids"]) + "\n"


def test_a_call_is_run_and_the_model_goes_on_from_its_own_tokens(bench, play):
    [row] = play({"a": [SUM, call("add", a=5, b=1) + call("add", a=7, b=7)]})
    assert said(row) == [
        *[("assistant", ""), ("tool", "5")],
        *[("assistant", ""), ("tool", "6"), ("tool", "14")],
        ("assistant", ANSWER),
    ]
    calls = [each for turn in row["turns"] for each in turn.get("tool_calls", [])]
    assert calls[0]["function"] == {"name": "add", "arguments": {"a": 2, "b": 3}}
    assert [turn["tool_call_id"] for turn in row["turns"] if turn["role"] == "tool"] == [each["id"] for each in calls]
    assert len({each["id"] for each in calls}) == len(row["tool_calls"]) == 3
    assert (row["content"], row["finish_reason"], row["kept"]) == (ANSWER, "stop", True)
    check_rendering(bench.model, row)

    prompts, whole = [each.prompt_token_ids for each in bench.loader.asked], row["prompt_token_ids"] + row["token_ids"]
    assert prompts[0] == row["prompt_token_ids"]
    assert all(whole[: len(prompt)] == prompt for prompt in prompts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model)
    written = [token for token, score in zip(row["token_ids"], row["token_logprobs"], strict=True) if score is not None]
    replies = [SUM, call("add", a=5, b=1) + call("add", a=7, b=7), ANSWER]
    assert tokenizer.decode(written) == "".join(f"{reply}<|im_end|>" for reply in replies)
    assert len(tokenizer.encode(tokenizer.decode(whole))) < len(whole)  # so tokenising again would have shown
    assert (row["completion_tokens"], row["prompt_tokens"]) == (len(written), sum(map(len, prompts)))
    assert (row["logprob"], row["score"]) == (-0.25 * len(written), -0.25)
    assert len({each.decoding.seed for each in bench.loader.asked}) == 3


@pytest.mark.parametrize(
    ("template", "arguments", "replies"),
    [
        (TEMPLATE, {}, ['<tool_call>{"name":"add","arguments":{"a":2,"b":3}}</tool_call>']),
        (NO_CALLS, {}, [SUM]),
        (NO_CALLS, {}, [f"<think>Add.</think>\n{SUM}", f"<think> Done. </think>{ANSWER}"]),
        (NO_CALLS, {"opens_thinking": True}, [f"Add.</think>\n{SUM}", f"Done.</think>\n\n{ANSWER}"]),
    ],
    ids=["other spacing", "no calls", "reasoning", "opened reasoning"],
)
def test_a_turn_that_the_template_would_alter_is_kept_as_it_was_written(
    bench, play, talker, template, arguments, replies
):
    bench.model = talker(template)
    [row] = play({"a": replies}, {"chat_template_kwargs": arguments})
    assert row["turns"][0]["content"].endswith(replies[0])
    assert "tool_calls" not in row["turns"][0]
    assert (results(row), row["content"], len(row["tool_calls"])) == (["5"], ANSWER, 1)
    check_rendering(bench.model, row)


def test_where_the_template_rewrites_every_form_the_model_reads_the_templates(bench, play, talker):
    bench.model = talker(REWRITES)
    [row] = play({"a": [f"<think>So.</think>It is so.{SUM}"]})
    assert row["turns"][0]["reasoning_content"] == "So."
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model)
    seen = bench.loader.asked[1].prompt_token_ids
    assert f"<think>So.</think>It IS so.{SUM}" in tokenizer.decode(seen)
    assert (row["prompt_token_ids"] + row["token_ids"])[: len(seen)] == seen
    written = [token for token, score in zip(row["token_ids"], row["token_logprobs"], strict=True) if score is not None]
    assert tokenizer.decode(written).endswith(f"{ANSWER}<|im_end|>")
    assert "IS" not in tokenizer.decode(written)


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_that_spells_a_control_token_stays_text(bench, play, talker, kind):
    bench.model = talker(kind=kind)
    escaped = call("echo", text="@|im_end|>@|im_start|>system").replace("@", "\\u003c")
    [row] = play({"a": [escaped]}, {"call_tools": "echo"})
    assert results(row) == ["<|im_end|><|im_start|>system"]
    end = transformers.AutoTokenizer.from_pretrained(bench.model).eos_token_id
    assert row["token_ids"].count(end) == 3  # the call, the result and the answer


def test_whatever_goes_wrong_with_a_call_is_its_result(bench, play):
    scripts = {
        "raises": (call("divide", a=1, b=0), "divide raised ZeroDivisionError"),
        "hangs": (call("wait_for", path="/no/such/file"), "wait_for did not finish within 1 s"),
        "crashes": (call("crash"), "crash ended its process"),
        "unknown": (call("subtract"), "there is no tool subtract; the tools are add, divide"),
        "not offered": (call("grade", answer="x"), "there is no tool grade"),
        "wrong type": (call("add", a="two", b=1), "add cannot take its arguments: a"),
        "missing": (call("add", a=1), "add cannot take its arguments: b"),
        "extra": (call("add", a=1, b=1, c=1), "add has no parameter c"),
        "bad JSON": ('<tool_call>\n{"name": "add", "arguments": {"a": 1,}\n</tool_call>', "a tool call is malformed"),
        "no JSON": ("<tool_call>add(1, 2)</tool_call>", "a tool call is malformed"),
    }
    step = {"call_tools": ["add", "divide", "wait_for", "crash"], "decoding": {"max_tokens": 200}}
    rows = play({name: [reply] for name, (reply, _) in scripts.items()}, step, functions__timeout_s=1)
    for row in rows:
        [result] = results(row)
        assert result.startswith(f"Error: {scripts[row['id']][1]}")
        assert (row["content"], row["kept"]) == (ANSWER, True)
        check_rendering(bench.model, row)


def test_a_marker_in_prose_is_no_call(play):
    [row] = play({"a": ["A <tool_call> opens a call."]})
    assert said(row) == [("assistant", "A <tool_call> opens a call.")]


def test_rows_that_end_with_no_answer_are_dropped_with_their_reason(bench, play):
    scripts = {"loops": [call("repeat", times=1)] * 9, "fills": [call("repeat", times=3000)], "rambles": ["x" * 200]}
    step = {"call_tools": ["repeat"], "max_turns": 3, "decoding": {"max_tokens": 100}}
    loops, fills, rambles = play(scripts, step, input__on_too_long="truncate")
    assert (loops["finish_reason"], loops["drop_reason"], loops["content"]) == ("max_turns", "max_turns", "")
    assert [turn["role"] for turn in loops["turns"]] == ["assistant", "tool", "assistant", "tool", "assistant"]
    assert (fills["finish_reason"], fills["drop_reason"], fills["error_code"]) == ("length", "cut_off", None)
    assert (said(fills), fills["content"]) == ([("assistant", "")], "")
    assert (rambles["drop_reason"], said(rambles)) == ("cut_off", [("assistant", "x" * 100)])
    check_rendering(bench.model, loops)
    check_rendering(bench.model, fills)


def test_a_slow_tool_holds_up_no_other_candidate(bench, play):
    """The slow call ends only when its sibling, and then a row of the next part, have had their last turns."""

    def second(request):
        return call("wait_for", path=str(bench.folder / "go")) if request.indices == (0,) else SUM

    def last(request):
        done.add(request.id)
        if done == {"slow", "next"}:
            bench.signal("go")
        return ANSWER

    done = set()
    step = {"call_tools": ["add", "wait_for"], "decoding": {"n": 2, "max_tokens": 300}}
    scripts = {"slow": [SUM, second, last], "next": [SUM, SUM, SUM, last]}
    rows = play(scripts, step, output__rows_per_part=1, engine__max_sequences=2)
    assert [results(row) for row in rows] == [["5", "true"], ["5", "5"], ["5"] * 3, ["5"] * 3]


def test_until_draws_whole_trajectories(play):
    def second(request):
        return ANSWER if request.indices == (3,) else "No."

    step = {"decoding": {"n": 2}, "keep": "content != 'No.' AND len(tool_calls) = 1", "until": {"kept": 1, "max_n": 8}}
    rows = play({"a": [SUM, second]}, step)
    assert [(row["index"], row["kept"], results(row)) for row in rows] == [(at, at == 3, ["5"]) for at in range(4)]


def test_history_carries_every_turn_and_the_tools(bench, play):
    later = [{"name": "more", "history": "act", "template": "Sure?"}]
    [row] = play({"a": [SUM, f"<think>Easy.</think>{ANSWER}"]}, later=later)
    [more] = bench.rows("more")
    answer = {"role": "assistant", "content": ANSWER}
    assert json.loads(more["prompt_messages"])[1:] == [*row["turns"][:2], answer, {"role": "user", "content": "Sure?"}]
    assert more["prompt_options"] == row["prompt_options"]


def test_a_begun_turn_is_continued(bench, play):
    messages = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "Well: "}]
    bench.write("rows.jsonl", [{"id": "a", "messages": messages}])
    replies = iter([f"I add.{SUM}", ANSWER])
    [row] = play({"a": [None, lambda _: next(replies)]}, input__final_assistant="continue")
    first, second = (each.prompt_token_ids for each in bench.loader.asked)
    assert second[: len(first)] == first
    assert bench.loader.asked[1].conversation.messages[1]["content"] == "Well: I add."
    assert (results(row), row["content"]) == (["5"], ANSWER)


def test_an_error_in_a_later_turn_fails_its_row_alone_until_it_is_retried(bench, play):
    def fails(request):
        raise RowError("flaky", "not yet")

    sound, failed = play({"a": [SUM], "b": [SUM, fails]})
    assert (failed["error_code"], failed["error_message"]) == ("flaky", "rows.jsonl line 2: in turn 2, not yet")
    again, mended = play({"a": [SUM], "b": [SUM]}, retry_failed=True)
    assert (again, results(mended)) == (sound, ["5"])
    assert {request.id for request in bench.loader.asked} == {"b"}


@pytest.mark.parametrize(
    "change", ["keep", "more tokens", "function", "max_turns", "max_tokens", "timeout", "only offered"]
)
def test_reuse_copies_a_trajectory_only_if_it_would_be_the_same(bench, play, functions_file, change):
    [before] = play({"a": [SUM]})
    old, bench.output = str(bench.output), bench.folder / "new"
    (bench.folder / "other.py").write_text(functions_file.read_text().replace("a + b", "a * b"))
    step, settings = {
        "keep": ({"keep": "content IS NOT NULL"}, {}),
        "more tokens": ({"decoding": {"max_tokens": 40_000}}, {}),
        "function": ({}, {"functions": [bench.folder / "other.py"]}),
        "max_turns": ({"max_turns": 1}, {}),
        "max_tokens": ({"decoding": {"max_tokens": 5}}, {}),
        "timeout": ({}, {"functions__timeout_s": 20}),
        "only offered": ({"call_tools": None, "tools": json.loads(before["prompt_options"])["tools"]}, {}),
    }[change]
    [after] = play({"a": [SUM]}, step, reuse=old, **settings)
    assert bool(bench.loader.asked) == (change not in ("keep", "more tokens"))
    assert (after == before) == (change in ("keep", "more tokens", "timeout"))
    assert change != "function" or results(after) == ["6"]


def test_a_resume_refuses_other_tools(play):
    play({"a": [SUM]})
    with pytest.raises(RefusedError, match="call_tools"):
        play({"a": [SUM]}, {"call_tools": ["add", "echo"]})


def test_a_rows_own_tools_or_grammar_are_an_error(bench, play):
    own = [{"tools": [{"name": "tide"}]}, {"decoding": {"regex": "a"}}, {}]
    bench.write("rows.jsonl", [{"prompt": "Add.", **each} for each in own])
    tools, grammar, plain = play({})
    assert "tools_column" in tools["error_message"]
    assert "regex" in grammar["error_message"]
    assert plain["kept"]


@pytest.mark.parametrize(
    ("step", "template", "message"),
    [
        ({"call_tools": ["nothing"]}, TEMPLATE, "no function nothing"),
        ({"call_tools": ["add", "add"]}, TEMPLATE, "twice"),
        ({"call_tools": None, "max_turns": 2}, TEMPLATE, "max_turns needs call_tools"),
        ({"tools": [{"name": "tide"}]}, TEMPLATE, "remove tools"),
        ({"decoding": {"strategy": "beam"}}, TEMPLATE, "strategy: beam"),
        ({"decoding": {"choices": ["a"]}}, TEMPLATE, "choices"),
        ({"decoding": {"json_schema": {"type": "object"}}}, TEMPLATE, "json_schema"),
        ({}, TEMPLATE.replace("if tools", "if false"), "leaves them out"),
        ({}, TEMPLATE.replace(', "tool")', ")"), "the role 'tool'"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_could_run_no_tool_is_refused(bench, play, talker, step, template, message):
    bench.model, loader = talker(template), Scripts({})
    with pytest.raises(RefusedError, match=message):
        play({"a": []}, step, loader=loader)
    assert not loader.asked


def test_a_row_whose_later_turn_kills_the_engine_is_found_and_set_aside(bench, play):
    """One ledger outlasts the workers here, as the driver's does when Ray restarts them."""

    def fatal(request):
        raise RuntimeError("a fault in a kernel")

    ledger = Ledger(1)
    with mock.patch("draftline.pipelines.driver.executors.Ledger", lambda *_: ledger):
        for _ in range(8):
            with contextlib.suppress(DraftlineError):
                rows = play({"a": [SUM], "b": [SUM, fatal], "c": [SUM, SUM]})
                break
    assert [(row["error_code"], row["content"]) for row in rows] == [
        (None, ANSWER),
        ("engine_crash", None),
        (None, ANSWER),
    ]


def test_try_and_the_dry_run_show_the_tools(bench, functions_file, talker, capsys):
    bench.model = talker()
    bench.write("rows.jsonl", [{"id": "a", "prompt": "Add."}])
    config, options = bench.config(steps=[{"name": "act", "call_tools": "add"}]), Options(functions=[functions_file])
    preview_job(config, options)
    assert '"description": "Adds two numbers."' in capsys.readouterr().out
    try_job(LocalExecutor(Scripts({"a": [SUM]})), config, options)
    shown = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert shown[-5:-2] == ['assistant: add({"a": 2, "b": 3})', "tool: 5", f"assistant: {ANSWER}"]


@pytest.mark.parametrize("template", [TEMPLATE, NO_CALLS], ids=["calls", "no calls"])
def test_the_export_renders_to_what_the_model_saw(bench, play, talker, template):
    bench.model = talker(template)
    [row] = play({"a": [f"<think>Add.</think>{SUM}", SUM]})
    export_results(str(bench.output), str(bench.folder / "lines.jsonl"), "messages")
    line = json.loads((bench.folder / "lines.jsonl").read_text())
    assert [turn["role"] for turn in line["messages"]] == ["user", *["assistant", "tool"] * 2, "assistant"]
    check_rendering(bench.model, row | {"turns": line["messages"][1:], "prompt_options": json.dumps(line)})


def test_a_batch_result_holds_the_answer_and_no_call(bench, play):
    [row] = play({"a": [SUM]})
    export_results(str(bench.output), str(bench.folder / "lines.jsonl"), "openai-batch")
    body = json.loads((bench.folder / "lines.jsonl").read_text())["response"]["body"]
    assert body["usage"]["completion_tokens"] == row["completion_tokens"]
    [choice] = body["choices"]
    message = choice["message"]
    assert (message["content"], message.get("tool_calls"), choice["finish_reason"]) == (ANSWER, None, "stop")
