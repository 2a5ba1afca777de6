"""`draftline publish`, to a folder and to a stand-in for the hub."""

import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tenacity
from huggingface_hub import DatasetCard, constants
from markdown_it import MarkdownIt

from draftline import DraftlineError, RefusedError
from draftline.pipelines.export import hub_upload
from draftline.pipelines.export.publish import publish
from tests.pipelines.export.hub import DROP, Hub, Repository
from tests.pipelines.export.support import SOLVE, command, exported, questions

FIXTURES = Path(__file__).parents[2] / "fixtures"
ADDRESS = "hf://datasets/ada/sums"


def load(folder):
    import datasets

    return datasets.load_dataset(str(folder), cache_dir=str(folder.parent / "cache"))


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def old_step(tmp_path_factory):
    """A step of format 2, made complete by cutting its plan down to the parts that it has."""
    folder = shutil.copytree(FIXTURES / "format-2/out/solve", tmp_path_factory.mktemp("old") / "solve")
    manifest = json.loads((folder / "_manifest.json").read_text())
    manifest["plan"]["rows_total"] = manifest["plan"]["files"][0]["rows"] = 4
    (folder / "_manifest.json").write_text(json.dumps(manifest))
    return str(folder)


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        for name, value in {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setattr(hub_upload, "_PAUSES", tenacity.wait_none())
        yield server
        server.shutdown()


def test_splits_load_and_keep_each_problem_whole(inline, monkeypatch):
    monkeypatch.setattr("draftline.pipelines.export.publish._SHARD_BYTES", 1)
    monkeypatch.setattr("draftline.pipelines.export.parquet._ROW_GROUP_BYTES", 1)
    inline.write("a.jsonl", questions(100))
    inline.run(steps=[SOLVE, {"name": "again", "history": "solve", "template": "Why?"}], output__rows_per_part=40)
    target = inline.folder / "published"
    flags = ["--split", "validation=0.2", "--split", "test=0.1", "--column", "problem=root_id"]
    assert command("publish", inline.output, "--to", target, *flags) == 0
    splits = load(target)
    problems = {name: set(split["problem"]) for name, split in splits.items()}
    assert list(problems) == ["train", "test", "validation"]
    assert sum(map(len, problems.values())) == len(set().union(*problems.values()))
    assert 10 < len(problems["validation"]) < 30
    rows = sorted((row for split in splits.values() for row in split), key=lambda row: row["id"])
    assert rows == sorted(exported(inline, "messages", column={"problem": "root_id"}), key=lambda row: row["id"])

    # Another step and format, over the first publication: no old shard stays, and no problem changes its split.
    options = {"step": "solve", "format": "table", "column": {"problem": "root_id"}}
    publish(str(inline.output), str(target), split={"test": 0.1}, **options)
    assert set(load(target)["test"]["problem"]) == problems["test"]
    assert sorted(name.split("-")[0] for name in os.listdir(target / "data")) == ["test"] * 3 + ["train"] * 3


def test_the_card_says_how_the_rows_were_made_and_nothing_private(inline):
    markup = "```\n# Title <script>x</script> | [a](b) `c`"
    rows = [row | {"email": "ada@example.org", "salary": [1, "a", {}][n % 3]} for n, row in enumerate(questions(12))]
    inline.write("a.jsonl", [*rows, "{secret"])
    (inline.folder / "held out").mkdir()
    (inline.folder / "held out/test.jsonl").write_text('{"question": "What is 3 + 3?"}\n')
    keep = "content != '<b>|`</b>' AND digit < 5"
    inline.run(
        steps=[
            {"name": "clean", "kind": "decontaminate", "against": str(inline.folder / "held out/test.jsonl")},
            SOLVE | {"template": "{{ question }}" + markup, "keep": keep, "decoding": {"n": 4, "temperature": 0.7}},
            {"name": "unused", "template": "Unrelated"},
        ],
    )
    target = inline.folder / "published"
    publish(str(inline.output), str(target), step="solve", where="digit < 9 AND content != '<i>|`</i>'")
    text, card = (target / "README.md").read_text(), DatasetCard.load(target / "README.md")
    assert (card.data.license, card.data.size_categories) == (None, ["n<1K"])
    assert pq.read_table(target / "data").column_names == ["id", "messages"]
    for private in (
        str(inline.folder),
        str(Path(inline.model).parent),
        "held out",
        "email",
        "salary",
        "secret",
        "Unrelated",
    ):
        assert private not in text
    kept = sum(row["kept"] for row in inline.rows("solve"))
    for fact in (
        "| `clean` | decontaminate | 13 | 11 | 1 `contaminated`; 1 `invalid_row` |",
        f"| `solve` | generate | 44 | {kept} | {44 - kept} failed `digit < 5` |",
        "| `clean` | `test.jsonl` | 1 |",
        "temperature: 0.7",
        "a.jsonl line 13",
        "`sha256-",
    ):
        assert fact in text
    page = MarkdownIt("commonmark").enable("table").render(card.text)
    assert not any(tag in page for tag in ("<script", "<a ", "<b>", "<i>", "Title</h1>"))
    assert "&lt;script&gt;" in page
    publish(str(inline.output), str(target), license="cc-by-4.0")
    assert DatasetCard.load(target / "README.md").data.license == "cc-by-4.0"


def test_the_card_has_no_setting_without_effect_and_counts_one_row(inline, capsys):
    inline.write("a.jsonl", questions(1))
    inline.run(steps=[{"name": "unique", "kind": "dedup", "method": "exact"}, {"name": "solve"}])
    publish(str(inline.output), str(inline.folder / "published"))
    card = (inline.folder / "published/README.md").read_text()
    assert "method: exact" in card and "1 row made" in card
    assert not any(text in card for text in ("max_turns", "threshold", "1 rows"))
    assert "Published 1 row as train" in capsys.readouterr().err


def test_a_recipe_with_no_model_publishes_its_kept_rows(inline):
    inline.write("a.jsonl", [{"id": name, "question": text} for name, text in zip("abc", "xyx", strict=True)])
    inline.run(steps=[{"name": "once", "kind": "dedup", "method": "exact"}])
    publish(str(inline.output), str(inline.folder / "published"))
    assert [row["input"]["question"] for row in load(inline.folder / "published")["train"]] == ["x", "y"]


def test_a_folder_of_format_1_is_published_as_rows(tmp_path):
    output = shutil.copytree(FIXTURES / "format-1-alpaca/out", tmp_path / "out")
    with pytest.raises(DraftlineError, match="incomplete; finish it"):
        publish(str(output), str(tmp_path / "published"), format="jsonl")
    shutil.copytree(FIXTURES / "format-1-alpaca/expected", output, dirs_exist_ok=True)
    with pytest.raises(DraftlineError, match="no stored conversation, which only --format jsonl or table"):
        publish(str(output), str(tmp_path / "published"))
    publish(str(output), str(tmp_path / "published"), format="jsonl")
    stored = [row["text"] for row in pq.read_table(output).to_pylist() if not row["error_code"]]
    assert list(load(tmp_path / "published")["train"]["text"]) == stored


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--split validation=5", 2, "a share between 0 and 1"),
        ("--split validation=5%", 2, "a share between 0 and 1"),
        ("--split train=0.9", 2, "cannot name train"),
        ("--split a=0.5 --split b=0.5", 2, "leave no rows for train"),
        ("--split ../a=0.5", 2, "needs a plain name"),
        ("--split a=0.000001", 1, "no row falls in the split a"),
        ("--where false", 1, "no line to write"),
        ("--public", 2, "--public applies to the hub"),
        ("--format openai-batch", 2, "no dataset"),
    ],
)
def test_a_mistake_gets_its_cause_and_writes_nothing(old_step, tmp_path, capsys, flags, status, message):
    assert command("publish", old_step, "--to", tmp_path / "x", *flags.split()) == status
    assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == []


def test_others_files_are_never_replaced(old_step, tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    for target, message in {
        tmp_path: "already holds other files",
        f"{old_step}/x": "inside the job's folder",
        "hf://ada/sums": "hf://datasets/OWNER/NAME",
    }.items():
        with pytest.raises(RefusedError, match=message):
            publish(old_step, str(target))
    assert files_of(tmp_path) == {"README.md": b"Mine"}


def test_an_upload_goes_through_a_429_and_a_dropped_connection(old_step, hub, tmp_path):
    hub.faults = {"create": [429, DROP], "validate-yaml": [DROP], "commit": [DROP, 429, 503]}
    publish(old_step, ADDRESS, where="true", split={"validation": 0.5})
    publish(old_step, str(tmp_path / "copy"), where="true", split={"validation": 0.5})
    assert not any(hub.faults.values())
    assert hub.repositories == {"ada/sums": Repository(True, files_of(tmp_path / "copy"), commits=1)}
    assert len(hub.received) == 2
    assert list(load(tmp_path / "copy")) == ["train", "validation"]


def test_an_upload_that_was_cut_off_is_finished_by_the_same_command(old_step, hub, monkeypatch):
    monkeypatch.setattr(hub_upload, "_ATTEMPTS", 2)
    old = {"data/train-00001-of-00002.parquet": b"old", "LICENSE": b"kept"}
    repository = hub.repositories["ada/sums"] = Repository(True, dict(old))
    hub.faults = {"commit": [DROP, DROP]}
    with pytest.raises(DraftlineError, match=r"was cut off.*run the same command again"):
        publish(old_step, ADDRESS)
    assert (repository.files, len(hub.received)) == (old, 1)
    for _ in range(2):
        publish(old_step, ADDRESS)
        assert sorted(repository.files) == ["LICENSE", "README.md", "data/train-00000-of-00001.parquet"]
        assert (repository.commits, len(hub.received)) == (1, 1)


def test_nothing_becomes_public_unless_that_was_asked(old_step, hub, monkeypatch):
    publish(old_step, "hf://datasets/ada/open", public=True)
    hub.repositories["ada/sums"] = Repository(private=True)
    with pytest.raises(RefusedError, match="exists and is public; add --public"):
        publish(old_step, "hf://datasets/ada/open", where="true")
    with pytest.raises(RefusedError, match="exists and is private"):
        publish(old_step, ADDRESS, public=True)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(RefusedError, match="HF_TOKEN may write there") as refusal:
        publish(old_step, ADDRESS)
    assert "hf_wrong" not in str(refusal.value)
    assert [(each.private, each.commits) for each in hub.repositories.values()] == [(False, 1), (True, 0)]
