"""Functions as a model sees them: a schema for each, and text for each result."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import docstring_parser

from draftline.configs import DecodingConfig
from draftline.decoding.types import ToolCall
from draftline.errors import invalid_row, shortened
from draftline.pipelines.functions import FunctionError, Functions, Signature
from draftline.prompts.rows import Row


class Toolbox:
    def __init__(self, names: Sequence[str], functions: Functions) -> None:
        """Raises `RefusedError` for a function that does not exist or cannot be called."""
        self._names, self._functions = list(names), functions
        self.tools = [tool_definition(functions.signature(name)) for name in names]

    def offered_to(self, row: Row, *, runs_calls: bool) -> Row:
        """`row` with these tools. With `runs_calls`, a row whose own settings rule that out gets an error."""
        problem = None
        if runs_calls and row.chat.tools not in (None, "", []):
            problem = "the row has tools of its own, which call_tools cannot run; set input.tools_column: null"
        elif runs_calls and row.chat.choice != "auto":
            problem = "the row sets tool_choice, but under call_tools the model must choose; remove it"
        elif runs_calls:
            problem = decoding_problem(row.decoding)
        error = row.error or (invalid_row(problem) if problem else None)
        return replace(row, chat=replace(row.chat, tools=self.tools), error=error)

    def run(self, call: ToolCall) -> str:
        """What the model is told of its call: the result, or what went wrong. It blocks until the function ends."""
        name = call["name"]
        if name not in self._names:  # the job's other functions, such as a grader, are not the model's to call
            return f"Error: there is no tool {shortened(name, 80)}; the tools are {', '.join(self._names)}"
        try:
            arguments = json.loads(call["arguments"] or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return f"Error: the arguments of {name} must be a JSON object"
        [result] = self._functions.call(name, [arguments])
        if isinstance(result, FunctionError):
            return f"Error: {result.message}"
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def decoding_problem(decoding: DecodingConfig) -> str | None:
    """Why a model could not call tools under these settings, if it could not."""
    if decoding.strategy != "sample":
        return f"call_tools cannot be used with strategy: {decoding.strategy}"
    if decoding.constrained:
        return f"call_tools cannot be used with {decoding.constraint_field}, under which the model can call no tool"
    return "call_tools cannot be used with ignore_eos, under which no turn ends" if decoding.ignore_eos else None


def tool_definition(signature: Signature) -> dict[str, Any]:
    """In OpenAI's form. What a docstring in Google's, NumPy's or Sphinx's style says of a parameter goes with it."""
    parameters, description = _without_titles(signature.parameters), signature.description
    docstring = docstring_parser.parse(description)
    documented = [each for each in docstring.params if each.arg_name in parameters["properties"] and each.description]
    for each in documented:
        parameters["properties"][each.arg_name].setdefault("description", each.description)
    if documented:
        returns = docstring.returns.description if docstring.returns else None
        description = "\n".join(
            filter(None, [(docstring.description or "").strip(), returns and f"Returns: {returns}"])
        )
    function = {"name": signature.name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _without_titles(schema: Any) -> Any:
    """A copy with `type` first, as models know it, and without pydantic's titles, which only repeat the names."""
    if isinstance(schema, list):
        return [_without_titles(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {"type": schema["type"]} if "type" in schema else {}
    for key, value in schema.items():
        if key in ("properties", "$defs"):  # their keys are the user's names, and one may be `title`
            copy[key] = {name: _without_titles(each) for name, each in value.items()}
        elif key != "title":
            copy[key] = value if key in ("default", "const", "enum", "examples") else _without_titles(value)
    return copy
