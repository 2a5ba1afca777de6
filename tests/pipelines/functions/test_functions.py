"""Users' functions: how they are loaded, called from SQL, and kept from harming their neighbours."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pyarrow as pa
import pytest

from draftline import RefusedError
from draftline.pipelines.functions import FunctionError, Functions
from draftline.pipelines.steps.expressions import Aggregates, Expressions
from tests.processes import alive

FILE = '''
from __future__ import annotations

import functools, os, re, signal, sys
from os.path import basename
from typing import Any, Literal, NotRequired, TypedDict

import pydantic

print("loading")

class Span(TypedDict):
    start: int
    note: NotRequired[str]

class Verdict(pydantic.BaseModel):
    grade: Literal["good", "bad"]
    share: float | None
    spans: list[Span2] = []

class Span2(pydantic.BaseModel):
    start: int

def risky(text: str, log: str = os.devnull) -> bool:
    """Does as it is told."""
    with open(log, "a") as file:
        file.write(text + "\\n")
    os.write(1, b"noise")
    if text == "raise":
        raise KeyError("boom")
    if text == "exit":
        sys.exit(0)
    if text == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if text == "hang":
        re.match("(a+)+$", "a" * 64 + "b")
    return None if text == "none" else True

def spans(text: str) -> list[Span]:
    return [{"start": found.start()} for found in re.finditer("a", text)]

def judge(text: str, /, *, share: float = 0.5) -> Verdict:
    return Verdict(grade="good", share=float("nan") if share < 0 else share, spans=[{"start": len(text)}])

def loose(value: Any) -> dict[str, Any]:
    return {"got": value}

def or_else(text: str | None) -> str:
    return text or "nothing"

@functools.cache
def Power(base: int, exponent: int) -> int:
    return base**exponent

async def start_of(span: Span) -> int:
    return span["start"]

def squared(n: int) -> int:
    return n * n

def state() -> list[str]:
    return [str(os.getpid()), *(name for name in ("torch", "ray", "pyarrow") if name in sys.modules)]

def untyped(text) -> str: ...
def no_result(text: str): ...
def opaque(text: str) -> re.Match: ...
def starred(*texts: str) -> str: ...
def math_equal(a: str, b: str) -> bool: ...
def _private(text: str) -> str: ...
'''


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    path = tmp_path_factory.mktemp("functions") / "re.py"  # the name of a library that it imports
    path.write_text(FILE, encoding="utf-8-sig", newline="\r\n")
    loaded = pickle.loads(pickle.dumps(Functions.load([path])))
    loaded.close()
    path.unlink()  # as on a worker's machine
    yield loaded
    loaded.close()


def evaluate(functions, text, contents=("banana",)):
    table = pa.table({"id": ["a"] * len(contents), "content": pa.array(contents, pa.string())})
    values, failures = Expressions({"v": text}, table.schema, {"v": "keep"}, functions).evaluate(table)
    return values["v"].to_pylist(), failures


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("spans(content)[2]", {"start": 3, "note": None}),
        ("JUDGE(content, share := 1)", {"grade": "good", "share": 1.0, "spans": [{"start": 6}]}),
        ("content.judge(-1).share > 0", None),
        ("loose({'a': [1, NULL]}).got.a ->> 0", "1"),
        ("[start_of(each) FOR each IN spans(content)]", [1, 3, 5]),
        ("or_else(NULL) || or_else(12) || or_else('é\\''\"')", "nothing12é\\'\""),
        ("spans(NULL)", None),
        ("squared('3') + squared(count(*) OVER (PARTITION BY id))", 10),
    ],
)
def test_arguments_and_results_have_their_annotated_types(functions, text, expected):
    assert evaluate(functions, text) == ([expected], {})


def test_a_call_that_fails_in_any_way_fails_its_own_row_and_is_made_once(functions, tmp_path, capfd):
    contents = ["a", "raise", "b", "hang", "a", "crash", "exit", "none", "c"]
    text = (
        f"count(*) OVER (PARTITION BY id) = 4 AND risky(content, '{tmp_path}/log') OR risky(content, '{tmp_path}/log')"
    )
    values, failures = evaluate(replace(functions, timeout_s=1), text, contents)
    assert values == [True, None, True, None, True, None, None, None, True]
    assert {error.code for error in failures.values()} == {"function_error"}
    assert {contents[row]: error.message for row, error in failures.items()} == {
        "raise": "risky raised KeyError: 'boom' (line 30 of re.py)",
        "hang": "risky did not finish within 1 s",
        "crash": "risky ended its process (Killed)",
        "exit": "risky raised SystemExit: 0 (line 32 of re.py)",
        "none": "risky gave a result that does not fit its annotation: Input should be a valid boolean, not None",
    }
    assert evaluate(functions, text, ["a", "b"]) == ([True, True], {})  # remembered
    assert sorted((tmp_path / "log").read_text().split()) == sorted(set(contents))
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(("text", "message"), [("squared(2.5)", "fractional part"), ("squared(2e12)", "64 bits")])
def test_a_number_is_never_rounded_to_fit(functions, text, message):
    _, failures = evaluate(functions, text)
    assert failures[0].code == "function_error" and message in failures[0].message


@pytest.mark.parametrize(
    "text",
    [
        "content = 'ok' AND risky(content)",
        "NOT (content <> 'ok' OR NOT risky(content))",
        "CASE WHEN (content = 'ok') IS NOT TRUE THEN false WHEN (risky(content)) IS NOT TRUE THEN false ELSE true END",
    ],
)
def test_a_row_that_does_not_reach_a_call_does_not_make_it(functions, text):
    assert evaluate(functions, text, ["raise", "ok"]) == ([False, True], {})


def test_functions_work_inside_and_around_aggregates(functions):
    table = pa.table({"content": ["a", "raise", "b", "c"]})
    texts = {"n": "squared(count(*) FILTER (risky(content)))"}
    values, failures = Aggregates(texts, table.schema, texts, functions).evaluate(table, np.array([0, 1, 0, 0]), 3)
    assert (values["n"].to_pylist(), failures[1].code) == ([9, None, 0], "function_error")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("untyped(content)", "parameter text has no annotation"),
        ("no_result(content)", "result has no annotation"),
        ("opaque(content)", "annotations cannot be used"),
        ("starred(content)", r"takes \*texts"),
        ("math_equal(content, '1')", "a built-in function has that name"),
        ("power(2, 3)", "both your function and one of DuckDB's"),
        ("_private(content)", "does not exist"),
        ("basename(content)", "does not exist"),
        ("squared()", r"takes \(n\), but n is not given"),
        ("squared(1, 2)", "given 2 arguments"),
        ("squared(m := 1)", "m is unknown"),
        ("squared(1) OVER (PARTITION BY id)", "not an aggregate"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused_when_it_is_named(functions, text, message):
    with pytest.raises(RefusedError, match=f"keep: .*{message}"):
        evaluate(functions, text)


def test_a_tool_loop_can_describe_and_call_a_function(functions):
    signature = functions.signature("risky")
    assert (signature.description, signature.parameters["required"]) == ("Does as it is told.", ["text"])
    good, *bad = functions.call("Power", [{"base": 2, "exponent": 70}, {"base": 2}, {"base": None}, {"nope": 1}])
    assert good == 2**70 and all(isinstance(pickle.loads(pickle.dumps(each)), FunctionError) for each in bad)


def test_threads_share_light_children_that_outlive_them(functions):
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda n: evaluate(functions, "squared(content)", [str(n), str(-n)])[0], range(40))
        assert list(results) == [[n * n] * 2 for n in range(40)]
        states = threads.submit(functions.call, "state", [{}] * 20).result()
    assert all(len(state) == 1 for state in states)
    children = [psutil.Process(int(pid)) for pid in {state[0] for state in states}]
    assert 1 <= len(alive(children)) == len(children) <= 8
    functions.close()
    assert not alive(children) and functions.call("squared", [{"n": 3}]) == [9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("def f(:", "SyntaxError.*line 1"),
        ("\nimport no_such_module", "no_such_module.*line 2"),
        ("import os; os._exit(3)", "exit status 3"),
        ("x = 1", "no public function"),
    ],
)
def test_a_file_that_cannot_be_loaded_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "f.py").write_text(text)
    with pytest.raises(RefusedError, match=f"functions: .*{message}"):
        Functions.load([tmp_path / "f.py"])


def test_a_callable_that_cannot_travel_is_refused():
    lock = threading.Lock()

    def locked() -> bool:
        return lock.locked()

    with pytest.raises(RefusedError, match="locked cannot be sent"):
        Functions.load([locked])
    with pytest.raises(RefusedError, match="define it with def"):
        Functions.load([lambda: 1])


SCRIPT = """
from __future__ import annotations
import dataclasses, enum, os, pathlib, pickle, re, sys, typing
import pydantic
import helpers
from draftline.pipelines.functions import Functions

print("main ran", file=sys.stderr)
WORDS, PATTERN = {"a", "b", "c", "d"}, re.compile("x+")

class Colour(enum.Enum):
    RED = "red"

class Inner(typing.TypedDict):
    n: int

class Outer(typing.TypedDict):
    inner: list[Inner]

class Model(pydantic.BaseModel):
    colour: Colour = Colour.RED

@dataclasses.dataclass
class Settings:
    extra: int

def make(settings):
    def count(text: str, model: Model | None = None) -> Outer:
        return {"inner": [{"n": helpers.twice(len(WORDS & set(PATTERN.sub("", text)))) + settings.extra}]}
    return count

def hang(path: str) -> bool:
    pathlib.Path(path).write_text(str(os.getpid()))
    return bool(re.match("(a+)+$", "a" * 64 + "b"))

functions = Functions.load([make(Settings(int(sys.argv[1]))), hang])
print(functions.digest, flush=True)
pathlib.Path("functions.pickle").write_bytes(pickle.dumps(functions))
if sys.argv[2:]:
    functions.call("hang", [{"path": sys.argv[2]}])
"""


def start_script(folder, *arguments, script=SCRIPT, helper="def twice(n): return 2 * n"):
    folder.mkdir()
    (folder / "main.py").write_text(script)
    (folder / "helpers.py").write_text(helper)
    environment = os.environ | {"PYTHONHASHSEED": "random", "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "main.py", *arguments],
        cwd=folder,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
        **pipes,
    )


def test_a_scripts_closure_travels_whole_and_its_digest_follows_what_it_does(tmp_path):
    runs = [
        start_script(tmp_path / "first", "1"),
        start_script(tmp_path / "moved", "1", script="# a comment\n" + SCRIPT),
        start_script(tmp_path / "closure", "2"),
        start_script(tmp_path / "helper", "1", helper="def twice(n): return 3 * n"),
    ]
    digests, errors = zip(*(run.communicate(timeout=120) for run in runs), strict=True)
    assert errors == ("main ran\n",) * 4
    assert digests[0] == digests[1] and len(set(digests)) == 3
    functions = pickle.loads((tmp_path / "first/functions.pickle").read_bytes())
    assert functions.call("count", [{"text": "abx", "model": {"colour": "red"}}]) == [{"inner": [{"n": 5}]}]
    functions.close()
    assert Functions().digest == Functions.load([]).digest == ""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_busy_child_ends_with_its_parent(tmp_path, ending):
    with start_script(tmp_path / "run", "1", str(tmp_path / "pid")) as parent:
        while not ((tmp_path / "pid").exists() and (pid := (tmp_path / "pid").read_text())):
            assert parent.poll() is None, parent.stderr.read()
            time.sleep(0.02)
        child = psutil.Process(int(pid))
        parent.send_signal(ending)
        parent.communicate(timeout=20)  # the child holds its standard error open
    while alive([child]):
        time.sleep(0.01)
