"""`draftline serve` as its users meet it: one real server, the `openai` client, and transformers as the oracle."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import draftline
from tests.processes import alive
from tests.serve.support import KEY, MODEL, PATIENCE_S, serve_command, wait_for
from tests.teacher import check_against_local
from tests.tiny import EOS, VOCAB, make_checkpoint, make_tokenizer

TOKENIZER = make_tokenizer()
IMPOSSIBLE = TOKENIZER.convert_tokens_to_ids("~")
CONTEXT = 65_536  # a request that fills it outlasts any test
MESSAGES = [{"role": "user", "content": "Name a colour"}]
SYSTEM = "Be brief"
LONG = {"ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A checkpoint whose logit for `~` is always minus infinity."""
    folder = tmp_path_factory.mktemp("served")
    make_checkpoint(folder, "qwen2", max_position_embeddings=CONTEXT)
    weights = load_file(folder / "model.safetensors")
    for name, tensor in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[0] = 0  # so the first hidden channel keeps its embedding
    weights["model.embed_tokens.weight"][:, 0] = 1
    weights["model.norm.weight"][0] = 1000
    weights["lm_head.weight"][:, 0] = 0
    weights["lm_head.weight"][IMPOSSIBLE, 0] = -3e38
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)


@pytest.fixture(scope="module")
def endpoint(model, tmp_path_factory):
    """Its end is a test too: Ctrl-C must leave no process, no traceback and no key behind."""
    log = tmp_path_factory.mktemp("serve") / "log"
    settings = ["serve.max_body_bytes=200000", "engine.kv_cache_gib=0.25", f"input.system={SYSTEM}"]
    with serve_command(model, log, *settings) as (process, endpoint):
        yield endpoint
        children = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_S) == 0
    wait_for(lambda: not alive(children))
    assert [line.split()[0] for line in log.read_text().splitlines()] == ["Loading", "Serving", "Stopping:"]
    assert KEY not in log.read_text()


def distributions(oracle, tokens):
    """Row j holds the log-probabilities of what follows token j."""
    return oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)


def logprobs_of(oracle, tokens):
    return distributions(oracle, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()


def greedy(oracle, prompt, count):
    return oracle.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def close(expected):
    return pytest.approx(expected, abs=1e-3)


def refusal(error_type, call, *args, **fields):
    with pytest.raises(error_type) as caught:
        call(*args, **fields)
    assert set(caught.value.body) == {"message", "type", "param", "code"}
    return caught.value


def test_models(endpoint):
    assert [(model.id, model.max_model_len) for model in endpoint.client.models.list()] == [(MODEL, CONTEXT)]
    assert endpoint.client.models.retrieve(MODEL).id == MODEL
    assert refusal(openai.NotFoundError, endpoint.client.models.retrieve, "a/b").code == "model_not_found"
    assert refusal(openai.NotFoundError, endpoint.client.completions.create, model="x", prompt="a").param == "model"


def test_completions_apply_no_template(endpoint, oracle):
    prompt = TOKENIZER.encode("Hello")
    expected = greedy(oracle, prompt, 12)
    reply = endpoint.complete("Hello", temperature=0, max_tokens=12)
    [choice] = reply.choices
    assert (choice.token_ids, choice.text) == (expected, TOKENIZER.decode(expected, skip_special_tokens=True))
    assert (choice.finish_reason, choice.logprobs) == ("length", None)
    assert choice.score == close(sum(logprobs_of(oracle, prompt + expected)[-12:]) / 12)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, 12, 18)


def test_chat_with_content_parts_and_logprobs(endpoint, oracle):
    prompt = TOKENIZER.encode(f"[system]{SYSTEM}\n[user]Name a colour\n[assistant]")  # one BOS
    expected = greedy(oracle, prompt, 8)
    parts = [{"type": "text", "text": "Name a "}, {"type": "text", "text": "colour"}]
    reply = endpoint.chat(
        [{"role": "user", "content": parts}], temperature=0, max_completion_tokens=8, logprobs=True, top_logprobs=3
    )
    [choice] = reply.choices
    assert (choice.message.role, choice.token_ids, reply.usage.prompt_tokens) == ("assistant", expected, len(prompt))
    best = distributions(oracle, prompt + expected)[len(prompt) - 1 : -1].topk(3).values.tolist()
    for entry, row in zip(choice.logprobs.content, best, strict=True):
        assert [entry.logprob, *(top.logprob for top in entry.top_logprobs)] == close([row[0], *row])
    spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelt.decode(errors="replace") == choice.message.content


def test_batched_and_token_id_prompts(endpoint, oracle):
    prompts = [TOKENIZER.encode(text) for text in ("One", "And two")]
    expected = [greedy(oracle, prompt, 5) for prompt in prompts for _ in range(2)]
    for given in (prompts, ["One", "And two"]):
        reply = endpoint.complete(given, n=2, temperature=0, max_tokens=5)
        assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(enumerate(expected))


def test_logprobs_zero_gives_the_chosen_tokens(endpoint, oracle):
    [choice] = endpoint.complete("Hello", logprobs=0, max_tokens=6, seed=1, temperature=0.6, extra=LONG).choices
    expected = logprobs_of(oracle, TOKENIZER.encode("Hello") + choice.token_ids)[-6:]
    assert choice.logprobs.token_logprobs == close(expected)
    assert [list(top) for top in choice.logprobs.top_logprobs] == [[token] for token in choice.logprobs.tokens]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(endpoint, oracle, max_tokens):
    prompt = TOKENIZER.encode("Qx is")
    reply = endpoint.complete("Qx is", echo=True, max_tokens=max_tokens, logprobs=1, temperature=0)
    [choice] = reply.choices
    tokens = prompt + choice.token_ids
    assert (len(choice.token_ids), reply.usage.completion_tokens) == (max_tokens, max_tokens)
    assert (choice.text, choice.finish_reason) == (TOKENIZER.decode(tokens[1:]), "length")
    assert (choice.logprobs.tokens[:5], choice.logprobs.text_offset[:5]) == (
        ["<s>", "Qx", " ", "i", "s"],
        [0, 0, 2, 3, 4],
    )
    assert (choice.logprobs.token_logprobs[0], choice.logprobs.top_logprobs[0]) == (None, None)
    assert choice.logprobs.token_logprobs[1:] == close(logprobs_of(oracle, tokens))
    best = distributions(oracle, tokens)[:-1].max(-1).values.tolist()
    assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == close(best)


def test_echo_of_a_single_token(endpoint):
    [choice] = endpoint.complete(TOKENIZER.encode("a")[1:], echo=True, max_tokens=0, logprobs=1).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.token_logprobs) == ("a", ["a"], [None])


def test_minus_infinity_is_written_as_a_number(endpoint, oracle):
    assert logprobs_of(oracle, TOKENIZER.encode("a~"))[-1] == float("-inf")
    [choice] = endpoint.complete("a~", echo=True, max_tokens=0, logprobs=1).choices
    assert (choice.logprobs.token_logprobs[-1], choice.logprobs.top_logprobs[-1]["~"], choice.score) == (-9999.0,) * 3


def test_continuations(endpoint, oracle):
    reply = endpoint.complete("Is it", extra={"continuation": [" so", " not"], "length_penalty": 0})
    expected = [sum(logprobs_of(oracle, TOKENIZER.encode("Is it" + text))[5:]) for text in (" so", " not")]
    assert [choice.score for choice in reply.choices] == close(expected)


def test_beams(endpoint, oracle):
    prompt = TOKENIZER.encode("Hello")
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 6, "no_repeat_ngram_size": 2}
    expected = oracle.generate(torch.tensor([prompt]), **options, return_dict_in_generate=True, output_scores=True)
    extra = {"strategy": "beam", **options}
    streamed = [chunk.choices[0] for chunk in endpoint.complete("Hello", stream=True, extra=extra)]
    for choices in (endpoint.complete("Hello", extra=extra).choices, streamed):
        assert [choice.token_ids for choice in choices] == expected.sequences[:, len(prompt) :].tolist()
        assert [choice.score for choice in choices] == close(expected.sequences_scores.tolist())


def test_stop_strings_and_eos(endpoint):
    letters = {str(token): 30 for token in TOKENIZER.convert_tokens_to_ids(list("abcdef"))}
    fields = {"seed": 3, "max_tokens": 40, "logit_bias": letters, "temperature": 2}
    text = endpoint.complete(**fields).choices[0].text
    stop = text[20:23]
    [choice] = endpoint.complete(stop=stop, **fields).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert (
        "".join(chunk.choices[0].text for chunk in endpoint.complete(stop=[stop], stream=True, **fields)) == choice.text
    )
    [choice] = endpoint.complete(logit_bias={str(EOS): 100}).choices
    assert (choice.text, choice.token_ids, choice.finish_reason) == ("", [EOS], "stop")


def test_streamed_completions_join_to_the_plain_reply(endpoint):
    fields = {"prompt": ["One", "Two"], "n": 2, "seed": 9, "max_tokens": 60, "logprobs": 2}
    pieces = [chunk.choices[0] for chunk in endpoint.complete(stream=True, **fields)]
    for whole in endpoint.complete(**fields).choices:
        own = [piece for piece in pieces if piece.index == whole.index]
        assert "".join(piece.text for piece in own) == whole.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [whole.finish_reason]
        assert own[-1].score == close(whole.score)
        for name in ("tokens", "text_offset"):
            assert [item for piece in own for item in getattr(piece.logprobs, name)] == getattr(whole.logprobs, name)


def test_the_clients_own_accumulator_rebuilds_a_chat(endpoint):
    fields = {"model": MODEL, "messages": MESSAGES, "n": 2, "seed": 4, "max_tokens": 30, "logprobs": True}
    with endpoint.client.chat.completions.stream(**fields) as stream:
        rebuilt = stream.until_done().current_completion_snapshot
    for got, whole in zip(rebuilt.choices, endpoint.client.chat.completions.create(**fields).choices, strict=True):
        assert (got.message.role, got.message.content) == ("assistant", whole.message.content)
        assert [entry.token for entry in got.logprobs.content] == [entry.token for entry in whole.logprobs.content]


def test_usage_comes_last_then_done(endpoint):
    fields = {"max_tokens": 7, "stream": True, "stream_options": {"include_usage": True}}
    *others, last = endpoint.complete("Hello", extra=LONG, **fields)
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 6, 7)
    assert [chunk.usage for chunk in others] == [None] * len(others)
    _, text = endpoint.raw("/v1/chat/completions", json.dumps({"messages": MESSAGES, **fields}).encode())
    *_, usage, done, after = text.split("\n\n")
    assert (json.loads(usage.removeprefix("data: "))["choices"], done, after) == ([], "data: [DONE]", "")


def test_an_unseeded_request_returns_the_seed_that_replays_it(endpoint):
    first, second = (endpoint.complete(max_tokens=20, extra=LONG) for _ in range(2))
    assert first.choices[0].token_ids != second.choices[0].token_ids
    assert endpoint.complete(max_tokens=20, seed=first.seed, extra=LONG).choices[0].text == first.choices[0].text


def test_a_jobs_rows_replay(endpoint, model, ray_cluster, tmp_path):
    (tmp_path / "in.jsonl").write_text(
        "".join(json.dumps({"id": f"r{n}", "messages": MESSAGES}) + "\n" for n in range(4))
    )
    decoding = {"n": 2, "seed": 11, "max_tokens": 16, "temperature": 0.8}
    config = {
        "model": model,
        "input": {"paths": tmp_path / "in.jsonl", "system": SYSTEM},
        "output": {"path": tmp_path / "out"},
        "decoding": decoding,
    }
    draftline.run_job(draftline.JobConfig.parse(config))
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert len({row["text"] for row in rows}) == 8
    for row in rows:
        from_messages = endpoint.chat(MESSAGES, extra={"row_id": row["id"]}, **decoding).choices[row["index"]]
        from_ids = endpoint.complete(row["prompt_token_ids"], extra={"row_id": row["id"]}, **decoding).choices[
            row["index"]
        ]
        assert from_messages.token_ids == from_ids.token_ids == row["token_ids"]
        assert from_messages.message.content == from_ids.text == row["text"]
        assert from_ids.score == close(row["score"])


def test_a_recipe_through_model_api_equals_the_local_one(endpoint, model, tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    api = {"url": f"{endpoint.url}/v1", "key_env": "TEACHER_KEY"}
    check_against_local(tmp_path, model, {"name": MODEL, "api": api}, SYSTEM)


def test_response_format(endpoint):
    properties = {"colour": {"enum": ["red", "blue"]}, "dark": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema}}
    for choice in endpoint.chat(MESSAGES, response_format=wanted, n=4, seed=0).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
    wanted["json_schema"]["schema"] = {"type": "colour"}
    assert refusal(openai.BadRequestError, endpoint.chat, MESSAGES, response_format=wanted).param == "response_format"


def test_concurrent_requests_share_one_batch(endpoint):
    before = endpoint.metrics()
    with endpoint.complete(max_tokens=CONTEXT, stream=True, extra=LONG), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: endpoint.complete(max_tokens=20, seed=seed, extra=LONG), range(8)))
        assert endpoint.metrics()["running_requests"] == 1
    wait_for(lambda: endpoint.metrics()["held_prompts"] == 0)
    gained = endpoint.metrics() - before
    assert (gained["requests_total:200"], gained["time_to_first_token_seconds_count"]) == (8, 1)
    assert gained["generated_tokens_total"] > gained["steps_total"]
    assert {"drafted_tokens_total", "accepted_tokens_total", "waiting_requests", "pages_total"} <= set(before)


def test_dropped_streams_free_their_pages_and_a_malformed_body_harms_nothing(endpoint):
    before = endpoint.metrics()
    streams = [endpoint.complete(max_tokens=CONTEXT, stream=True, extra=LONG) for _ in range(20)]
    for stream in streams:
        next(stream)
    assert endpoint.metrics()["pages_used"] >= 20
    for stream in streams:
        stream.close()
    status, body = endpoint.raw("/v1/completions", b'{"prompt": "a", ')
    assert (status, json.loads(body)["error"]["type"]) == (400, "invalid_request_error")
    wait_for(lambda: endpoint.metrics()["pages_used"] == endpoint.metrics()["held_prompts"] == 0)
    assert (endpoint.metrics() - before)["requests_total:499"] == 20
    assert endpoint.complete(max_tokens=3, extra=LONG).usage.completion_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"n": 129}, "n"),
        ({"logprobs": 21}, "logprobs"),
        ({"extra": {"strategy": "beam", "num_beams": 33}}, "num_beams"),
        ({"extra": {"regex": "("}}, "regex"),
        ({"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
        ({"prompt": ["a"] * 513}, "prompt"),
        ({"prompt": ["a", ""]}, "prompt"),
        ({"prompt": [VOCAB]}, "prompt"),
    ],
)
def test_a_refusal_is_a_400_that_names_the_parameter(endpoint, fields, param, stream):
    error = refusal(openai.BadRequestError, endpoint.complete, stream=stream, **fields)
    assert error.param == param
    assert param in error.body["message"]


def test_prompts_that_the_model_cannot_take(endpoint):
    assert refusal(openai.BadRequestError, endpoint.complete, "a" * CONTEXT).code == "context_length_exceeded"
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert refusal(openai.BadRequestError, endpoint.chat, picture).param == "messages"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b'{"prompt": "' + b"a" * 200_000 + b'"}', 413),
        ("/v1/completions", b"[" * 100_000, 400),
        ("/v1/completions", b"\xff\xfe\xfd", 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", None, 405),
        ("/v1/embeddings", b"{}", 404),
    ],
    ids=["large", "deep", "binary", "surrogate", "method", "url"],
)
def test_other_mistakes_get_openais_error_body(endpoint, path, body, status):
    got, text = endpoint.raw(path, body)
    assert (got, json.loads(text)["error"]["type"]) == (status, "invalid_request_error")


def test_the_key_guards_all_but_health(endpoint):
    stranger = endpoint.client.with_options(api_key="wrong")
    assert refusal(openai.AuthenticationError, stranger.models.list).code == "invalid_api_key"
    refusal(openai.AuthenticationError, stranger.completions.create, model=MODEL, prompt="a")
    statuses = [
        endpoint.raw(path, key=None)[0] for path in ("/v1/models", f"/v1/models/{MODEL}", "/health", "/metrics")
    ]
    assert statuses == [401, 401, 200, 401]
