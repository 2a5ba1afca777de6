"""The child processes in which functions run, so that a call that hangs can be killed and a crash harms no other.

The children are plain subprocesses. `multiprocessing`, and the pools built on it, would run the user's main script
again in each one, or warn of leaked semaphores whenever Ray ends an actor.
"""

import atexit
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import Any

from draftline.errors import DraftlineError, RefusedError, RowError
from draftline.pipelines.functions.sandbox import remove_scratch
from draftline.pipelines.functions.signatures import Signature
from draftline.pipelines.functions.user_code import UserCode

FUNCTION_ERROR = "function_error"
MAX_CHILDREN = 8
LOAD_TIMEOUT_S = 300
"""For importing the user's code and its libraries, which does not count towards a call's own time."""

_START = "import sys; sys.path[:] = sys.argv[3:]; from draftline.pipelines.functions.child import main; main()"
# Without these, the order of a set of strings and the local time would differ from one worker to the next.
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "TZ": "UTC"}


class FunctionError(RowError):
    """One call raised, hung or crashed."""

    def __init__(self, message: str) -> None:
        super().__init__(FUNCTION_ERROR, message)
        self.args = (self.message,)  # pickling passes these back to the constructor


class _ChildLost(DraftlineError):
    """The child crashed, or was killed for taking too long. The message says which."""


class _Child:
    """One process that has loaded the functions. `child.py` is its other end."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is kept for results, so what a function prints goes to standard error
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C does not reach it, and `kill` also ends the processes that it starts
            )
        self.signatures: dict[str, Signature | str] | None = None
        self.prepared: set[str] = set()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, timeout_s: float, *request: Any) -> Any:
        """Sends a request, and returns the answer or raises the error that the child sent in its place."""
        try:
            self._connection.send(request)
            if not self._connection.poll(timeout_s):
                self.kill()
                raise _ChildLost(f"did not finish within {timeout_s:g} s")
            answer = self._connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)  # a process closes its files a moment before it has an exit status
            status = self.kill()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise _ChildLost(f"ended its process ({cause})") from None
        if isinstance(answer, DraftlineError):
            raise answer
        return answer

    def kill(self) -> int:
        """Ends the process and those that it started, and returns its exit status."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        remove_scratch(self._process.pid)
        return status


class Children:
    """Runs calls in children, which start when they are first needed and are replaced when they die."""

    def __init__(self, code: Sequence[UserCode]) -> None:
        self._code = code
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[_Child], Any]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle: list[_Child] = []
        self._busy: dict[Future[Any], _Child] = {}
        self._prepared: set[str] = set()
        # Linux kills a child when the thread that started it ends, so these threads last as long as the process.
        for _ in range(min(max(os.cpu_count() or 1, 2), MAX_CHILDREN)):
            threading.Thread(target=self._serve, name="draftline-functions", daemon=True).start()
        atexit.register(self.close, busy_too=True)

    def signatures(self) -> dict[str, Signature | str]:
        """Of the user's public functions. Raises `RefusedError` if their code cannot be loaded."""
        return self._run([self._load])[0]

    def prepare(self, name: str) -> None:
        """Raises `RefusedError` if this machine cannot run the function."""
        if name not in self._prepared:
            self._run([partial(self._prepare, name)])

    def call(self, name: str, calls: Sequence[dict[str, Any]], timeout_s: float) -> list[str | FunctionError]:
        """The JSON text of each call's result, or its error."""
        return self._run([partial(self._call, name, arguments, timeout_s) for arguments in calls])

    def close(self, busy_too: bool = False) -> None:
        """Ends the idle children. A busy one may be working for another thread, whose call must not fail."""
        with self._lock:
            children, self._idle = [*self._idle, *(self._busy.values() if busy_too else ())], []
        for child in children:
            if child.alive:
                child.kill()

    def _run(self, tasks: Sequence[Callable[[_Child], Any]]) -> list[Any]:
        futures: list[Future[Any]] = [Future() for _ in tasks]
        try:
            for item in zip(futures, tasks, strict=True):
                self._tasks.put(item)
            return [future.result() for future in futures]
        except BaseException:  # such as Ctrl-C: nobody waits for the other calls any more
            running = [future for future in futures if not future.cancel()]
            with self._lock:
                for future in self._busy.keys() & running:
                    self._busy[future].kill()
            raise

    def _serve(self) -> None:
        while True:
            future, task = self._tasks.get()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(self._on_a_child(future, task))
            except Exception as error:
                future.set_exception(error)

    def _on_a_child(self, future: Future[Any], task: Callable[[_Child], Any]) -> Any:
        with self._lock:
            self._idle = [child for child in self._idle if child.alive]
            child = self._busy[future] = self._idle.pop() if self._idle else _Child()
        try:
            return task(child)
        finally:
            with self._lock:
                self._idle.append(self._busy.pop(future))

    def _load(self, child: _Child) -> dict[str, Signature | str]:
        if child.signatures is None:
            try:
                child.signatures = child.ask(LOAD_TIMEOUT_S, "load", self._code)
            except (_ChildLost, RefusedError) as error:
                child.kill()
                cause = error if isinstance(error, RefusedError) else f"loading them {error}"
                raise RefusedError(f"functions: {cause}", "functions") from None
        return child.signatures

    def _prepare(self, name: str, child: _Child) -> None:
        self._load(child)
        if name not in child.prepared:
            child.ask(LOAD_TIMEOUT_S, "prepare", name)
            child.prepared.add(name)
            self._prepared.add(name)

    def _call(self, name: str, arguments: dict[str, Any], timeout_s: float, child: _Child) -> str | FunctionError:
        try:
            self._prepare(name, child)
            return child.ask(timeout_s, "call", name, arguments)
        except FunctionError as error:
            return error.with_traceback(None)
        except _ChildLost as error:
            return FunctionError(f"{name} {error}")


_shared: dict[tuple[int, str], Children] = {}
_shared_lock = threading.Lock()


def shared_children(digest: str, code: Sequence[UserCode]) -> Children:
    """This process's one pool for the given code, however many copies of it were unpickled here."""
    key = os.getpid(), digest
    with _shared_lock:
        if key not in _shared:
            _shared[key] = Children(code)
        return _shared[key]
