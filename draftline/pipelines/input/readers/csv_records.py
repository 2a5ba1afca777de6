"""CSV and TSV through the standard library's reader. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from draftline.configs import InputConfig
from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.readers.header import SAMPLE_ROWS, Cells, TableReader, width
from draftline.pipelines.input.readers.record import MAX_RECORD_CHARACTERS, SURROGATE, Record
from draftline.pipelines.input.readers.text import read_head, read_lines

_QUOTE_REMEDY = 'write a quote inside a quoted cell as "", or set input.quotes: false if quotes are plain text'
_NO_DELIMITER = "\x1f"


class _Reading(NamedTuple):
    """The start of a file under one delimiter."""

    delimiter: str
    titles: int
    line: int
    """The header's last line."""
    header: Cells
    is_regular: bool
    """Whether the header and all rows below it have the same number of cells, and more than one."""


def read_csv(file: InputFile, named_format: str, config: InputConfig, table: TableReader) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    sample = read_head(file, config.encoding, 2**20)
    if hint := re.match(r'(\s*)"?sep=([^"\n])"?\n', sample):  # Excel's own way to state the delimiter
        sample = f"{hint[1]}\n{sample[hint.end() :]}"
    head = io.StringIO(sample).readlines()
    stated = config.delimiter if config.delimiter != "auto" else hint and hint[2]
    quoting: Any = csv.QUOTE_MINIMAL if config.quotes else csv.QUOTE_NONE
    best = _best_reading(head, stated or ("\t,;|" if named_format == "tsv" else ",;|\t"), quoting, table)
    if best is None:
        return
    # A space after each delimiter is padding if the header and most rows have one.
    rows = csv.reader(head[best.line - 1 : best.line + SAMPLE_ROWS], delimiter=best.delimiter)
    spaced = [cells[-1].startswith(" ") for cells in rows if len(cells) > 1]
    padded = spaced[:1] == [True] and 2 * sum(spaced[1:]) > len(spaced[1:])
    delimiter = best.delimiter if stated or len(best.header) > 1 else _NO_DELIMITER  # one column keeps its commas
    dialect = csv.reader([], delimiter=delimiter, skipinitialspace=padded, quoting=quoting, strict=True).dialect
    lines = read_lines(file, config.encoding)
    lines = _unicode_only(lines, file.name) if config.encoding == "auto" else lines
    deque(itertools.islice(lines, best.line), maxlen=0)  # the titles and the header
    body = _split(lines, best.line + 1, dialect, len(best.header), config.quotes == "auto", file.name)
    yield from table.records(body, best.header, best.titles)


def _best_reading(head: list[str], delimiters: str, quoting: Any, table: TableReader) -> _Reading | None:
    """Prefers a header that names a wanted column, then a regular table, several columns, and the fewest titles."""
    readings = []
    for delimiter in delimiters:
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=delimiter != " ", quoting=quoting)
        found = list(itertools.islice(((reader.line_num, cells) for cells in reader if width(cells)), SAMPLE_ROWS))
        if rows := [cells for _, cells in found]:
            at = table.find_header(rows)
            is_regular = len(rows[at]) > 1 and len(set(map(len, rows[at:]))) == 1
            readings.append(_Reading(delimiter, at, *found[at], is_regular))

    def rank(each: _Reading) -> tuple[int, ...]:
        return table.is_named(each.header), each.is_regular, len(each.header) > 1, -each.titles, len(each.header)

    # Where one delimiter gives a regular table, a later header under another would skip its rows as titles.
    latest = min((each.line for each in readings if each.is_regular), default=len(head))
    return max((each for each in readings if each.line <= latest), key=rank, default=None)


def _unicode_only(lines: Iterator[str], name: str) -> Iterator[str]:
    """Refuses a line that is not UTF-8. Code pages cannot be told apart, so it shows how the commonest read it."""
    for number, line in enumerate(lines, 1):
        if not line.isascii() and (bad := SURROGATE.search(line)):
            data = line[max(0, bad.start() - 10) : bad.start() + 20].strip().encode(errors="surrogateescape")
            tries = [f"{each} reads {data.decode(each, 'replace')!r}" for each in ("cp1252", "cp1250", "cp1251")]
            raise RefusedError(
                f"{name} line {number} is not UTF-8; save it as UTF-8, or set input.encoding to its encoding: "
                f"{', '.join(tries)}, and others are shift_jis, gbk and mac_roman",
                "input.encoding",
            )
        yield line


def _split(
    lines: Iterator[str], line: int, dialect: Any, columns: int, may_be_unquoted: bool, name: str
) -> Iterator[tuple[int, Cells | Record]]:
    """Each record's first line and its cells. Many tools write TSV unquoted, so a cell may just start with a quote."""
    taken: list[str] = []
    again: deque[str] = deque()
    tabs = dialect.delimiter == "\t"

    def take() -> str | None:
        if (text := again.popleft() if again else next(lines, None)) is not None:
            taken.append(text)
        return text

    def is_row(text: str) -> bool:
        first, *others = text.split(dialect.delimiter)
        return len(others) + 1 == columns > 1 and (first.strip() != "" if tabs else first.isdigit())

    while True:
        cells: Cells | Record | None
        try:
            if (cells := next(csv.reader(iter(take, None), dialect), None)) is None:
                return
            merged = may_be_unquoted and (len(taken) > 1 or 0 < len(cells) < columns) and width(cells)
            if merged and all(map(is_row, filter(str.strip, taken))):
                raise RefusedError(
                    f"{name} lines {line} to {line + len(taken) - 1} are one row if quotes enclose a cell, and whole "
                    "rows if they are plain text; set input.quotes to true for the first, or false for the second"
                )
        except csv.Error:
            cells = taken[0].removesuffix("\n").split(dialect.delimiter)
            if not (tabs and len(cells) == columns):
                if len(taken) > 1:
                    cause = f"{name} line {line} opens a quote that is not closed properly"
                    raise RefusedError(f"{cause}; close it, {_QUOTE_REMEDY}") from None
                cells = Record(line, error=f"text follows a closing quote; {_QUOTE_REMEDY}")
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        yield line, cells
        line += len(taken)
        taken.clear()
