"""JSON Lines and JSON arrays, read a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

import ijson

from draftline.console import first_line
from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.readers.record import MAX_RECORD_CHARACTERS, TOO_DEEP, Record, checked_record, too_large
from draftline.pipelines.input.readers.text import open_text, read_lines

# Python writes NaN and Infinity, which ijson refuses, and it turns half a surrogate pair into "?". So these pass
# through it in a disguise that is valid both in and outside a string.
_MARK = "7305918264013795820461937508246"
_DISGUISES = {"NaN": f"{_MARK}1", "Infinity": f"{_MARK}2", r"\ud": rf"\n{_MARK}3", r"\uD": rf"\n{_MARK}4"}
_CUT_WORDS = tuple(word[:end] for word in _DISGUISES for end in range(1, len(word)))
_DEEPEST_ARRAY = 500
_PIECE = 2**18


def read_json(file: InputFile, encoding: str, named_format: str) -> Iterator[Record]:
    """The content decides between an array and lines, since tools give both the same extensions."""
    with open_text(file, encoding) as text:
        head = text.read(4096).lstrip("\ufeff").lstrip()
    if re.match(r'\{\s*\n\s*"', head):
        remedy = "give an array of records or one record a line"
        raise RefusedError(f"{file.name} holds a JSON object spread over several lines; {remedy}")
    is_array = re.match(r"\[" if named_format == "json" else r"\[\s*\{", head)
    for line, given in _array_items(file, encoding) if is_array else enumerate(read_lines(file, encoding), 1):
        try:
            if (item := given.strip()) not in ("", "\x1a"):
                yield checked_record(line, json.loads(item), item)
        except (ValueError, RecursionError) as error:
            cause = re.sub(r": line \d+ (column \d+).*", r" at \1", str(error))
            yield Record(line, error=TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON: {cause}")


def _array_items(file: InputFile, encoding: str) -> Iterator[tuple[int, str]]:
    """Each item's first line and its JSON text. After a syntax error no later item can be trusted."""
    events: list[tuple[str, Any]] = ijson.sendable_list()
    parser, item = ijson.basic_parse_coro(events), ijson.ObjectBuilder()
    line, start, depth, size = 1, 1, 0, 0
    with open_text(file, encoding) as text:
        try:
            for piece in _pieces(text):
                parser.send(piece.encode())
                for event, value in events:
                    if depth == 1:
                        item, start, size = ijson.ObjectBuilder(), line, 0
                    before, depth = depth, depth + event.startswith("start") - event.startswith("end")
                    if depth > _DEEPEST_ARRAY:
                        raise ValueError(TOO_DEEP)
                    if before and depth:
                        item.event(event, value)
                    if before and depth == 1:
                        yield start, _undisguised(json.dumps(item.value, ensure_ascii=False, default=float))
                events.clear()
                if (size := size + len(piece)) > MAX_RECORD_CHARACTERS + 2 * _PIECE:
                    raise too_large(file.name, start)
                line += piece.endswith("\n")
            if depth:
                raise ValueError("the file ends inside the array")
        except RefusedError:
            raise
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            if not (piece == "]" and depth == 1 and not text.read(_PIECE).strip()):  # a comma after the last item
                cause = f"line {line}: {first_line(error)}"
                raise RefusedError(f"{file.name} is not a valid JSON array: {cause}; repair the file") from None


def _pieces(text: IO[str]) -> Iterator[str]:
    """Lines, or parts of long ones, in disguise. A bracket that ends one is a piece of its own."""
    while piece := text.readline(_PIECE).lstrip("\ufeff"):
        while piece.endswith(_CUT_WORDS) and len(piece) < 2 * _PIECE and (more := text.read(1)):
            piece += more
        piece = piece.encode(errors="backslashreplace").decode()  # a bad byte becomes an escaped surrogate
        for word, disguise in _DISGUISES.items():
            piece = piece.replace(word, disguise)
        head, bracket, tail = piece.rpartition("]")
        yield from filter(None, [piece] if tail.strip() else [head, bracket, tail])


def _undisguised(text: str) -> str:
    for word, disguise in _DISGUISES.items():
        text = text.replace(disguise, word)
    return text
