"""What a server is sent, and what is refused before anything is."""

import asyncio
import base64
import io
import subprocess
import sys

import PIL.Image
import pytest

import draftline
from draftline.configs import DecodingConfig, InputConfig, ModelConfig
from draftline.engine.source import RemoteSource
from draftline.errors import RefusedError
from draftline.prompts.rows import Row
from tests.provider import completion
from tests.tiny_vision import ask, data_url, picture

HELLO = [{"role": "user", "content": "Hello"}]


def test_only_what_the_user_wrote_is_sent(provider, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-named")
    llm = connect()
    [result] = llm.generate(HELLO)
    llm.generate(HELLO, temperature=1.0, top_k=5, max_tokens=256, stop="x")
    assert result.candidates[0].content == "re: Hello"
    plain = {"model": "org/teacher", "messages": HELLO}
    assert provider.bodies == [
        plain,
        plain | {"temperature": 1, "top_k": 5, "max_completion_tokens": 256, "stop": ["x"]},
    ]
    assert provider.seen[0].path == "/v1/chat/completions"
    assert "Authorization" not in provider.seen[0].headers


def test_an_image_is_sent_as_a_data_url_of_what_every_backend_sees(provider, connect, tmp_path):
    picture(0).save(tmp_path / "a.png")
    provider.script(completion("A picture"))
    clear = {"type": "image_url", "image_url": {"url": data_url(PIL.Image.new("RGBA", (2, 2))), "detail": "low"}}
    messages = ask(tmp_path / "a.png", "Hello")
    messages[0]["content"].append(clear)
    [result] = connect().generate(messages)
    first, text, last = provider.bodies[0]["messages"][0]["content"]
    assert (first, text["text"]) == ({"type": "image_url", "image_url": {"url": data_url(picture(0))}}, "Hello")
    assert last["image_url"]["detail"] == "low"
    sent = PIL.Image.open(io.BytesIO(base64.b64decode(last["image_url"]["url"].partition(",")[2])))
    assert sent.tobytes() == PIL.Image.new("RGB", (2, 2), "white").tobytes()
    assert "base64" not in result.prompt_messages


def test_each_sample_is_a_request_with_a_seed_of_its_own(provider, connect):
    llm = connect()
    for _ in range(2):
        results = llm.generate([HELLO, HELLO], n=3, seed=0)
    assert [[each.index for each in result.candidates] for result in results] == [[0, 1, 2]] * 2
    assert not any("n" in body for body in provider.bodies)
    seeds = [body["seed"] for body in provider.bodies]
    assert len(set(seeds)) == 6 and set(seeds[:6]) == set(seeds[6:])


def test_plain_text_and_token_ids_are_completions(provider, connect):
    llm = connect()
    assert [result.candidates[0].text for result in llm.generate(["Once", [1, 2]])] == ["re: Once", "re: [1, 2]"]
    assert list(llm.stream("Twice")) == ["re: Twice"]
    assert {(each.path, each.body["max_tokens"]) for each in provider.seen} == {("/v1/completions", 256)}


def test_extra_body_adds_merges_and_removes(provider, connect):
    extra = {"max_completion_tokens": None, "max_tokens": 9, "response_format": {"json_schema": {"strict": True}}}
    connect(extra_body=extra, url=f"{provider.url}/chat/completions/?api-version=1").generate(
        HELLO, max_tokens=9, json_schema={"type": "object"}
    )
    [(path, _, body, _)] = provider.seen
    assert path == "/v1/chat/completions?api-version=1"
    assert body["max_tokens"] == 9 and "max_completion_tokens" not in body
    assert body["response_format"]["json_schema"] == {"name": "reply", "schema": {"type": "object"}, "strict": True}


def test_constraints_go_under_the_names_that_vllm_reads_and_never_as_guided_fields(provider, connect):
    llm = connect()
    for constraint in ({"regex": "a"}, {"choices": ["a"]}):
        llm.generate(HELLO, **constraint)
    plain = {"model": "org/teacher", "messages": HELLO}
    assert provider.bodies == [plain | {"structured_outputs": each} for each in ({"regex": "a"}, {"choice": ["a"]})]


def test_openrouter_is_told_to_honour_every_setting():
    model = ModelConfig(
        name="m", api={"url": "https://openrouter.ai/api/v1", "extra_body": {"provider": {"order": []}}}
    )
    request = RemoteSource(model).encoder(InputConfig()).encode(Row("0", "", DecodingConfig(), "Hello"))
    assert request.body["provider"] == {"require_parameters": True, "order": []}


def test_a_datasets_tool_turns_get_openais_form(provider, connect):
    calls = [{"name": "add", "arguments": {"a": number}} for number in (1, 2)]
    results = [{"role": "tool", "content": text} for text in "12"]
    connect().generate([*HELLO, {"role": "assistant", "tool_calls": calls}, *results], tools=[{"name": "add"}])
    [body] = provider.bodies
    _, turn, *sent = body["messages"]
    assert body["tools"] == [{"type": "function", "function": {"name": "add"}}]
    assert [call["function"]["arguments"] for call in turn["tool_calls"]] == ['{"a": 1}', '{"a": 2}']
    assert [each["tool_call_id"] for each in sent] == [call["id"] for call in turn["tool_calls"]]
    assert sent[0]["tool_call_id"] != sent[1]["tool_call_id"]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_a_providers_signatures_and_reasoning_go_back_as_they_came(provider, connect, name):
    signature = {"google": {"thought_signature": "c2ln"}}
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turn = {name: "Add.", "reasoning_details": [{"data": "x"}], "tool_calls": [call | {"extra_content": signature}]}
    provider.script(completion(None, "tool_calls", **turn))
    llm = connect()
    [first] = llm.generate(HELLO)[0].candidates
    llm.generate([*HELLO, first.message, {"role": "tool", "tool_call_id": "c1", "content": "1"}])
    assert (first.reasoning, first.content, first.finish_reason) == ("Add.", "", "stop")
    assert first.tool_calls == [call["function"]]
    assert provider.bodies[1]["messages"][1] == {"role": "assistant", "content": "", **turn}


@pytest.mark.parametrize(
    "decoding",
    [
        {"strategy": "beam"},
        {"continuations": ["x"]},
        {"prompt_logprobs": True},
        {"no_repeat_ngram_size": 2},
        {"max_thinking_tokens": 5},
        {"stop_condition": bool},
        {"regex": "("},
        {"json_schema": {"type": "nothing"}},
    ],
    ids=lambda decoding: next(iter(decoding)),
)
def test_what_a_server_cannot_do_is_refused(provider, connect, decoding):
    with pytest.raises(RefusedError):
        connect().generate(HELLO, **decoding)
    assert not provider.seen


@pytest.mark.parametrize(
    "api",
    [
        {"url": "http://user:SeCrEt@127.0.0.1/v1"},
        {"url": "http://127.0.0.1/v1?key=SeCrEt"},
        {"url": "127.0.0.1:8000/SeCrEt"},
        {"key_env": "sk-SeCrEt"},
        {"key_env": "hf_SeCrEt0123456789abcdefghij"},
        {"key_env": "A_VARIABLE_THAT_IS_NOT_SET"},
        {"extra_body": {"auth": {"api_key": "SeCrEt"}}},
        {"extra_body": {"data_sources": [{"parameters": {"authentication": {"key": "SeCrEt"}}}]}},
        {"url": "http://127.0.0.1/v1?subscription-key=SeCrEt"},
        {"key_env": "f" + "0123456789abcdef" * 2},
        {"extra_body": {"n": 4}},
    ],
)
def test_bad_settings_are_refused_without_repeating_a_secret(connect, api):
    with pytest.raises(RefusedError, match=next(iter(api))) as refusal:
        connect(**api)
    assert "SeCrEt" not in str(refusal.value) and "0123456789" not in str(refusal.value)


def test_settings_for_a_local_model_are_refused(provider):
    for keywords in ({"dtype": "float32"}, {"engine": {"backend": "native"}}, {"engine": {"reproducible": True}}):
        with pytest.raises(RefusedError, match=r"model\.api|behind a URL"):
            draftline.LLM("m", api=provider.url, **keywords)


def test_it_runs_inside_an_event_loop_as_in_a_notebook(connect):
    async def cell():
        return connect().generate(HELLO)

    assert asyncio.run(cell()).to_arrow()["content"].to_pylist() == ["re: Hello"]


def test_a_job_and_llm_import_no_model_library(provider, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hello"}\n')
    code = f"""
import sys, draftline
from draftline.pipelines.driver.executors import LocalExecutor
from draftline.pipelines.driver.run import Options, run_on
draftline.LLM("m", api={provider.url!r}).generate("Hello")
model = dict(name="m", api={provider.url!r})
settings = dict(model=model, input=dict(paths=sys.argv[1]), output=dict(path=sys.argv[2]))
run_on(LocalExecutor(), draftline.JobConfig.parse(settings), Options())
assert not (found := {{"torch", "transformers", "ray"}} & sys.modules.keys()), found
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "in.jsonl", tmp_path / "out"], check=True)
    assert provider.questions == ["Hello", "Hello"]
