"""Whatever a model draws under `tool_choice`'s grammar is a call that parses, with arguments that fit its tool."""

import json
import random

import jsonschema
import pytest

from draftline.configs import DecodingConfig
from draftline.decoding.grammar import Grammars
from draftline.decoding.thinking import Markers
from draftline.engine.checks import RequestChecker
from draftline.errors import RowError
from draftline.prompts.chat.options import ChatOptions
from tests.chat_models import CLOCK, TIDE, user
from tests.prompts.test_reply_parts import FAMILIES, family

PLACE = {"properties": {"at": {"$ref": "#/$defs/at"}}, "required": ["at"], "additionalProperties": False}
MAP = {"name": "map", "parameters": PLACE | {"$defs": {"at": {"enum": ["Tromsø"]}}}}
SCHEMAS = {"tide": TIDE["function"]["parameters"], "clock": {"maxProperties": 0}, "map": MAP["parameters"]}


def draw_calls(name, kind, seeds, **options):
    checkpoint, encoder, parser = family(name, kind)
    options = ChatOptions([TIDE, CLOCK, MAP], {"enable_thinking": False}, **options)
    request = encoder.request("0", [user("When?")], DecodingConfig(), None, options)
    grammars, eos = Grammars(checkpoint), checkpoint.tokenizer.eos_token_id
    reasoning = {markers.open} if (markers := Markers.find(checkpoint.tokenizer)) else set()
    for draw in map(random.Random, seeds):
        matcher, tokens = grammars.start(request), []
        while eos not in tokens:
            bits = int.from_bytes(matcher.mask(), "little")
            allowed = [token for token in range(checkpoint.vocab_size) if bits >> token & 1]
            tokens.append(draw.choice([token for token in allowed if tokens or token not in reasoning]))
            matcher.consume(tokens[-1:])
        parts = parser.stream(request).push(tokens, "stop")
        assert (parts.reasoning, parts.content) == ("", "")
        for call in parts.tool_calls:
            jsonschema.validate(json.loads(call["arguments"]), SCHEMAS[call["name"]])
        yield [call["name"] for call in parts.tool_calls]


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
@pytest.mark.parametrize("name", FAMILIES)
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
