import json

import pytest

from tests.chat_models import TEMPLATE, make_model, make_tokenizer
from tests.pipelines.tools.players import Scripts

FUNCTIONS = '''
import os
import time


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def echo(text: str) -> str:
    return text


def repeat(times: int) -> str:
    return "tide " * times


def divide(a: float, b: float) -> float:
    return a / b


def wait_for(path: str) -> bool:
    while not os.path.exists(path):
        time.sleep(0.01)
    return True


def crash() -> int:
    os._exit(3)


def grade(answer: str) -> bool:
    return True
'''


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """`talker(template, kind)` is the folder of a random model with that chat template and kind of tokenizer."""
    folders = {}

    def folder(template=TEMPLATE, kind="byte_level"):
        if (template, kind) not in folders:
            path = make_model(tmp_path_factory.mktemp("talker"), kind, max_position_embeddings=2048)
            make_tokenizer(kind, template).save_pretrained(path)
            folders[template, kind] = path
        return folders[template, kind]

    return folder


@pytest.fixture(scope="session")
def functions_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("functions") / "functions.py"
    path.write_text(FUNCTIONS)
    return path


@pytest.fixture
def play(bench, talker, functions_file):
    """`play(replies, step, **settings)` runs a step `act` on a row for each script, and gives its rows."""
    bench.model, bench.on_ray = talker(), False

    def play(replies, step=(), *, later=(), loader=None, **settings):
        bench.loader = loader or Scripts(replies)
        if not (bench.input / "rows.jsonl").exists():
            bench.write("rows.jsonl", [{"id": name, "prompt": f"Row {name}"} for name in replies])
        steps = [{"name": "act", "call_tools": ["add"], **dict(step)}, *later]
        bench.run(steps=steps, **{"functions": [functions_file], "output__max_error_fraction": 1} | settings)
        rows = bench.rows("act")
        return [row | {"turns": row["turns"] and json.loads(row["turns"])} for row in rows]

    return play
