"""Reasoning, budgets and forced calls, on a random SentencePiece-style model that would never comply unaided."""

import json

import jsonschema
import pytest
import transformers

from draftline.configs import DecodingConfig, ModelConfig
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.encoder import PromptEncoder
from tests.chat_models import TIDE, make_model, make_tokenizer, user
from tests.conformance.backends import needs_vllm, open_llm, oracle_for

ASK = [user("When is the tide high?")]
SCHEMA = TIDE["function"]["parameters"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("chat"), "metaspace", head_dim=32, max_position_embeddings=512)


@pytest.fixture(scope="module")
def llm(backend, model):
    with open_llm(backend, model, speculation={"method": "off"}) as opened:
        yield opened


@pytest.mark.parametrize("opener", ["prompt", "model"])
def test_a_budget_then_an_answer_that_fits_its_schema(llm, model, opener):
    oracle = oracle_for(model)
    opening, closing = oracle.tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    settings = {"logit_bias": {closing: -100} | ({opening: 30} if opener == "model" else {}), "max_thinking_tokens": 6}
    kwargs = {"opens_thinking": opener == "prompt"}
    [result] = llm.generate([ASK], n=3, json_schema=SCHEMA, chat_template_kwargs=kwargs, **settings)
    for candidate in result.candidates:
        assert candidate.token_ids.index(closing) == 6 + (opener == "model")
        assert candidate.finish_reason == "stop"
        jsonschema.validate(json.loads(candidate.content), SCHEMA)
        assert candidate.token_logprobs == oracle.logprobs(result.prompt_token_ids, candidate.token_ids)
    assert len(result.candidates) == 3


def test_a_budget_alone_and_its_stream(llm, model):
    closing = oracle_for(model).tokenizer.convert_tokens_to_ids("</think>")
    settings = {"chat_template_kwargs": {"opens_thinking": True}, "max_thinking_tokens": 5, "max_tokens": 12}
    settings |= {"temperature": 0, "logit_bias": {closing: -100}}
    [candidate] = llm.generate([ASK], **settings)[0].candidates
    assert candidate.token_ids.index(closing) == 5
    assert "".join(llm.stream(ASK, **settings)) == candidate.text


def test_with_thinking_off_the_grammar_holds_at_once(llm):
    [result] = llm.generate([ASK], n=3, choices=[" yes", "no"], chat_template_kwargs={"enable_thinking": False})
    assert {(each.text, each.content) for each in result.candidates} <= {(" yes", " yes"), ("no", "no")}
    assert len(result.candidates) == 3


def test_a_forced_call(llm, model):
    options = ChatOptions([TIDE], {"opens_thinking": True}, tool_choice={"name": "tide"})
    encoder = PromptEncoder(Checkpoint.open(ModelConfig(name=str(model))))
    request = encoder.request("0", ASK, DecodingConfig(max_thinking_tokens=4), None, options)
    [candidate] = llm._result(llm._add(request)).candidates
    [call] = candidate.tool_calls
    assert (call["name"], candidate.content) == ("tide", "")
    jsonschema.validate(json.loads(call["arguments"]), SCHEMA)


@needs_vllm
def test_a_mistral_checkpoint_keeps_its_chat_template_beside_vllm(tmp_path):
    """vLLM brings mistral-common, which transformers prefers for a folder that has `tekken.json`."""
    tokenizer = make_tokenizer("byte_level")
    tokenizer.save_pretrained(tmp_path)
    transformers.MistralConfig(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    (tmp_path / "tekken.json").write_text("{}")
    encoder = PromptEncoder(Checkpoint.open(ModelConfig(name=str(tmp_path))))
    assert encoder.tokenizer.chat_template == tokenizer.chat_template
    assert encoder.tokenizer.decode(encoder.encode(ASK)).startswith("<|im_start|>user\nWhen")
