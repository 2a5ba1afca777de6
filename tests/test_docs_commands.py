"""The README and the tutorial, followed as they are printed.

A block after "Save this as `NAME`" is written to that file, and one after "Add this to the end of `NAME`" is appended.
In a `console` block, each line after `$ ` runs in a shell, and the lines below it must appear in what it prints, where
`...` stands for any text. A `python` block runs as a script, and the comments on lines of their own are what it prints.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml
from pydantic import PositiveInt

from draftline import JobConfig
from draftline.pipelines.driver.executors import LocalExecutor
from draftline.pipelines.driver.run import Options, run_on
from draftline.pipelines.steps import base
from draftline.pipelines.steps.kinds import KINDS
from draftline.pipelines.steps.verdicts import dropping
from tests.markdown import PAGES, ROOT, page


def follow(name, folder):
    # The commands find this Python's `draftline` and `python`, and this checkout's package.
    paths = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    # The pages show a CPU's replies. `datasets` would otherwise keep each run's files in the home folder.
    env = os.environ | paths | {"CUDA_VISIBLE_DEVICES": "", "HF_DATASETS_CACHE": str(folder / "cache")}

    def check(command, expected):
        ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=folder, env=env, text=True)
        assert ran.returncode == 0, ran.stdout
        pattern, flags = f"...{expected.strip()}...", doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(pattern, ran.stdout, flags), f"{command} printed:\n{ran.stdout}"

    for block in page(name).blocks:
        if saved := re.search(r"(?:Save this as|Add this to the end of) `(.+?)`", " ".join(block.lead.split())):
            with (folder / saved[1]).open("a") as file:
                file.write(block.text)
        elif block.language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE):
                check(["bash", "-c", command], expected)
        elif block.language == "python":
            check([sys.executable, "-c", block.text], "\n".join(re.findall(r"^# (.*)", block.text, re.MULTILINE)))


def readme_recipe():
    [recipe] = [yaml.safe_load(block.text) for block in page("README.md").blocks if block.language == "yaml"]
    return recipe


def test_the_readme(tmp_path):
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    follow("README.md", tmp_path)
    assert (tmp_path / "sums.jsonl").read_text()


def test_the_readme_shows_the_recipe_that_it_runs():
    assert JobConfig.parse(readme_recipe()) == JobConfig.from_yaml(ROOT / "configs/rejection.yaml")


def test_the_tutorial(tmp_path):
    follow("docs/tutorial.md", tmp_path)
    splits = [pq.read_table(path)["id"].to_pylist() for path in (tmp_path / "dataset/data").iterdir()]
    assert len(splits) == 2
    assert not set(splits[0]) & set(splits[1])


def test_the_kind_of_step_that_the_architecture_shows(tmp_path, monkeypatch):
    [example] = [block.text for block in page("docs/architecture.md").blocks if block.language == "python"]
    names = vars(base) | {"PositiveInt": PositiveInt, "dropping": dropping}
    exec(example, names)
    monkeypatch.setitem(KINDS, "long_enough", names["LongEnough"])
    steps = [
        {"name": "each", "kind": "explode", "items": "['two words', 'now three words']"},
        {"name": "long", "kind": "long_enough"},
    ]
    settings = {"input": {"seeds": {"columns": {"topic": ["moss"]}}}, "output": {"path": tmp_path}, "steps": steps}
    run_on(LocalExecutor(), JobConfig.parse(settings), Options())
    assert pq.read_table(tmp_path / "long", columns=["words", "kept", "drop_reason"]).to_pydict() == {
        "words": [2, 3],
        "kept": [False, True],
        "drop_reason": ["too_short", None],
    }


@pytest.mark.parametrize("name", PAGES)
def test_the_make_targets_that_a_page_names_exist(name):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    lines = [*page(name).code, *(line for block in page(name).blocks for line in block.text.splitlines())]
    assert {used[1] for line in lines if (used := re.match(r"make ([\w-]+)", line))} - set(targets) == set()
