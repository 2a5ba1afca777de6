"""The functions that a job can call by name."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from typing import Any

from draftline.errors import RefusedError
from draftline.pipelines.functions.builtins import BUILT_IN
from draftline.pipelines.functions.children import Children, FunctionError, shared_children
from draftline.pipelines.functions.signatures import Signature, TypedFunction
from draftline.pipelines.functions.user_code import UserCode, read_code

DEFAULT_TIMEOUT_S = 30


@dataclass(frozen=True)
class Functions:
    """The built-in functions and the user's own. It can be pickled, and carries the user's code with it.

    The code runs only in child processes, which all the threads of this process share.
    """

    timeout_s: float = DEFAULT_TIMEOUT_S
    digest: str = ""
    """Of the user's code, and empty if there is none. It is part of a job's identity."""
    _code: tuple[UserCode, ...] = field(default=(), repr=False)
    _signatures: dict[str, Signature | str] = field(default_factory=dict, repr=False, compare=False)
    """The user's public functions. One that cannot be called has the reason in place of its signature."""

    @classmethod
    def load(
        cls, given: Sequence[Callable[..., Any] | str | PathLike[str]] = (), timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> "Functions":
        """Reads callables and Python files. Raises `RefusedError` if one cannot be loaded."""
        if not given:
            return cls(timeout_s)
        code = tuple(read_code(each) for each in given)
        digest = hashlib.sha256(" ".join(sorted(each.digest for each in code)).encode()).hexdigest()
        signatures = shared_children(digest, code).signatures()
        if not signatures:
            labels = ", ".join(each.label for each in code)
            raise RefusedError(f"functions: {labels} defines no public function", "functions")
        return cls(timeout_s, digest, code, signatures)

    @property
    def names(self) -> list[str]:
        """Of every function, including those that `signature` refuses."""
        return list(dict.fromkeys([*BUILT_IN, *self._signatures]))

    def signature(self, name: str) -> Signature:
        """Describes a function that is about to be used. Raises `RefusedError` if it cannot be called here."""
        if name not in self.names:
            raise RefusedError(f"there is no function {name}; the functions are {', '.join(self.names)}", "functions")
        signature = self._signatures.get(name) or _built_in_signature(name)
        if isinstance(signature, str):
            raise RefusedError(f"the function {name} cannot be called: {signature}", "functions")
        if name == "run_python":
            self._children.prepare(name)  # the sandbox tests itself, so a machine that cannot hold it is refused now
        return signature

    def call(self, name: str, calls: Sequence[dict[str, Any]]) -> list[Any | FunctionError]:
        """Calls a function once for each dict of arguments, several at a time, and waits for all of them.

        Arguments and results are JSON values. A call that raises, hangs or crashes gives a `FunctionError` as its
        result. Any thread may call this.
        """
        self.signature(name)
        results = self._children.call(name, calls, self.timeout_s)
        return [result if isinstance(result, FunctionError) else json.loads(result) for result in results]

    def close(self) -> None:
        """Ends the child processes that are not in a call. A later call starts new ones."""
        self._children.close()

    @property
    def _children(self) -> Children:
        return shared_children(self.digest, self._code)


@cache
def _built_in_signature(name: str) -> Signature:
    return TypedFunction(name, BUILT_IN[name]).signature
