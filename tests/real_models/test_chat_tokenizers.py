"""Prompts and replies with SmolLM3's and Granite's real tokenizers and chat templates. No weights are loaded."""

import datetime
import json

import pytest

from draftline.configs import DecodingConfig, InputConfig, ModelConfig
from draftline.decoding.grammar import Grammars
from draftline.engine.source import LocalSource
from draftline.errors import RowError
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.chat.replies import ReplyParser
from draftline.prompts.encoder import PromptEncoder
from tests.chat_models import TIDE, assistant, user

CALL = '{"name": "tide", "arguments": {"port": "Bergen"}}'
SAID = {
    "HuggingFaceTB/SmolLM3-3B": f"<think>\nHm.\n</think>\n<tool_call>\n{CALL}\n</tool_call>",
    "ibm-granite/granite-3.1-1b-a400m-instruct": f"<|tool_call|>[{CALL}]",
}
ASK = user("When is high tide in Bergen?")


@pytest.fixture(scope="module", params=SAID)
def checkpoint(request):
    return Checkpoint.open(ModelConfig(name=request.param))


def encode(checkpoint, messages, **options):
    options = ChatOptions([TIDE], date=datetime.date.today(), **options)  # the local date, which transformers prints
    return PromptEncoder(checkpoint).request("0", messages, DecodingConfig(), None, options)


def test_messages_encode_as_transformers_encodes_them_and_an_earlier_call_is_not_lost(checkpoint):
    options = {"tools": [TIDE], "add_generation_prompt": True, "return_dict": False}
    assert encode(checkpoint, [ASK]).prompt_token_ids == checkpoint.tokenizer.apply_chat_template([ASK], **options)
    calls = [{"type": "function", "function": json.loads(CALL)}]
    with pytest.raises(RowError, match="tool call of message 2"):
        encode(checkpoint, [ASK, assistant("", tool_calls=calls), {"role": "tool", "content": "14:05"}])


def test_the_date_and_what_follows_from_thinking(checkpoint):
    config, thinks = InputConfig(date="2021-03-04"), "SmolLM3" in checkpoint.model.name
    request = PromptEncoder.of(checkpoint, config).request("0", [ASK], DecodingConfig(strategy="score"), "Soon.")
    prompt = checkpoint.tokenizer.decode(request.prompt_token_ids)
    assert ("04 March 2021" if thinks else "March 04, 2021") in prompt
    assert prompt.endswith("</think>\n") == thinks
    assert LocalSource(checkpoint).settled(DecodingConfig(), config).max_tokens == (32_768 if thinks else 256)
    assert LocalSource(checkpoint).settled(DecodingConfig(), InputConfig(system="/no_think")).max_tokens == 256


def test_quoted_control_tokens_are_text(checkpoint):
    tokenizer = checkpoint.tokenizer
    special = {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    quote = [user("See " + " and ".join(special.values()))]
    tokens = encode(checkpoint, quote).prompt_token_ids
    usual = encode(checkpoint, [ASK]).prompt_token_ids
    assert [token for token in tokens if token in special] == [token for token in usual if token in special]
    rendered = tokenizer.apply_chat_template(quote, tools=[TIDE], add_generation_prompt=True, tokenize=False)
    assert tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False) == rendered


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_the_models_own_way_of_calling_is_allowed_and_parsed(checkpoint, tool_choice):
    request, tokenizer = encode(checkpoint, [ASK], tool_choice=tool_choice), checkpoint.tokenizer
    tokens = [*tokenizer.encode(SAID[checkpoint.model.name], add_special_tokens=False), tokenizer.eos_token_id]
    if tool_choice == "required":
        assert Grammars(checkpoint).start(request).count_allowed(tokens) == len(tokens)
    parts = ReplyParser(checkpoint).stream(request).push(tokens, "stop")
    assert (parts.content, parts.reasoning) == ("", "Hm." if "SmolLM3" in checkpoint.model.name else "")
    assert parts.tool_calls == [{"name": "tide", "arguments": json.dumps({"port": "Bergen"})}]
