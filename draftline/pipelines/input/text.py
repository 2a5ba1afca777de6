"""What the text formats share: compression, encodings, bounded lines and the parsed record."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa

from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile

MAX_RECORD_CHARACTERS = 16 * 2**20
_BLOCK_BYTES = 2**20
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    """A record's columns and their JSON text, or why it has none."""

    line: int
    values: dict[str, Any] | None = None
    text: str | None = None
    error: str | None = None


def fold(name: str) -> str:
    """A column's name with letter case and padding set aside."""
    return name.strip().casefold()


def is_unicode(text: str) -> bool:
    """False if decoding left a bad byte in `text`, or it holds half a surrogate pair."""
    return text.isascii() or not _SURROGATE.search(text)


@contextlib.contextmanager
def open_bytes(file: InputFile) -> Iterator[IO[bytes]]:
    """The file's content, decompressed."""
    with file.location.fs.open(file.location.path, "rb") as raw:
        head = raw.read(8)
        raw.seek(0)
        codec = next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
        yield io.BufferedReader(pa.CompressedInputStream(raw, codec)) if codec else raw


@contextlib.contextmanager
def open_text(file: InputFile, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line ending reads as a line feed, and a bad byte as a surrogate."""
    with open_bytes(file) as stream:
        yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def read_lines(text: IO[str], name: str) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(name, number)
        yield line


def too_large(name: str, line: int) -> RefusedError:
    return RefusedError(
        f"{name} line {line} is over the limit of {MAX_RECORD_CHARACTERS:,} characters for one record; "
        "split it, or check input.format"
    )


def unicode_encoding(file: InputFile) -> str:
    """UTF-8, unless the first bytes say otherwise."""
    with open_bytes(file) as stream:
        head = stream.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise RefusedError(f"{file.name} is a spreadsheet or a zip archive; save it as CSV or unpack it")
    if re.match(rb"([^\0]\0){4}", head):
        return "utf-16-le"
    if re.match(rb"(\0[^\0]){4}", head):
        return "utf-16-be"
    if len(re.findall(rb"[\0-\x08\x0e-\x1a]", head)) > max(8, len(head) // 25):
        raise RefusedError(f"{file.name} is corrupt or is not a text file; replace it or leave it out")
    return "utf-8"


def spreadsheet_encoding(file: InputFile) -> str:
    """As `unicode_encoding`, or Windows-1252 if the first text beyond ASCII is mostly not UTF-8."""
    encoding = unicode_encoding(file)
    if encoding != "utf-8":
        return encoding
    with open_bytes(file) as stream:
        while (block := stream.read(_BLOCK_BYTES)) and block.isascii():
            pass
        block += stream.read(_BLOCK_BYTES)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block)
    bad = len(_SURROGATE.findall(text))
    if 2 * bad <= len(text) - len(text.encode("ascii", "ignore")):
        return encoding
    # Western text has accents here and there; whole words of high bytes are another script.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", block)))
    if 4 * in_runs > len(re.findall(rb"[\x80-\xff]", block)):
        raise RefusedError(f"{file.name} is neither UTF-8, UTF-16 nor Windows-1252; save it as UTF-8")
    return "cp1252"
