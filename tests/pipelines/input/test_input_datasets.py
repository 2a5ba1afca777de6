"""Datasets as their tools store them and their authors lay them out."""

import hashlib
import json
import threading
import uuid
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import RefusedError
from draftline.pipelines.input.source import Input
from draftline.pipelines.store.locations import storage_refusals
from tests.pipelines.input.reading import Read, read_bytes

RECORDS = [{"id": number, "prompt": f"p{number}", "tags": ["a"] * (number % 3)} for number in range(1234)]


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("text", [pa.string(), pa.string_view()])
def test_arrow_files_and_streams(bench, writer, text):
    table = pa.Table.from_pylist(RECORDS, pa.schema({"id": pa.int64(), "prompt": text, "tags": pa.list_(text)}))
    with writer(bench.input / "a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=333)
    assert Read(bench).inputs == RECORDS
    assert Read(bench, limit=1001).inputs == RECORDS[:1001]


def test_a_saved_dataset_is_its_shards_and_nothing_else(bench):
    import datasets

    splits = {"held_out": RECORDS[:34], "train": RECORDS[34:]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    saved.save_to_disk(bench.input, num_shards={"held_out": 1, "train": 2})
    datasets.load_from_disk(bench.input)["held_out"].map(lambda row: {"prompt": "cached"})
    assert list(bench.input.glob("held_out/cache-*.arrow"))
    with pytest.raises(RefusedError, match=r"several splits \(held_out, train\)"):
        Read(bench)
    read = Read(bench, input__paths=[f"{bench.input}/{name}" for name in splits])
    assert (read.inputs, read.skipped) == (RECORDS, [])
    assert Read(bench, input__paths=f"{bench.input}/held_out").inputs == splits["held_out"]
    (bench.input / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(RefusedError, match=r"data-00001-of-00002\.arrow, which is missing"):
        Read(bench, input__paths=f"{bench.input}/train")


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "test.jsonl"),
        ("train/a.jsonl", "test/a.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("split=train/a.jsonl", "split=test/a.jsonl"),
        ("sums_Train.jsonl", "sums_test1.jsonl"),
    ],
)
def test_several_splits_are_read_only_if_each_is_listed(bench, names):
    for name in names:
        (bench.input / name).parent.mkdir(exist_ok=True)
        bench.write(name, [{"prompt": name}])
    for whole in (bench.input, f"{bench.input}/**/*.jsonl"):
        with pytest.raises(RefusedError, match=r"several splits \(test, train\); in input.paths"):
            Read(bench, input__paths=whole)
    assert tuple(row.prompt for row in Read(bench, input__paths=[bench.input / name for name in names]).rows) == names


def test_one_split_and_words_that_only_contain_a_splits_name_are_read(bench):
    for name in ("train-0", "train-1", "latest", "devices", "contest"):
        bench.write(f"{name}.jsonl", [{"prompt": name}])
    assert len(Read(bench).rows) == 5


UUID = uuid.UUID("12345678-1234-5678-1234-567812345678")
UNUSUAL_COLUMNS = {
    "uuid": (pa.array([UUID.bytes], pa.uuid()), "x", "upper(x)", str(UUID)),
    "json": (pa.array(['{"a": [1, "b"]}'], pa.json_()), "x.a[1]", "x->>'$.a[1]'", "b"),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(np.float16([[[1, 2.5]]])), "x[1]", "x[2]", "2.5"),
    "string_view": (pa.array([["a", "b"]], pa.list_(pa.string_view())), "x[1]", "x[2]", "b"),
    "list_view": (pa.array([["a", "b"]], pa.list_view(pa.string())), "x[1]", "x->>'$[1]'", "b"),
    "float16": (pa.array(np.float16([0.5])), "x", "x * 1", "0.5"),
    "decimal256": (pa.array([Decimal("1.50")], pa.decimal256(16, 2)), "x", "x * 1", "1.50"),
    "wide decimal": (pa.array([10**45], pa.decimal256(50, 0)), "x", "x", str(10**45)),
}


@pytest.mark.parametrize("kind", UNUSUAL_COLUMNS)
def test_unusual_parquet_types_work_in_templates_and_expressions(bench, kind):
    column, in_jinja, in_sql, expected = UNUSUAL_COLUMNS[kind]
    pq.write_table(pa.table({"x": column}), bench.input / "a.parquet")
    bench.write("b.jsonl", [{"other": 1}])
    read = Read(bench, input__template="{{ " + in_jinja + " }}")
    assert read.rows[0].prompt == expected
    output = pa.table({"input": pa.concat_arrays([part.inputs for part in read.parts])})
    pq.write_table(pa.concat_tables([output.schema.empty_table(), output]), pa.BufferOutputStream())
    values = duckdb.from_arrow(output).select("input.x AS x").select(f"CAST({in_sql} AS TEXT)").fetchall()
    assert values == [(expected,), (None,)]


def test_partition_folders_are_columns(bench):
    records = [{"q": "a", "lang": "de/ch"}, {"q": "b", "lang": "fr"}, {"q": "c", "lang": None}]
    folder = bench.input / "lr=0.1" / "data"
    pq.write_to_dataset(pa.Table.from_pylist(records), folder, partition_cols=["lang"])
    read = Read(bench, input__paths=folder, input__template="{{ q }} in {{ lang or 'any' }}")
    assert sorted(read.inputs, key=lambda row: row["q"]) == records
    assert sorted(row.prompt for row in read.rows) == ["a in de/ch", "b in fr", "c in any"]
    assert Read(bench, input__paths=folder / "lang=fr", input__prompt_column="q").inputs == [records[1]]


def test_a_folder_never_replaces_the_prompt(bench):
    (bench.input / "prompt=v2").mkdir()
    pq.write_table(pa.table({"question": ["why?"]}), bench.input / "prompt=v2" / "a.parquet")
    assert Read(bench).rows[0].prompt == "why?"


def test_parquets_padding_is_not_part_of_a_row(bench):
    def record(key, value):
        schema = {"type": "object", "properties": {key: {"type": "string"}}}
        call = {"function": {"name": "f", "arguments": {key: "x"}}}
        return {
            "messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "done"}],
            "tools": [{"name": "f", "parameters": schema}],
            "chat_template_kwargs": {key: value},
            "decoding": {"json_schema": schema},
        }

    records = [record("a", False), record("b", 1)]
    pq.write_table(pa.Table.from_pylist(records), bench.input / "a.parquet")
    bench.write("b.jsonl", records)
    for row, given in zip(Read(bench).rows, records * 2, strict=True):
        assert (row.prompt, row.decoding.json_schema) == (given["messages"], given["decoding"]["json_schema"])
        assert (row.chat.tools, row.chat.chat_template_kwargs) == (given["tools"], given["chat_template_kwargs"])
    ignored = Read(bench, input__tools_column=None, input__chat_template_kwargs_column=None).rows[0].chat
    assert (ignored.tools, ignored.chat_template_kwargs) == (None, None)


@pytest.mark.parametrize("column", ["input", "context"])
def test_an_instruction_is_joined_with_its_input(bench, column):
    records = [{"instruction": "Shorten.", column: "A long day.", "output": "no"}, {"instruction": "Sing.", column: ""}]
    read = read_bytes(bench, "a.json", json.dumps(records))
    assert [row.prompt for row in read.rows] == ["Shorten.\n\nA long day.", "Sing."]
    assert f"'instruction' joined with '{column}'" in read.source.describe(read.plan)[1]
    for alone in ({"input__context_column": None}, {"input__prompt_column": "instruction"}):
        assert Read(bench, **alone).rows[0].prompt == "Shorten."
    assert Read(bench, input__context_column="output").rows[0].prompt == "Shorten.\n\nno"
    with pytest.raises(RefusedError, match=r"correct input\.context_column"):
        Read(bench, input__context_column="nothing")


def test_sharegpt_is_read_and_final_assistant_turns_are_counted(bench):
    turns = [{"from": "human", "value": "A river?"}, {"from": "gpt", "value": "The Nile."}]
    messages = [{"role": "user", "content": "A river?"}, {"role": "assistant", "content": "The Nile."}]
    pq.write_table(pa.table({"conversations": [turns, turns[:1]]}), bench.input / "a.parquet")
    bench.write("b.jsonl", [{"messages": messages}, {"messages": json.dumps(messages)}])
    read = read_bytes(bench, "c.json", json.dumps([{"conversations": turns}]))
    assert [row.prompt for row in read.rows] == [messages, messages[:1], messages, messages, messages]
    assert read.survey.final_assistants == 4


FIXTURES = Path(__file__).parents[2] / "fixtures"


def write_part(folder, number, rows):
    folder.mkdir(exist_ok=True)
    types = {"id": pa.string(), "index": pa.int32(), "error_code": pa.string()}
    table = pa.Table.from_pylist(rows)
    table = table.cast(pa.schema((field.name, types.get(field.name, field.type)) for field in table.schema))
    pq.write_table(table.replace_schema_metadata({"draftline": "{}"}), folder / f"part-{number:06d}.parquet")


def candidate(row_id, index=0, finish_reason="stop", **more):
    reply = {"text": f"<think>hm</think>\n{row_id}{index}", "content": f"{row_id}{index}"}
    error = "invalid_row" if finish_reason == "error" else None
    return {"id": row_id, "index": index, **reply, "finish_reason": finish_reason, "error_code": error, **more}


@pytest.mark.parametrize("has_content", [True, False])
def test_a_plain_jobs_output_gives_the_content_of_its_whole_replies(bench, has_content):
    rows = [candidate("a"), candidate("b", 0, "length"), candidate("c", 0, "error"), candidate("d")]
    write_part(bench.input, 0, [{k: v for k, v in row.items() if has_content or k != "content"} for row in rows])
    read = Read(bench)
    assert read.prompts == [("a", "a0"), ("d", "d0")]
    assert read.rows[1].origin == "part-000000.parquet row 4"
    assert Read(bench, input__prompt_column="text").rows[0].prompt == "<think>hm</think>\na0"


def test_a_steps_output_gives_its_kept_candidates_under_ids_of_their_own(bench):
    write_part(bench.input, 0, [candidate("a", kept=False)])
    with pytest.raises(RefusedError, match="no row that its job kept"):
        Read(bench)
    write_part(bench.input, 1, [candidate("b", kept=True)])
    write_part(bench.input, 2, [candidate("c", index, kept=index % 2 == 1) for index in range(2400)])
    expected = [("b/0", "b0"), *((f"c/{index}", f"c{index}") for index in range(1, 2400, 2))]
    assert Read(bench).prompts == expected
    assert Read(bench, limit=1).prompts == expected[:1]


def test_stored_outputs_of_formats_1_and_2_are_inputs(bench):
    plain = pq.read_table(FIXTURES / "format-1/out").to_pylist()
    read = Read(bench, input__paths=FIXTURES / "format-1/out")
    assert [row.prompt for row in read.rows] == [row["text"] for row in plain if row["finish_reason"] == "stop"] != []
    assert "is unfinished, so the rows of 1 of its parts are not read" in read.survey.warnings[0]
    step = pq.read_table(FIXTURES / "format-2/out/solve").to_pylist()
    read = Read(bench, input__paths=FIXTURES / "format-2/out/solve")
    assert read.prompts == [(f"{row['id']}/{row['index']}", row["content"]) for row in step if row["kept"]] != []
    with pytest.raises(RefusedError, match=r"several steps \(again, solve\)"):
        Read(bench, input__paths=FIXTURES / "format-2/out")


class Hub(BaseHTTPRequestHandler):
    """The hub's routes for one dataset, `me/data`. The server has its `commits`, and `main` is the last."""

    def do_GET(self):
        commits, path = self.server.commits, unquote(urlsplit(self.path).path)
        if commits.get("faults") and (status := commits["faults"].pop(0)):
            return self.reply(status, b"{}")
        _, found, rest = path.partition("/datasets/me/data")
        route, revision, below = [*rest.strip("/").split("/", 2), "", ""][:3]
        commit = list(commits)[-1] if revision in ("", "main") else revision
        if not found or commit not in commits:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound" if found else "RepoNotFound"})
        files = commits[commit]
        if route == "resolve":
            first, last = map(int, self.headers.get("Range", "=0-999999999").partition("=")[2].split("-"))
            return self.reply(206, files[below][first : last + 1])
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        entries.append({"type": "directory", "path": "data", "oid": commit})
        if route == "tree":
            deep = "recursive=true" in self.path.lower()
            inside = [each for each in entries if each["path"].startswith(f"{below}/" if below else "")]
            answer = [each for each in inside if deep or each["path"].rpartition("/")[0] == below]
            if not answer:
                return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        else:
            answer = {"id": "me/data", "sha": commit}
        self.reply(200, json.dumps(answer).encode())

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {}
        address = f"http://127.0.0.1:{server.server_port}"
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.commits
        server.shutdown()


def test_a_dataset_on_the_hub_is_read_at_one_commit(bench, hub):
    parquet = pa.BufferOutputStream()
    pq.write_table(pa.table({"prompt": ["a", "b"]}), parquet)
    old, new = "1" * 40, "2" * 40
    hub[old] = {"README.md": b"#", "data/a.parquet": parquet.getvalue().to_pybytes(), "data/b.csv": b"prompt\nc\n"}
    for below in ("", "/data", "/data/*", "@main/**/?.*"):
        assert [row.prompt for row in Read(bench, input__paths=f"hf://datasets/me/data{below}").rows] == ["a", "b", "c"]

    config = bench.config(input__paths="hf://datasets/me/data/data/b.csv")
    begun = Input.find(config.input)
    assert begun.config.paths == [f"hf://datasets/me/data@{old}/data/b.csv"]
    hub[new] = hub[old] | {"data/b.csv": b"prompt\nd\n"}
    assert Read(bench, input__paths=Input.find(config.input, None, begun.config).config.paths).prompts == [
        ("b.csv:1", "c")
    ]
    assert Read(bench, input__paths=config.input.paths).prompts == [("b.csv:1", "d")]
    (before,), (after,) = begun.files, Input.find(config.input).files
    assert before.digest() != after.digest()


def test_a_job_resumes_at_its_commit_after_the_dataset_has_changed(bench, hub):
    hub["1" * 40] = {"data/a.csv": b"prompt\na\nb\n"}
    begun = Read(bench, input__paths="hf://datasets/me/data")
    hub["2" * 40] = {"data/a.csv": b"prompt\nc\nd\n"}
    assert not list(Input.find(begun.config.input, None, begun.source.config).changes(begun.plan, None))
    moved = bench.config(input__paths=f"hf://datasets/me/data@{'2' * 40}").input
    changes = Input.find(moved, None, begun.source.config).changes(begun.plan, None)
    assert list(changes) == ["the input file a.csv has changed"]


@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_fault_of_any_request_to_the_hub_is_waited_out(bench, hub, monkeypatch, status):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    parquet = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": ["a"], "prompt": [str(status)]}), parquet)
    faults = hub["faults"] = [status, None] * 100  # every request fails once
    hub[str(status // 100) * 40] = {"data/a.parquet": parquet.getvalue().to_pybytes()}
    read = Read(bench, input__paths="hf://datasets/me/data")
    assert (read.prompts, read.staging.names()) == ([("a", str(status))], [])
    assert len(faults) < 190


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("hf://datasets/me/other", "cannot read hf://datasets/me/other.*HF_TOKEN"),
        ("hf://datasets/me/data@nowhere", "check the name, the revision"),
        ("hf://datasets/me/data/nothing.csv", "does not exist"),
        ("hf://me/data", "hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_path_on_the_hub_is_refused(bench, hub, path, message):
    hub["1" * 40] = {"data/b.csv": b"prompt\nc\n"}
    with pytest.raises(RefusedError, match=message), storage_refusals():
        Read(bench, input__paths=path)
