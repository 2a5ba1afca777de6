"""What follows from a model's thinking: scores, the default `max_tokens` and `reasoning_effort`."""

import json

import pytest

from draftline.configs import DecodingConfig, InputConfig
from draftline.engine.source import LocalSource
from tests.chat_models import MARKERS, TEMPLATE, assistant, describe, make_tokenizer, user
from tests.prompts.test_encoder import ASK, SCORE, encode, expected, failure

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n"
TEMPLATES = {
    "switch": TEMPLATE,
    "off unless asked": TURNS + REPLY + "{% if thinking %}<|sep|>{% endif %}{% endif %}",
    "always": TURNS + REPLY + "<think>\n{% endif %}",
    "levels": "{{ reasoning_effort or 'medium' }}" + TURNS + REPLY + "{% endif %}",
    "never": TURNS + REPLY + "{% endif %}",  # though its vocabulary has the markers
}


def model(kind, context=50_000):
    return describe(make_tokenizer("byte_level", TEMPLATES[kind], markers=MARKERS), context)


def test_scoring_has_thinking_off_unless_it_is_asked_for():
    switch = model("switch")
    request = encode(switch, [ASK], None, SCORE, ["yes", "no"])
    assert request.prompt_token_ids == expected(switch, [ASK], enable_thinking=False)
    assert json.loads(request.prompt_options) == {"chat_template_kwargs": {"enable_thinking": False}}
    asked = {"enable_thinking": True, "opens_thinking": True}
    request = encode(switch, [ASK], None, SCORE, "Hm", chat_template_kwargs=asked)
    assert request.prompt_token_ids == expected(switch, [ASK], **asked)
    assert encode(model("never"), [ASK], None, SCORE, "yes").prompt_options is None


def test_scoring_closes_the_reasoning_that_a_template_always_opens():
    always = model("always")
    request = encode(always, [ASK], None, SCORE, "yes")
    assert always.tokenizer.decode(request.prompt_token_ids).endswith("assistant\n<think>\n\n</think>\n\n")
    source = "{# <|channel|>final<|message|> #}{{ messages[0].content }}<|start|>assistant"
    channels = describe(make_tokenizer("byte_level", source, special=["<|start|>", "<|channel|>", "<|message|>"]))
    tokens = encode(channels, [ASK], None, SCORE, "yes").prompt_token_ids
    assert channels.tokenizer.decode(tokens).endswith("<|start|>assistant<|channel|>final<|message|>")
    begun = [ASK, assistant("<think>")]
    request = encode(always, begun, None, SCORE, "Hm", final_assistant="continue")
    assert request.prompt_token_ids == expected(always, begun, continue_final_message=True)


@pytest.mark.parametrize(
    ("kind", "arguments", "most"),
    [
        ("switch", {}, 32_768),
        ("switch", {"opens_thinking": True}, 32_768),
        ("switch", {"enable_thinking": False}, 256),
        ("off unless asked", {}, 256),
        ("off unless asked", {"thinking": True}, 32_768),
        ("always", {}, 32_768),
        ("levels", {}, 32_768),
        ("never", {}, 256),
    ],
)
def test_a_model_that_thinks_gets_room_to_finish(kind, arguments, most):
    checkpoint = model(kind)
    settled = LocalSource(checkpoint).settled(DecodingConfig(), InputConfig(chat_template_kwargs=arguments))
    assert settled.written() == {"max_tokens": most}
    one_request = encode(checkpoint, [ASK], {"chat_template_kwargs": arguments}, DecodingConfig().override({"n": 2}))
    assert one_request.decoding.max_tokens == most


def test_a_written_max_tokens_stays_even_if_it_is_the_usual_default():
    switch, written = model("switch", 2048), DecodingConfig(max_tokens=256).override({"seed": 1})
    assert LocalSource(switch).settled(written, InputConfig()).max_tokens == 256
    assert encode(switch, [ASK], None, written).decoding.max_tokens == 256
    assert LocalSource(switch).settled(DecodingConfig(), InputConfig()).max_tokens == 2048
    assert LocalSource(switch).settled(DecodingConfig(), InputConfig(chat=False)).max_tokens == 256


@pytest.mark.parametrize(
    ("kind", "effort", "arguments"),
    [
        ("switch", "none", {"enable_thinking": False}),
        ("off unless asked", "low", {"thinking": True}),
        ("levels", "high", {"reasoning_effort": "high"}),
        ("always", "high", None),
        ("never", "none", None),
    ],
)
def test_reasoning_effort_becomes_the_templates_own_arguments(kind, effort, arguments):
    request = encode(model(kind), [user("Hi")], {"reasoning_effort": effort})
    assert request.conversation.chat_template_kwargs == arguments


@pytest.mark.parametrize(("kind", "effort"), [("always", "none"), ("never", "high")])
def test_an_effort_that_the_model_cannot_make_is_an_error(kind, effort):
    assert failure(model(kind), [ASK], {"reasoning_effort": effort}).field == "reasoning_effort"
