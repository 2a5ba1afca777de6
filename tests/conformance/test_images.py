"""Either backend shows a model its images as transformers does."""

from pathlib import Path

import pytest

from tests.conformance.backends import open_llm
from tests.tiny import VOCAB
from tests.tiny_vision import ask, assert_scores_match, picture

ONE = ask(picture(1), "What is this?")
OTHER = ask(picture(2), "What is this?")
TWO = ask("Is ", picture(3, 30, 70), " like ", picture(1), "?")
# A sampled placeholder is an ordinary token to an engine, but transformers would want an image for it.
DECODING = {"max_tokens": 5, "temperature": 1, "ignore_eos": True, "logit_bias": {VOCAB: -100}}


@pytest.fixture(scope="module")
def seeing(backend, vision_checkpoint):
    with open_llm(backend, vision_checkpoint(), speculation={"method": "off"}, max_length=256) as opened:
        yield opened


def test_images_among_rows_of_text(seeing, vision_checkpoint):
    """vLLM has begun without its tower, so the first row runs before it starts again, and the last one after."""
    text = ask("No image here.")
    before, *results, after = seeing.generate(
        [text, ONE, OTHER, TWO, text], ids="01230", n=2, prompt_logprobs=True, **DECODING
    )
    assert [each.token_ids for each in before.candidates] == [each.token_ids for each in after.candidates] != []
    for messages, result in zip((ONE, OTHER, TWO), results, strict=True):
        assert result.error is None
        for candidate in result.candidates:
            assert_scores_match(vision_checkpoint(), messages, candidate)


def test_a_cached_prompt_serves_no_other_image(seeing, vision_checkpoint):
    for messages in (ONE, ONE, OTHER):
        assert_scores_match(vision_checkpoint(), messages, seeing.generate([messages], **DECODING)[0].candidates[0])


def test_scoring_and_constraints_see_the_image(seeing, vision_checkpoint):
    for options in ({"continuations": [["Yes", "No"]]}, {"choices": ["Yes", "No"]}):
        [result] = seeing.generate([TWO], **options)
        assert_scores_match(vision_checkpoint(), TWO, result.candidates[0])


def test_a_file_that_is_no_image_fails_its_row_alone(seeing, tmp_path):
    picture(1).save(tmp_path / "a.png")
    results = seeing.generate([ask(tmp_path / "a.png", "Hi"), ask(Path(__file__), "Hi")], **DECODING)
    assert [result.error_code for result in results] == [None, "invalid_row"]
