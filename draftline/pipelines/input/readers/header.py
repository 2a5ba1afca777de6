"""Which row of a table names its columns, and the records below it. Delimited text and sheets share this."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import median_high, mode

from draftline.configs import InputConfig
from draftline.errors import RefusedError, shortened
from draftline.pipelines.input.readers.record import ENCODING_REMEDY, Record, checked_record, is_unicode
from draftline.prompts import columns
from draftline.prompts.columns import find_column, fold
from draftline.prompts.template import Template

SAMPLE_ROWS = 100
_MOST_TITLES = 4
Cells = list[str]


class NoValue(str):
    """A cell whose value is unknown, as opposed to empty. The text says why."""


_MISSING = NoValue("is missing, since the row is shorter than the header")


def width(cells: Cells) -> int:
    """The number of cells up to the last that holds anything."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


class TableReader:
    """Turns the rows of the file `name` into records, and adds to `notes` what the user should know."""

    def __init__(self, name: str, config: InputConfig, notes: list[str], *, is_sheet: bool = False) -> None:
        self.name, self._config, self.notes = name, config, notes
        self._is_sheet = is_sheet
        self._noted: set[str] = set()
        wanted = columns.prompt_candidates(config)
        if config.template is not None:  # one that uses no column asks the same about every image
            wanted = tuple(Template(config.template, needs_column=False).columns) or columns.image_candidates(config)
        self._wanted = set(map(fold, wanted))

    def is_named(self, cells: Cells) -> bool:
        """Whether the row names the prompt column or a column of the template."""
        return any(fold(cell) in self._wanted for cell in cells)

    def find_header(self, rows: list[Cells]) -> int:
        """The position of the first named row, else of the first of the usual width, if only titles are above it."""
        widths = list(map(width, rows))
        named = [at for at, cells in enumerate(rows) if self.is_named(cells)]
        if named and widths[named[0]] == 1 and named[0] + 1 in named and len(set(map(len, rows[named[0] + 1 :]))) == 1:
            named.insert(0, named[0] + 1)  # a title may itself read "Prompt"
        usual = mode(widths)
        for at in [*named[:2], next(at for at, each in enumerate(widths) if each >= usual)]:
            if at == 0:
                break
            # A title is narrower than the header, and the header is no wider than the rows below it.
            below = [len(cells) for cells in rows[at + 1 :]]
            has_stray_quotes = any("\t" in cell for cell in rows[at])  # they join cells, so the widths mislead
            if below and not has_stray_quotes and max(widths[:at]) < widths[at] <= median_high(below):
                return at
        return 0

    def records(self, rows: Iterable[tuple[int, Cells | Record]], header: Cells, titles: int) -> Iterator[Record]:
        """`rows` are those below the header, with their lines. `titles` counts the rows above it."""
        names = self._names(header)
        needed, is_named = self._needed(tuple(names)), self.is_named(header)
        if titles:
            self.notes.append(f"{self.name}: the {titles} row(s) above its header are taken for titles, and skipped")
        position = None
        for position, (line, cells) in enumerate(rows):
            if isinstance(cells, Record):
                yield cells
            elif cells == header and len(header) > 1:
                self._note_once("rows that repeat the header, as in joined files, are skipped", line)
            elif not is_named and position < _MOST_TITLES and self._may_be_header(cells, header):
                title, name = (shortened(" ".join(each).strip(), 80) for each in (header, cells))
                raise RefusedError(
                    f"{self.name} has {title!r} above {name!r} in line {line}; "
                    "delete it if it is a title, or name it in input.prompt_column if it is the header"
                )
            elif width(cells) > len(names) and not self._is_sheet:
                cause = f"the row has {width(cells)} cells but the header has {len(names)}"
                yield Record(line, error=f"{cause}; put quotes around a cell that holds the delimiter")
            elif width(cells):
                yield self._record(line, names, cells, needed)
        if position is None:
            self.notes.append(f"{self.name}: it has a header, and no row below it")

    def _may_be_header(self, cells: Cells, header: Cells) -> bool:
        """Whether `cells` may be the header and `header` a title. With one column, no width tells them apart."""
        filled = [sum(bool(cell.strip()) for cell in row) for row in (header, cells)]
        return self.is_named(cells) and (len(cells) == 1 or filled == [1, 1])

    def _names(self, header: Cells) -> list[str]:
        names = [cell.strip() for cell in header]
        if not all(map(is_unicode, names)):
            raise RefusedError(f"the header of {self.name} is not valid Unicode; {ENCODING_REMEDY}")
        for column, count in Counter(map(fold, names)).items():
            if column and count > 1:
                raise RefusedError(f"{self.name} has {count} columns named {column[:80]!r}; rename all but one")
        return names

    def _needed(self, names: tuple[str, ...]) -> set[str]:
        """The folded names of the columns that a row's request is made from."""
        config = self._config
        prompt = None if config.template else find_column(names, columns.prompt_candidates(config))
        roles = (columns.context_candidates, columns.system_candidates, columns.history_candidates)
        beside = [name for candidates in roles for name in candidates(config, prompt)]
        others = [prompt, "decoding", config.tools_column, config.chat_template_kwargs_column]
        template = self._wanted if config.template else ()
        return {fold(name) for name in [*beside, *others, *template, config.continuation_column] if name}

    def _record(self, line: int, names: list[str], cells: Cells, needed: set[str]) -> Record:
        values: dict[str, str | None] = {}
        error = None
        absent = "" if self._is_sheet else _MISSING  # a sheet does not store its empty cells
        for number, (name, cell) in enumerate(itertools.zip_longest(names, cells), 1):
            cell = absent if cell is None else cell
            if not name and (isinstance(cell, NoValue) or not cell.strip()):
                continue
            values[name or f"column_{number}"] = None if isinstance(cell, NoValue) else cell
            if isinstance(cell, NoValue) and fold(name or "") in needed:
                error = error or f"its cell {name!r} {cell}"
            elif isinstance(cell, NoValue):
                self._note_once("cells that are missing or hold a spreadsheet's error are read as null", line)
        record = checked_record(line, values, json.dumps(values, ensure_ascii=False))
        return record._replace(error=record.error or error)

    def _note_once(self, note: str, line: int) -> None:
        if note not in self._noted:
            self._noted.add(note)
            self.notes.append(f"{self.name}: {note}, first in line {line}")
