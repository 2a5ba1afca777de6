import subprocess
import sys

import pytest

from draftline.configs import DecodingConfig
from draftline.openai_format import CHAT_URL, COMPLETIONS_URL, ApiError, parse_body
from draftline.prompts.chat.options import ChatOptions

BASE = DecodingConfig(temperature=0.6, max_tokens=40, seed=7, stop=["END"])
CLOCK = {"type": "function", "function": {"name": "clock"}}
MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def completions(base=BASE, **fields):
    return parse_body(COMPLETIONS_URL, {"prompt": "Hi", **fields}, base)


def chat(**fields):
    return parse_body(CHAT_URL, {"messages": MESSAGES, **fields}, BASE)


def test_a_body_goes_on_top_of_the_base_and_null_is_unset():
    call = completions(top_k=5, stop="\n", temperature=None, tools=None, logit_bias={"3": -100}, max_new_tokens=9)
    assert call.decoding == DecodingConfig(
        temperature=0.6, max_tokens=9, seed=7, stop=["\n"], top_k=5, logit_bias={3: -100}
    )


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("007", ["007"]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1], [2, 3]], [[1], [2, 3]])],
)
def test_the_four_forms_of_prompt(prompt, prompts):
    call = completions(prompt=prompt)
    assert (call.prompts, call.row_ids) == (prompts, ["0", "1"][: len(prompts)])


def test_row_ids():
    assert completions(row_id=12).row_ids == ["12"]
    assert completions(prompt=["a", "b"], row_id=["007", "x"]).row_ids == ["007", "x"]


def test_logprobs_zero_is_not_off():
    assert [completions().logprobs, completions(logprobs=0).logprobs, completions(logprobs=3).logprobs] == [None, 0, 3]
    assert [chat(logprobs=False).logprobs, chat(logprobs=True).logprobs] == [None, 0]
    assert chat(logprobs=True, top_logprobs=4).decoding.top_logprobs == 4


def test_a_job_keeps_the_columns_it_asked_for():
    call = completions(DecodingConfig(top_logprobs=5), logprobs=2)
    assert (call.logprobs, call.decoding.top_logprobs) == (2, 5)


def test_no_tokens_means_scoring_whatever_the_base():
    call = completions(DecodingConfig(n=4, regex="a+"), max_tokens=0, echo=True, logprobs=1, temperature=0)
    assert (call.scores_prompt, call.decoding.n, call.decoding.regex) == (True, 1, None)


def test_beams_drop_the_bases_sampling_settings():
    decoding = completions(strategy="beam", num_beams=3, n=2).decoding
    assert (decoding.strategy, decoding.num_beams, decoding.temperature) == ("beam", 3, 1)


def test_response_format():
    named = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": SCHEMA}}
    assert chat(response_format=named).decoding.json_schema == SCHEMA
    assert chat(response_format={"type": "json_object"}).decoding.json_schema == {"type": "object"}
    assert not chat(response_format={"type": "text"}).decoding.constrained


def test_newer_spellings():
    messages = [{"role": "developer", "content": "Be brief"}]  # the encoder makes this a system message
    call = chat(messages=messages, max_completion_tokens=3)
    assert (call.prompts, call.decoding.max_tokens) == ([messages], 3)


def test_fields_that_ask_for_nothing_are_accepted():
    assert chat(tools=[], tool_choice="none", store=False, user="me", modalities=["text"]).decoding == BASE
    assert completions(best_of=2, n=2, suffix="").decoding.n == 2


def test_what_current_clients_send_is_accepted():
    sent = {"store": True, "verbosity": "low", "prompt_cache_options": {}, "include_obfuscation": True}
    assert chat(**sent, stream_options={"include_obfuscation": True}).decoding == BASE
    assert chat(top_p=0).decoding == BASE.override({"temperature": 0})


def test_a_body_keeps_openais_meaning_for_a_final_assistant_turn_unless_the_job_has_its_own():
    assert ChatOptions().under(chat().options).final_assistant == "reply"
    assert ChatOptions(final_assistant="drop").under(chat().options).final_assistant == "drop"
    assert (
        ChatOptions(final_assistant="drop").under(chat(continue_final_message=True).options).final_assistant
        == "continue"
    )


def test_reasoning_effort_reaches_the_encoder():
    assert chat(reasoning_effort="low").options.reasoning_effort == "low"


@pytest.mark.parametrize(
    ("parse", "fields", "param"),
    [
        (completions, {"prompt": None}, "prompt"),
        (completions, {"prompt": [1, "a"]}, "prompt"),
        (completions, {"prompt": [True]}, "prompt"),
        (completions, {"suffix": "end"}, "suffix"),
        (completions, {"best_of": 3}, "best_of"),
        (completions, {"logprobs": True}, "logprobs"),
        (completions, {"logprobs": -1}, "logprobs"),
        (completions, {"temperature": -1}, "temperature"),
        (completions, {"temperature": float("nan")}, "temperature"),
        (completions, {"max_tokens": -1}, "max_tokens"),
        (completions, {"max_tokens": 0, "n": 2}, "n"),
        (completions, {"max_tokens": 0, "strategy": "beam"}, "max_tokens"),
        (completions, {"strategy": "beam", "top_p": 0.5}, "top_p"),
        (completions, {"strategy": ["beam"]}, "strategy"),
        (completions, {"num_beams": 4}, "num_beams"),
        (completions, {"prompt": ["a", "b"], "row_id": "x"}, "row_id"),
        (completions, {"row_id": "\ud800"}, "row_id"),
        (completions, {"continuation": "a", "strategy": "sample"}, "continuation"),
        (completions, {"logits_processor": "os.system"}, "logits_processor"),
        (completions, {"stream": "yes"}, "stream"),
        (completions, {"stream_options": {"other": 1}}, "stream_options"),
        (chat, {"messages": []}, "messages"),
        (chat, {"echo": True}, "echo"),
        (chat, {"tools": [{"type": "function"}]}, "tools"),
        (chat, {"tool_choice": "required"}, "tool_choice"),
        (chat, {"tools": [CLOCK], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        (chat, {"tools": [CLOCK], "tool_choice": "required", "regex": "a"}, "tool_choice"),
        (chat, {"tools": [CLOCK], "tool_choice": ["auto"]}, "tool_choice"),
        (chat, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (chat, {"reasoning_effort": "great"}, "reasoning_effort"),
        (chat, {"add_generation_prompt": False}, "add_generation_prompt"),
        (chat, {"max_new_tokens": 0}, "max_new_tokens"),
        (completions, {"tools": [CLOCK]}, "tools"),
        (chat, {"top_logprobs": 2}, "top_logprobs"),
        (chat, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (chat, {"max_completion_tokens": 2, "max_tokens": 3}, "max_completion_tokens"),
        (chat, {"response_format": {"type": "xml"}}, "response_format"),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format"),
        (chat, {"response_format": {"type": "json_object"}, "regex": "a"}, "response_format"),
    ],
)
def test_a_refusal_names_the_parameter(parse, fields, param):
    with pytest.raises(ApiError, match=param) as caught:
        parse(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)


def test_a_misspelling_gets_the_nearest_name():
    with pytest.raises(ApiError, match="did you mean 'temperature'"):
        chat(temprature=1)


def test_other_urls_and_bodies():
    with pytest.raises(ApiError, match="/v1/embeddings"):
        parse_body("/v1/embeddings", {}, BASE)
    with pytest.raises(ApiError, match="JSON object"):
        parse_body(CHAT_URL, [], BASE)


def test_importing_loads_nothing_heavy():
    code = "import sys, draftline.openai_format; print({'ray', 'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
