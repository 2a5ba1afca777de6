"""Files as people save them, read without Ray."""

import bz2
import datetime
import gzip
import json
import lzma
import math
import re

import jinja2
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import RefusedError
from draftline.pipelines.input.readers.record import MAX_RECORD_CHARACTERS
from draftline.pipelines.store.locations import Location
from tests.pipelines.input.reading import Read, read_bytes

RECORDS = [
    {"id": "007", "prompt": "Café, or “tea”; which?", "note": "NA"},
    {"id": "1e3", "prompt": 'two\n\n"lines"', "note": "01/02/2024"},
]
CSV = 'id,prompt,note\n007,"Café, or “tea”; which?",NA\n1e3,"two\n\n""lines""",01/02/2024\n'
SEMICOLONS = 'id;prompt;note\n007;"Café, or “tea”; which?";NA\n1e3;"two\n\n""lines""";01/02/2024\n'
TABS = 'id\tprompt\tnote\n007\tCafé, or “tea”; which?\tNA\n1e3\t"two\n\n""lines"""\t01/02/2024\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


SAME_ROWS = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-no-bom.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.csv": TABS,
    "tabs.TSV": TABS.encode("utf-16"),
    "title.csv": "\nOur prompts, March\n,,\nExported: today;;\n" + CSV,
    "title-semicolons.csv": "Prompts, all of them;;\n\n" + SEMICOLONS,
    "title-like-a-header.csv": "Prompt\n" + CSV,
    "blank-rows.csv": CSV.replace("NA\n", "NA\n\n,,\n , ,\n") + ",,\n\n",
    "header.csv": CSV.replace("id,prompt,note", " ID , Prompt ,NOTE"),
    "spaces.csv": CSV.replace("id,prompt,", "id, prompt, ").replace(',"', ', "').replace('",', '", '),
    "empty-column.csv": CSV.replace("note\n", "note,\n").replace("NA\n", "NA,\n"),
    "joined.csv": CSV.replace("NA\n", "NA\n\ufeffid,prompt,note\n"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.jsonl": JSONL,
    "windows.jsonl": ("\n" + JSONL.replace("}\n", "}\r\n\r\n")).encode("utf-16"),
    "members.jsonl.gz": b"".join(gzip.compress(line.encode()) for line in JSONL.splitlines(True)),
    "packed.jsonl.zst": zstd(JSONL),
    "fast.jsonl.bz2": bz2.compress(JSONL.encode(), 1),
    "packed.csv.xz": lzma.compress(CSV.encode()),
    "misnamed.jsonl": gzip.compress(JSONL.encode()),
    "unpacked.jsonl.gz": JSONL,
    "utf32.csv": CSV.encode("utf-32"),
    "utf16.json": json.dumps(RECORDS, ensure_ascii=False).encode("utf-16-le"),
    "lines.json": JSONL.encode("utf-8-sig"),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_way_of_saving_gives_the_same_rows(bench, name):
    read = read_bytes(bench, name, SAME_ROWS[name])
    assert read.prompts == [(record["id"], record["prompt"]) for record in RECORDS]
    assert [{key.lower(): value for key, value in row.items()} for row in read.inputs] == RECORDS


def test_one_column_keeps_its_commas_and_unquoted_tsv_its_quotes(bench):
    (bench.input / "a.csv").write_text('prompt\nHello, world; hi\n"a, b"\n')
    read = read_bytes(bench, "b.tsv", 'x\tprompt\n1\t"Hello" she said\n2\t"open\n3\tlast\n')
    assert [prompt for _, prompt in read.prompts] == ["Hello, world; hi", "a, b", '"Hello" she said', '"open', "last"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", 'id,prompt\n1,"open\n2,next\n', "a.csv line 2 opens a quote"),
        ("a.csv", "prompt,Prompt\na,b\n", "2 columns named 'prompt'"),
        ("a.csv", "prompt\nДля людий\n".encode("cp1251"), "save it as UTF-8"),
        ("a.csv", b"PK\x03\x04 a workbook", "a.csv is a spreadsheet"),
        ("a.csv", "Title\nkey;body\n1;x\n2;y\n", "columns found are 'key', 'body'"),
        ("a.jsonl", '{"q": "x"}\n', "columns found are 'q'"),
        ("a.jsonl", "hello\n", "a.jsonl line 1: not valid JSON"),
        ("a.jsonl", "\n\n", "holds no rows"),
        ("a.jsonl", b"\x89PNG\0\0\0", "a.jsonl is corrupt"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode() * 50)[:-30], "a.jsonl.gz is corrupt"),
        ("a.jsonl.zst", zstd(JSONL)[:-8], "a.jsonl.zst is corrupt"),
        ("a.parquet", b"PAR1 cut short", "a.parquet is corrupt"),
        ("a.parquet", b"", "a.parquet is corrupt"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-8], "a.jsonl.xz is corrupt"),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode())[:-8], "a.jsonl.bz2 is corrupt"),
        ("a.arrow", b"ARROW1 cut short", "a.arrow is corrupt"),
        ("a.json", '[{"prompt": "a"},,{"prompt": "b"},]', "not a valid JSON array"),
        ("a.json", '[{"prompt": "a"}] [{"prompt": "b"}]', "not a valid JSON array"),
        ("a.json", '[{"prompt": "a"}]]', "not a valid JSON array"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": oops}]', "a.json is not a valid JSON array: line 2"),
        ("a.json", '[{"prompt": "a"}', "where the text ends"),
        ("a.json", '[{"prompt": "a"},\n]', "line 2: .* near .*}, ]"),
        (
            "a.csv",
            "Our prompts\nprompt\nHello, world\n",
            "'Our prompts' above 'prompt' in line 2; delete it if it is a title",
        ),
        ("a.csv", "Prompts, March\n\nprompt\na, b\nc\n", "'Prompts +March' above 'prompt' in line 3"),
        ("a.json", '{\n  "data": []\n}', "spread over several lines"),
        ("a.json", "[" * 100_000, "nested more than 100"),
        (
            "a.jsonl",
            '{"id": 1, "prompt": "a"}\n\n{"id": "1", "prompt": "b"}\n',
            r"'1' \(a.jsonl line 1 and a.jsonl line 3",
        ),
    ],
    ids=range(27),
)
def test_an_unusable_file_is_refused_by_name_and_cause(bench, name, data, message):
    with pytest.raises(RefusedError, match=message):
        read_bytes(bench, name, data)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.gz", "a.csv.gz"])
def test_a_record_over_the_limit_is_refused(bench, name):
    opening = {"a.jsonl.gz": b'{"prompt": "', "a.json.gz": b'[{"prompt": "', "a.csv.gz": b"prompt\n"}[name]
    with pytest.raises(RefusedError, match="over the limit of 16,777,216"):
        read_bytes(bench, name, gzip.compress(opening + b"x" * MAX_RECORD_CHARACTERS + b'x"}]', 1))


def test_bad_records_become_errors_under_their_positional_ids(bench):
    lines = [
        b'{"id": "a", "prompt": "fine"}',
        b"",
        b'{"id": "b", "prompt": ',
        b'{"id": "", "prompt": "x"}',
        b'{"prompt": "x"}',
        b"[1, 2]",
        b'{"id": "c", "prompt": "caf\xe9"}',
        rb'{"id": "d", "prompt": "\ud83d"}',
        b'{"id": "e", "prompt": ' + b"[" * 101 + b"]" * 101 + b"}",
        b"[" * 100_000,
        rb'{"id": 7.0, "prompt": "\ud83d\ude00"}',
    ]
    read = read_bytes(bench, "a.jsonl", b"\n".join(lines))
    assert read.prompts[0] == ("a", "fine")
    assert read.prompts[-1] == ("7", "😀")
    causes = [
        "not valid JSON",
        "id is empty",
        "id is empty",
        "not a JSON object",
        "Unicode",
        "Unicode",
        "nested",
        "nested",
    ]
    for number, (row, cause) in enumerate(zip(read.rows[1:-1], causes, strict=True), 2):
        assert (row.id, row.origin) == (f"a.jsonl:{number}", f"a.jsonl line {number + 1}")
        assert row.error.code == "invalid_row"
        assert cause in row.error.message


def test_a_ragged_csv_row_is_an_error_with_its_line(bench):
    read = read_bytes(bench, "a.csv", 'Title\n\nid,prompt\n1,"a\nb"\n2,one, two\n3,"x" y\n4,fine\n')
    assert [(row.id, row.origin, bool(row.error)) for row in read.rows] == [
        ("1", "a.csv line 4", False),
        ("a.csv:2", "a.csv line 6", True),
        ("a.csv:3", "a.csv line 7", True),
        ("4", "a.csv line 8", False),
    ]


def test_folders_globs_strays_and_positional_ids(bench):
    for folder in ("x", "y", "_temporary", "results"):
        (bench.input / folder).mkdir()
        bench.write(f"{folder}/a.jsonl", [{"Question": folder}] * 2)
    for stray in ("_SUCCESS", "README.md", ".a.jsonl.crc", "~$a.csv", "notes.txt"):
        (bench.input / stray).write_text("stray")
    bench.output = bench.input / "results"
    expected = [("x/a.jsonl:1", "x"), ("x/a.jsonl:2", "x"), ("y/a.jsonl:1", "y"), ("y/a.jsonl:2", "y")]
    assert Read(bench).prompts == expected
    assert Read(bench).skipped == ["notes.txt"]
    assert Read(bench, input__paths=[f"{bench.input}/*/*.jsonl", f"{bench.input}/x"]).prompts == expected
    assert Read(bench, limit=3).prompts == expected[:3]
    with pytest.raises(RefusedError, match="nowhere does not exist"):
        Read(bench, input__paths=[f"{bench.input}/nowhere"])


def test_the_prompt_column_is_chosen_in_the_documented_order(bench):
    chat = [{"role": "user", "content": "hi"}]
    bench.write("a.jsonl", [{"text": "no", "Prompt": "no", "MESSAGES": chat}])
    bench.write("b.jsonl", [{"text": "no", "instruction": "no", "question": "yes"}])
    read = read_bytes(bench, "c.csv", 'messages\n"[{""role"": ""user"", ""content"": ""hi""}]"\n')
    assert [prompt for _, prompt in read.prompts] == [chat, "yes", chat]


def test_parquet_keeps_its_types_across_row_groups_and_chunks(bench):
    day = datetime.date(2024, 2, 1)
    table = pa.table(
        {
            "id": range(2500),
            "prompt": [[number % 256] for number in range(2500)],
            "day": [day] * 2500,
            "kind": pa.array(["a", "b"] * 1250).dictionary_encode(),
        }
    )
    pq.write_table(table, bench.input / "a.parquet", row_group_size=700)
    bench.write("b.jsonl", [{"id": 9000, "prompt": [1], "extra": True}])
    read = Read(bench)
    assert read.prompts[:2500] == [(str(number), [number % 256]) for number in range(2500)]
    assert read.inputs[2499] == {"id": 2499, "prompt": [195], "day": day, "kind": "b", "extra": None}
    assert read.inputs[2500] == {"id": 9000, "prompt": [1], "day": None, "kind": None, "extra": True}


def test_a_json_array_is_read_up_to_its_limit(bench, monkeypatch):
    records = [{"prompt": "é" * (number % 900 + 1), "n": number * 1.5} for number in range(3000)]
    assert read_bytes(bench, "a.json", json.dumps(records, indent=1)).inputs == records
    monkeypatch.setattr("draftline.pipelines.input.readers.json_records.MAX_ARRAY_CHARACTERS", 1000)
    with pytest.raises(RefusedError, match="limit of 1,000 characters for a JSON array; save it as JSON Lines"):
        Read(bench)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, None, 2], pa.int64()),
        ([1, 2.5], pa.float64()),
        ([2**60, 1], pa.int64()),
        ([[], [1]], pa.list_(pa.int64())),
        ([1, "a", None, {}, {"k": 1}], None),
        ([2**60 + 1, 0.5], None),
        ([2**70], None),
        ([True, 1], None),
        ([["a"], "bc"], None),
        ([{}, {}], None),
    ],
)
def test_a_carried_column_loses_nothing(bench, values, kind):
    for number, value in enumerate(values):
        bench.write(f"{number}.jsonl", [{"prompt": "x", "meta": value}])
    read = Read(bench)
    carried = [row["meta"] for row in read.inputs]
    assert read.survey.schema.field("meta").type == (kind or pa.string())
    assert (carried if kind else [text and json.loads(text) for text in carried]) == values
    assert any("'meta'" in warning for warning in read.survey.warnings) == (kind is None)


def test_rows_override_the_jobs_decoding(bench):
    overrides = [{"max_new_tokens": 5, "logit_bias": {"3": 1.0}}, {"n": 2, "logit_bias": {"4": 2.0}}, None]
    pq.write_table(pa.table({"prompt": ["x"] * 3, "decoding": overrides}), bench.input / "a.parquet")
    rows = read_bytes(
        bench, "b.csv", 'prompt,decoding\nx,"{""seed"": 9}"\nx,\nx,"{""temprature"": 1}"\n', decoding__seed=4
    ).rows
    assert [
        (row.decoding.max_tokens, row.decoding.n, row.decoding.seed, row.decoding.logit_bias) for row in rows[:5]
    ] == [
        (5, 1, 4, {3: 1.0}),
        (256, 2, 4, {4: 2.0}),
        (256, 1, 4, {}),
        (256, 1, 9, {}),
        (256, 1, 4, {}),
    ]
    assert "did you mean 'temperature'" in rows[5].error.message


def test_templates(bench):
    bench.write(
        "a.jsonl", [{"Topic": "{{ 7*7 }}", "my tone": "dry", "hint": "h"}, {"Topic": "b", "my tone": "x", "hint": None}]
    )
    bench.write("b.jsonl", [{"Topic": None, "my tone": "x"}])
    read = Read(bench, input__template="{{ topic }}/{{ row['my tone'] }}{% if hint %}/{{ hint }}{% endif %}")
    assert [prompt for _, prompt in read.prompts] == [
        "{{ 7*7 }}/dry/h",
        "b/x",
        "input.template failed: 'topic' is undefined",
    ]
    assert Read(bench, input__template="{{ topic.__class__.__mro__ }}").rows[0].error.code == "invalid_row"
    with pytest.raises(RefusedError, match="'topik', which is no column"):
        Read(bench, input__template="{{ topik }}")
    with pytest.raises(RefusedError, match="an expression that cannot work"):
        Read(bench, input__template="{{ 3.fix ~ topic | upper }}")
    with pytest.raises(RefusedError, match="not valid Jinja"):
        Read(bench, input__template="{{ topic")


def test_a_path_with_credentials_is_refused_without_repeating_them():
    with pytest.raises(RefusedError, match="cannot hold credentials") as refusal:
        Location.parse("s3://KEY:hunter2@bucket/in")
    assert "hunter2" not in str(refusal.value)


def test_a_json_array_holds_what_pythons_own_writer_can(bench):
    records = [
        {"prompt": r"NaN and Infinity, \ud83d \\ud" + "\nNaN 😀", "score": math.inf, "big": 2**70},
        {"prompt": "\ud83d"},
        [1],
        {"prompt": "x" * (2**18 - 200) + "NaN" * 100, "score": math.nan},
    ]
    read = read_bytes(bench, "a.json", json.dumps(records, indent=1))
    assert [row.origin for row in read.rows] == [f"a.json record {number}" for number in (1, 2, 3, 4)]
    assert [row.prompt for row in read.rows] == [records[0]["prompt"], None, None, records[3]["prompt"]]
    assert (read.inputs[0]["score"], read.inputs[0]["big"]) == (math.inf, str(2**70))
    assert math.isnan(read.inputs[3]["score"])


def test_a_bad_byte_fails_its_own_record_in_any_format(bench):
    (bench.input / "a.json").write_bytes(b'[{"prompt": "caf\xe9"}, {"prompt": "ok"}]')
    read = read_bytes(
        bench,
        "b.csv",
        "prompt\nun café au lait\ndu thé vert\n".encode() + b"un caf\xe9 noir\n",
        input__encoding="utf-8",
    )
    assert [row.prompt for row in read.rows] == [None, "ok", "un café au lait", "du thé vert", None]
    assert all("input.encoding" in warning for warning in read.survey.warnings)
    assert len(read.survey.warnings) == 2


def test_a_legacy_code_page_is_refused_until_it_is_named(bench):
    prompt = "Přeložte to, prosím."
    with pytest.raises(RefusedError, match=r"a.csv line 2 is not UTF-8.*input.encoding.*cp1250 reads '1;Přeložte"):
        read_bytes(bench, "a.csv", f"id;prompt\r\n1;{prompt}\r\n".encode("cp1250"))
    read = Read(bench, input__encoding="windows-1250")
    assert (read.prompts, read.survey.warnings) == ([("1", prompt)], [])


def test_the_users_delimiter_wins(bench):
    assert read_bytes(bench, "a.csv", "id~prompt\n1~a,b;c\n", input__delimiter="~").prompts == [("1", "a,b;c")]


def test_an_accent_after_a_long_run_of_ascii_is_noticed(bench):
    text = "prompt\n" + ("plain text " * 1000 + "\n") * 150 + "un café\n"
    with pytest.raises(RefusedError, match=r"line 152 is not UTF-8.*cp1252 reads 'un café'"):
        read_bytes(bench, "a.csv", text.encode("cp1252"))


def test_nan_is_null_to_a_template(bench):
    bench.write("a.jsonl", [{"q": "a", "hint": math.nan, "meta": {"x": math.nan}}])
    assert Read(bench, input__template="{{ q }}{% if hint %}{{ hint }}{% endif %}").rows[0].prompt == "a"
    for template in ("{{ hint }}", "{{ row['hint'] }}", "{{ meta.x }}"):
        assert Read(bench, input__template=template).rows[0].error.code == "invalid_row"


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in q %}{% for b in q %}{% for c in q %}{% endfor %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set s = namespace(t=q) %}{% for a in range(99) %}{% set s.t = s.t ~ s.t %}{% endfor %}",
        "{% for a in range(99999) %}{{ q }}{% endfor %}",
        "{{ q * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
    ],
)
def test_a_runaway_template_fails_its_row_alone(bench, runaway):
    bench.write("a.jsonl", [{"q": "x" * 1000}, {"q": ""}])
    rows = Read(bench, input__template="{% for once in q[:1] %}" + runaway + "{% endfor %}fine").rows
    assert re.search("input.template failed: .*(over the limit|too large)", rows[0].error.message)
    assert rows[1].prompt == "fine"


def test_a_templates_loops_and_filters_work_as_in_jinja(bench):
    source = (
        "{% for x in items if x %}{{ loop.index }}/{{ loop.length }}={{ (x ~ '!') | upper }}{% endfor %}"
        "{% filter upper %}{{ items | select | join('+') }}{% endfilter %}{% set t | trim %} a {% endset %}{{ t * 2 }}"
        "{% for x in nothing | default([]) %}{% else %}{{ 2 ** 3 + 1 }}{% endfor %}"
    )
    bench.write("a.jsonl", [{"items": ["a", "", "b"], "nothing": None}])
    assert Read(bench, input__template=source).rows[0].prompt == jinja2.Template(source).render(items=["a", "", "b"])
