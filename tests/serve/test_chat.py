"""Tools and reasoning through Ray Serve, read by the real `openai` client."""

import json
import re
from types import SimpleNamespace

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from ray import serve

from draftline.actors.serve.deployment import plan_app
from draftline.configs import Settings
from draftline.endpoint.intake import Intake
from draftline.endpoint.proxy import PROXY_ENVIRONMENT
from draftline.engine.backends import create_engine
from draftline.openai_format import CHAT_URL, ApiError
from tests.chat_models import CLOCK, TIDE, make_model, make_tokenizer, saying, user
from tests.processes import free_port
from tests.prompts.reply_families import checkpoint_of
from tests.serve.support import MODEL, QUICK_TO_LOAD, Endpoint

ASK = [user("When is the tide high?")]
CALLING = (
    '<think>\nI need the tide.\n</think>\n\n<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>'
)
ANSWERING = "<think>\nThat is all.\n</think>\n\nAt 14:05 🙂"
SCRIPTED, THINKING, STRUCTURED = 1, 2, 3
SAID = {THINKING: ANSWERING, STRUCTURED: '<think>Hm.</think>{"at": 14}'}


def scripted_engine(settings):
    """The real engine. With the seed SCRIPTED its model calls a tool, and answers once the prompt has the result."""
    engine, tokenizer = create_engine(settings), make_tokenizer("metaspace")
    add = engine.add

    def add_scripted(request):
        if request.decoding.seed == SCRIPTED:
            history = '"arguments": {"port": "Oslo"}}\n</tool_call><|im_end|>\n<|im_start|>tool\n14:05'
            said = ANSWERING if history in tokenizer.decode(request.prompt_token_ids) else CALLING
            object.__setattr__(request, "logits_processor", saying(tokenizer, said))
        elif said := SAID.get(request.decoding.seed):
            object.__setattr__(request, "logits_processor", saying(tokenizer, said))
        add(request)

    engine.add = add_scripted
    return engine


@pytest.fixture(scope="module")
def endpoint(ray_cluster, tmp_path_factory):
    model, port = make_model(tmp_path_factory.mktemp("chat"), "metaspace"), free_port()
    sections = {"serve": {"model_name": MODEL, "replicas": 1}, "cluster": {"cpus_per_actor": 1}, **QUICK_TO_LOAD}
    serve.start(
        http_options={"host": "127.0.0.1", "port": port},
        controller_options={"runtime_env": {"env_vars": PROXY_ENVIRONMENT}},
    )
    try:
        serve.run(plan_app(Settings.parse({"model": model, **sections}), scripted_engine)[0])
        yield Endpoint(port)
    finally:
        serve.shutdown()


@pytest.fixture(params=["whole", "streamed"])
def chat(request, endpoint):
    def choices(messages, extra=None, **fields):
        if request.param == "whole":
            return endpoint.chat(messages, extra=extra, **fields).choices
        state = ChatCompletionStreamState()
        for chunk in endpoint.chat(messages, extra=extra, stream=True, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices

    return choices


def test_a_tool_call_and_its_result(chat):
    [choice] = chat(ASK, tools=[TIDE], seed=SCRIPTED)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "I need the tide.")
    assert not choice.message.content
    assert (call.type, call.function.name, json.loads(call.function.arguments)) == (
        "function",
        "tide",
        {"port": "Oslo"},
    )
    asked = {"id": call.id, "type": "function", "function": {"name": "tide", "arguments": call.function.arguments}}
    turn = choice.message.model_dump() | {"tool_calls": [asked]}
    [choice] = chat(
        [*ASK, turn, {"role": "tool", "tool_call_id": call.id, "content": "14:05"}], tools=[TIDE], seed=SCRIPTED
    )
    assert (choice.message.content, choice.message.reasoning) == ("At 14:05 🙂", "That is all.")
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


def test_a_request_without_tools_is_parsed_too(chat):
    [choice] = chat(ASK, seed=THINKING)
    assert (choice.message.content, choice.message.reasoning) == ("At 14:05 🙂", "That is all.")


def test_a_response_format_begins_after_the_reasoning(chat):
    [choice] = chat(ASK, seed=STRUCTURED, response_format={"type": "json_object"})
    assert (choice.message.content, choice.message.reasoning) == ('{"at": 14}', "Hm.")


def test_a_strict_tool_is_enforced_when_the_model_chooses_to_call(chat):
    strict = {**TIDE, "function": {**TIDE["function"], "strict": True}}
    eager = {str(make_tokenizer("metaspace").convert_tokens_to_ids("<tool_call>")): 100}
    [choice] = chat(ASK, tools=[strict], logit_bias=eager, parallel_tool_calls=False, seed=0, max_tokens=300)
    [call] = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), TIDE["function"]["parameters"])


def test_a_calls_id_has_nine_letters_or_digits_and_repeats_with_the_seed(chat, endpoint):
    [call] = chat(ASK, tools=[TIDE], seed=SCRIPTED)[0].message.tool_calls
    [again] = endpoint.chat(ASK, tools=[TIDE], seed=SCRIPTED).choices[0].message.tool_calls
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)
    assert call.id == again.id


def test_a_final_assistant_turn_is_answered_as_at_openai(endpoint):
    messages = [*ASK, {"role": "assistant", "content": "At"}]
    tokens = make_tokenizer("metaspace").apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert endpoint.chat(messages, max_tokens=1).usage.prompt_tokens == len(tokens)


def test_tool_choice_none_and_a_cut_off_call_give_no_call(chat):
    [choice] = chat(ASK, tools=[TIDE], tool_choice="none", seed=SCRIPTED)
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    [choice] = chat(ASK, tools=[TIDE], seed=SCRIPTED, max_tokens=40)
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length")
    assert choice.message.content.startswith("<tool_call>")


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "tide"}}])
def test_a_forced_call_follows_the_reasoning(chat, tool_choice):
    extra = {"chat_template_kwargs": {"opens_thinking": True}, "max_thinking_tokens": 8}
    choices = chat(ASK, extra, tools=[TIDE, CLOCK], tool_choice=tool_choice, n=3, seed=0, max_tokens=1000)
    calls = [call for choice in choices for call in choice.message.tool_calls]
    assert [(choice.finish_reason, bool(choice.message.reasoning)) for choice in choices] == [("tool_calls", True)] * 3
    assert len({call.id for call in calls}) == len(calls)
    for function in (call.function for call in calls):
        assert function.name == "tide" or (function.name, tool_choice) == ("clock", "required")
        jsonschema.validate(
            json.loads(function.arguments), TIDE["function"]["parameters"] if function.name == "tide" else {}
        )


def test_tools_whose_calls_would_be_lost_get_a_400():
    config = Settings.parse({"model": "m"})
    resolved = SimpleNamespace(checkpoint=checkpoint_of("strange calls"), check=lambda decoding: None)
    intake = Intake(config, resolved)
    assert intake.prepare(intake.read(CHAT_URL, {"messages": ASK}))
    with pytest.raises(ApiError, match="cannot be parsed") as caught:
        intake.prepare(intake.read(CHAT_URL, {"messages": ASK, "tools": [TIDE]}))
    assert (caught.value.status, caught.value.param) == (400, "tools")


def test_a_continued_turn_and_a_refused_row(endpoint):
    messages = [*ASK, {"role": "assistant", "content": "At"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    tokens = make_tokenizer("metaspace").apply_chat_template(messages, return_dict=False, **extra)
    [continued] = endpoint.chat(messages, extra=extra, seed=0, max_tokens=5).choices
    assert continued.token_ids == endpoint.complete(tokens, seed=0, max_tokens=5).choices[0].token_ids
    with pytest.raises(openai.BadRequestError) as caught:
        endpoint.chat([*ASK, {"role": "narrator", "content": "Later"}])
    assert caught.value.param == "messages"
