"""Expressions: their values, the rows that fail, and what is refused."""

import io
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import RefusedError
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.expressions import (
    ExpressionError,
    ExpressionTimeout,
    check_syntax,
    conditions,
)
from tests.pipelines.steps.expressions.support import Expressions

TABLE = pa.table(
    {
        "id": ["a", "a", "a", "b", "b"],
        "index": [0, 1, 2, 0, 1],
        "content": ["1", "x", "3", "NaN", '{"grade": 4, "tags": ["p"]}'],
        "score": [0.0, 0.5, math.nan, 2.0, None],
        "input": [{"answer": "1", "weights": [math.nan, 1.0]}] * 5,
    }
)


def compiled(table=TABLE, functions=None, **texts):
    return Expressions(texts, table.schema, {name: f"columns.{name}" for name in texts}, functions or Functions())


def values(text, table=TABLE):
    return compiled(table, value=text).run(table)["value"].to_pylist()


def test_an_expression_sees_those_before_it_and_may_replace_a_column():
    expressions = compiled(n="length(content)", content="n || '!'", last="content || input.answer")
    result = pickle.loads(pickle.dumps(expressions)).run(TABLE)
    assert result.schema == expressions.schema
    assert result.to_pylist()[3] == {"n": 3, "content": "3!", "last": "3!1"}
    assert expressions.columns_used == ["content", "input"]
    assert expressions.run(TABLE.select(expressions.columns_used)) == result
    assert expressions.run(TABLE.slice(0, 0)).schema == result.schema


def test_a_row_that_fails_has_nulls_and_its_siblings_window_leaves_it_out():
    expressions = compiled(n="content::INT", total="sum(n) OVER (PARTITION BY id)")
    result, failures = expressions.evaluate(TABLE)
    assert result.to_pydict() == {"n": [1, None, 3, None, None], "total": [4, None, 4, None, None]}
    assert {row: error.code for row, error in failures.items()} == dict.fromkeys([1, 3, 4], "expression_error")
    assert "'x'" in failures[1].message
    with pytest.raises(ExpressionError, match="'x'"):
        expressions.run(TABLE)


def test_a_window_that_fails_with_no_row_to_blame_fails_its_group():
    result, failures = compiled(v="if(count(*) OVER (PARTITION BY id) = 3, error('three'), 1)").evaluate(TABLE)
    assert (result["v"].to_pylist(), sorted(failures)) == ([None, None, None, 1, 1], [0, 1, 2])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("score", [0.0, 0.5, None, 2.0, None]),
        ("score >= 0.9", [False, False, None, True, None]),
        ("index / index >= 0.9", [None, True, True, None, True]),
        ("1 / index > 100", [True, False, False, True, False]),
        ("TRY_CAST(content AS DOUBLE) > 2", [False, None, True, None, None]),
        ("greatest(index / index, 0.5)", [0.5, 1, 1, 0.5, 1]),
        ("'inf'::DOUBLE * index > 0", [None, True, True, None, True]),
        ("max(score) OVER (PARTITION BY id)", [0.5, 0.5, 0.5, 2, 2]),
        ("list_max(input.weights)", [1.0] * 5),
        ("[{'x': 'inf'::DOUBLE * 0}]", [[{"x": None}]] * 5),
    ],
)
def test_nan_is_null(text, expected):
    assert values(text) == expected


def test_a_later_expression_sees_null_for_nan():
    assert compiled(share="'inf'::DOUBLE * 0", kept="share >= 0.9").run(TABLE)["kept"].null_count == 5


def test_numbers_are_plain_and_keep_their_types():
    expressions = compiled(a="sum(index) OVER (PARTITION BY id)", b="0.1 * index", c="[0.5]", d="index // 2 % 2")
    assert expressions.schema.types == [pa.int64(), pa.float64(), pa.list_(pa.float64()), pa.int64()]
    assert expressions.run(TABLE).to_pylist()[2] == {"a": 3, "b": 0.2, "c": [0.5], "d": 1}
    assert sorted(compiled(big="index::HUGEINT << 62").evaluate(TABLE)[1]) == [2]


def test_json_is_marked_and_can_be_read_again_after_parquet():
    first = compiled(result="TRY_CAST(content AS JSON)", nested="{'all': [result]}").run(TABLE)
    assert first.schema.types == [pa.json_(), pa.struct({"all": pa.list_(pa.json_())})]
    file = io.BytesIO()
    pq.write_table(first, file)
    stored = pq.read_table(file)
    stored = stored.append_column("rate", pa.StructArray.from_arrays([stored["result"].chunk(0)], ["result"]))
    assert values("(result ->> 'grade')::INT + rate.result.grade::INT", stored) == [None] * 4 + [8]
    assert json.loads(values("nested.all[1].tags", stored)[4]) == ["p"]


UNUSUAL = {
    "uuid": (pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()), "{}::VARCHAR", str(uuid.UUID(int=1))),
    "json": (pa.array(['{"a": 1}', None], pa.json_()), "{}.a::INT", 1),
    "tensor": (pa.array([[1.0, 2.0], None], pa.fixed_shape_tensor(pa.float32(), [2])), "{}[2]", 2.0),
    "view": (pa.array(["text", None], pa.string_view()), "upper({})", "TEXT"),
    "half": (pa.array(np.array([0.5, np.nan], np.float16)), "{} * 2", 1.0),
    "wide": (pa.array([Decimal("1.25"), None], pa.decimal256(60, 2)), "{} + 1", 2.25),
    "narrow": (pa.array([Decimal("1.25"), None], pa.decimal256(9, 2)), "{} + 1", 2.25),
    "coded": (pa.array(["x", None]).dictionary_encode(), "{} || 'y'", "xy"),
    "halves": (pa.array([[np.float16(1)], None], pa.list_(pa.float16())), "{}[1]", 1.0),
    "pairs": (pa.array([[("k", 1.5)], None], pa.map_(pa.string(), pa.float64())), "{}['k']", 1.5),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_a_column_of_an_unusual_type_can_be_used_and_breaks_no_other(name):
    columns = {key: array for key, (array, _, _) in UNUSUAL.items()} | {"answer": pa.array(["4", "x"])}
    table = pa.table(columns | {"input": pa.StructArray.from_arrays(list(columns.values()), list(columns))})
    _, template, expected = UNUSUAL[name]
    assert values(template.format(name), table) == values(template.format(f"input.{name}"), table) == [expected, None]
    result, failures = compiled(table, n="input.answer::INT", same=f"input.{name}", all="input").evaluate(table)
    assert (result["n"].to_pylist(), list(failures)) == ([4, None], [1])
    pq.write_table(result, io.BytesIO())


@pytest.mark.parametrize("text", ["input.answer", 'input."Answer"', "input['answer']", "(input).ANSWER", "answer"])
def test_names_that_differ_only_in_case_are_ambiguous(text):
    row = {"Answer": 1, "answer": 2, "other": 3}
    table = pa.Table.from_pylist([row | {"input": row}] if text == "answer" else [{"input": row}])
    with pytest.raises(RefusedError, match=r"ambiguous.*Answer and .*answer"):
        compiled(table, value=text)
    assert values("input.other", table) == [3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[
            (text, "differs from run to run")
            for text in (
                *("random()", "uuidv7()", "now()", "today()", "current_date", "localtimestamp", "localtime"),
                *("ago('1 day')", "age(DATE '2020-01-01')", "pg_postmaster_start_time()", "txid_current()"),
                *("current_setting('threads')", "[random() FOR x IN [1]]", "(SELECT RANDOM())", "main.random()"),
                "(SELECT x FROM unnest([1, 2]) t(x) USING SAMPLE 1)",
                "(SELECT max(x) FROM unnest([1, 2]) t(x) TABLESAMPLE 50%)",
            )
        ],
        ("_row", "_row is internal"),
        ("_part._row", "internal"),
        ("#1", "name a column"),
        ("index = ?", "name a column"),
        ("(SELECT count(*) FROM _part)", "only its own rows"),
        ("(SELECT 1 FROM read_text('a.txt'))", "cannot read"),
        ("pg_get_viewdef(1)", "cannot read"),
        ("avg(score) OVER ()", "PARTITION BY id or root_id"),
        ("unnest([1])", "one value for each row"),
        ("generate_subscripts([1, 2], 1)", "one value for each row"),
        ("sum(x) OVER (PARTITION BY id ORDER BY y ROWS 1 PRECEDING EXCLUDE TIES)", "RANGE or GROUPS"),
        ("COLUMNS(*)", "one value for each row"),
        ("1, 2", "one SQL expression"),
        ("true; SELECT 1", "one SQL expression"),
        ("true USING SAMPLE 1", "one SQL expression"),
        ("", "SQL expression"),
        ("abs(" * 900 + "1" + ")" * 900, "deep"),
    ],
    ids=lambda value: value[:30],
)
def test_what_could_vary_is_refused_before_the_columns_are_known(text, message):
    with pytest.raises(RefusedError, match=f"keep: .*{message}") as caught:
        check_syntax(text, "keep")
    assert caught.value.field == "keep"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scor", "the columns are id, index, content, score, input, before$"),
        ("input.anwser", "anwser"),
        ("avg(score)", r"add OVER \(PARTITION BY id\)"),
        ("INTERVAL 1 DAY", "Parquet cannot store"),
        ("math_equals(content, '1')", "math_equals does not exist.* math_equal, .*--functions"),
    ],
)
def test_what_does_not_fit_the_columns_is_refused(text, message):
    with pytest.raises(RefusedError, match=f"columns.value: .*{message}"):
        compiled(before="1", value=text, after="2")


def test_stable_functions_of_times_are_accepted():
    assert values("age(DATE '2021-03-01', DATE '2020-01-01') > INTERVAL 1 YEAR")[0]
    assert values("strftime(DATE '2020-01-31' + 1, '%m') || year(make_timestamptz(0))")[0] == "021970"


def run_script(code, **environment):
    prelude = "import pyarrow as pa; from draftline.pipelines.steps.expressions import Expressions\n"
    arguments = {"env": os.environ | environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", prelude + code], **arguments)


def test_the_time_zone_is_utc_and_a_signal_ends_an_endless_query():
    late = int(datetime(2020, 1, 1, 23, tzinfo=UTC).timestamp())
    script = f"""
import signal, sys, threading, os
table = pa.table({{"ts": pa.array([{late}], pa.timestamp("s", "Asia/Tokyo"))}})
run = lambda text: Expressions({{"v": text}}, table.schema, {{"v": "v"}}).evaluate(table)[0]["v"][0]
print(run("CAST(ts AS DATE)"))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
threading.Timer(0.3, os.kill, [os.getpid(), {signal.SIGTERM:d}]).start()
run("levenshtein(repeat('a', 999999), repeat('b', 999999))")
"""
    process = run_script(script, TZ="Asia/Tokyo")
    assert (*process.communicate(timeout=25), process.returncode) == ("2020-01-01\n", "", 143)


@pytest.mark.parametrize(
    "text", ["(SELECT count(*) FROM range(100000000000000))", "levenshtein(repeat(id, 999999), repeat('z', 999999))"]
)
def test_endless_sql_stops_at_the_time_limit(text):
    with pytest.raises(ExpressionTimeout, match=r"columns.value: .* 0.2 s; .*functions.timeout_s"):
        compiled(functions=Functions(timeout_s=0.2), value=text).evaluate(TABLE)
    assert values("index") == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", ["a"]),
        ("a = 'é and' and B\nAND f(c AND d)", ["a = 'é and'", "B", "f(c AND d)"]),
        ("a AND b OR c", ["a AND b OR c"]),
        ("NOT a AND (b OR c) AND (d AND e)", ["NOT a", "b OR c", "d", "e"]),
        ("x BETWEEN 1 AND 2 AND CASE WHEN a AND b THEN c END", ["x BETWEEN 1 AND 2", "CASE WHEN a AND b THEN c END"]),
        ("(a) AND (b) -- and c", ["a", "b"]),
        ("a /* and */ > 1 -- why\n AND t.and", ["a > 1", "t.and"]),
    ],
)
def test_conditions_are_the_terms_as_written(text, expected):
    assert conditions(text) == expected
