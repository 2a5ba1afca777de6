"""Reasoning, content and tool calls in each family's format, whole and streamed."""

import json
import random
import re

import pytest

from draftline.configs import DecodingConfig
from draftline.prompts.conversation import split_conversation
from tests.chat_models import assistant, user
from tests.prompts.reply_families import FAMILIES, checkpoint_of, parse

JSON = '{"name": "tide", "arguments": {"port": "Tromsø", "days": 2}}'
CALL = f"<tool_call>\n{JSON}\n</tool_call>"
XML = "<tool_call>\n<function=tide>\n<parameter=port>\nTromsø\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
TIDES = [{"name": "tide", "arguments": '{"port": "Tromsø", "days": 2}'}]
OPENED = {"chat_template_kwargs": {"opens_thinking": True}}
ARGUMENTS = '{"port": "Tromsø", "days": 2}'
CLOCKS = [{"name": "clock", "arguments": "{}"}]
GLM = (
    "<tool_call>tide<arg_key>port</arg_key><arg_value>Tromsø</arg_value><arg_key>days</arg_key><arg_value>2</arg_value>"
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
TO_TIDE = f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}"
MISTRALS = ["mistral-nemo", "mistral-small", "ministral"]
CUT = {"reason": "length"}


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
@pytest.mark.parametrize(
    ("name", "said", "given", "parts"),
    [
        ("qwen3", "  Just text.\n", {}, (None, "  Just text.\n", None)),
        ("qwen3", "<think>\nHm 🙂.\n</think>\n\nSoon.", {}, ("Hm 🙂.", "Soon.", None)),
        ("qwen3", "<think>\n\n</think>\n\n    indented\n", {}, (None, "    indented\n", None)),
        ("qwen3", "Hm.\n</think>\n\nSoon.", OPENED, ("Hm.", "Soon.", None)),
        ("qwen3", "Soon.", {"chat_template_kwargs": {"enable_thinking": False}}, (None, "Soon.", None)),
        ("qwen3", "<think>\nHm, and", CUT, ("Hm, and", "", None)),
        ("qwen3", "<think>a</think>b\n<think>c</think>\nd", {}, ("a\n\nc", "b\nd", None)),
        ("qwen3", f"<think>{CALL}</think>No.", {}, (CALL, "No.", None)),
        ("qwen3", f"<think>Hm.</think>\n\n{CALL}\n{CALL}", {}, ("Hm.", "", TIDES * 2)),
        ("qwen3", f"Before.\n{CALL}\nAfter.", {}, (None, "Before.\nAfter.", TIDES)),
        ("qwen3", CALL, {"decoding": DecodingConfig(stop="</tool_call>")}, (None, "", TIDES)),
        ("qwen3", CALL, {"tool_choice": "none"}, (None, CALL, None)),
        ("qwen3", f"So: {CALL[:30]}", CUT, (None, f"So: {CALL[:30]}", None)),
        ("qwen3", f"<tool_call>{{]</tool_call>\n{CALL}", {}, (None, "<tool_call>{]</tool_call>", TIDES)),
        ("qwen3.5", f"Hm.</think>\n\n{XML}</function>\n</tool_call>", OPENED, ("Hm.", "", TIDES)),
        ("qwen3.5", XML, CUT, (None, XML, None)),
        ("granite3.1", f"<|tool_call|>[{JSON}, {JSON}]", {}, (None, "", TIDES * 2)),
        ("granite3.1", "<|tool_call|>[{", CUT, (None, "<|tool_call|>[{", None)),
        ("granite3.1", f"<tool_call>[{JSON}]", {}, (None, "", TIDES)),
        ("granite3.1", f"<tool_call>[{JSON}]\n\nOne moment.", {}, (None, "One moment.", TIDES)),
        ("granite3.3", "<think>Hm.</think> Soon.", {}, ("Hm.", "Soon.", None)),
        ("granite3.3", "<think>Hm.</think><response>Soon.</response>", {}, ("Hm.", "Soon.", None)),
        ("granite4", f"I write <tool_call>, so:\n{CALL}", {}, (None, "I write <tool_call>, so:", TIDES)),
        ("gpt-oss", f"{ANALYSIS}{FINAL}Set to=2 <b>.\n", {}, ("Hm.", "Set to=2 <b>.\n", None)),
        ("gpt-oss", f"{FINAL}  Soon.", {"tools": None}, (None, "  Soon.", None)),
        ("gpt-oss", f"{ANALYSIS}{TO_TIDE}", {}, ("Hm.", "", TIDES)),
        ("gpt-oss", f"{TO_TIDE}<|call|>", {}, (None, "", TIDES)),
        ("gpt-oss", f" to=functions.tide<|channel|>commentary json<|message|>{ARGUMENTS}", {}, (None, "", TIDES)),
        (
            "gpt-oss",
            f"{ANALYSIS}<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant{TO_TIDE}",
            {},
            ("Hm.", "I will look.", TIDES),
        ),
        (
            "gpt-oss",
            f"<|channel|>commentary<|message|>First.<|end|><|start|>assistant{ANALYSIS}{FINAL}Then.",
            {},
            ("Hm.", "First.\nThen.", None),
        ),
        ("gpt-oss", TO_TIDE[:-3], CUT, (None, TO_TIDE[:-3], None)),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm, and", CUT, ("Hm, and", "", None)),
        ("gpt-oss", ANALYSIS, CUT, ("Hm.", "", None)),
        ("gpt-oss", f"{ANALYSIS}<|channel|>fin", CUT, ("Hm.", "", None)),
        ("mistral-nemo", f'[TOOL_CALLS] [{JSON}, {JSON[:-1]}, "id": "a1b2c3d4e"}}]', {}, (None, "", TIDES * 2)),
        ("mistral-small", f"So.[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", {}, (None, "So.", TIDES)),
        (
            "ministral",
            f"[THINK]Hm.[/THINK][TOOL_CALLS]tide[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
            {},
            ("Hm.", "", TIDES + CLOCKS),
        ),
        (
            "ministral",
            "[TOOL_CALLS]clock[ARGS]{}[TOOL_CALLS]tide[ARGS]{",
            CUT,
            (None, "[TOOL_CALLS]tide[ARGS]{", CLOCKS),
        ),
        ("glm", f"<think>Hm.</think>{GLM}</tool_call><tool_call>clock</tool_call>", {}, ("Hm.", "", TIDES + CLOCKS)),
        ("glm", GLM, CUT, (None, GLM, None)),
        ("glm", f"{GLM}<arg_key>x</tool_call>", {}, (None, f"{GLM}<arg_key>x</tool_call>", None)),
        ("nemotron", f"Hm.\n</think>\n\n<TOOLCALL>[{JSON}]</TOOLCALL>", OPENED, ("Hm.", "", TIDES)),
        ("minimax-m1", f"<think>Hm.</think><tool_calls>\n{JSON}\n{JSON}\n</tool_calls>", {}, ("Hm.", "", TIDES * 2)),
        ("llama3", JSON.replace("arguments", "parameters"), {}, (None, "", TIDES)),
        ("llama3", f"<|python_tag|>{JSON}", {}, (None, "", TIDES)),
        ("llama3", JSON, {"tools": None}, (None, JSON, None)),
        ("llama3", 'He is {"name": "Bob"}', {}, (None, 'He is {"name": "Bob"}', None)),
        (
            "gemma4",
            '<|channel>thought\nHm.<channel|><|tool_call>call:tide{port:<|"|>Tromsø<|"|>,days:2}<tool_call|>',
            {},
            ("Hm.", "", TIDES),
        ),
        ("shipped", "<|muse|>Hm.<|speak|>So.\n<|use|>tide\nport: Tromsø\ndays: 2\n<|used|>", {}, ("Hm.", "So.", TIDES)),
        ("plain", f" <think>a</think>{CALL}", {}, (None, f" <think>a</think>{CALL}", None)),
    ],
)
def test_a_reply_in_parts(kind, name, said, given, parts):
    assert parse(name, kind, said, **given) == parts


@pytest.mark.parametrize(
    "body", ["[]", "3", '{"arguments": {}}', '{"name": "a", "arguments": [1]}', '{"name": "\\ud800"}', "[" * 1200]
)
def test_json_that_is_no_call_stays_in_the_content(body):
    said = f"<tool_call>{body}</tool_call>"
    assert parse("qwen3", "byte_level", said) == (None, said, None)


KINDS = {
    "text": ({"type": "string"}, ' 2 "a"\n<b>'),
    "digits": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12"),
    "nothing": ({"type": ["string", "null"]}, None),
    "flag": ({"type": "boolean"}, True),
    "size": ({"type": "number"}, 2.5),
    "level": ({"enum": [1, 2]}, 1),
    "names": ({"type": "array"}, ["a", None]),
    "place": ({"$ref": "#/$defs/place"}, {"x": False}),
}
SCHEMA = {"properties": {key: schema for key, (schema, _) in KINDS.items()}, "$defs": {"place": {"type": "object"}}}
MIXED = {"type": "function", "function": {"name": "mixed", "parameters": SCHEMA}}


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3.5", "granite4", "glm", "seed-oss", "minimax-m1", "minimax-m2", *MISTRALS]
)
def test_stored_calls_rendered_by_the_template_parse_back(name):
    calls = [{"name": "mixed", "arguments": json.dumps({key: value for key, (_, value) in KINDS.items()})}, *CLOCKS]
    stored = {"id": "a", "index": 0, "prompt_messages": json.dumps([user("When?")]), "tool_calls": calls}
    prompt, reply = split_conversation(stored, continues=False)
    text = checkpoint_of(name).tokenizer.apply_chat_template([*prompt, reply], tokenize=False)
    said = re.search(r"assistant[:\n](.*)<\|im_end\|>", text, re.DOTALL)[1]
    assert parse(name, "byte_level", said, tools=[MIXED]) == (None, "", calls)


def test_a_turn_continued_inside_its_reasoning():
    messages = [user("When?"), assistant("<think>\nLet me")]
    parts = parse("qwen3", "byte_level", " see.</think>Soon.", messages=messages, final_assistant="continue")
    assert parts == ("see.", "Soon.", None)


def test_markers_inside_a_grammars_answer_are_part_of_it():
    answer = json.dumps({"tag": "<think>a</think>", "call": CALL})
    decoding = DecodingConfig(json_schema={"type": "object"})
    assert parse("qwen3", "byte_level", answer, decoding=decoding) == (None, answer, None)
    assert parse("qwen3", "byte_level", f"<think>Hm.</think>\n\n{answer}", decoding=decoding) == ("Hm.", answer, None)
    assert parse("qwen3", "metaspace", "Hm.</think> a", decoding=DecodingConfig(choices=[" a"]), **OPENED)[1] == " a"


@pytest.mark.parametrize("name", FAMILIES)
def test_no_reply_fails_or_loses_a_word_and_streams_agree(name):
    draw = random.Random(name)
    markers = [
        *FAMILIES[name].get("special", []),
        *FAMILIES[name].get("markers", []),
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
    ]
    pieces = [*markers, "<function=f>", '{"name"', "{", "[", "<", "\n", " ", "é", "word"]
    for _ in range(40):
        said = "".join(draw.choices(pieces, k=draw.randint(1, 10)))
        reasoning, content, calls = parse(name, "byte_level", said, reason=draw.choice(["stop", "length"]))
        in_header = name == "gpt-oss" and re.search(r"<\|(start|channel)\|>", said)
        assert calls or in_header or f"{reasoning} {content}".count("word") == said.count("word")
