"""A candidate's text on each kind of tokenizer, with the tokenizer's own decoding of the whole as the oracle."""

import random

import pytest

from draftline.configs import DecodingConfig
from draftline.decoding.spelling import Spelling
from draftline.decoding.stops import Stops, TextStream
from draftline.decoding.types import Request
from tests.chat_models import KINDS, described, spelled

pytestmark = pytest.mark.parametrize("kind", KINDS)
PIECES = ["The", " light", "house", " ", "  ", "\n", "    ", "é", "🙂", "語", " high", "<|sep|>", "<think>", "<", "."]


def generate(kind, prompt, said, **settings):
    """Feeds tokens as an engine does. Gives the text, its streamed pieces joined, the tokens used and the reason."""
    checkpoint = described(kind)
    prompt = checkpoint.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    said = spelled(checkpoint.tokenizer, said) if isinstance(said, str) else said
    stops = Stops(Request("", prompt, DecodingConfig(**settings)), checkpoint)
    stream, streamed, output = TextStream(stops), "", []
    for token in [*said, checkpoint.tokenizer.eos_token_id]:
        output.append(token)
        if reason := stops.finish_reason(output):
            text = stops.text(output)
            assert streamed + stream.finish(text) == text
            return text, output, reason
        streamed += stream.push([token])
    raise AssertionError("it never ended")


def test_prompt_plus_text_is_the_decoded_whole_and_the_stream_joins_to_it(kind):
    tokenizer, draw = described(kind).tokenizer, random.Random(0)
    for _ in range(400):
        tokens = tokenizer.encode("".join(draw.choices(PIECES, k=draw.randint(1, 12))))
        skip = draw.random() < 0.7
        whole = tokenizer.decode(tokens, skip_special_tokens=skip)
        cut = draw.randint(1, len(tokens))
        prompt = tokenizer.decode(tokens[:cut], skip_special_tokens=skip)
        if "\ufffd" not in prompt:  # a prompt that was text ends on a whole character
            assert prompt + generate(kind, tokens[:cut], tokens[cut:], skip_special_tokens=skip)[0] == whole


def test_any_tokens_stream_to_their_text_and_stop_at_the_first_stop_string(kind):
    tokenizer, draw = described(kind).tokenizer, random.Random(1)
    vocabulary = [token for token in range(len(tokenizer)) if token != tokenizer.eos_token_id]
    for _ in range(200):
        said, stop = draw.choices(vocabulary, k=30), draw.sample(["e", " t", "gh", "<", "a "], 2)
        whole = generate(kind, "The", said)[0]
        first = min((whole.index(each) for each in stop if each in whole), default=len(whole))
        assert generate(kind, "The", said, stop=stop)[0] == whole[:first]


@pytest.mark.parametrize("said", [" is high", "    return 1", "\n  x", "house"])
def test_a_leading_space_or_indent_is_kept(kind, said):
    assert generate(kind, "The light", said)[0] == said


def test_a_stop_string_that_starts_with_a_space_fires_on_the_first_token(kind):
    assert generate(kind, "The tide is", " high water", stop=" high")[::2] == ("", "stop")


def test_a_cut_loses_only_the_last_character(kind):
    tokens = spelled(described(kind).tokenizer, "🙂🙂🙂")
    assert generate(kind, "The", tokens, max_tokens=len(tokens) - 1)[::2] == ("🙂🙂\ufffd", "length")


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(("stop", "text", "used"), [("<|sep|>", "ab", 3), ("b<|sep|>c", "a", 4)])
def test_a_special_token_is_a_stop_string(kind, skip, stop, text, used):
    found, output, reason = generate(kind, "The", "ab<|sep|>cd", stop=stop, skip_special_tokens=skip)
    assert (found, len(output), reason) == (text, used, "stop")


def test_a_skipped_token_is_never_searched_and_never_shown(kind):
    assert generate(kind, "The", "a<|sep|>b", stop=["sep", "<|sep|>x"])[0] == "ab"
    assert generate(kind, "The", "a<|sep|>b", skip_special_tokens=False)[0] == "a<|sep|>b"
    assert generate(kind, "The", "a<|sep|>bc<|sep|>d", stop="<|sep|>", min_tokens=3)[0] == "abc"


def test_every_token_is_spelled_as_the_tokenizer_decodes_it(kind):
    tokenizer = described(kind).tokenizer
    lead, spelling = spelled(tokenizer, "a"), Spelling.of(tokenizer)
    for token in range(len(tokenizer)):
        assert "a" + spelling[token].decode(errors="replace") == tokenizer.decode([*lead, token])
