"""`math_equal` and `split_text`."""

import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from draftline.pipelines.functions import FunctionError, Functions
from draftline.pipelines.steps.expressions import Expressions

RIGHT = [
    ("The total is 2,400.", "2400"),
    ("The total is 2400.", " 2,400"),
    ("We get 1234567 in all", "1,234,567"),
    ("She pays $25.00.", "25"),
    ("That leaves -7.", "-7"),
    ("That leaves \N{MINUS SIGN}7.", "-7"),
    ("His balance is -$7.", "-7"),
    ("It comes to 3/4.", "0.75"),
    ("It comes to .75", "\\frac{3}{4}"),
    ("Hence \\boxed{96}, after 3 weeks.", "96"),
    ("\\boxed{x + 1}", "$1+x$"),
    ("The answer to step one is 4.\n#### 6", "2 + 4 = <<2+4=6>>6\n#### 6"),
    ("About 0.00001", "1e-05"),
    ("\\boxed{\\text{Yes}}", "yes"),
]
WRONG = [
    ("That leaves -7.", "7"),
    ("It comes to 4.5.", "5"),
    ("It comes to 31,200.", "200"),
    ("It comes to 5/8.", "8"),
    ("It comes to 24.7.", "25"),
    ("Hence \\boxed{96}, after 3 weeks.", "3"),
    ("About 0.0000002", "0.0000001"),
    ("\\boxed{eat}", "tea"),
    ("I cannot say.", "0"),
    ("", "0"),
]


# A reply, the answer that it states, and another of its numbers.
STATED = [
    ("The answer is 10, because 7 + 5 = 12, and 12 is too big", "10", "12"),
    ("The answer is $10 since $7 + $5 = $12 is too much.", "10", "12"),
    ("The answer is $\\frac{1}{2}$, as $x = 3$.", "0.5", "3"),
    ("**Answer:** **1,200** (check: 600 + 7 = 607)", "1200", "607"),
    ("The answer is 2.5. To check, 2.5 * 4 = 10.", "2.5", "10"),
    ("The answer is 7 apples + 5 apples = 12 apples.", "12", "7"),
    ("The final answer is 2 * (3 + 4) = 14.", "14", "2"),
    ("Answer: 8. No, that is wrong. The answer is 9, as 3 + 5 = 8 left one out.", "9", "8"),
    ("Final answer: -4\nFor the other sign, the answer is 4.", "-4", "4"),
    ("The answer is not 10. It is 12.", "12", "10"),
    ("The answer is x = 3, so 2x = 6.", "3", "6"),
    ("The answer is $1$ and $2$, because 1 + 2 = 3.", "\\{1, 2\\}", "3"),
    ("The answer is 5 at first, but in all \\boxed{6}.", "6", "5"),
]
RIGHT += [(reply, stated) for reply, stated, _ in STATED]
WRONG += [(reply, other) for reply, _, other in STATED]


def run(text, table):
    return Expressions({"v": text}, table.schema, {"v": "v"}).evaluate(table)


def test_math_equal_compares_final_answers_even_off_the_main_thread():
    table = pa.Table.from_pylist([{"reply": reply, "gold": gold} for reply, gold in RIGHT + WRONG])
    with ThreadPoolExecutor(1) as thread:
        values, failures = thread.submit(run, "math_equal(reply, gold)", table).result()
    assert not failures
    assert dict(zip(RIGHT + WRONG, values["v"].to_pylist(), strict=True)) == (
        dict.fromkeys(RIGHT, True) | dict.fromkeys(WRONG, False)
    )


def test_the_gold_answer_may_be_a_number_and_a_missing_one_is_never_false():
    values, failures = run(
        "[math_equal('It is 12', 12), math_equal('It is 1/8', 0.125), math_equal('1', gold)]",
        pa.table({"gold": [None, " "]}),
    )
    assert values["v"].to_pylist() == [[True, True, None], None]
    assert "gold answer is empty" in failures[1].message


def test_a_comparison_that_never_ends_is_an_error():
    [result] = Functions(timeout_s=0.5).call("math_equal", [{"reply": "\\boxed{9^{9^{9^{9}}} + x}", "gold": "x"}])
    assert isinstance(result, FunctionError) and "0.5 s" in result.message


def test_chunks_join_to_the_text_and_are_cut_at_the_largest_boundary_that_fits():
    rng = random.Random(0)
    pieces = ["word", "Ünï", "字", "😀", " ", " ", ". ", "\n", "\n\n", "\r\n", "\0", "x" * 30]
    calls = [{"text": "".join(rng.choices(pieces, k=rng.randrange(60))), "max_characters": n} for n in range(1, 80)]
    for call, chunks in zip(calls, Functions().call("split_text", calls), strict=True):
        assert "".join(chunks) == call["text"]
        assert all(0 < len(chunk) <= call["max_characters"] for chunk in chunks)
    table = pa.table({"text": ["One two. Three.\n\nFour five. Six seven eight."] * 3, "size": [30, 17, 0]})
    values, failures = run("split_text(text, size)", table)
    assert [[chunk.strip() for chunk in chunks] for chunks in values["v"].to_pylist()[:2]] == [
        ["One two. Three.", "Four five. Six seven eight."],
        ["One two. Three.", "Four five.", "Six seven eight."],
    ]
    assert "at least 1" in failures[2].message
