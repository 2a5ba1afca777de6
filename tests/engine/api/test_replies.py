"""Replies as each provider writes them."""

import json

import pytest
from aiohttp import web

from tests.provider import completion

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def read(provider, connect):
    def read(reply, prompt=HELLO, **decoding):
        provider.script(reply)
        return connect().generate(prompt, **decoding).to_arrow().to_pylist()[0]

    return read


def test_what_the_server_does_not_give_is_null(read):
    row = read(completion("Hi", "length"))
    assert (row["text"], row["finish_reason"], row["prompt_tokens"], row["completion_tokens"]) == (
        "Hi",
        "length",
        10,
        5,
    )
    assert {row[name] for name in ("token_ids", "prompt_token_ids", "token_logprobs", "logprob", "score")} == {None}
    assert read(completion("Hi", usage=None))["completion_tokens"] is None


@pytest.mark.parametrize(
    "reply",
    [
        completion("Hi", reasoning="Hm."),
        completion("Hi", reasoning_content="Hm.", reasoning=None),
        completion("<think>\nHm.\n</think>\n\nHi"),
        completion("Hm.\n</think>\n\nHi"),  # the server's template has opened it
        completion(
            [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Hi"}]
        ),
    ],
)
def test_reasoning_is_found_wherever_it_is(read, reply):
    row = read(reply)
    assert (row["reasoning"], row["content"]) == ("Hm.", "Hi")


@pytest.mark.parametrize("text", ["Close it with </think> at the end.", "Write:\n<think>\nHm.\n</think>\nand go on."])
def test_an_answer_that_quotes_the_markers_is_all_content(read, text):
    row = read(completion(text))
    assert (row["reasoning"], row["content"]) == (None, text)


def test_blank_lines_that_keep_a_connection_open_are_passed_over(read):
    assert read(web.Response(text="\n\n\n" + json.dumps(completion("Hi"))))["content"] == "Hi"


def test_tokens_and_logprobs_are_kept_if_given(read):
    top = [{"token": "token_id:7", "logprob": -0.5}, {"token": "token_id:9", "logprob": -1.5}]
    logprobs = {"content": [top[0] | {"top_logprobs": top}, top[1] | {"top_logprobs": top}]}
    reply = completion("Hi", choice={"logprobs": logprobs, "token_ids": [7, 9]}) | {"prompt_token_ids": [1]}
    row = read(reply, top_logprobs=2)
    assert (row["token_ids"], row["prompt_token_ids"], row["top_token_ids"]) == ([7, 9], [1], [[7, 9]] * 2)
    assert (row["token_logprobs"], row["logprob"], row["score"]) == ([-0.5, -1.5], -2, -1)
    logprobs = {"token_logprobs": [-0.5], "top_logprobs": [{"b": -1.5, "a": -0.5}]}
    row = read({"choices": [{"text": "a", "logprobs": logprobs}]}, "Once", top_logprobs=2)
    assert (row["top_logprobs"], row["top_token_ids"]) == ([[-0.5, -1.5]], None)


def test_half_a_character_can_be_stored(read):
    assert read(completion("Hi \ud83d", "length"))["text"] == "Hi \ufffd"
    cut = completion(None, "length", tool_calls=[{"function": {"name": "say", "arguments": '{"text": "\ud83d'}}])
    assert read(cut)["tool_calls"] == [{"name": "say", "arguments": '{"text": "\ufffd'}]


@pytest.mark.parametrize("reply", [completion("Par", "content_filter"), completion(None, refusal="I cannot.")])
def test_a_withheld_reply_fails_its_row(read, reply):
    assert read(reply)["error_code"] == "content_filter"


@pytest.mark.parametrize(
    ("decoding", "good", "bad"),
    [
        ({"choices": ["yes", "no"]}, "\nyes", "Well, yes"),
        ({"regex": "[0-9]+|none"}, "12", "12 apples"),
        ({"json_schema": {"type": "object", "required": ["a"]}}, '{"a": 1}', '{"b": 1}'),
    ],
)
def test_a_server_that_ignores_a_constraint_is_found_out(read, decoding, good, bad):
    assert read(completion(good), **decoding)["content"] == good
    assert read(completion(bad), **decoding)["error_code"] == "invalid_reply"
    assert read(completion(bad, "length"), **decoding)["finish_reason"] == "length"


def test_a_malformed_call_is_kept_but_handed_back_well_formed(provider, connect):
    provider.script(completion(None, "tool_calls", tool_calls=[{"function": {"name": "add", "arguments": '{"a": '}}]))
    [candidate] = connect().generate(HELLO)[0].candidates
    [call] = candidate.message["tool_calls"]
    assert candidate.tool_calls == [{"name": "add", "arguments": '{"a": '}]
    assert call["id"] and call["function"]["arguments"] == "{}"
