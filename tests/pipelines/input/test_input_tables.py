"""Delimited text and workbooks: each is read exactly, or refused."""

import csv
import datetime
import io
import random

import openpyxl
import pytest

from draftline import RefusedError
from tests.pipelines.input.reading import Read, read_bytes

INCHES = 'id\tprompt\n1\tA tree\n2\t"Open it\n3\tA bird\n4\tA screen of 27"\n5\tA fish\n'
LATE = "id,query,type\n1,What is rain?,fact\n2,Write a poem,instruction\n3,Who won?,question\n4,A river,fact\n"


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (LATE, "'id', 'query', 'type'"),
        ("Our questions\n" + LATE, "'id', 'query', 'type'"),
        (",query\n0,instruction\n1,b\n", "'column_1', 'query'"),
        ("query\na\nb\nc\nd\ntext\nlast\n", "'query'"),
        ("id;query\n1;say, text, now\n2;a, b, c\n", "'id', 'query'"),
    ],
)
def test_a_cell_that_reads_like_a_column_name_is_no_header(bench, text, columns):
    with pytest.raises(RefusedError, match=f"columns found are {columns};"):
        read_bytes(bench, "a.csv", text)


def test_every_row_is_read_once_its_column_is_named(bench):
    assert len(read_bytes(bench, "a.csv", LATE, input__prompt_column="query").rows) == 4
    read = read_bytes(bench, "a.csv", "my text\nhi, you\na, b\nc, d\n", input__template="{{ row['my text'] }}")
    assert [row.prompt for row in read.rows] == ["hi, you", "a, b", "c, d"]


@pytest.mark.parametrize(("name", "text"), [("a.tsv", INCHES), ("a.csv", INCHES.replace("\t", ","))])
def test_quotes_that_would_swallow_rows_are_the_users_to_settle(bench, name, text):
    with pytest.raises(RefusedError, match=f"{name} lines 3 to 5 .* input.quotes"):
        read_bytes(bench, name, text)
    plain = ["A tree", '"Open it', "A bird", 'A screen of 27"', "A fish"]
    assert [row.prompt for row in Read(bench, input__quotes=False).rows] == plain
    assert [row.id for row in Read(bench, input__quotes=True).rows] == ["1", "2", "5"]


def test_code_in_a_quoted_cell_is_not_taken_for_rows(bench):
    read = read_bytes(bench, "a.tsv", 'id\tprompt\n1\t"def f():\n\treturn 1"\n')
    assert read.prompts == [("1", "def f():\n\treturn 1")]


def test_what_is_skipped_is_said(bench):
    warnings = read_bytes(bench, "a.csv", "March\nid,prompt\n1,a\nid,prompt\n2,b\n").survey.warnings
    assert ["1 row(s) above its header" in warnings[0], "skipped, first in line 4" in warnings[1]] == [True, True]


WORDS = ["prompt", "text", "Instruction", "id", "question", "sep=;", "NA", "007", "1", "café", "a b", "x"]
MARKS = ['"', '"', '""', ",", ", ", ";", "\t", "|", "\n", " ", "'", "\\"]


def random_table(rng):
    """Rows that the docs say are skipped are left out: blank ones, and repeats of the header."""
    header = rng.sample(["key", "query", "type", "note"], rng.randint(1, 4))
    if rng.random() < 0.7:
        header[rng.randrange(len(header))] = "prompt"
    dialect = {
        "delimiter": rng.choice(",;\t|"),
        "lineterminator": rng.choice(["\n", "\r\n"]),
        "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }

    def cell():
        return "".join(rng.choice(rng.choice([WORDS, MARKS])) for _ in range(rng.choice([0, 1, 1, 1, 2, 4])))

    rows = [[cell() for _ in header] for _ in range(rng.randint(1, 6))]
    rows = [row for row in rows if "".join(row).strip() and row != header]
    text = io.StringIO()
    if len(header) > 1 and rng.random() < 0.2:
        text.write("Our table" + dialect["lineterminator"])
    if len(header) > 1 and rng.random() < 0.25:  # as `print` writes it, with a quote that opens or closes a cell
        dialect["delimiter"] = "\t"
        shapes = ["{}", "{}", '"{} y', '{}"']
        rows = [[str(at), *(rng.choice(shapes).format(rng.choice(WORDS)) for _ in header[1:])] for at in range(5)]
        text.writelines("\t".join(row) + "\n" for row in [header, *rows])
    else:
        csv.writer(text, **dialect).writerows([header, *rows])
    name = "a.tsv" if dialect["delimiter"] == "\t" else "a.csv"
    return name, text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])), header, rows


def test_random_tables_are_read_exactly_or_refused(bench):
    rng, outcomes = random.Random(0), {"read": 0, "refused": 0, "no prompt column": 0}
    for _ in range(500):
        name, data, header, rows = random_table(rng)
        try:
            read = read_bytes(bench, name, data)
        except RefusedError:
            outcomes["refused" if "prompt" in header and rows else "no prompt column"] += 1
        else:
            assert read.inputs == [dict(zip(header, row, strict=True)) for row in rows], data
            outcomes["read"] += 1
        (bench.input / name).unlink()
    assert outcomes["read"] > 5 * outcomes["refused"] > 0


def workbook(bench, name="a.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(bench.input / name)


def test_a_workbook_reads_as_its_csv_would(bench):
    rows = [
        [],
        [None, "Our prompts"],
        [None, "ID", " Prompt", "when"],
        [None, 1, "two\nlines", datetime.date(2024, 2, 1)],
        [],
        [None, "007", 0.1 + 0.2, True],
    ]
    workbook(bench, notes=[["Read me"], ["first"]], empty=[], data=rows, hidden=[["prompt"], ["old"]])
    read = Read(bench)
    assert read.inputs == [
        {"ID": "1", "Prompt": "two\nlines", "when": "2024-02-01"},
        {"ID": "007", "Prompt": "0.3", "when": "TRUE"},
    ]
    assert [row.origin for row in read.rows] == ["a.xlsx row 4", "a.xlsx row 6"]
    assert "only its sheet 'data' is read" in read.survey.warnings[0]


@pytest.mark.parametrize(
    ("sheets", "settings", "cause"),
    [
        ({"data": []}, {}, "a.xlsx: every sheet is empty"),
        ({"data": [["prompt"]]}, {}, "a.xlsx: it has a header, and no row below it"),
        ({"data": [], "hidden": [["prompt"], ["a"]]}, {}, "only in 'hidden', and its visible sheets are empty"),
        ({"data": [], "more": [["prompt"], ["a"]]}, {"input__sheet": "data"}, "only in 'more', and its sheet 'data'"),
        ({}, {}, "a.xlsx is an empty file"),
    ],
)
def test_a_workbook_with_no_rows_is_refused_with_the_reason(bench, sheets, settings, cause):
    (bench.input / "a.xlsx").touch()
    if sheets:
        workbook(bench, **sheets)
    with pytest.raises(RefusedError, match=cause):
        Read(bench, **settings)


def test_two_sheets_of_prompts_need_a_choice(bench):
    workbook(bench, train=[["prompt"], ["a"]], test=[["prompt"], ["b"]])
    with pytest.raises(RefusedError, match=r"several sheets .*'train', 'test'.* input.sheet"):
        Read(bench)
    assert Read(bench, input__sheet="test").prompts == [("a.xlsx:1", "b")]
    with pytest.raises(RefusedError, match="no sheet 'dev'"):
        Read(bench, input__sheet="dev")


def test_a_workbook_beside_its_export_is_skipped_unless_named(bench):
    workbook(bench, data=[["prompt"], ["a"]])
    read = read_bytes(bench, "a.csv", "prompt\na\n")
    assert (read.prompts, read.skipped) == ([("a.csv:1", "a")], ["a.xlsx"])
    assert len(Read(bench, input__paths=[f"{bench.input}/a.csv", f"{bench.input}/a.xlsx"]).rows) == 2


def test_a_cell_beside_a_sheets_table_is_kept_in_a_column_of_its_own(bench):
    workbook(bench, data=[["id", "prompt"], [1, "a"], [2, "b", None, "check this"], [3]])
    read = Read(bench)
    assert read.records == [
        {"id": "1", "prompt": "a"},
        {"id": "2", "prompt": "b", "column_4": "check this"},
        {"id": "3", "prompt": ""},
    ]


def test_a_title_above_one_column_of_a_sheet_is_named(bench):
    workbook(bench, data=[[None, "March"], [None, "prompt"], [None, "a"]])
    with pytest.raises(RefusedError, match="'March' above 'prompt'"):
        Read(bench)


@pytest.mark.parametrize(
    ("cell", "cause"), [(None, "is missing"), ("#DIV/0!", "holds the error #DIV/0!"), ("=1+1", "holds a formula")]
)
def test_a_cell_without_a_value_fails_the_row_that_needs_it_and_is_never_empty(bench, cell, cause):
    if cell:
        workbook(bench, data=[["id", "instruction", "input"], ["a", "Sum.", "1 2"], ["b", "Halve.", cell]])
    else:
        (bench.input / "a.csv").write_text("id,instruction,input\na,Sum.,1 2\nb,Halve.\n")
    for settings in ({}, {"input__template": "{{ instruction }}{% if input %}{{ input }}{% endif %}"}):
        first, second = Read(bench, **settings).rows
        assert (first.error, second.id, second.error.code) == (None, "b", "invalid_row")
        assert f"its cell 'input' {cause}" in second.error.message
    read = Read(bench, input__prompt_column="instruction")
    assert read.prompts == [("a", "Sum."), ("b", "Halve.")]
    assert read.inputs[1]["input"] is None
    assert "are read as null, first in line 3" in read.survey.warnings[0]
