"""Jinja templates over a row's columns, with a bound on the work that one row may take."""

import inspect
from collections.abc import Mapping, Sized
from typing import Any, NoReturn, Self, cast

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from draftline.errors import RefusedError, invalid_row, shortened
from draftline.prompts.columns import cell, is_null

# Steps are counted and not timed, so that a row gets the same result on any machine.
MAX_STEPS = 250_000
MAX_CHARACTERS = 32 * 2**20
_STEPS_PER_CALL = 10
_ITEMS_PER_STEP = 1000
_MAX_INTEGER_BITS = 2**14
_WHOLE_ROW = "row"
_STEPS = "steps so far"  # no template can spell this name


class Template:
    """A prompt's template.

    `name` is the setting that messages blame. Without `needs_column`, the text may be the same for every row.
    """

    def __init__(self, source: str, name: str = "input.template", needs_column: bool = True) -> None:
        self._name = name
        environment = _Environment(undefined=_Missing, keep_trailing_newline=True, finalize=_never_null)
        environment.filters |= {
            "_looped": _looped,
            "_built": _built,
            "default": _default,
            "d": _default,
            "title": _title,
        }
        try:
            tree = environment.parse(source)
            self._names = sorted(meta.find_undeclared_variables(tree))
            keys = [item.arg for item in tree.find_all(nodes.Getitem) if item.node == nodes.Name(_WHOLE_ROW, "load")]
            tree = _Metered().visit(_DotsAreFields().visit(tree))
            self._template = environment.from_string(tree.set_environment(environment))
            self._template.globals = dict(environment.globals)  # each row copies them, which is slow from a ChainMap
        except jinja2.TemplateSyntaxError as error:
            raise RefusedError(f"{name} is not valid Jinja at line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise RefusedError(f"{name} is nested too deeply; simplify it") from None
        except Exception as error:  # Jinja works out constant expressions as it compiles
            raise RefusedError(f"{name} has an expression that cannot work: {shortened(error, 200)}") from None
        if needs_column and not self._names:
            raise RefusedError(f"{name} uses no column; write a column's name in double braces: {{{{ question }}}}")
        self.variables = [variable for variable in self._names if variable != _WHOLE_ROW]
        self.columns = [*self.variables, *(str(key.value) for key in keys if isinstance(key, nodes.Const))]
        """With those that it takes as `row['...']`."""

    def render(self, values: Mapping[str, Any]) -> str:
        """The text for one row. Raises `RowError`, also if it prints a value that is missing, null or blank."""
        values = {name: _Blank.of(name) if _is_blank(value) else value for name, value in values.items()}
        context: dict[str, Any] = {_WHOLE_ROW: {name: value for name, value in values.items() if not is_null(value)}}
        pieces, length = [], 0
        try:
            context |= {name: value for name in self._names if (value := cell(values, name)) is not None}
            for piece in self._template.generate(context | {_STEPS: [0]}):
                pieces.append(piece)
                _check_length(length := length + len(piece))
        except Exception as error:  # an expression may raise anything
            raise invalid_row(f"{self._name} failed: {error}", "template") from None
        return "".join(pieces)


class _Missing(jinja2.StrictUndefined):
    """A missing value. Printing it fails, so that no prompt says "None", but it may be tested with `if`."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Blank(str):
    """A column that holds no text, which is how a spreadsheet leaves a value out.

    Tests see an empty text. Printing it fails, since the prompt would have a hole where the value belongs.
    """

    column: str

    @classmethod
    def of(cls, column: str) -> Self:
        blank = cls()
        blank.column = column
        return blank

    def _refuse(self, *_: Any) -> NoReturn:
        column = shortened(self.column, 60)
        raise ValueError(f"it prints {column!r}, which is blank; test it with `if`, or allow that with `| default('')`")

    def _unchanged(self, *_: Any) -> Self:
        return self

    __str__ = __format__ = __add__ = __radd__ = _refuse
    # It stays blank through these, so `{% if hint | trim %}` is false and `{{ hint | trim }}` fails.
    strip = lstrip = rstrip = lower = upper = capitalize = title = replace = __getitem__ = _unchanged


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and (not value or value.isspace())


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    """Jinja's `default` filter, which here replaces a blank column too."""
    return jinja2.filters.do_default(value, default_value, boolean or isinstance(value, _Blank))


def _title(value: Any) -> str:
    """Jinja's `title` filter, which unlike its others would turn a blank column into ordinary text."""
    return value if isinstance(value, _Blank) else jinja2.filters.do_title(value)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def getitem(self, holder: Any, key: Any) -> Any:
        """A field or element. Jinja would give a method of that name in place of a missing field."""
        if isinstance(holder, str) and isinstance(key, str):
            raise TypeError(f"it asks for the field {shortened(key, 60)!r} of a value that is text")
        found = super().getitem(holder, key)
        return self.undefined(obj=holder, name=key) if inspect.isroutine(found) else found

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _spend(context, _STEPS_PER_CALL)
        return _built(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise OverflowError("a number in it is too large")
        for items, times in ((left, right), (right, left)):
            if operator == "*" and isinstance(items, Sized) and isinstance(times, int):
                _check_length(len(items) * times)
        return _built(context, super().call_binop(context, operator, left, right))


class _DotsAreFields(NodeTransformer):
    """Reads `order.items` as `order['items']`, where Jinja would give dict's method. `order.items()` stays a call."""

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        return nodes.Getitem(self.visit(node.node), nodes.Const(node.attr), node.ctx).set_lineno(node.lineno)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        is_method = isinstance(node.node, nodes.Getattr)
        self.generic_visit(node)
        if is_method:
            field = cast(nodes.Getitem, node.node)
            node.node = nodes.Getattr(field.node, cast(nodes.Const, field.arg).value, field.ctx, lineno=field.lineno)
        return node


class _Metered(NodeTransformer):
    """Passes what each loop goes over, and what each filter or `~` builds, through the filters that count steps."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_looped", cast(nodes.Expr, node.iter))
        return node

    def visit_Concat(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return _through("_built", node)

    visit_Filter = visit_Concat


def _through(name: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@jinja2.pass_context
def _looped(context: Context, items: Any) -> Any:
    items = items if isinstance(items, Sized) else list(items)
    _spend(context, len(items))
    return items


@jinja2.pass_context
def _built(context: Context, value: Any) -> Any:
    if isinstance(value, str | list | tuple | range):
        _check_length(len(value))
        _spend(context, len(value) // (_ITEMS_PER_STEP if isinstance(value, str) else _STEPS_PER_CALL))
    return value


def _spend(context: Context, steps: int) -> None:
    context[_STEPS][0] += steps
    if context[_STEPS][0] > MAX_STEPS:
        raise OverflowError(f"it is over the limit of {MAX_STEPS:,} steps for one row; shorten its loops")


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise OverflowError(f"its text is over the limit of {MAX_CHARACTERS:,} characters")


def _never_null(value: Any) -> Any:
    if is_null(value):
        raise ValueError("it prints a null value; test for one with `if`")
    return value
