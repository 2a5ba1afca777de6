"""Holding a server's answers to their constraint, which some servers ignore without a word."""

import json
from collections.abc import Callable
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

from draftline.configs import DecodingConfig
from draftline.errors import RefusedError, RowError, shortened

_Test = Callable[[str], bool]


def check_constraint(decoding: DecodingConfig) -> None:
    """Raises `RefusedError` if answers could not be tested against the constraint, before any is paid for."""
    _test_of(decoding)


def check_answer(content: str, decoding: DecodingConfig) -> None:
    """Raises `RowError` if an answer breaks its constraint.

    Space around it is allowed, since servers leave some after the reasoning.
    """
    if (test := _test_of(decoding)) and not (test(content) or test(content.strip())):
        problem = f"the server did not keep to {decoding.constraint_field}, and wrote {shortened(content, 120)!r}"
        raise RowError("invalid_reply", problem, decoding.constraint_field)


def _test_of(decoding: DecodingConfig) -> _Test | None:
    if decoding.choices is not None:
        return decoding.choices.__contains__
    if decoding.regex is not None:
        return _regex_test(decoding.regex)
    return None if decoding.json_schema is None else _schema_test(json.dumps(decoding.json_schema))


@lru_cache(64)
def _regex_test(pattern: str) -> _Test:
    """Compiles a test with pydantic's Rust regex engine, which reads llguidance's syntax and never backtracks."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=rf"\A(?:{pattern})\z")).isinstance_python
    except SchemaError as error:
        raise RefusedError(f"regex cannot be used: {shortened(str(error).splitlines()[-1])}", "regex") from None


@lru_cache(64)
def _schema_test(schema_text: str) -> _Test:
    import jsonschema
    import referencing
    import referencing.exceptions

    schema = json.loads(schema_text)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise RefusedError(f"json_schema is not valid: {shortened(error.message)}", "json_schema") from None
    validator = kind(schema, registry=referencing.Registry())  # an empty one, so that no `$ref` is fetched

    def test(text: str) -> bool:
        try:
            return bool(validator.is_valid(json.loads(text)))
        except (ValueError, RecursionError, referencing.exceptions.Unresolvable):
            return False

    return test
