"""Reading a line of an OpenAI Batch request file."""

from collections.abc import Mapping
from typing import Any

from draftline.configs import DecodingConfig
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.openai_format.requests import Call, parse_body


def batch_call(record: Mapping[str, Any], base: DecodingConfig) -> Call:
    """The request on one line, with its settings on top of `base`. Raises `RowError`."""
    if str(record.get("method") or "POST").upper() != "POST":
        raise invalid_row("the method must be POST")
    try:
        call = parse_body(str(record.get("url")), record.get("body"), base)
    except RefusedError as error:
        raise RowError.invalid(error) from None
    if len(call.prompts) != 1:
        raise invalid_row("a Batch request takes one prompt; give each its own line")
    return call
