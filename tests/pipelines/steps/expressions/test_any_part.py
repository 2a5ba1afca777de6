"""Windows and aggregates give the same values, to the bit, however the rows are cut into parts."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

from draftline import RefusedError
from draftline.pipelines.steps.expressions import Aggregates
from tests.pipelines.steps.expressions.support import Expressions

FUNCTIONS = [
    *("first_value(index)", "last_value(index)", "nth_value(index, 2)", "first_value(index ORDER BY word)"),
    *("avg(score)", "var_pop(score)", "sum(DISTINCT score)", "sum(score) FILTER (grade > 0)"),
    *("string_agg(word, ' ')", "string_agg(DISTINCT word, ' ')", "list(index ORDER BY word)", "list(DISTINCT word)"),
    *(
        "mode(word)",
        "arg_max(index, grade)",
        "any_value(index)",
        "median(score)",
        "count(*)",
        "max_by(index, grade, 2)",
    ),
]
FRAMES = [
    "",
    "ORDER BY grade",
    "ORDER BY grade DESC ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING",
    "ROWS UNBOUNDED PRECEDING",
    "ORDER BY grade RANGE BETWEEN 1 PRECEDING AND CURRENT ROW",
    "ORDER BY grade GROUPS BETWEEN CURRENT ROW AND 1 FOLLOWING EXCLUDE TIES",
    "ORDER BY grade ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING EXCLUDE GROUP",
]
RANKINGS = ["row_number()", "rank()", "ntile(3)", "lag(index)", "lead(index, 2, -1)", "row_number(ORDER BY word)"]


def candidates(seed, roots):
    """Rows with many ties, and scores whose sum depends on its order."""
    rng = random.Random(seed)
    return pa.Table.from_pylist(
        [
            {"root_id": f"r{root}", "id": f"r{root}/{index // 4}", "index": index, "grade": rng.randrange(3)}
            | {"word": rng.choice("abc"), "score": rng.random() * 10 ** rng.randrange(-8, 8)}
            for root in rng.sample(range(10**6), roots)
            for index in range(rng.choice([1, 2, 5, 8, 50]))
        ]
    )


def parts(table, rng):
    """Cuts between source rows: a few small parts, and two large ones."""
    roots = table["root_id"].to_pylist()
    edges = [row for row in range(1, len(roots)) if roots[row] != roots[row - 1]]
    cuts = [0, *sorted({edges[0], edges[2], rng.choice(edges)}), len(roots)]
    return [table.slice(start, end - start) for start, end in itertools.pairwise(cuts)]


def assert_same_in_any_part(texts, table):
    expressions = Expressions({text: text for text in texts}, table.schema, {text: text for text in texts})
    whole = expressions.run(table)
    cut = pa.concat_tables(expressions.run(part) for part in parts(table, random.Random(0)))
    assert [text for text in texts if whole[text] != cut[text]] == []


@pytest.mark.parametrize("frame", FRAMES)
def test_a_window_is_the_same_in_any_part(frame):
    table = candidates(FRAMES.index(frame), 200)  # more rows than DuckDB takes in one vector
    assert len(table) > 2048
    functions = ["sum(score)", *FUNCTIONS[FRAMES.index(frame) % 4 :: 4]]
    functions += RANKINGS if frame == "ORDER BY grade" else []
    assert_same_in_any_part([f"{function} OVER (PARTITION BY root_id {frame})" for function in functions], table)


def test_a_subquery_is_the_same_in_any_part():
    words = "list(word) OVER (PARTITION BY root_id)"
    table = candidates(0, 5)
    table = table.append_column("words", Expressions({"w": words}, table.schema, {"w": "w"}).run(table)["w"])
    texts = ["(SELECT string_agg(DISTINCT w) FROM unnest(words) t(w))", "(SELECT w FROM unnest(words) t(w) LIMIT 1)"]
    assert_same_in_any_part(texts, table)


def test_ties_keep_the_order_of_the_rows_and_frames_keep_their_meaning():
    table = candidates(1, 40)
    texts = {
        "best": "first_value(index) OVER (PARTITION BY id ORDER BY grade DESC)",
        "running": "sum(score) OVER (PARTITION BY id ROWS UNBOUNDED PRECEDING)",
        "so_far": "list(index) OVER (PARTITION BY id ORDER BY grade)",
        "lower": "count(*) OVER (PARTITION BY id ORDER BY grade RANGE 9 PRECEDING EXCLUDE GROUP)",
        "words": "string_agg(DISTINCT word, '') OVER (PARTITION BY id)",
    }
    expected = []
    for _, group in itertools.groupby(table.to_pylist(), lambda row: row["id"]):
        rows = list(group)
        by_grade = sorted(rows, key=lambda row: row["grade"])
        for row, running in zip(rows, itertools.accumulate(row["score"] for row in rows), strict=True):
            expected.append(
                {
                    "best": max(rows, key=lambda each: each["grade"])["index"],
                    "running": running,
                    "so_far": [each["index"] for each in by_grade if each["grade"] <= row["grade"]],
                    "lower": sum(each["grade"] < row["grade"] for each in rows),
                    "words": "".join(sorted({each["word"] for each in rows})),
                }
            )
    assert Expressions(texts, table.schema, texts).run(table).to_pylist() == expected


def test_aggregates_read_each_group_in_the_order_of_the_table():
    table = candidates(2, 400)
    groups = np.random.default_rng(0).choice([0, 2, 3, *range(5, 60)], len(table))
    texts = {
        "n": "count(*)",
        "word": "string_agg(word, ' ')",
        "first": "first(index)",
        "total": "coalesce(sum(score), 0)",
        "best": "list(index ORDER BY grade DESC)",
        "kinds": "list(DISTINCT word)",
        "later": "n + length(word)",
    }
    aggregates = Aggregates(texts, table.schema, texts)
    result, failures = aggregates.evaluate(table, groups, 61)
    assert (result.schema, failures) == (aggregates.schema, {})
    all_rows = table.to_pylist()
    for group, found in enumerate(result.to_pylist()):
        rows = [all_rows[row] for row in np.flatnonzero(groups == group)]
        if not rows:
            assert found == dict.fromkeys(texts) | {"n": 0, "total": 0}
            continue
        assert found == {
            "n": len(rows),
            "word": " ".join(row["word"] for row in rows),
            "first": rows[0]["index"],
            "total": list(itertools.accumulate(row["score"] for row in rows))[-1],
            "best": [row["index"] for row in sorted(rows, key=lambda row: -row["grade"])],
            "kinds": sorted({row["word"] for row in rows}),
            "later": 3 * len(rows) - 1,
        }


def test_aggregates_fail_by_group():
    table = pa.table({"content": ["1", "x", "2", "5", "8"]})
    texts = {"total": "sum(content::INT)", "odd": "if(total = 5, error('five'), geomean(content::INT))"}
    aggregates = Aggregates(texts, table.schema, texts)
    result, failures = aggregates.evaluate(table, np.array([0, 0, 3, 1, 3]), 4)
    assert result.to_pydict() == {"total": [None, None, None, 10], "odd": [None, None, None, pytest.approx(4)]}
    assert sorted(failures) == [0, 1] and "five" in failures[1].message
    assert len(aggregates.evaluate(table.slice(0, 0), np.array([]), 2)[0]) == 2
    assert len(aggregates.evaluate(table.slice(0, 0), np.array([]), 0)[0]) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [("upper(word)", r"first\(word\)"), ("sum(wrod)", "the columns are"), ("rank() OVER (PARTITION BY id)", "window")],
)
def test_an_expression_that_is_no_aggregate_is_refused(text, message):
    with pytest.raises(RefusedError, match=f"columns.v: .*{message}"):
        Aggregates({"v": text}, candidates(0, 1).schema, {"v": "columns.v"})
