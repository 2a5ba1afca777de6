"""The tool of tools.yaml. Its name, annotations and docstring are all that the model is told of it."""

import ast
import operator

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers joined by + - * / and brackets, such as (12 + 30) * 4.
    """
    value = _value(ast.parse(expression.strip(), mode="eval").body)
    return str(int(value) if value == int(value) else round(value, 6))


def _value(node: ast.expr) -> float:
    """A model wrote the expression, so it is never given to `eval`."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("use only numbers, + - * / and brackets")
