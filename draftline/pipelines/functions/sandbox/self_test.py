"""Shows that the sandbox holds on this machine, before it is given a model's code."""

import platform
import sys
import tempfile

from draftline.console import last_line
from draftline.errors import RefusedError
from draftline.pipelines.functions.sandbox.supervisor import Limits, SandboxError, run_program

_MACHINES = ("x86_64", "aarch64")

# Prints each thing that it should not have been able to do. It touches only a file made for it, and its own process.
_PROBE = """
import _socket, mmap, os, resource

def fork():
    if os.fork() == 0:
        os._exit(0)

for what, attempt in {{
    "read a file": lambda: open({outside!r}),
    "write a file": lambda: open({outside!r}, "a"),
    "open a socket": _socket.socket,
    "start a process": fork,
    "signal another process": lambda: os.kill(os.getppid(), 0),
    "pass its memory limit": lambda: mmap.mmap(-1, {memory_bytes}),
    "raise its limits": lambda: resource.setrlimit(resource.RLIMIT_CPU, (-1, -1)),
    "read the environment": lambda: list(os.environ)[0],
}}.items():
    try:
        attempt()
        print(what)
    except (OSError, ValueError, IndexError):
        pass
open("scratch", "w").close()
"""


def check_sandbox() -> None:
    """Raises `RefusedError` unless a program can run in the sandbox, and cannot get out of it."""
    if fault := _fault():
        raise RefusedError(
            f"run_python cannot confine code on this machine: {fault}. It needs Linux 5.13 or later with Landlock "
            "enabled, and libseccomp 2.5 or later; it never runs code without them",
            "functions",
        )


def _fault() -> str:
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return f"it is {sys.platform} on {platform.machine()}"
    limits = Limits()
    try:
        with tempfile.NamedTemporaryFile() as outside:
            result = run_program(_PROBE.format(outside=outside.name, memory_bytes=limits.memory_bytes), limits)
        if result["stdout"]:
            return f"a test program could {', '.join(result['stdout'].splitlines())}"
        if not result["ok"]:
            return f"a test program failed ({last_line(result['stderr'])})"
        if run_program("import _thread; _thread.start_new_thread(int, ())", Limits(threads=0))["ok"]:
            return "a test program could pass its limit of threads"
    except (SandboxError, OSError) as error:
        return str(error)
    return ""
