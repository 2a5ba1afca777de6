"""Each limit of the sandbox, tried on files, servers and processes that the test itself sets up."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

from draftline import RefusedError
from draftline.pipelines.functions import Functions
from draftline.pipelines.functions.sandbox import Limits, check_sandbox, run_program, supervisor
from draftline.pipelines.steps.expressions import Expressions
from tests.processes import alive, commands

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")


def run(code, **limits):
    return run_program(code, Limits(**limits))


def assert_all_denied(*statements):
    """Runs each statement in one program, and checks that the kernel refuses every one."""
    result = run(f"""
import fcntl, os, resource, socket, subprocess, sys
for statement in {statements!r}:
    try:
        exec(statement)
        print(statement)
    except (PermissionError, ValueError):
        pass
""")
    assert result == {"ok": True, "stdout": "", "stderr": ""}


def test_an_expression_gets_a_programs_verdict_and_output():
    table = pa.table({"code": ["print('é' * 2)", "x = 1\nassert x == 2, 'wrong'", None]})
    values = Expressions({"v": "run_python(code)"}, table.schema, {"v": "v"}).evaluate(table)[0]["v"].to_pylist()
    assert (values[0], values[1]["ok"], values[2]) == ({"ok": True, "stdout": "éé\n", "stderr": ""}, False, None)
    assert "line 2" in values[1]["stderr"] and values[1]["stderr"].endswith("AssertionError: wrong\n")


def test_ordinary_programs_work_and_repeat():
    code = """
import asyncio, os, random, shutil, sqlite3, tempfile, threading
import jinja2
assert __name__ == "__main__"
asyncio.run(asyncio.to_thread(int))
os.makedirs("a/b")
sqlite3.connect("a/b/db").execute("CREATE TABLE t (x)")
shutil.copy("a/b/db", tempfile.mkdtemp())
print(random.random(), {"p", "q", "r", "s"}, jinja2.Template("{{ 1 + 1 }}").render())
"""
    first = run(code)
    assert first["ok"] and run(code) == first


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "exit()",
        "import os; os.abort()",
        "import atexit, os; atexit.register(os._exit, 0); assert False",
        "import os\nfor n in range(3, 64):\n  try: os.write(n, b'ok')\n  except OSError: pass\nos._exit(0)",
        "input()",
        "x = (",
        "\0",
    ],
)
def test_a_program_that_does_not_reach_its_end_is_not_ok(code):
    result = run(code + "\nprint('end')")
    assert (result["ok"], result["stdout"]) == (False, "") and result["stderr"]


def test_no_server_can_be_reached(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local,
    ):
        udp.bind(("127.0.0.1", 0))
        local.bind(path := str(tmp_path / "s"))
        assert_all_denied(
            f"socket.socket().connect({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {path!r})",
            f"socket.socketpair()[0].connect({path!r})",
        )
        for server, receive in ((tcp, tcp.accept), (udp, lambda: udp.recv(1)), (local, lambda: local.recv(1))):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


def test_other_files_cannot_be_read_or_changed(tmp_path, monkeypatch):
    secret, library = tmp_path / "secret", tmp_path / "library" / "module.py"
    library.parent.mkdir()
    for path in (secret, library):
        path.write_text("x = 1")
    readable = [*supervisor._readable(), str(library.parent)]  # it stands for Python's own files
    monkeypatch.setattr(supervisor, "_readable", lambda: readable)
    changes = [
        *("open({!r}, 'a')", "os.open({!r}, os.O_RDONLY | os.O_TRUNC)", "os.truncate({!r}, 0)", "os.unlink({!r})"),
        *("os.rename({!r}, 'mine')", "os.link({!r}, 'mine')", "os.symlink({!r}, 'mine')", "os.chown({!r}, 1, 1)"),
        *("open({!r} + '2', 'w')", "os.mkdir({!r} + '2')", "os.setxattr({!r}, 'user.a', b'')"),
    ]
    before = [path.stat() for path in (secret, library)]
    assert_all_denied(
        f"open({str(secret)!r})",
        f"os.listdir({str(tmp_path)!r})",
        *(change.format(str(path)) for change in changes for path in (secret, library)),
    )
    assert run(f"import os; os.chmod({str(secret)!r}, 0o777); os.utime({str(secret)!r}, (0, 0))")["ok"]
    assert [path.stat() for path in (secret, library)] == before
    assert run(f"print(open({str(library)!r}).read())")["stdout"] == "x = 1\n"


def test_each_program_has_a_fresh_scratch_folder_and_no_environment(monkeypatch):
    monkeypatch.setenv("A_SECRET", "hidden")
    code = "import os; print(os.listdir(), dict(os.environ), os.getcwd()); open('file', 'w')"
    for _ in range(2):
        files, environment, folder = run(code)["stdout"].split()
        assert (files, environment) == ("[]", "{}") and not Path(folder).exists()


def test_another_process_cannot_be_touched():
    with subprocess.Popen(["sleep", "60"], env={"A_SECRET": "hidden", "PATH": os.defpath}) as other:
        try:
            assert_all_denied(
                f"os.kill({other.pid}, 15)",
                f"open('/proc/{other.pid}/environ')",
                f"resource.prlimit({other.pid}, resource.RLIMIT_NOFILE, (0, 0))",
                f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
                f"fcntl.fcntl(1, fcntl.F_SETOWN, {other.pid})",
            )
            assert other.poll() is None
        finally:
            other.kill()


def test_a_program_is_one_process_with_few_threads_and_cannot_raise_its_limits():
    assert_all_denied(
        "os.fork() or os._exit(0)",
        "subprocess.run([sys.executable, '-V'])",
        "os.execv(sys.executable, ['python', '-V'])",
        "os.setsid()",
        "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
    )
    code = "import threading\nfor n in range({}): threading.Thread(target=int).start(); print(end='.')"
    assert run(code.format(Limits.threads))["ok"]
    result = run(code.format(Limits.threads + 3))
    assert (result["ok"], len(result["stdout"])) == (False, Limits.threads) and "64 threads" in result["stderr"]


@pytest.mark.parametrize(
    ("code", "limits", "message"),
    [
        ("import time\nwhile time.process_time() < 3: pass", {"cpu_s": 1}, "1 s of CPU time"),
        ("bytes(2**30 + 1)", {}, "MemoryError"),
        ("files = [open('f', 'w') for _ in range(70)]", {}, "Too many open files"),
        ("open('f', 'wb').write(bytes(300_000))", {"scratch_bytes": 200_000}, "too large"),
        ("for n in range(3): open(str(n), 'wb').write(bytes(90_000))", {"scratch_bytes": 200_000}, "its files took"),
        ("for n in range(60): open(str(n), 'w')", {"scratch_bytes": 200_000}, "its files took"),
        ("import os\nfor _ in range(9): os.mkdir('d'); os.chdir('d')", {"folders": 6}, "more than 6 folders"),
        ("for _ in range(20): print('x' * 2**20)", {}, "bytes of output"),
    ],
)
def test_a_program_that_passes_a_limit_is_not_ok(code, limits, message):
    result = run(code, **limits)
    assert not result["ok"] and message in result["stderr"]


def test_long_output_keeps_its_two_ends():
    result = run("print('first', 'x' * 10**6, 'last')")
    assert result["ok"] and len(result["stdout"]) <= Limits.kept_output_bytes
    assert result["stdout"].startswith("first") and result["stdout"].endswith("last\n")


def test_a_program_that_sleeps_is_an_error_and_leaves_nothing_behind():
    def programs():
        running = commands(psutil.Process().children(recursive=True))
        return [process for process, command in running.items() if "confined.py" in command]

    functions = Functions(timeout_s=1)
    functions.signature("run_python")
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(functions.call, "run_python", [{"code": "import time; time.sleep(30)"}])
        while not (sleepers := programs()):
            time.sleep(0.01)
        owner = sleepers[0].ppid()
        assert results.result()[0].code == "function_error"
    while alive(sleepers):
        time.sleep(0.01)
    assert not list(Path(tempfile.gettempdir()).glob(f"draftline-sandbox-{owner}-*"))


@pytest.mark.parametrize(
    ("step", "replacement", "message"),
    [
        ('    _restrict_files(job["readable"])', "", "could read a file, write a file"),
        ("    _restrict_calls(library)", "", "could open a socket, start a process"),
        ("444, 445, 446", "9444, 445, 446", "Landlock failed: Function not implemented"),
        ("libseccomp.so.2", "libabsent.so.2", "libabsent.so.2"),
    ],
)
def test_a_machine_where_the_sandbox_does_not_hold_is_refused(tmp_path, monkeypatch, step, replacement, message):
    broken = tmp_path / "confined.py"
    broken.write_text(supervisor._SCRIPT.read_text().replace(step, replacement))
    monkeypatch.setattr(supervisor, "_SCRIPT", broken)
    with pytest.raises(RefusedError, match=f"cannot confine code on this machine: .*{message}"):
        check_sandbox()
    if replacement:
        with pytest.raises(supervisor.SandboxError):
            run(f"open({str(tmp_path / 'ran')!r}, 'w')")
        assert not (tmp_path / "ran").exists()
