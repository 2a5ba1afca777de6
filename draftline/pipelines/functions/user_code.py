"""The user's code in a form that travels to other machines: a file's text, or a pickled callable."""

import hashlib
import inspect
import os
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from draftline.errors import RefusedError
from draftline.pipelines.functions.fingerprint import Fingerprint
from draftline.pipelines.functions.signatures import declaration

Loaded = tuple[Callable[..., Any], inspect.Signature | None]
"""A function, and its declaration if that was read before the function was pickled."""


@dataclass(frozen=True)
class FileCode:
    label: str
    """The file's path on the machine that read it."""
    digest: str
    text: bytes

    def functions(self) -> dict[str, Loaded]:
        """Runs the file as a module, and gives the public functions that it defines, but not those that it imports."""
        module = types.ModuleType(f"draftline_functions_{self.digest[:12]}")  # a file named json.py hides no library
        module.__file__ = self.label
        sys.modules[module.__name__] = module
        exec(compile(self.text, self.label, "exec"), vars(module))
        return {
            name: (value, None)
            for name, value in vars(module).items()
            if not name.startswith("_")
            and callable(value)
            and not inspect.isclass(value)
            and getattr(getattr(value, "func", value), "__module__", None) == module.__name__  # `func`: of a partial
        }


@dataclass(frozen=True)
class CallableCode:
    label: str
    """The function's name."""
    digest: str
    pickled: bytes

    def functions(self) -> dict[str, Loaded]:
        return {self.label: pickle.loads(self.pickled)}


UserCode = FileCode | CallableCode


def read_code(given: Callable[..., Any] | str | os.PathLike[str]) -> UserCode:
    """Raises `RefusedError` if the file cannot be read, or the callable cannot be sent to another process."""
    if isinstance(given, str | os.PathLike):
        return _read_file(Path(given).expanduser())
    name = getattr(given, "__name__", None) or getattr(getattr(given, "func", None), "__name__", "")
    if not callable(given) or not name.isidentifier():
        raise RefusedError(f"functions: {given!r} is not a file or a named function; define it with def", "functions")
    try:
        declared = declaration(given)  # here, because a pickle leaves out the names that only annotations use
    except Exception:
        declared = None  # the child says what is wrong, if the function is ever used
    try:
        fingerprint = Fingerprint((name, given, declared))
        return CallableCode(name, fingerprint.digest, _pickled((given, declared), fingerprint.own_modules))
    except Exception as error:  # pickling runs the code of whatever the function refers to
        raise RefusedError(
            f"functions: {name} cannot be sent to another process ({error}); create that object inside the function",
            "functions",
        ) from None


def _read_file(path: Path) -> FileCode:
    try:
        text = path.read_bytes().replace(b"\r\n", b"\n")  # a checkout on Windows holds the same code
    except OSError as error:
        raise RefusedError(f"functions: cannot read {path}: {error.strerror}", "functions") from None
    return FileCode(str(path.absolute()), hashlib.sha256(text).hexdigest(), text)


def _pickled(function: Loaded, own_modules: set[str]) -> bytes:
    """Pickles the code of the user's own modules too, since other machines cannot import those."""
    names = own_modules - cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
