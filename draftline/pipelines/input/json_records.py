"""JSON Lines and JSON arrays, read a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.text import (
    MAX_RECORD_CHARACTERS,
    Record,
    is_unicode,
    open_text,
    read_lines,
    too_large,
    unicode_encoding,
)

MAX_NESTING = 100
_TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep"
_READ_CHARACTERS = 2**18
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SPACE = re.compile(r"\s*")


def read_json(file: InputFile, named_format: str) -> Iterator[Record]:
    """The content decides between an array and lines, since tools give both the same extensions."""
    encoding = unicode_encoding(file)
    with open_text(file, encoding) as text:
        head = text.read(4096).lstrip()
    is_array = head.startswith("[") if named_format == "json" else re.match(r"\[\s*\{", head)
    if re.match(r'\{\s*\n\s*"', head):
        raise RefusedError(
            f"{file.name} holds a JSON object spread over several lines; give an array of records or one record a line"
        )
    with open_text(file, encoding) as text:
        yield from _ArrayReader(text, file.name) if is_array else _read_lines(text, file.name)


def _read_lines(text: IO[str], name: str) -> Iterator[Record]:
    for number, given in enumerate(read_lines(text, name), 1):
        line = given.strip().lstrip("\ufeff")  # files joined with `cat` keep their byte-order marks
        if not line or line == "\x1a":
            continue
        try:
            yield _checked(number, json.loads(line), line)
        except RecursionError:
            yield Record(number, error=_TOO_DEEP)
        except ValueError as error:
            column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            yield Record(number, error=f"not valid JSON{column}: {getattr(error, 'msg', error)}")


def _checked(line: int, value: Any, text: str) -> Record:
    if not isinstance(value, dict):
        return Record(line, error='the record is not a JSON object such as {"prompt": "..."}')
    if text.count("[") + text.count("{") > MAX_NESTING and _too_deep(value):
        return Record(line, error=_TOO_DEEP)
    if not is_unicode(json.dumps(value, ensure_ascii=False) if _ESCAPED_SURROGATE.search(text) else text):
        return Record(line, error="the text is not valid Unicode; save the file as UTF-8")
    return Record(line, value, text)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


class _ArrayReader:
    """Walks one top-level array through a sliding window. After a syntax error no later record can be trusted."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._window, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def __iter__(self) -> Iterator[Record]:
        self._expect("[")
        while self._peek() != "]":
            value, end = self._decode()
            yield _checked(self._line, value, self._window[self._at : end])
            self._advance(end)
            if self._peek() != "]":
                self._expect(",")
        self._expect("]")
        if self._peek():
            raise self._broken("text follows the array")

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._at)
                if end < len(self._window) or not self._read_more():
                    return value, end
            except RecursionError:
                raise self._broken(_TOO_DEEP) from None
            except ValueError as error:
                cut_short = getattr(error, "pos", 0) > len(self._window) - 16 or "Unterminated" in str(error)
                if cut_short and len(self._window) - self._at > MAX_RECORD_CHARACTERS:
                    raise too_large(self._name, self._line) from None
                if not (cut_short and self._read_more()):
                    self._advance(getattr(error, "pos", self._at))
                    raise self._broken(getattr(error, "msg", str(error))) from None

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            space = _SPACE.match(self._window, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._window) or not self._read_more():
                return self._window[self._at : self._at + 1]

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise self._broken(f"expected {character!r}" if self._peek() else "the file ends inside the array")
        self._at += 1

    def _advance(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._text.read(max(_READ_CHARACTERS, len(self._window) - self._at))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _broken(self, cause: str) -> RefusedError:
        return RefusedError(f"{self._name} is not a valid JSON array: line {self._line}: {cause}; repair the file")
