import subprocess
import sys

import pytest
import torch

import draftline
from tests.tiny import BOS, EOS, make_tokenizer


@pytest.fixture(scope="module")
def llm(tiny):
    with draftline.LLM(tiny(), max_length=64) as llm:
        yield llm


def saying(text):
    """A logits processor that makes the model say `text`, then EOS."""
    tokens = [*make_tokenizer().encode(text, add_special_tokens=False), EOS]
    return lambda output, logits: logits.masked_fill(torch.arange(len(logits)) != tokens[len(output)], -torch.inf)


@pytest.mark.parametrize(
    ("said", "settings", "text", "length", "reason"),
    [
        ("a 🙂 b", {}, "a 🙂 b", 9, "stop"),
        ("a 🙂 b", {"max_tokens": 4}, "a \ufffd", 4, "length"),
        ("one ## two ### three", {"stop": "###"}, "one ## two ", 14, "stop"),
        ("a🙂🙂b", {"stop": ["🙂b", "zz"]}, "a🙂", 10, "stop"),
        ("aQxb", {"stop": "Q"}, "a", 2, "stop"),  # the stop ends inside the token Qx
        ("abcd", {"stop": ["cd", "bcd"], "max_tokens": 4}, "a", 4, "stop"),
        ("ab##", {"stop": "###"}, "ab##", 5, "stop"),
        ("a.bc.d", {"stop": ".", "min_tokens": 3}, "a.bc", 5, "stop"),
        ("abcb", {"stop_token_sequences": [65, 66]}, "abc", 3, "stop"),
        ("abcb", {"stop_token_sequences": [[66, 66], [65]]}, "ab", 2, "stop"),
        ("a</s>b", {"ignore_eos": True, "max_tokens": 3}, "ab", 3, "length"),
        ("abcdef", {"stop_condition": lambda output: len(output) == 2}, "ab", 2, "stop"),
    ],
)
def test_stops_give_the_right_text_whole_and_streamed(llm, said, settings, text, length, reason):
    [candidate] = llm.generate(["x"], logits_processor=saying(said), **settings)[0].candidates
    assert (candidate.text, len(candidate.token_ids), candidate.finish_reason) == (text, length, reason)
    assert "".join(llm.stream("x", logits_processor=saying(said), **settings)) == text


def test_streams_of_arbitrary_bytes_join_to_the_plain_reply(llm):
    for seed in range(30):
        settings = {"seed": seed, "stop": ["e", "Qx"], "max_tokens": 50}
        assert "".join(llm.stream("x", **settings)) == llm.generate("x", **settings)[0].candidates[0].text


def test_a_stream_survives_other_calls_and_frees_its_pages_when_dropped(llm):
    stream, dropped = llm.stream("x", logits_processor=saying("abcdef")), llm.stream("y", ignore_eos=True)
    assert next(stream) == "a"
    llm.generate(["z"], max_tokens=3)
    assert list(stream) == list("bcdef")
    next(dropped)
    assert llm.stats()["pages_used"] > 0
    dropped.close()
    assert llm.stats()["pages_used"] == 0


def test_there_is_one_bos_however_the_prompt_comes(llm):
    for result in llm.generate(["hi", "<s>hi", [{"role": "user", "content": "hi"}], [BOS, 5]], max_tokens=1):
        assert result.prompt_token_ids[0] == BOS
        assert result.prompt_token_ids.count(BOS) == 1


def test_bad_rows_fail_alone(llm):
    unusable = [None, "", [], [{"role": "user", "content": None}], [5000], 3.5, "\ud800"]
    results = llm.generate([*unusable, [1] * 63, [1] * 64, [1] * 65], ignore_eos=True)
    assert [result.error_code for result in results] == ["invalid_row"] * 7 + [None] + ["prompt_too_long"] * 2
    assert [result.id for result in results] == [str(row) for row in range(10)]
    assert [(len(c.token_ids), c.finish_reason) for c in results[7].candidates] == [(1, "length")]


@pytest.mark.parametrize("name", ["logits_processor", "stop_condition"])
def test_a_failing_callable_fails_its_row_and_not_the_engine(llm, name):
    [result] = llm.generate(["x"], **{name: lambda *_: 1 / 0})
    assert result.error_code == "callback_error"
    assert "ZeroDivisionError" in result.error
    assert llm.generate(["x"], max_tokens=2)[0].error is None


def test_transformers_spellings_are_aliases(llm):
    ours = llm.generate(["abab"], n=2, max_tokens=6)[0]
    assert (
        llm.generate(["abab"], num_return_sequences=2, max_new_tokens=6, prompt_lookup_num_tokens=3)[0].candidates
        == ours.candidates
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"ids": ["a", "b"]}, "2 entries for 1 prompts"),
        ({"logit_bias": {300: 1}}, "logit_bias"),
        ({"num_beams": 4}, "strategy: beam"),
    ],
)
def test_bad_arguments_are_refused(llm, arguments, message):
    with pytest.raises(draftline.RefusedError, match=message):
        llm.generate(["x"], **arguments)


def test_llm_works_without_ray_or_vllm(tiny):
    program = (
        "import sys; sys.modules.update(ray=None, vllm=None); import draftline;"
        "[result] = draftline.LLM(sys.argv[1]).generate(['x'], max_tokens=3, ignore_eos=True);"
        "print(len(result.candidates[0].token_ids))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny()], text=True) == "3\n"
