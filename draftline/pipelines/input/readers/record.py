"""A record of a text file or a sheet, and the limits on one."""

import json
import re
from typing import Any, NamedTuple

from draftline.errors import RefusedError

MAX_RECORD_CHARACTERS = 16 * 2**20
MAX_NESTING = 100
TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep"
ENCODING_REMEDY = "set input.encoding to the file's encoding, or save it as UTF-8"
SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Record(NamedTuple):
    """A record's columns and their JSON text, and why it cannot be used, if so."""

    line: int
    values: dict[str, Any] | None = None
    text: str | None = None
    error: str | None = None


def checked_record(line: int, value: Any, text: str) -> Record:
    """`text` is `value` as JSON."""
    if not isinstance(value, dict):
        return Record(line, error='the record is not a JSON object such as {"prompt": "..."}')
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value, MAX_NESTING):
        return Record(line, error=TOO_DEEP)
    if not is_unicode(json.dumps(value, ensure_ascii=False) if _ESCAPED_SURROGATE.search(text) else text):
        return Record(line, error=f"the text is not valid Unicode; {ENCODING_REMEDY}")
    return Record(line, value, text)


def is_unicode(text: str) -> bool:
    """False if decoding left a bad byte in `text`, or it holds half a surrogate pair."""
    return text.isascii() or not SURROGATE.search(text)


def too_large(place: str) -> RefusedError:
    limit = f"the limit of {MAX_RECORD_CHARACTERS:,} characters for one record"
    return RefusedError(f"{place} is over {limit}; split it, or check input.format")


def _is_too_deep(value: Any, levels: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_too_deep(item, levels - 1) for item in inner if isinstance(item, dict | list))
