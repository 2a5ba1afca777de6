"""A model whose replies could not be parsed is refused before it runs."""

import importlib.util
import re
from pathlib import Path

import pytest

from draftline.configs import DecodingConfig
from draftline.errors import RefusedError, RowError
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.encoder import PromptEncoder
from tests.chat_models import TIDE, describe, make_tokenizer, user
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


def published(name):
    """A family's real chat template, from those that TRL installs, on a small vocabulary with its special tokens."""
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("TRL is not installed")
    source = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    special = sorted(set(re.findall(r"<\|[^<>\s]*>|<\w+\|>|\[/?[A-Z_]{4,}\]", source)))
    return describe(make_tokenizer("byte_level", source, special), 8192)


@pytest.mark.parametrize(
    "name", ["gemma4", "glm4moe", "glm4_7", "gptoss", "llama3_1", "mistral_medium_3_5", "nemotron_3_nano", "qwen3_6"]
)
def test_a_published_template_of_a_known_family_passes(name):
    encoder = PromptEncoder(published(name), chat=True, options=ChatOptions([TIDE]))
    assert encoder.request("0", ASK, DecodingConfig()).conversation.tools == [TIDE]


@pytest.mark.parametrize(("name", "field"), [("olmo3_instruct", "tools"), ("lfm2_v2", "tools"), ("inkling", "chat")])
def test_a_published_template_of_an_unknown_family_is_refused(name, field):
    with pytest.raises(RefusedError, match="described writes") as refusal:
        PromptEncoder(published(name), chat=True, options=ChatOptions([TIDE]))
    assert refusal.value.field == field
