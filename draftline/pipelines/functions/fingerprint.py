"""A digest of a callable that is the same in every process, and changes when its behaviour may have changed.

A pickle would not do: it holds line numbers, a notebook cell's name, random ids for classes and sets in any order.
"""

import copyreg
import hashlib
import inspect
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[2]),
)
_MEANINGFUL_DUNDERS = ("__annotations__", "__doc__")


class Fingerprint:
    """Walks a callable's code, and the values and helpers that it refers to. A library's code counts by name alone."""

    def __init__(self, function: Any) -> None:
        self.own_modules: set[str] = set()
        """The modules met on the way that are the user's own, and not installed libraries."""
        self._seen: dict[int, tuple[str, Any]] = {}
        self.digest = self._digest(function)

    def _digest(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex, str):
            return repr(value)
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = "cycle", value  # what a function that calls itself finds
        parts = [self._digest(part) for part in self._parts(value)]
        if isinstance(value, set | frozenset):
            parts.sort()
        digest = hashlib.sha256(f"{type(value).__name__}{parts}".encode()).hexdigest()
        self._seen[id(value)] = digest, value  # the value is held, so that no other takes its id
        return digest

    def _parts(self, value: Any) -> Any:
        """The values that together decide how `value` behaves."""
        if type(value) in (list, tuple) or isinstance(value, set | frozenset):
            return value
        if type(value) is dict:
            return list(value.items())
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if isinstance(value, types.ModuleType):
            members = vars(value) if self._is_own(value.__name__) else {}
            return value.__name__, {name: each for name, each in members.items() if not name.startswith("__")}
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        # Any other object is known by what pickle would store for it.
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # an object that is pickled by its name, as `functools.cache`'s wrappers are
            return reduced, getattr(value, "__wrapped__", None)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _function_parts(self, function: types.FunctionType) -> Any:
        # The globals say where the code was written, even if `functools.wraps` has changed the function's `__module__`.
        if not self._is_own(function.__globals__.get("__name__")):
            return function.__module__, function.__qualname__, getattr(function, "__wrapped__", None)
        used = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        defaults = function.__defaults__, function.__kwdefaults__
        return function.__name__, function.__code__, defaults, function.__annotations__, closure, used

    def _class_parts(self, cls: type) -> Any:
        if not self._is_own(cls.__module__):
            return cls.__module__, cls.__qualname__
        members = {
            name: repr(value) if type(value) is cls else value  # an enum's members
            for name, value in vars(cls).items()
            if inspect.isfunction(value)
            or name in _MEANINGFUL_DUNDERS
            or not (name.startswith(("__", "_abc_")) or name.endswith("_") or inspect.ismemberdescriptor(value))
        }
        defaults = {name: field.default for name, field in getattr(cls, "model_fields", {}).items()}  # pydantic's
        return cls.__name__, cls.__bases__, members, defaults

    def _is_own(self, module: str | None) -> bool:
        if module is None or module.partition(".")[0] in sys.stdlib_module_names:
            return module is None
        own = module == "__main__" or not (getattr(sys.modules.get(module), "__file__", None) or "").startswith(
            _LIBRARIES
        )
        if own:
            self.own_modules.add(module)
        return own


def _names(code: types.CodeType) -> Iterator[str]:
    """The global and attribute names that some code uses, including the code nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
