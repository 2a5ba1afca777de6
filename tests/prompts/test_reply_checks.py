"""A model whose replies could not be parsed is refused before it runs."""

import pytest

from draftline.configs import DecodingConfig
from draftline.errors import RefusedError, RowError
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.encoder import PromptEncoder
from tests.chat_models import TIDE, user
from tests.prompts.reply_families import FAMILIES, checkpoint_of

ASK = [user("When?")]


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_known_family_starts_with_tools(name, kind):
    encoder = PromptEncoder(checkpoint_of(name, kind), chat=True, options=ChatOptions([TIDE]))
    assert encoder.request("0", ASK, DecodingConfig()).conversation.tools == [TIDE]


@pytest.mark.parametrize("name", ["plain", "strange calls", "misleading calls"])
def test_calls_that_would_be_lost_refuse_only_what_has_tools(name):
    with pytest.raises(RefusedError, match=r"^input\.tools: described writes tool calls in a form that") as refusal:
        PromptEncoder(checkpoint_of(name), chat=True, options=ChatOptions([TIDE]))
    assert refusal.value.field == "tools"

    encoder = PromptEncoder(checkpoint_of(name), chat=True)
    with pytest.raises(RowError, match="cannot be parsed") as error:
        encoder.request("0", ASK, DecodingConfig(), None, ChatOptions([TIDE]))
    assert (error.value.code, error.value.field) == ("invalid_row", "tools")

    choices = [ChatOptions(), ChatOptions([TIDE], tool_choice="none"), ChatOptions([TIDE], tool_choice="required")]
    requests = [encoder.request("0", ASK, DecodingConfig(), None, options) for options in choices]
    assert [request.decoding.constrained for request in requests] == [False, False, True]


def test_reasoning_that_would_be_glued_to_the_answer_refuses_chat():
    checkpoint = checkpoint_of("strange reasoning")
    with pytest.raises(RefusedError, match=r"^described writes its reasoning .* input\.chat: false"):
        PromptEncoder(checkpoint, chat="auto")
    encoder = PromptEncoder(checkpoint, chat=False)
    assert encoder.request("0", "When?", DecodingConfig()).conversation is None
    with pytest.raises(RowError, match="writes its reasoning"):
        encoder.request("0", ASK, DecodingConfig())
