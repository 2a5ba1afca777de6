"""Datasets as their tools store them and their authors lay them out."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline import RefusedError
from draftline.pipelines.input.source import Input
from draftline.pipelines.store.locations import storage_refusals
from tests.pipelines.inline import run_inline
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

    splits = {"test": RECORDS[:34], "train": RECORDS[34:]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    saved.save_to_disk(bench.input, num_shards={"test": 1, "train": 2})
    datasets.load_from_disk(bench.input)["test"].map(lambda row: {"prompt": "cached"})
    assert list(bench.input.glob("test/cache-*.arrow"))
    read = Read(bench)
    assert (read.inputs, read.skipped) == (RECORDS, [])
    assert Read(bench, input__paths=f"{bench.input}/test").inputs == splits["test"]
    (bench.input / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(RefusedError, match=r"data-00001-of-00002\.arrow, which is missing"):
        Read(bench)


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


@pytest.mark.parametrize(("n", "ids"), [(1, ["a", "b"]), (2, ["a/0", "b/0", "b/1"])])
def test_a_jobs_output_is_an_input(bench, monkeypatch, n, ids):
    run_inline(monkeypatch)
    bench.write("a.jsonl", [{"id": "a", "prompt": "x"}, {"id": "b", "prompt": "y", "decoding": {"n": n}}])
    bench.run(output__rows_per_part=1)
    first, bench.output = bench.output, bench.folder / "second"
    assert Read(bench, input__paths=first).prompts == list(zip(ids, ["a/0", "b/0", "b/1"], strict=False))
    assert Read(bench, limit=1, input__paths=first).rows[0].id == ids[0]
    bench.run(input__paths=first)
    assert [row["id"] for row in bench.rows()] == ids


class Hub(BaseHTTPRequestHandler):
    """The hub's routes for one dataset, `me/data`. The server has its `commits`, and `main` is the last."""

    def do_GET(self):
        commits, path = self.server.commits, unquote(urlsplit(self.path).path)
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


def test_a_job_resumes_at_its_commit_after_the_dataset_has_changed(bench, hub, monkeypatch):
    run_inline(monkeypatch)
    settings = {"input__paths": "hf://datasets/me/data", "output__rows_per_part": 1}
    hub["1" * 40] = {"data/a.csv": b"prompt\na\nb\n"}
    bench.run(**settings)
    bench.parts()[1].unlink()
    hub["2" * 40] = {"data/a.csv": b"prompt\nc\nd\n"}
    bench.run(**settings)
    assert [row["input"]["prompt"] for row in bench.rows()] == ["a", "b"]
    with pytest.raises(RefusedError, match=r"a\.csv has changed"):
        bench.run(**settings | {"input__paths": f"hf://datasets/me/data@{'2' * 40}"})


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
