"""CSV and TSV as spreadsheets and people save them. Every cell stays text."""

import csv
import itertools
import json
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.text import MAX_RECORD_CHARACTERS, Record, fold, is_unicode, open_text, read_lines

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_LINES = 100


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str]
    header_line: int
    padded: bool
    """Whether a space follows the delimiter, in the header and in most rows."""


def read_csv(file: InputFile, encoding: str, named_format: str, wanted: Collection[str]) -> Iterator[Record]:
    """`wanted` holds folded column names, one of which marks the header among any titles above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    with open_text(file, encoding) as text:
        lines = (line.lstrip("\ufeff") for line in read_lines(text, file.name) if line != "\x1a")
        sample = list(
            itertools.islice(itertools.dropwhile(lambda pair: not pair[1].strip(), enumerate(lines, 1)), _SAMPLE_LINES)
        )
        layout = _find_layout([line for _, line in sample], named_format, wanted)
        if layout is None:
            return
        names = _column_names(layout.header, file.name)
        body = itertools.chain((line for _, line in sample[layout.header_line :]), lines)
        for line, cells in _split(body, layout, sample[0][0] + layout.header_line, file.name):
            if cells is None:
                yield Record(line, error='text follows a closing quote; write a quote inside a quoted cell as ""')
            elif _filled(cells) and (cells != layout.header or len(cells) == 1):  # joined files repeat their header
                yield _record(line, cells, names)


def _record(line: int, cells: list[str], names: list[str]) -> Record:
    if _filled(cells[len(names) :]):
        cause = f"the row has {len(cells)} cells but the header has {len(names)}"
        return Record(line, error=f"{cause}; put quotes around a cell that holds the delimiter")
    values = {
        name or f"column_{number}": cell
        for number, (name, cell) in enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), 1)
        if name or cell.strip()
    }
    text = json.dumps(values, ensure_ascii=False)
    if not is_unicode(text):
        return Record(line, error="the text is not in the same encoding as the rest; save the file as UTF-8")
    return Record(line, values, text)


def _split(lines: Iterator[str], layout: _Layout, line: int, name: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's first line and its cells, or None if its quotes are wrong."""
    taken: list[str] = []
    again: deque[str] = deque()

    def take() -> str | None:
        text = again.popleft() if again else next(lines, None)
        if text is not None:
            taken.append(text)
        return text

    while True:
        reader = csv.reader(iter(take, None), delimiter=layout.delimiter, skipinitialspace=layout.padded, strict=True)
        try:
            for cells in reader:
                yield line, cells
                line += len(taken)
                taken.clear()
            return
        except csv.Error:
            # Many tools write TSV with no quoting, so a cell may simply start with a quote.
            plain = taken[0].removesuffix("\n").split(layout.delimiter)
            unquoted = layout.delimiter == "\t" and len(plain) == len(layout.header)
            if len(taken) > 1 and not unquoted:
                raise RefusedError(
                    f"{name} line {line} opens a quote that is not closed properly, so the rows after it cannot be "
                    'told apart; close it, and write a quote inside a quoted cell as ""'
                ) from None
            yield line, plain if unquoted else None
            line += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _find_layout(sample: list[str], named_format: str, wanted: Collection[str]) -> _Layout | None:
    stated = re.fullmatch(r'"?sep=(.)"?\n', sample[0]) if sample else None  # Excel's own hint
    delimiters = (
        stated[1] if stated else sorted(_DELIMITERS, key=lambda each: (each == "\t") != (named_format == "tsv"))
    )
    ranked = []
    for delimiter in delimiters:
        reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
        rows = [
            (reader.line_num, cells) for cells in reader if _filled(cells) and not (stated and reader.line_num == 1)
        ]
        if rows:
            position, named = _header_position([cells for _, cells in rows], wanted)
            line, cells = rows[position]
            ranked.append((named, len(cells) > 1, -line if named else 0, len(cells), delimiter, line))
    if not ranked:
        return None
    _, several, _, _, delimiter, line = max(ranked, key=lambda entry: entry[:4])
    if not several:
        delimiter = _NO_DELIMITER  # with one column, a comma is part of the text
    plain = [cells for cells in csv.reader(sample[line - 1 :], delimiter=delimiter) if _filled(cells)]
    spaced = [cells[-1].startswith(" ") for cells in plain if len(cells) > 1]
    padded = bool(spaced) and spaced[0] and 2 * sum(spaced[1:]) > len(spaced[1:])
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    header = next(cells for cells in reader if reader.line_num >= line)
    return _Layout(delimiter, header, line, padded)


def _header_position(rows: list[list[str]], wanted: Collection[str]) -> tuple[int, bool]:
    """Which row is the header, and whether it names a wanted column."""
    named = [position for position, cells in enumerate(rows) if any(fold(cell) in wanted for cell in cells)]
    if not named:
        usual = Counter(map(len, rows)).most_common(1)[0][0]
        return next(position for position, cells in enumerate(rows) if len(cells) == usual), False
    first = named[0]
    below = rows[first + 1 :]
    # A title may itself read "Prompt": then a full header and a regular table follow it.
    is_title = (
        _filled(rows[first]) == 1
        and first + 1 in named
        and _filled(below[0]) > 1
        and len(below) > 1
        and all(len(cells) == len(below[0]) for cells in below[:10])
    )
    return first + is_title, True


def _column_names(header: list[str], name: str) -> list[str]:
    names = [cell.strip() for cell in header]
    if not all(map(is_unicode, names)):
        raise RefusedError(f"the header of {name} is not in the same encoding as the rest; save the file as UTF-8")
    for column, count in Counter(map(fold, names)).items():
        if column and count > 1:
            raise RefusedError(f"{name} has {count} columns named {column!r}; rename all but one")
    return names


def _filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
