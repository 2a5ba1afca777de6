"""CSV and TSV through the standard library's reader. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from draftline.configs import InputConfig
from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.readers.header import SAMPLE_ROWS, Cells, find_header, is_named, table_records, width
from draftline.pipelines.input.readers.record import MAX_RECORD_CHARACTERS, Record
from draftline.pipelines.input.readers.text import open_text, read_lines

_QUOTE_REMEDY = 'write a quote inside a quoted cell as "", or set input.quotes: false if quotes are plain text'


def read_csv(
    file: InputFile, encoding: str, named_format: str, config: InputConfig, wanted: Collection[str], notes: list[str]
) -> Iterator[Record]:
    """`wanted` holds folded column names. The delimiter is the one under which the header names one of them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with open_text(file, encoding) as text:
        sample = text.read(2**20).lstrip("\ufeff")
    if hint := re.match(r'(\s*)"?sep=([^"\n])"?\n', sample):  # Excel's own
        sample = f"{hint[1]}\n{sample[hint.end() :]}"
    head = io.StringIO(sample).readlines()
    stated = config.delimiter if config.delimiter != "auto" else hint and hint[2]
    quoting: Any = csv.QUOTE_MINIMAL if config.quotes else csv.QUOTE_NONE
    readings = []
    for delimiter in stated or ("\t,;|" if named_format == "tsv" else ",;|\t"):
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=delimiter != " ", quoting=quoting)
        found = list(itertools.islice(((reader.line_num, cells) for cells in reader if width(cells)), SAMPLE_ROWS))
        if rows := [cells for _, cells in found]:
            at = find_header(rows, wanted)
            regular = len(rows[at]) > 1 and len(set(map(len, rows[at:]))) == 1
            rank = (is_named(rows[at], wanted), regular, len(rows[at]) > 1, -at, len(rows[at]))
            readings.append((rank, delimiter, at, *found[at]))
    if not readings:
        return
    # No reading may take for titles the rows that another reads as a regular table.
    latest = min((line for rank, _, _, line, _ in readings if rank[1]), default=len(sample))
    _, delimiter, titles, line, header = max((each for each in readings if each[3] <= latest), key=lambda each: each[0])
    below = head[line - 1 : line + SAMPLE_ROWS]
    spaced = [cells[-1].startswith(" ") for cells in csv.reader(below, delimiter=delimiter) if len(cells) > 1]
    padded = spaced[:1] == [True] and 2 * sum(spaced[1:]) > len(spaced[1:])  # `a, b` in the header and most rows
    delimiter = delimiter if stated or len(header) > 1 else "\x1f"  # with one column, a comma is part of the text
    dialect = csv.reader([], delimiter=delimiter, skipinitialspace=padded, quoting=quoting, strict=True).dialect
    lines = itertools.islice(read_lines(file, encoding), line, None)
    body = _split(lines, line + 1, dialect, len(header), config.quotes == "auto", file.name)
    yield from table_records(body, header, titles, file.name, notes)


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
