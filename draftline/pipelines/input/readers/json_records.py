"""JSON Lines, read a record at a time, and JSON arrays, read whole."""

import json
import re
from collections.abc import Iterator

from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.readers.record import MAX_RECORD_CHARACTERS, TOO_DEEP, Record, checked_record, too_large
from draftline.pipelines.input.readers.text import open_text, read_lines

MAX_ARRAY_CHARACTERS = 2**30


def json_format(head: str, name: str, named_format: str | None) -> str:
    """`json` for an array and `jsonl` for lines. The content decides, since tools give both the same extensions."""
    if re.match(r'\s*\{\s*\n\s*"', head):
        remedy = "give an array of records or one record a line"
        raise RefusedError(f"{name} holds a JSON object spread over several lines; {remedy}")
    return "json" if re.match(r"\s*\[\s*\{" if named_format == "jsonl" else r"\s*\[", head) else "jsonl"


def read_json_lines(file: InputFile, encoding: str) -> Iterator[Record]:
    for line, text in enumerate(map(str.strip, read_lines(file, encoding)), 1):
        try:
            if text:
                yield checked_record(line, json.loads(text), text)
        except RecursionError:
            yield Record(line, error=TOO_DEEP)
        except ValueError as error:
            yield Record(line, error=f"not valid JSON: {_cause(error)}")


def read_json_array(file: InputFile, encoding: str) -> Iterator[Record]:
    try:
        items = json.loads(_whole_text(file, encoding))
    except RecursionError:
        raise RefusedError(f"{file.name} cannot be read: {TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}: {_cause(error)}"
        raise RefusedError(f"{file.name} is not a valid JSON array: {cause}; repair the file") from None
    for number, item in enumerate(items, 1):
        text = json.dumps(item, ensure_ascii=False)
        if len(text) > MAX_RECORD_CHARACTERS:
            raise too_large(f"{file.name} record {number}")
        yield checked_record(number, item, text)


def _whole_text(file: InputFile, encoding: str) -> str:
    with open_text(file, encoding) as stream:
        text = stream.read(MAX_ARRAY_CHARACTERS + 1)
    if len(text) > MAX_ARRAY_CHARACTERS:
        limit = f"the limit of {MAX_ARRAY_CHARACTERS:,} characters for a JSON array"
        raise RefusedError(f"{file.name} is over {limit}; save it as JSON Lines or Parquet")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _cause(error: ValueError) -> str:
    """The parser's complaint, with the text around it, which shows a stray comma, quote or comment."""
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    around = " ".join(error.doc[max(0, error.pos - 20) : error.pos + 20].split())
    where = "where the text ends" if error.pos >= len(error.doc) else f"at column {error.colno}"
    return f"{error.msg.removesuffix(' at')} {where}, near {around!r}"
