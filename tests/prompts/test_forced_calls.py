"""The grammars of forced calls and strict tools, and where a grammar begins in each family's reply."""

import json
import random
import re

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from draftline.configs import DecodingConfig
from draftline.decoding.grammar import Grammars, grammar_of
from draftline.decoding.thinking import Markers
from draftline.engine.checks import RequestChecker
from draftline.errors import RowError
from draftline.prompts.chat.options import ChatOptions
from tests.chat_models import CLOCK, TIDE, spelled, user
from tests.prompts.reply_families import FAMILIES, family, parse

PLACE = {"properties": {"at": {"$ref": "#/$defs/at"}}, "required": ["at"], "additionalProperties": False}
MAP = {"name": "map", "parameters": PLACE | {"$defs": {"at": {"enum": ["Tromsø"]}}}}
SCHEMAS = {"tide": TIDE["function"]["parameters"], "clock": {"maxProperties": 0}, "map": MAP["parameters"]}
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
STRICT = {"type": "function", "function": TIDE["function"] | {"strict": True}}
GOOD, BAD = '{"port": "Oslo"}', '{"port": "Rome"}'
# How each family that writes JSON begins a turn that calls, and ends it.
CALLS = {
    "qwen3": ('<think>Hm.</think>\nSo:\n<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>"),
    "granite3.1": ('So <tool_call>[{"name": "NAME", "arguments": ', "}]"),
    "mistral-nemo": ('[TOOL_CALLS][{"name": "NAME", "arguments": ', "}]"),
    "ministral": ("[THINK]Hm.[/THINK]So.[TOOL_CALLS]NAME[ARGS]", ""),
    "nemotron": ('So.\n<TOOLCALL>[{"name": "NAME", "arguments": ', "}]</TOOLCALL>"),
    "gpt-oss": (f"{ANALYSIS}<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", ""),
}


def draw_calls(name, kind, seeds, **options):
    checkpoint, encoder, parser = family(name, kind)
    request = encoder.request("0", [user("When?")], DecodingConfig(), None, ChatOptions([TIDE, CLOCK, MAP], **options))
    grammars, eos = Grammars(checkpoint), checkpoint.tokenizer.eos_token_id
    reasoning = {markers.open} if (markers := Markers.find(checkpoint.tokenizer)) else set()
    for draw in map(random.Random, seeds):
        matcher = grammars.start(request)
        tokens = spelled(checkpoint.tokenizer, f"{ANALYSIS}<|channel|>" if name == "gpt-oss" else "")
        matcher.consume(tokens)
        while eos not in tokens:
            bits = int.from_bytes(matcher.mask(), "little")
            allowed = [token for token in range(checkpoint.vocab_size) if bits >> token & 1]
            tokens.append(draw.choice([token for token in allowed if tokens or token not in reasoning]))
            matcher.consume(tokens[-1:])
        parts = parser.stream(request).push(tokens, "stop")
        assert parts.content == ""
        for call in parts.tool_calls:
            jsonschema.validate(json.loads(call["arguments"]), SCHEMAS[call["name"]])
        yield [call["name"] for call in parts.tool_calls]


def allows(name, said, decoding=None, **options):
    """Whether a whole reply passes the grammar, both as the native engine applies it and as vLLM is given it."""
    checkpoint, encoder, _ = family(name)
    request = encoder.request("0", [user("When?")], decoding or DecodingConfig(), None, ChatOptions(**options))
    grammars, eos = Grammars(checkpoint), checkpoint.tokenizer.eos_token_id
    tokens = [*spelled(checkpoint.tokenizer, said), eos]
    vocabulary = LLTokenizer(checkpoint.tokenizer.backend_tokenizer.to_str(), eos_token=eos)
    whole = LLMatcher(vocabulary, grammars.lark_for(request) or grammar_of(request.decoding), log_level=0)
    count = grammars.start(request).count_allowed(tokens)
    assert whole.validate_tokens(tokens) == count
    return count == len(tokens)


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "byte_level") for name in FAMILIES), ("ministral", "metaspace"), ("qwen3", "metaspace")]
)
def test_required_and_named(name, kind):
    required = list(draw_calls(name, kind, range(6), tool_choice="required"))
    assert all(required)
    assert len({call for calls in required for call in calls}) > 1
    assert list(draw_calls(name, kind, range(2), tool_choice={"name": "map"})) == [["map"]] * 2
    assert {
        len(calls) for calls in draw_calls(name, kind, range(3), tool_choice="required", parallel_tool_calls=False)
    } == {1}


@pytest.mark.parametrize("parameters", ["text", {"properties": {"a": {"type": "colour"}}}])
def test_a_schema_that_cannot_be_enforced_names_the_tools(parameters):
    checkpoint, encoder, _ = family("qwen3", "byte_level")
    options = ChatOptions([{"name": "bad", "parameters": parameters}], tool_choice="required")
    with pytest.raises(RowError) as caught:
        RequestChecker(checkpoint).prepare(encoder.request("0", [user("When?")], DecodingConfig(), None, options))
    assert caught.value.field in ("tools", "tool_choice")


@pytest.mark.parametrize("name", CALLS)
def test_a_strict_tool_holds_its_calls_and_leaves_the_rest_free(name):
    def call(tool, arguments):
        return CALLS[name][0].replace("NAME", tool) + arguments + CALLS[name][1]

    tools, answer = [STRICT, CLOCK], "<|channel|>final<|message|>No <b>." if name == "gpt-oss" else "No <b>."
    said = [answer, call("tide", GOOD), call("clock", BAD), call("tide", BAD), call("other", GOOD)]
    assert [allows(name, each, tools=tools) for each in said] == [True, True, True, False, False]
    assert parse(name, "byte_level", answer, tools=tools) == (None, "No <b>.", None)
    assert parse(name, "byte_level", said[1], tools=tools)[2] == [{"name": "tide", "arguments": GOOD}]


@pytest.mark.parametrize("name", ["qwen3.5", "llama3", "gemma4", "glm", "shipped"])
def test_a_strict_tool_that_cannot_be_enforced_is_refused(name):
    encoder = family(name)[1]
    with pytest.raises(RowError, match="strict: true") as caught:
        encoder.request("0", [user("When?")], DecodingConfig(), None, ChatOptions([STRICT]))
    assert caught.value.field == "tools"
    forced = encoder.request(
        "0", [user("When?")], DecodingConfig(), None, ChatOptions([STRICT], tool_choice="required")
    )
    assert forced.decoding.constrained


@pytest.mark.parametrize(
    ("name", "before", "options"),
    [
        ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>", {}),
        ("nemotron", "Hm.\n</think>\n\n", {"chat_template_kwargs": {"opens_thinking": True}}),
    ],
)
def test_a_constraint_follows_reasoning_that_no_single_token_ends(name, before, options):
    decoding = DecodingConfig(json_schema=TIDE["function"]["parameters"])
    said = [before + GOOD, before + BAD, before, GOOD]
    assert [allows(name, each, decoding, **options) for each in said] == [True, False, False, False]
    assert parse(name, "byte_level", said[0], decoding=decoding, **options) == ("Hm.", GOOD, None)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "constraint", [{"json_schema": SCHEMAS["tide"]}, {"regex": r"\{.*Oslo.*"}, {"choices": [GOOD]}]
)
def test_beside_a_constraint_the_model_may_call_a_tool_or_give_an_answer_that_fits(name, constraint):
    opening = CALLS[name][0].replace("NAME", "clock")
    call = re.sub(r"So:\n|So\.\n?|So ", "", opening) + BAD + CALLS[name][1]
    header = "<|channel|>final<|message|>" if name == "gpt-oss" else ""
    given = {"decoding": DecodingConfig(**constraint), "tools": [TIDE, CLOCK]}
    said = [call, header + GOOD, header + BAD, call.replace("clock", "other")]
    assert [allows(name, each, **given) for each in said] == [True, True, False, False]
    assert not allows(name, call, tool_choice="none", **given)
    assert parse(name, "byte_level", call, **given)[1:] == ("", [{"name": "clock", "arguments": BAD}])
    assert parse(name, "byte_level", header + GOOD, **given) == (None, GOOD, None)


def test_a_constrained_answer_that_quotes_a_call_stays_an_answer():
    said = 'Write <tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call> and <think>wait</think>.'
    decoding = DecodingConfig(regex="(?s)Write.*")
    assert parse("qwen3", "byte_level", said, decoding=decoding, tools=[CLOCK]) == (None, said, None)


@pytest.mark.parametrize("name", ["qwen3.5", "llama3", "gemma4", "glm", "shipped"])
def test_a_constraint_that_would_leave_no_room_for_a_call_is_refused(name):
    with pytest.raises(RowError, match="from calling its tools") as caught:
        family(name)[1].request("0", [user("When?")], DecodingConfig(regex="a"), None, ChatOptions([TIDE]))
    assert caught.value.field == "regex"
