"""Making a chat template print a given date, whatever the clock and the time zone say."""

import datetime
from collections.abc import Collection
from functools import lru_cache
from typing import Any

# transformers gives templates a `strftime_now` that reads the local clock, and lets no function in as an argument.
# So this macro of the same name goes before the template, and fills in a format from the date's ready-made fields.
STRFTIME_MACRO = """\
{% macro strftime_now(format) -%}
    {%- for stretch in format.split("%%") -%}
        {%- set pieces = stretch.split("%") -%}
        {{- pieces[0] if loop.first else "%" ~ pieces[0] -}}
        {%- for piece in pieces[1:] -%}
            {%- set width = 2 if piece[:1] == "-" else 1 -%}
            {{- strftime_fields[piece[:width]] + piece[width:] -}}
        {%- endfor -%}
    {%- endfor -%}
{%- endmacro %}
"""
_DIRECTIVES = (*"aAbBcCdDeFfgGhHIjklmMnpRStTuUVwWxXyYzZ", *(f"-{letter}" for letter in "deHIjmMS"))
# The variables through which other templates take the date, each with the format that they expect.
_VARIABLES = {"date_string": "%d %b %Y", "current_date": "%Y-%m-%d"}


def today() -> datetime.date:
    """Today in UTC, so that machines in different time zones agree."""
    return datetime.datetime.now(datetime.UTC).date()


def date_arguments(date: datetime.date, variables: Collection[str]) -> dict[str, Any]:
    """The arguments that give `date` to a template that uses these variables."""
    arguments: dict[str, Any] = {name: date.strftime(form) for name, form in _VARIABLES.items() if name in variables}
    if "strftime_now" in variables:
        arguments["strftime_fields"] = _fields(date)
    return arguments


@lru_cache(maxsize=4)
def _fields(date: datetime.date) -> dict[str, str]:
    midnight = datetime.datetime.combine(date, datetime.time(), datetime.UTC)
    return {directive: midnight.strftime(f"%{directive}") for directive in _DIRECTIVES}
