"""Starts one sandboxed process, holds it to the limits that the kernel cannot count, and collects its output."""

import contextlib
import fcntl
import marshal
import os
import secrets
import select
import shutil
import signal
import site
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, TypedDict

from draftline.console import last_line

_SCRIPT = Path(__file__).with_name("confined.py")
_SCRATCH_PREFIX = "draftline-sandbox-"
_SYSTEM_FILES = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"),  # shared libraries
    *("/usr/share/zoneinfo", "/dev/urandom", "/dev/zero"),
)
_CONFINED = b"confined"
_SCRATCH_CHECK_S = 0.05
_BLOCK_BYTES = 4096

# From linux/seccomp.h: the two requests on a filter's listener, and the flag that lets a system call go ahead.
_RECEIVE_REQUEST, _SEND_ANSWER, _GO_AHEAD = 0xC0502100, 0xC0182101, 1


@dataclass(frozen=True)
class Limits:
    """What one program may use. It is always a single process."""

    cpu_s: int = 10
    memory_bytes: int = 2**30
    threads: int = 64
    """In all its life, beside the main one."""
    open_files: int = 64
    folders: int = 256
    scratch_bytes: int = 64 * 2**20
    output_bytes: int = 16 * 2**20
    """Past this, the program is stopped."""
    kept_output_bytes: int = 64 * 2**10
    """Of each stream. The middle of a longer one is left out."""


class ProgramResult(TypedDict):
    ok: bool
    stdout: str
    stderr: str


class SandboxError(Exception):
    """The program got no verdict, for a reason that lies with the machine."""


def run_program(code: str, limits: Limits) -> ProgramResult:
    """Runs Python code in the sandbox. If the code sleeps for good, only the caller's own time limit ends it."""
    finished = secrets.token_bytes(16)  # a program that exits early cannot guess what to send
    control, theirs = socket.socketpair()
    with control, theirs, tempfile.TemporaryDirectory(prefix=f"{_SCRATCH_PREFIX}{os.getpid()}-") as scratch:
        with _start(code, limits, finished, theirs, scratch) as process:
            theirs.close()
            watch = _Watch(process, control, scratch, limits)
            try:
                status, cpu_s = watch.until_exit()
            finally:
                process.kill()
        reports, stdout, stderr = watch.streams.values()
    if not reports.startswith(_CONFINED):
        raise SandboxError(last_line(stderr.decode(errors="replace")) or f"its process ended with status {status}")
    reason = watch.passed_limit or _cause_of_death(status, cpu_s, limits)
    if not (reason or stderr or reports.endswith(finished)):
        stderr += f"The program exited before its end, with status {status}.\n".encode()
    stderr += f"\nThe program was stopped: {reason}.\n".encode() if reason else b""
    ok = not reason and status == 0 and reports.endswith(finished)
    return {"ok": ok, "stdout": _excerpt(stdout, limits), "stderr": _excerpt(stderr, limits)}


def remove_scratch(supervisor: int) -> None:
    """Removes the folder that a process leaves behind if it is killed while it supervises a program."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}{supervisor}-*"):
        shutil.rmtree(folder, ignore_errors=True)


def _start(code: str, limits: Limits, finished: bytes, control: socket.socket, scratch: str) -> subprocess.Popen[bytes]:
    job: dict[str, Any] = {
        "code": code,
        "limits": asdict(limits),
        "readable": _readable(),
        "packages": site.getsitepackages(),
        "supervisor": os.getpid(),
        "control": control.fileno(),
        "confined": _CONFINED,  # what the script sends on `control` before the program, and after it
        "finished": finished,
    }
    # The interpreter reads these as it starts, and the script clears them. One arena keeps threads' memory small.
    environment = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1"}
    environment |= {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    with tempfile.TemporaryFile() as stdin:
        marshal.dump(job, stdin)
        stdin.seek(0)
        return subprocess.Popen(
            [sys.executable, "-SPBu", _SCRIPT],  # no site hooks, no folder on the path, no .pyc files, no buffers
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[control.fileno()],
            cwd=scratch,
            env=environment,
        )


@cache
def _readable() -> list[str]:
    """Python's library, the installed packages and the shared libraries that they load."""
    paths = [sysconfig.get_path("stdlib"), os.path.join(sys.base_prefix, "lib"), *site.getsitepackages()]
    return [path for path in dict.fromkeys([*paths, *_SYSTEM_FILES]) if os.path.exists(path)]


class _Watch:
    """Follows a running program."""

    def __init__(self, process: subprocess.Popen[bytes], control: socket.socket, scratch: str, limits: Limits) -> None:
        self._process, self._control, self._scratch, self._limits = process, control, scratch, limits
        sources: list[IO[bytes] | socket.socket | None] = [control, process.stdout, process.stderr]
        self.streams = {source.fileno(): bytearray() for source in sources if source}
        """What the script has reported, standard output and standard error, by descriptor."""
        self.passed_limit = ""
        self._poll = select.poll()
        self._created: Counter[str] = Counter()

    def until_exit(self) -> tuple[int, float]:
        """Gives the exit status and the CPU time."""
        with contextlib.ExitStack() as stack:
            clone, listeners, *_ = socket.recv_fds(self._control, 4, 1)
            exited = os.pidfd_open(self._process.pid)
            for descriptor in (*listeners, exited):
                stack.callback(os.close, descriptor)
            awaited = {*self.streams, exited}
            for descriptor in (*awaited, *listeners):
                self._poll.register(descriptor, select.POLLIN)
            next_check = time.monotonic() + _SCRATCH_CHECK_S
            while awaited:
                for descriptor, events in self._poll.poll(_SCRATCH_CHECK_S * 1000):
                    if descriptor in listeners and events & select.POLLIN:
                        self._answer(descriptor, clone)
                    elif descriptor not in self.streams or not self._read(descriptor):
                        self._poll.unregister(descriptor)
                        awaited.discard(descriptor)
                if time.monotonic() > next_check or not awaited:
                    self._check_scratch()
                    next_check = time.monotonic() + _SCRATCH_CHECK_S
        _, status, usage = os.wait4(self._process.pid, 0)
        self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.returncode, usage.ru_utime + usage.ru_stime

    def _read(self, descriptor: int) -> bool:
        data = os.read(descriptor, 2**16)
        self.streams[descriptor] += data
        if sum(map(len, self.streams.values())) > self._limits.output_bytes:
            self._stop(f"it wrote more than {self._limits.output_bytes:,} bytes of output")
        return bool(data)

    def _answer(self, listener: int, clone: bytes) -> None:
        """Lets the program start a thread or make a folder, or stops it if that is one too many."""
        request = bytearray(80)  # struct seccomp_notif: an id, a process, flags, then the call's number
        with contextlib.suppress(FileNotFoundError):  # a signal has interrupted the call
            fcntl.ioctl(listener, _RECEIVE_REQUEST, request)
            what = "threads" if request[16:20] == clone else "folders"
            self._created[what] += 1
            if self._created[what] > (limit := getattr(self._limits, what)):
                self._stop(f"it asked for more than {limit} {what}")
            else:
                fcntl.ioctl(listener, _SEND_ANSWER, bytes(request[:8]) + struct.pack("qiI", 0, 0, _GO_AHEAD))

    def _check_scratch(self) -> None:
        used, folders = 0, [self._scratch]
        while folders and used <= self._limits.scratch_bytes:
            try:
                for entry in os.scandir(folders.pop()):
                    used += max(entry.stat().st_size, _BLOCK_BYTES)  # so that the number of files is limited too
                    folders += [entry.path] if entry.is_dir() else []
                    if used > self._limits.scratch_bytes:
                        break
            except (FileNotFoundError, NotADirectoryError):  # the program has just removed it
                continue
            except OSError:
                self._stop("it made a folder that cannot be read")
        if used > self._limits.scratch_bytes:
            self._stop(f"its files took more than {self._limits.scratch_bytes:,} bytes")

    def _stop(self, reason: str) -> None:
        self.passed_limit = self.passed_limit or reason
        os.kill(self._process.pid, signal.SIGKILL)  # `Popen.kill` might collect the exit status first


def _cause_of_death(status: int, cpu_s: float, limits: Limits) -> str:
    if status >= 0:
        return ""
    if status != -signal.SIGKILL:
        return str(signal.strsignal(-status))
    if cpu_s < limits.cpu_s / 2:  # the kernel counts its limit in ticks, which can be far from the exact time
        raise SandboxError("the program was killed from outside, as happens when the machine runs out of memory")
    return f"it used its {limits.cpu_s} s of CPU time"


def _excerpt(output: bytearray, limits: Limits) -> str:
    if len(output) > limits.kept_output_bytes:
        gap = b"\n[output left out]\n"
        half = (limits.kept_output_bytes - len(gap)) // 2
        output = output[:half] + gap + output[-half:]
    return output.decode(errors="replace")
