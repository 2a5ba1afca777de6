"""SmolLM2-135M-Instruct against transformers."""

import pytest
import transformers

import draftline
from draftline.configs import DecodingConfig
from tests.engines import assert_beams_match, assert_scores_match, make_engine, request, run
from tests.tiny import SMOL

QUESTIONS = ["Name three rivers.", "Repeat this exactly: the tide came in and the tide went out.", "Say hi 🙂"]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]


@pytest.fixture(scope="module")
def llm():
    with draftline.LLM(SMOL) as llm:
        yield llm


def test_greedy_tokens_and_logprobs_equal_transformers(llm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    for chat, result in zip(
        CHATS, llm.generate(CHATS, temperature=0, max_tokens=40, prompt_logprobs=True), strict=True
    ):
        [candidate] = result.candidates
        assert (
            candidate.prompt_token_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )
        assert candidate.token_ids == assert_scores_match(SMOL, candidate).argmax(1).tolist()
        assert candidate.text == tokenizer.decode(candidate.token_ids, skip_special_tokens=True)


def test_samples_are_the_same_with_lookup_and_alone(llm):
    settings = {"temperature": 0.7, "top_p": 0.95, "n": 2, "max_tokens": 24}
    drafted = llm.generate(CHATS, prompt_lookup_num_tokens=5, **settings)[1]
    assert drafted.accepted_tokens > 0
    assert llm.generate(CHATS[1:2], ids=["1"], **settings)[0].candidates == drafted.candidates


@pytest.mark.parametrize(("width", "penalty", "early_stopping"), [(2, 3.0, "never"), (4, 1.0, False), (16, 0.0, True)])
def test_beams_equal_transformers(llm, width, penalty, early_stopping):
    settings = {"strategy": "beam", "num_beams": width, "n": 2, "max_tokens": 14}
    settings |= {"length_penalty": penalty, "early_stopping": early_stopping}
    [result] = llm.generate(CHATS[2:], **settings)
    assert_beams_match(SMOL, result, DecodingConfig.parse(settings))
    cramped = make_engine(SMOL, pages=width)
    assert run(cramped, request(result.prompt_token_ids, **settings))[0].candidates == result.candidates
    assert cramped.stats()["preemptions"] > 0
