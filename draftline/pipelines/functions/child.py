"""The main loop of a child process: it loads the functions, then answers one request at a time."""

import ctypes
import os
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.functions.builtins import BUILT_IN, PREPARE
from draftline.pipelines.functions.children import FunctionError
from draftline.pipelines.functions.signatures import Mismatch, Signature, TypedFunction
from draftline.pipelines.functions.user_code import Loaded, UserCode

_PR_SET_PDEATHSIG = 1


class _Requests:
    """Each method answers the request of its name."""

    def __init__(self) -> None:
        self._functions: dict[str, TypedFunction] = {}

    def load(self, code: Sequence[UserCode]) -> dict[str, Signature | str]:
        """Runs the user's code, and gives each public function's signature, or the reason why it has none."""
        found: list[tuple[str, Loaded]] = []
        for each in code:
            try:
                found += each.functions().items()
            except BaseException as error:
                raise RefusedError(f"{each.label} cannot be loaded: {_described(error, each.label)}") from None
        uses = Counter(name.lower() for name in [*BUILT_IN, *(name for name, _ in found)])  # SQL ignores case
        signatures: dict[str, Signature | str] = {}
        for name, (function, declared) in found:
            try:
                if uses[name.lower()] > 1:
                    other = "a built-in function" if name.lower() in BUILT_IN else "another of your functions"
                    raise RefusedError(f"{other} has that name too; rename yours")
                self._functions[name] = TypedFunction(name, function, declared)
                signatures[name] = self._functions[name].signature
            except RefusedError as error:
                signatures[name] = str(error)
        return signatures

    def prepare(self, name: str) -> None:
        """Does a built-in function's slow first work, outside the time limit of any call."""
        if name in BUILT_IN:
            self._functions[name] = TypedFunction(name, BUILT_IN[name])
            PREPARE[name]()

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            return self._functions[name](arguments)
        except Mismatch as error:
            raise FunctionError(f"{name} {error}") from None
        except BaseException as error:  # `sys.exit` in a function fails that call alone
            file = "" if name in BUILT_IN else self._functions[name].file
            raise FunctionError(f"{name} raised {_described(error, file)}") from None


def _described(error: BaseException, file: str) -> str:
    """An exception's type and message, and the last line of the user's file that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    where = f" (line {lines[-1]} of {os.path.basename(file)})" if lines and not file.startswith("<") else ""
    return f"{type(error).__name__}: {error}{where}".encode(errors="backslashreplace").decode()


def main() -> None:
    descriptor, parent = int(sys.argv[1]), int(sys.argv[2])
    del sys.argv[1:]
    if sys.platform == "linux":  # elsewhere, the child ends when it next finds its connection closed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)
    connection, requests = Connection(descriptor), _Requests()
    try:
        while True:
            method, *arguments = connection.recv()
            try:
                answer = getattr(requests, method)(*arguments)
            except DraftlineError as error:
                answer = error
            connection.send(answer)
    except (EOFError, ConnectionError):
        os._exit(0)  # without waiting for threads that the user's code has left running
