"""`call_tools` with a model behind a URL."""

import json

import pytest

from draftline import DraftlineError, RefusedError
from tests.provider import Provider, completion, failure

SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}
DETAILS = [{"type": "reasoning.encrypted", "data": "c2VjcmV0"}]


def calling(arguments='{"a": 2, "b": 3}', **message):
    call = {"id": "theirs", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return completion(None, "tool_calls", tool_calls=[call | {"extra_content": SIGNATURE}], **message)


@pytest.fixture
def provider(bench, play):
    with Provider() as server:
        bench.model = "org/teacher"
        yield server


@pytest.fixture
def run(play, provider):
    def run(*answers, step=(), **settings):
        provider.script(*answers)
        [row] = play({"a": []}, step, model__api__url=provider.url, **settings)
        return row

    return run


def test_the_server_gets_its_own_turn_back_with_the_result(run, provider):
    row = run(calling(reasoning="I add.", reasoning_details=DETAILS))
    first, second = provider.bodies
    assert first.keys() == second.keys() == {"model", "messages", "tools"}
    assert first["tools"] == second["tools"]
    _, turn, result = second["messages"]
    assert (turn["reasoning_details"], turn["tool_calls"][0]["extra_content"]) == (DETAILS, SIGNATURE)
    assert result == {"role": "tool", "tool_call_id": "theirs", "content": "5"}
    call, result, answer = row["turns"]
    assert call.keys() == {"role", "content", "reasoning_content", "tool_calls"}
    assert (call["tool_calls"][0]["id"], answer["content"]) == (result["tool_call_id"], "re: 5")
    assert (row["content"], row["prompt_tokens"], row["completion_tokens"]) == ("re: 5", 20, 10)
    assert (row["token_ids"], row["score"]) == (None, None)


@pytest.mark.parametrize(
    "field", [{"response_format": {"type": "json_object"}}, {"guided_json": {}}, {"tool_choice": "none"}]
)
def test_a_form_that_extra_body_forces_on_every_turn_is_refused(run, provider, field):
    with pytest.raises(RefusedError, match=f"call_tools cannot be used with model.api.extra_body.{min(field)}"):
        run(model__api__extra_body=field)
    assert not provider.bodies


def test_a_written_seed_differs_from_turn_to_turn(run, provider):
    run(calling(), calling(), step={"decoding": {"seed": 3}})
    assert len({body["seed"] for body in provider.bodies}) == 3


def test_bad_calls_go_back_in_a_form_that_servers_accept(run, provider):
    row = run(calling('{"a": 2,'), calling('{"a": "x", "b": 1}'), completion("<tool_call>{"))
    messages = provider.bodies[-1]["messages"]
    assert json.loads(messages[1]["tool_calls"][0]["function"]["arguments"]) == {}
    assert [(turn["role"], turn["content"][:6]) for turn in messages[2::2]] == [
        *[("tool", "Error:")] * 2,
        ("user", "Error:"),
    ]
    assert [turn["role"] for turn in row["turns"]] == [*(turn["role"] for turn in messages[1:]), "assistant"]


def test_a_conversation_that_outgrows_the_servers_context_is_cut_off(run):
    row = run(calling(), failure(400, "too long", code="context_length_exceeded"))
    assert (row["finish_reason"], row["drop_reason"], len(row["turns"])) == ("length", "cut_off", 1)


def test_a_job_that_stops_within_a_loop_pays_for_no_turn_twice(run, provider):
    with pytest.raises(DraftlineError):
        run(calling(), calling('{"a": 5, "b": 1}'), failure(401, "bad key"))
    assert run()["content"] == "re: 6"
    assert provider.questions == ["Row a", "5", "6", "6"]
