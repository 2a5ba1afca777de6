"""Reads a function's annotations, and holds its arguments and its result to them."""

import asyncio
import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NotRequired, Required

import typing_extensions
from pydantic import ConfigDict, TypeAdapter, ValidationError

from draftline.console import first_line
from draftline.errors import RefusedError, shortened

_ARGUMENTS = ConfigDict(coerce_numbers_to_str=True)
_USABLE = "bool, int, float, str, lists, TypedDict or pydantic classes"
_RESULT = ConfigDict(ser_json_inf_nan="constants")


@dataclass(frozen=True)
class Signature:
    """What a caller needs to know about a function."""

    name: str
    description: str
    """The docstring."""
    parameters: dict[str, Any]
    """The JSON Schema of an object of arguments, with its properties in the function's own order."""
    result: dict[str, Any]
    """The JSON Schema of the result."""
    nullable: frozenset[str]
    """The parameters that accept None."""


class Mismatch(Exception):
    """A call's arguments or result do not fit the annotations. The message follows the function's name."""


class TypedFunction:
    """A function that takes JSON values and returns JSON text, both checked against its annotations."""

    def __init__(self, name: str, function: Callable[..., Any], declared: inspect.Signature | None = None) -> None:
        """`declared` is what `declaration` gave in the process that defined the function.

        Raises `RefusedError` with the reason why the function cannot be called this way.
        """
        self._function = function
        self.file: str = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "")
        try:
            self._declared = declared or declaration(function)
            fields = {parameter.name: _field(parameter) for parameter in self._declared.parameters.values()}
            if self._declared.return_annotation is inspect.Signature.empty:
                raise RefusedError("its result has no annotation; add one, such as -> bool")
            result = self._declared.return_annotation
            arguments = _typed_dict(name, fields)
            arguments.__pydantic_config__ = _ARGUMENTS
            self._arguments = TypeAdapter(arguments)
            self._result = TypeAdapter(tuple[result], config=_RESULT)  # type: ignore[valid-type]
            self.signature = Signature(
                name,
                inspect.getdoc(function) or "",
                self._arguments.json_schema(),
                TypeAdapter(result).json_schema(mode="serialization", by_alias=False),
                frozenset(name for name in fields if self._accepts_none(name)),
            )
        except RefusedError:
            raise
        except Exception as error:  # evaluating an annotation can raise anything
            cause = first_line(error).partition(". ")[0]
            raise RefusedError(f"its annotations cannot be used ({cause}); use {_USABLE}") from None

    def __call__(self, arguments: dict[str, Any]) -> str:
        if unknown := [name for name in arguments if name not in self._declared.parameters]:
            raise Mismatch(f"has no parameter {unknown[0]}")
        try:
            bound = self._declared.bind_partial()
            bound.arguments.update(self._arguments.validate_python(arguments))
            bound.apply_defaults()
        except ValidationError as error:
            raise Mismatch(f"cannot take its arguments: {_first_fault(error)}") from None
        result = self._function(*bound.args, **bound.kwargs)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        try:
            # The result is wrapped in a tuple because a pydantic class on its own accepts no `config`.
            return self._result.dump_json(self._result.validate_python((result,)), by_alias=False).decode()[1:-1]
        except ValidationError as error:
            raise Mismatch(f"gave a result that does not fit its annotation: {_first_fault(error, 1)}") from None

    def _accepts_none(self, name: str) -> bool:
        if self._declared.parameters[name].default is None:
            return True
        try:
            self._arguments.validate_python({name: None})
        except ValidationError as error:
            return all(fault["loc"][0] != name for fault in error.errors())
        return True


def declaration(function: Callable[..., Any]) -> inspect.Signature:
    """A function's parameters and result, with annotations that are written as text turned into types."""
    declared = inspect.signature(function, eval_str=True)
    parameters = [each.replace(annotation=_for_pydantic(each.annotation)) for each in declared.parameters.values()]
    return declared.replace(parameters=parameters, return_annotation=_for_pydantic(declared.return_annotation))


def _field(parameter: inspect.Parameter) -> Any:
    """The annotation of a parameter, as a field of the dict of arguments."""
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise RefusedError(f"it takes *{parameter.name}; give each parameter a name of its own")
    if parameter.annotation is parameter.empty:
        raise RefusedError(f"its parameter {parameter.name} has no annotation; add one, such as {parameter.name}: str")
    annotation = parameter.annotation | None if parameter.default is None else parameter.annotation
    return annotation if parameter.default is parameter.empty else NotRequired[annotation]


def _for_pydantic(annotation: Any) -> Any:
    """Replaces each `typing.TypedDict`, which pydantic refuses before Python 3.12, with `typing_extensions`' own."""
    if typing.is_typeddict(annotation):
        fields = {}
        for name, hint in typing.get_type_hints(annotation, include_extras=True).items():
            marker = typing.get_origin(hint)  # `__optional_keys__` misses a marker that is written as text
            kind = _for_pydantic(typing.get_args(hint)[0] if marker in (Required, NotRequired) else hint)
            optional = marker is NotRequired or (name in annotation.__optional_keys__ and marker is not Required)
            fields[name] = NotRequired[kind | None] if optional else kind  # a struct has null for a missing key
        return _typed_dict(annotation.__name__, fields)
    origin, given = typing.get_origin(annotation), typing.get_args(annotation)
    arguments = tuple(_for_pydantic(each) for each in given)
    if arguments == given:
        return annotation
    return (typing.Union if origin is types.UnionType else origin)[arguments]


def _typed_dict(name: str, fields: dict[str, Any]) -> Any:
    return typing_extensions.TypedDict(name, fields)  # type: ignore[operator]


def _first_fault(error: ValidationError, skipped: int = 0) -> str:
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"][skipped:]))
    got = "" if fault["type"] == "missing" else f", not {shortened(repr(fault['input']), 80)}"
    return f"{place}: {fault['msg']}{got}".removeprefix(": ")
