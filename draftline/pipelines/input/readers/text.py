"""An input file's bytes as lines of text."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
from fsspec.compression import compr

from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.readers.record import MAX_RECORD_CHARACTERS, too_large

# Known by content, since names lie. fsspec's zstd needs a package that takes a cut-off file for a whole one.
_UNPACKERS = {b"\x1f\x8b": compr["gzip"], b"BZh": compr["bz2"], b"\xfd7zXZ": compr["xz"]}
_UNPACKERS[b"\x28\xb5\x2f\xfd"] = lambda raw: io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))


@contextlib.contextmanager
def open_text(file: InputFile, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line ending reads as a line feed, and a bad byte as a surrogate. `auto` is UTF-8, -16 or -32."""
    with file.open() as raw:
        magic, _ = raw.read(8), raw.seek(0)
        unpack = next((each for start, each in _UNPACKERS.items() if magic.startswith(start)), lambda same: same)
        stream = io.BufferedReader(unpack(raw))
        encoding = json.detect_encoding(stream.peek(4)[:4]) if encoding == "auto" else encoding
        yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def read_head(file: InputFile, encoding: str, characters: int) -> str:
    with open_text(file, encoding) as text:
        head = text.read(characters).lstrip("\ufeff")
    if "\0" in head.lstrip().partition("\n")[0]:
        raise RefusedError(f"{file.name} is corrupt or is not text; replace it, leave it out, or set input.encoding")
    return head


def read_lines(file: InputFile, encoding: str) -> Iterator[str]:
    with open_text(file, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise too_large(f"{file.name} line {number}")
            yield "" if line == "\x1a" else line.lstrip("\ufeff")  # DOS's end mark; the marks of joined files
