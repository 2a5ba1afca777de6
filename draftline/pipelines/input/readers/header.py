"""Which row of a table names its columns, and the records below it. Delimited text and sheets share this."""

import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from statistics import median_high, mode

from draftline.errors import RefusedError
from draftline.pipelines.input.readers.record import ENCODING_REMEDY, Record, checked_record, is_unicode
from draftline.prompts.columns import fold

SAMPLE_ROWS = 100
Cells = list[str]


def width(cells: Cells) -> int:
    """Up to the last cell that holds anything."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def is_named(cells: Cells, wanted: Collection[str]) -> bool:
    return any(fold(cell) in wanted for cell in cells)


def find_header(rows: list[Cells], wanted: Collection[str]) -> int:
    """The first row that names a `wanted` column, else the first of the usual width, if only titles are above it.

    A title is narrower than the header, so a full row is never one.
    """
    widths = list(map(width, rows))
    named = [at for at, cells in enumerate(rows) if is_named(cells, wanted)]
    if named and widths[named[0]] == 1 and named[0] + 1 in named and len(set(map(len, rows[named[0] + 1 :]))) == 1:
        named.insert(0, named[0] + 1)  # a title may itself read "Prompt"
    usual = mode(widths)
    for at in [*named[:2], next(at for at, each in enumerate(widths) if each >= usual)]:
        below = [len(cells) for cells in rows[at + 1 :]]
        merged = any("\t" in cell for cell in rows[at])  # by stray quotes, which makes a row look wider than it is
        if not at or (below and not merged and max(widths[:at]) < widths[at] <= median_high(below)):
            return at
    return 0


def table_records(
    rows: Iterable[tuple[int, Cells | Record]], header: Cells, titles: int, name: str, notes: list[str]
) -> Iterator[Record]:
    """`rows` are those below the header, with their lines. `notes` is told what else was left out."""
    names, repeats = [cell.strip() for cell in header], 0
    if not all(map(is_unicode, names)):
        raise RefusedError(f"the header of {name} is not valid Unicode; {ENCODING_REMEDY}")
    for column, count in Counter(map(fold, names)).items():
        if column and count > 1:
            raise RefusedError(f"{name} has {count} columns named {column[:80]!r}; rename all but one")
    if titles:
        notes.append(f"{name}: the {titles} row(s) above its header are taken for titles, and skipped")
    for line, cells in rows:
        if isinstance(cells, Record):
            yield cells
        elif cells == header and len(header) > 1:
            if (repeats := repeats + 1) == 1:
                notes.append(f"{name}: line {line} repeats the header, as joined files do; such rows are skipped")
        elif width(cells) > len(names):
            cause = f"the row has {len(cells)} cells but the header has {len(names)}"
            yield Record(line, error=f"{cause}; put quotes around a cell that holds the delimiter")
        elif width(cells):
            pairs = enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), 1)
            values = {column or f"column_{number}": cell for number, (column, cell) in pairs if column or cell.strip()}
            yield checked_record(line, values, json.dumps(values, ensure_ascii=False))
