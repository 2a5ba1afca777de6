"""Files as people save them, read without Ray."""

import datetime
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import RefusedError
from draftline.pipelines.input.chunks import FileReader
from draftline.pipelines.input.files import find_files
from draftline.pipelines.input.rows import RowReader
from draftline.pipelines.input.scan import scan_here
from draftline.pipelines.input.text import MAX_RECORD_CHARACTERS
from draftline.pipelines.plan import survey_input
from draftline.pipelines.storage import Location


class Read:
    def __init__(self, bench, limit=None, **settings):
        config = bench.config(**settings)
        files, self.skipped = find_files(config.input, Location.parse(bench.output))
        self.survey = survey_input(config, files, limit, None, scan_here)
        self.rows, self.inputs = [], []
        for file, planned in zip(files, self.survey.files, strict=False):
            start = 0
            for chunk in FileReader(file, config.input).chunks(planned.rows):
                rows, inputs = RowReader(config).read(planned.source, start, chunk.table, self.survey.schema)
                self.rows += rows
                self.inputs += inputs.to_pylist()
                start += len(rows)
        self.prompts = [(row.id, row.error.message if row.error else row.prompt) for row in self.rows]


def read_bytes(bench, name, data, **settings):
    (bench.input / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return Read(bench, **settings)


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
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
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
    "packed.csv.gz": gzip.compress(CSV.encode("cp1252")),
    "clean.jsonl": JSONL,
    "windows.jsonl": ("\n" + JSONL.replace("}\n", "}\r\n\r\n")).encode("utf-16"),
    "members.jsonl.gz": b"".join(gzip.compress(line.encode()) for line in JSONL.splitlines(True)),
    "packed.jsonl.zst": zstd(JSONL),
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
        ("a.jsonl", bytes(range(256)), "a.jsonl is corrupt"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode() * 50)[:-30], "a.jsonl.gz is corrupt"),
        ("a.jsonl.zst", zstd(JSONL)[:-8], "a.jsonl.zst is corrupt"),
        ("a.parquet", b"PAR1 cut short", "a.parquet is corrupt"),
        ("a.parquet", b"", "a.parquet is corrupt"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": oops}]', "a.json is not a valid JSON array: line 2"),
        ("a.json", '[{"prompt": "a"}', "ends inside the array"),
        ("a.json", '{\n  "data": []\n}', "spread over several lines"),
        ("a.json", "[" * 100_000, "nested more than 100"),
        (
            "a.jsonl",
            '{"id": 1, "prompt": "a"}\n\n{"id": "1", "prompt": "b"}\n',
            r"'1' \(a.jsonl line 1 and a.jsonl line 3",
        ),
    ],
    ids=range(18),
)
def test_an_unusable_file_is_refused_by_name_and_cause(bench, name, data, message):
    with pytest.raises(RefusedError, match=message):
        read_bytes(bench, name, data)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.gz", "a.csv.gz"])
def test_a_record_over_the_limit_is_refused(bench, name):
    opening = {"a.jsonl.gz": b'{"prompt": "', "a.json.gz": b'[{"prompt": "', "a.csv.gz": b"prompt\n"}[name]
    with pytest.raises(RefusedError, match="over the limit of 16,777,216"):
        read_bytes(bench, name, gzip.compress(opening + b"x" * (3 * MAX_RECORD_CHARACTERS), 1))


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


def test_a_large_json_array_crosses_the_reading_window(bench):
    records = [{"prompt": "é" * (number % 900 + 1), "n": number * 1.5} for number in range(3000)]
    assert read_bytes(bench, "a.json", json.dumps(records, indent=1)).inputs == records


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
    assert "unsafe" in Read(bench, input__template="{{ topic.__class__.__mro__ }}").prompts[0][1]
    with pytest.raises(RefusedError, match="'topik', which is no column"):
        Read(bench, input__template="{{ topik }}")
    with pytest.raises(RefusedError, match="not valid Jinja"):
        Read(bench, input__template="{{ topic")


def test_a_path_with_credentials_is_refused_without_repeating_them():
    with pytest.raises(RefusedError, match="cannot hold credentials") as refusal:
        Location.parse("s3://KEY:hunter2@bucket/in")
    assert "hunter2" not in str(refusal.value)
