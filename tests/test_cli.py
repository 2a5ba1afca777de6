import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from draftline import cli
from tests.pipelines.store.test_format import FIXTURE

ROOT = Path(__file__).parent.parent


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, and gives its exit status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["draftline", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, "".join(capsys.readouterr())

    on_sigterm = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_sigterm)


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "draftline.cli", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert all(name in done.stdout for name in ("run", "status", "export", "report", "serve", "submit", "train-head"))
    assert not imported & {"ray", "torch", "transformers", "pyarrow", "numpy", "pydantic"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "give --model"),
        ("run nowhere.yaml", "cannot read the settings file nowhere.yaml"),
        ("run --model m --input a.jsonl", "give --output"),
        ("run --model m --output out", "give --input"),
        ("run --model m --input a.jsonl --output out", "a.jsonl does not exist"),
        ("run --model m --input gs://bucket/a --output out", "gs:// paths are not supported"),
        ("run --model m --set decoding.temprature=1", "did you mean 'temperature'"),
        ("run --model m --set input.template=a --set input.prompt_column=b", "only one of"),
        ("run --model m --set decoding.n", "KEY=VALUE"),
        ("serve --port 8001 --port 8002", "--port is given more than once"),
        ("status .", "is not a job's output folder"),
        (f"export {FIXTURE}/out --to {FIXTURE}/out/all.jsonl", "export elsewhere"),
    ],
    ids=range(12),
)
def test_a_mistake_gets_one_message_and_status_2(command, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, printed = command(*arguments.split())
    assert (status, printed.count("\n")) == (2, 1)
    assert message in printed
    assert not list(tmp_path.iterdir())


def test_a_dry_run_shows_prompts_and_counts_and_writes_nothing(command, tiny, tmp_path):
    (tmp_path / "a.csv").write_text("Topic,x\ncats,1\ndogs,2\nmice,3\n")
    (tmp_path / "job.yaml").write_text(
        "model: other\ninput: {template: 'On {{ topic }}'}\ndecoding: {max_new_tokens: 99}"
    )
    flags = ["--model", tiny(), "--input", tmp_path / "a.csv", "--output", tmp_path / "out", "--limit", 2]
    status, printed = command("run", tmp_path / "job.yaml", *flags, "--set", "decoding.max_tokens=10", "--dry-run")
    tokens = 1 + len("[user]On cats\n[assistant]")
    assert status == 0
    assert "2 rows in 1 file(s) (csv)" in printed
    assert f"--- a.csv:2 ({tokens} tokens)\n<s>[user]On dogs\n[assistant]" in printed
    assert f"{2 * tokens} in all prompts, and at most 20 to generate" in printed
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("demo", 32),
        ("beam", 6),
        ("score", 5),
        ("rejection", 12),
        ("preference", 8),
        ("conversation", 8),
        ("seeds", 4),
        ("rewrite", 3),
    ],
)
def test_the_examples_have_usable_input(command, monkeypatch, tiny, tmp_path, name, rows):
    monkeypatch.chdir(ROOT)
    status, printed = command("run", f"configs/{name}.yaml", "--model", tiny(), "--output", tmp_path, "--dry-run")
    assert (status, f"Input    {rows} rows " in printed, "Errors" in printed) == (0, True, False)


def test_an_incomplete_job_has_a_status_and_a_partial_export(command, tmp_path):
    status, printed = command("status", FIXTURE / "out", "--json")
    assert status == 0
    expected = {"state": "incomplete", "rows_total": 6, "rows_done": 4, "rows_failed": 1, "generated_tokens": 12}
    assert json.loads(printed).items() >= expected.items()
    status, printed = command("export", FIXTURE / "out", "--to", tmp_path / "some.jsonl")
    assert (status, "only 4 of 6" in printed) == (1, True)
    assert [json.loads(line)["id"] for line in (tmp_path / "some.jsonl").read_text().splitlines()] == list("aabccdd")
