import json
import math

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from draftline.configs import DecodingConfig
from draftline.decoding.types import Candidate, Delta, Result
from draftline.openai_format import CHAT_URL, COMPLETIONS_URL, Reply, Vocabulary, parse_body
from tests.tiny import EOS, make_tokenizer

TOKENIZER = make_tokenizer()
PROMPT = TOKENIZER.encode("Qx b")  # BOS, "Qx", " ", "b"
TOKENS = [*TOKENIZER.encode("é!", add_special_tokens=False), EOS]  # "é" is two tokens
LOGPROBS = [-1.0, -2.0, -0.5, -0.5]
A, B = TOKENIZER.convert_tokens_to_ids(["a", "b"])
MESSAGES = [{"role": "user", "content": "Hi"}]


def reply(url, **body):
    return Reply(parse_body(url, body, DecodingConfig(seed=5)), "m", Vocabulary(TOKENIZER), key="k", created=9)


def result(n=1):
    best = ([[A, B]] * 4, [[-0.1, -math.inf]] * 4)
    candidates = [
        Candidate("0", index, "é!", TOKENS, LOGPROBS, None, -4.0, -1.0, "stop", PROMPT, [-3.0, -4.0, -5.0], *best)
        for index in range(n)
    ]
    return Result("0", candidates, prompt_top_token_ids=[[B, A]] * 3, prompt_top_logprobs=[[-0.2, -9.0]] * 3)


def test_a_chat_reply():
    body = reply(CHAT_URL, messages=MESSAGES, logprobs=True, top_logprobs=2).body([result()])
    parsed = ChatCompletion.model_validate_json(json.dumps(body, allow_nan=False))
    [choice] = parsed.choices
    assert (parsed.id, parsed.created, parsed.model, parsed.seed) == ("chatcmpl-k", 9, "m", 5)
    assert (choice.message.content, choice.finish_reason, choice.score) == ("é!", "stop", -1.0)
    assert [(entry.token, entry.bytes, entry.logprob) for entry in choice.logprobs.content] == [
        ("bytes:\\xc3", [0xC3], -1.0),
        ("bytes:\\xa9", [0xA9], -2.0),
        ("!", [33], -0.5),
        ("</s>", list(b"</s>"), -0.5),
    ]
    assert [(top.token, top.logprob) for top in choice.logprobs.content[0].top_logprobs] == [("a", -0.1), ("b", -9999)]


def test_choices_are_numbered_prompt_by_prompt_and_a_prompt_counts_once():
    parsed = Completion.model_validate(reply(COMPLETIONS_URL, prompt=["a", "b"], n=3).body([result(3), result(3)]))
    assert [choice.index for choice in parsed.choices] == [0, 1, 2, 3, 4, 5]
    assert (parsed.usage.prompt_tokens, parsed.usage.completion_tokens, parsed.usage.total_tokens) == (8, 24, 32)
    assert parsed.choices[0].logprobs is None


def test_echo_offsets_point_into_the_text():
    [choice] = reply(COMPLETIONS_URL, prompt="Qx b", echo=True, logprobs=1).body([result()])["choices"]
    assert choice["text"] == "Qx bé!"
    assert choice["logprobs"]["tokens"] == ["<s>", "Qx", " ", "b", "bytes:\\xc3", "bytes:\\xa9", "!", "</s>"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 2, 3, 4, 4, 5, 6]
    assert choice["logprobs"]["token_logprobs"] == [None, -3, -4, -5, *LOGPROBS]
    assert choice["logprobs"]["top_logprobs"][:2] == [None, {"b": -0.2, "Qx": -3}]


def test_echo_of_token_ids_shows_all_of_them():
    [choice] = reply(COMPLETIONS_URL, prompt=PROMPT, echo=True, logprobs=0).body([result()])["choices"]
    assert choice["text"] == "<s>Qx bé!"
    assert choice["logprobs"]["text_offset"][:5] == [0, 3, 5, 6, 7]


def test_chunks_join_to_the_whole_reply():
    stream = reply(CHAT_URL, messages=MESSAGES, stream=True, stream_options={"include_usage": True})
    deltas = [
        Delta(0, text, [token], [logprob])
        for text, token, logprob in zip(["", "é", "!"], TOKENS, LOGPROBS, strict=False)
    ]
    last = Delta(0, "", [EOS], [-0.5], finish_reason="stop")
    bodies = [chunk for part in (deltas[:1], deltas[1:], [last]) for chunk in stream.delta_chunks(0, PROMPT, part)]
    chunks = [ChatCompletionChunk.model_validate(body) for body in [*bodies, stream.usage_chunk([result()])]]
    choices = [chunk.choices[0] for chunk in chunks[:-1]]
    assert [(choice.delta.role, choice.delta.content, choice.finish_reason) for choice in choices] == [
        ("assistant", "", None),
        (None, "", None),
        (None, "é!", None),
        (None, "", "stop"),
    ]
    assert choices[-1].score == -1.0
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], 8)


def test_the_clients_accumulator_counts_each_logprob_once():
    state = ChatCompletionStreamState()
    for chunk in reply(CHAT_URL, messages=MESSAGES, stream=True, logprobs=True, n=2).result_chunks(0, result(2)):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    choices = state.get_final_completion().choices
    assert [(choice.message.role, choice.message.content) for choice in choices] == [("assistant", "é!")] * 2
    assert [[entry.logprob for entry in choice.logprobs.content] for choice in choices] == [LOGPROBS] * 2


@pytest.mark.parametrize(("token", "spelling"), [(0, b" Hi"), (1, b"\xe2"), (2, "é".encode()), (99, b"")])
def test_sentencepiece_spellings(token, spelling):
    tokenizer = Tokenizer(models.BPE({"▁Hi": 0, "<0xE2>": 1, "é": 2}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    assert Vocabulary(PreTrainedTokenizerFast(tokenizer_object=tokenizer)).bytes_of(token) == spelling
