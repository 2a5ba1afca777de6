"""Prompts and replies with SmolLM3's and Granite's real tokenizers and chat templates. No weights are loaded."""

import json

import pytest

from draftline.configs import DecodingConfig, ModelConfig
from draftline.decoding.grammar import Grammars
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.chat.replies import ReplyParser
from draftline.prompts.chat.template import UNUSED_CALLS_NOTE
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
    return PromptEncoder(checkpoint).request("0", messages, DecodingConfig(), None, ChatOptions([TIDE], **options))


def test_tool_history_encodes_as_transformers_encodes_it(checkpoint):
    def history(arguments):
        calls = [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]
        return [ASK, assistant("", tool_calls=calls), {"role": "tool", "content": "14:05"}]

    request = encode(checkpoint, history('{"port": "Bergen"}'))
    options = {"tools": [TIDE], "add_generation_prompt": True, "return_dict": False}
    assert request.prompt_token_ids == checkpoint.tokenizer.apply_chat_template(history({"port": "Bergen"}), **options)
    assert request.notes == (UNUSED_CALLS_NOTE,)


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
