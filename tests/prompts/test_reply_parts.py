"""Reasoning, content and tool calls in each family's format, whole and streamed."""

import json
import random
from functools import cache

import pytest

from draftline.configs import DecodingConfig
from draftline.decoding.stops import Stops
from draftline.decoding.types import Candidate, Result
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.chat.replies import ReplyParser
from draftline.prompts.encoder import PromptEncoder
from tests.chat_models import CLOCK, TEMPLATE, TIDE, assistant, describe, make_tokenizer, spelled, user

PLAIN = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}<|im_start|>"
SHIPPED = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|speak|>"},
        "tool_calls": {
            "open_pattern": r"\s*<\|use\|>(?P<name>\w+)\n",
            "close_pattern": r"\n<\|used\|>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}
# A family is known by a phrase of its chat template, and its markers may be special tokens.
FAMILIES = {
    "qwen3": {},
    "qwen3.5": {"template": TEMPLATE + "{# <function=f><parameter=p> #}"},
    "granite": {"template": PLAIN + "{# <|tool_call|> #}", "special": ["<|tool_call|>"], "markers": []},
    "granite3.3": {"template": PLAIN + "{# <think> #}", "markers": []},
    "llama3": {"template": PLAIN + "{# ipython #}", "special": ["<|python_tag|>"], "markers": []},
    "gemma4": {
        "template": PLAIN + "{# <|tool_call> #}",
        "special": ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        "markers": [],
    },
    "shipped": {"special": ["<|muse|>", "<|speak|>", "<|use|>", "<|used|>"], "response_template": SHIPPED},
    "plain": {"template": PLAIN, "markers": []},
}
JSON = '{"name": "tide", "arguments": {"port": "Tromsø", "days": 2}}'
CALL = f"<tool_call>\n{JSON}\n</tool_call>"
XML = "<tool_call>\n<function=tide>\n<parameter=port>\nTromsø\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
TIDES = [{"name": "tide", "arguments": '{"port": "Tromsø", "days": 2}'}]
OPENED = {"chat_template_kwargs": {"opens_thinking": True}}


@cache
def family(name, kind):
    checkpoint = describe(make_tokenizer(kind, **FAMILIES[name]), 2048)
    return checkpoint, PromptEncoder(checkpoint), ReplyParser(checkpoint)


def parse(name, kind, said, *, reason="stop", messages=None, decoding=None, **options):
    """The parts of a reply, which must be the same when it is streamed a token at a time."""
    checkpoint, encoder, parser = family(name, kind)
    options = ChatOptions(**{"tools": [TIDE, CLOCK]} | options)
    request = encoder.request("0", messages or [user("Is <think> a tag?")], decoding or DecodingConfig(), None, options)
    tokens = spelled(checkpoint.tokenizer, said) + [checkpoint.tokenizer.eos_token_id] * (reason == "stop")
    text = Stops(request, checkpoint).text(tokens)
    result = Result("0", [Candidate("0", 0, text, tokens, [], None, 0, 0, reason, request.prompt_token_ids)])
    [candidate] = parser.finish(request, result).candidates
    assert candidate.text == text
    if stream := parser.stream(request):
        pieces = [stream.push([token]) for token in tokens[:-1]] + [stream.push(tokens[-1:], reason)]
        assert "".join(piece.reasoning for piece in pieces) == (candidate.reasoning or "")
        assert "".join(piece.content for piece in pieces) == candidate.content
        assert [call for piece in pieces for call in piece.tool_calls] == (candidate.tool_calls or [])
    return candidate.reasoning, candidate.content, candidate.tool_calls


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
@pytest.mark.parametrize(
    ("name", "said", "given", "parts"),
    [
        ("qwen3", "  Just text.\n", {}, (None, "  Just text.\n", None)),
        ("qwen3", "<think>\nHm 🙂.\n</think>\n\nSoon.", {}, ("Hm 🙂.", "Soon.", None)),
        ("qwen3", "<think>\n\n</think>\n\n    indented\n", {}, (None, "    indented\n", None)),
        ("qwen3", "Hm.\n</think>\n\nSoon.", OPENED, ("Hm.", "Soon.", None)),
        ("qwen3", "Soon.", {"chat_template_kwargs": {"enable_thinking": False}}, (None, "Soon.", None)),
        ("qwen3", "<think>\nHm, and", {"reason": "length"}, ("Hm, and", "", None)),
        ("qwen3", "<think>a</think>b\n<think>c</think>\nd", {}, ("a\n\nc", "b\nd", None)),
        ("qwen3", f"<think>{CALL}</think>No.", {}, (CALL, "No.", None)),
        ("qwen3", f"<think>Hm.</think>\n\n{CALL}\n{CALL}", {}, ("Hm.", "", TIDES * 2)),
        ("qwen3", f"Before.\n{CALL}\nAfter.", {}, (None, "Before.\nAfter.", TIDES)),
        ("qwen3", CALL, {"decoding": DecodingConfig(stop="</tool_call>")}, (None, "", TIDES)),
        ("qwen3", CALL, {"tool_choice": "none"}, (None, CALL, None)),
        ("qwen3", f"So: {CALL[:30]}", {"reason": "length"}, (None, f"So: {CALL[:30]}", None)),
        ("qwen3", f"<tool_call>{{]</tool_call>\n{CALL}", {}, (None, "<tool_call>{]</tool_call>", TIDES)),
        ("qwen3.5", f"Hm.</think>\n\n{XML}</function>\n</tool_call>", OPENED, ("Hm.", "", TIDES)),
        ("qwen3.5", XML, {"reason": "length"}, (None, XML, None)),
        ("granite", f"<|tool_call|>[{JSON}, {JSON}]", {}, (None, "", TIDES * 2)),
        ("granite", "<|tool_call|>[{", {"reason": "length"}, (None, "<|tool_call|>[{", None)),
        ("granite3.3", "<think>Hm.</think> Soon.", {}, ("Hm.", "Soon.", None)),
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
    markers = [*FAMILIES[name].get("special", []), "<think>", "</think>", "<tool_call>", "</tool_call>"]
    pieces = [*markers, "<function=f>", '{"name"', "{", "[", "<", "\n", " ", "é", "word"]
    for _ in range(40):
        said = "".join(draw.choices(pieces, k=draw.randint(1, 10)))
        reasoning, content, calls = parse(name, "byte_level", said, reason=draw.choice(["stop", "length"]))
        assert calls or f"{reasoning} {content}".count("word") == said.count("word")
