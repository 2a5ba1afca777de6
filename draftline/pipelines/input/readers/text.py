"""An input file's bytes as lines of text."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO

import charset_normalizer
import pyarrow as pa
from fsspec.compression import compr

from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.readers.record import MAX_RECORD_CHARACTERS, not_text, too_large

# Known by content, since names lie. fsspec's zstd needs a package that takes a cut-off file for a whole one.
_UNPACKERS = {b"\x1f\x8b": compr["gzip"], b"BZh": compr["bz2"], b"\xfd7zXZ": compr["xz"]}
_UNPACKERS[b"\x28\xb5\x2f\xfd"] = lambda raw: io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))


@contextlib.contextmanager
def open_bytes(file: InputFile) -> Iterator[IO[bytes]]:
    with file.open() as raw:
        head, _ = raw.read(8), raw.seek(0)
        yield next((unpack(raw) for magic, unpack in _UNPACKERS.items() if head.startswith(magic)), raw)


def detect_encoding(file: InputFile, *, is_table: bool) -> str:
    """From the first block that is not plain ASCII. Bytes that fit no encoding fail their own records, as UTF-8."""
    with open_bytes(file) as stream:
        sample = next(
            (block for block in iter(lambda: stream.read(2**20), b"") if b"\0" in block or not block.isascii()), b""
        )
    wide = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"] if b"\0" in sample[:4096] else []
    # Western text has an accent here and there. UTF-8 with a few bad bytes is not that, and nor is another script.
    runs = re.findall(r"[^\0-\x7f]+", sample.decode(errors="replace")) if is_table else []
    western = ["cp1252"] if 2 * sum(len(run) for run in runs if run in "\ufffd" * 3) > sum(map(len, runs)) else []
    best = charset_normalizer.from_bytes(sample, cp_isolation=["utf_8", *wide, *western], threshold=4).best()
    if best is None and wide:
        raise not_text(file.name)
    return best.encoding if best else "utf_8"


@contextlib.contextmanager
def open_text(file: InputFile, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line ending reads as a line feed, and a bad byte as a surrogate."""
    with open_bytes(file) as stream:
        yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def read_lines(file: InputFile, encoding: str) -> Iterator[str]:
    with open_text(file, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise too_large(file.name, number)
            yield "" if line == "\x1a" else line.lstrip("\ufeff")  # DOS's end mark; the marks of joined files
