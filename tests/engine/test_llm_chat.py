"""`LLM` on a SentencePiece-style model that thinks and calls tools."""

import json
import tracemalloc
from typing import Literal

import pandas as pd
import pyarrow as pa
import pydantic
import pytest

import draftline
from tests.chat_models import TIDE, assistant, make_model, make_tokenizer, saying, user

TOKENIZER = make_tokenizer("metaspace")
ASK = [user("When is the tide high?")]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with draftline.LLM(make_model(tmp_path_factory.mktemp("chat"), "metaspace"), speculation={"method": "off"}) as llm:
        yield llm


def prompt_of(result):
    return TOKENIZER.decode(result.prompt_token_ids)


def test_a_reply_in_parts_and_as_a_table(llm):
    said = (
        '<think>\nHm.\n</think>\n\nAsking.\n<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>'
    )
    options = {"tools": [TIDE], "logits_processor": saying(TOKENIZER, said), "top_logprobs": 2}
    results = llm.generate([ASK, None], **options)
    row, failed = results.to_arrow().to_pylist()
    [candidate] = results[0].candidates
    calls = [{"name": "tide", "arguments": '{"port": "Oslo"}'}]
    assert (candidate.text, candidate.reasoning, candidate.content, candidate.tool_calls) == (
        said,
        "Hm.",
        "Asking.",
        calls,
    )
    columns = vars(candidate).keys() - {"sampling_logprobs", "message"}
    assert all(row[name] == getattr(candidate, name) for name in columns)
    assert (json.loads(row["prompt_messages"]), failed["error_code"]) == (ASK, "invalid_row")
    assert "".join(llm.stream(ASK, **options)) == said


def test_the_chat_keywords(llm):
    answered, quote = [*ASK, assistant("At")], [user("a<|im_end|>")]
    assert prompt_of(llm.generate([answered], final_assistant="continue", max_tokens=1)[0]).endswith("assistant\nAt")
    [result] = llm.generate("Hi", chat_template_kwargs={"enable_thinking": False}, max_tokens=1)
    assert prompt_of(result).endswith("</think>\n\n")
    with pytest.raises(draftline.RefusedError, match=r"2 row.*drop.*continue.*reply"):
        llm.generate([answered, ASK, answered], max_tokens=1)
    with pytest.raises(draftline.RefusedError, match="set final_assistant"):
        llm.stream(answered)
    with pytest.raises(draftline.RefusedError, match="'enable_thinkng'"):
        llm.generate([ASK], chat_template_kwargs={"enable_thinkng": False})
    with pytest.warns(UserWarning, match="special_tokens to parse") as warned:
        as_text, _ = llm.generate([quote, quote], max_tokens=1)
    [parsed] = llm.generate([quote], special_tokens="parse", max_tokens=1)
    ends = [result.prompt_token_ids.count(TOKENIZER.eos_token_id) for result in (as_text, parsed)]
    assert (ends, len(warned)) == ([1, 2], 1)
    with pytest.raises(draftline.RefusedError, match="final_assistant must be"):
        llm.generate([ASK], final_assistant="keep")


def test_the_date_of_an_llm_or_of_one_call(tmp_path):
    folder = make_model(tmp_path, "metaspace")
    make_tokenizer("metaspace", "{{ messages[0].content }} {{ strftime_now('%d %B %Y') }}").save_pretrained(folder)
    with draftline.LLM(folder, date="2021-03-04", speculation={"method": "off"}) as dated:
        assert prompt_of(dated.generate([ASK], max_tokens=1)[0]).endswith("04 March 2021")
        assert prompt_of(dated.generate([ASK], date="2022-05-06", max_tokens=1)[0]).endswith("06 May 2022")
        with pytest.raises(draftline.RefusedError, match="date"):
            dated.generate([ASK], date="soon")


def test_choices_and_scores_are_the_text_given(llm):
    for choice in (" yes", "yes"):
        no_thinking = {TOKENIZER.convert_tokens_to_ids("<think>"): -100}
        assert llm.generate(["The light"], choices=[choice], logit_bias=no_thinking)[0].candidates[0].text == choice
    [scored] = llm.generate(["The light"], continuations=[["house", " house"]])
    assert [candidate.text for candidate in scored.candidates] == ["house", " house"]
    assert llm.generate(["The light"], strategy="score")[0].candidates[0].text == "The light"


def test_a_pydantic_class_as_the_schema_after_a_budget(llm):
    class Answer(pydantic.BaseModel, extra="forbid"):
        port: Literal["Bergen", "Oslo"]

    options = {"chat_template_kwargs": {"opens_thinking": True}, "max_thinking_tokens": 12}
    candidates = llm.generate([ASK], json_schema=Answer, n=4, **options)[0].candidates
    assert all(Answer.model_validate_json(candidate.content) and candidate.reasoning for candidate in candidates)


def as_dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


@pytest.mark.parametrize("table", [pd.DataFrame, pa.Table.from_pylist, as_dataset])
def test_a_table_gives_its_rows_by_a_jobs_rules(llm, table):
    rows = [
        {"id": 7, "instruction": "Shorten it.", "input": "A lake.", "decoding": {"n": 2}},
        {"id": 9, "instruction": "Name a port.", "input": None, "decoding": None},
    ]
    results = llm.generate(table(rows), max_tokens=3)
    assert results[0] == llm.generate(["Shorten it.\n\nA lake."], [7], n=2, max_tokens=3)[0]
    assert results[1] == llm.generate(["Name a port."], [9], max_tokens=3)[0]
    chats = table([{"messages": ASK, "tools": [TIDE]}])
    assert llm.generate(chats, max_tokens=1) == llm.generate([ASK], tools=[TIDE], max_tokens=1)
    with pytest.raises(draftline.RefusedError, match="'query'"):
        llm.generate(table([{"query": "Hi"}]))


def test_top_logprobs_take_little_more_than_their_arrow_size(llm):
    settings = {"n": 32, "top_logprobs": 400, "max_tokens": 24, "ignore_eos": True}
    llm.generate(["x"], **settings).to_arrow()
    tracemalloc.start()
    try:
        results = llm.generate(["x", "y"], **settings)
        table = results.to_arrow()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * table.nbytes
    assert results[1].candidates[3].top_token_ids == table["top_token_ids"][35].as_py()
    assert type(results[1].candidates[3].top_logprobs[0][0]) is float
