"""One sheet of an Excel workbook. Every cell becomes text, as it would in a CSV file."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from draftline.console import first_line
from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.readers.header import SAMPLE_ROWS, Cells, find_header, is_named, table_records, width
from draftline.pipelines.input.readers.record import Record

# A sheet can only be read whole, and takes memory for every cell up to its last, empty or not.
MAX_UNPACKED_BYTES = 2**30
MAX_CELLS = 100_000_000
_LAST_CELL = re.compile(rb'dimension ref="(?:\w+:)?([A-Z]{1,3})(\d{1,9})"')


def read_sheet(file: InputFile, name: str | None, wanted: Collection[str], notes: list[str]) -> Iterator[Record]:
    try:
        with file.open() as raw:
            _check_size(zipfile.ZipFile(raw), file.name)
            raw.seek(0)
            sheet = _choose(CalamineWorkbook.from_filelike(raw), name, wanted, file.name, notes)
    except (CalamineError, zipfile.BadZipFile, RuntimeError) as error:
        raise RefusedError(
            f"{file.name} is a spreadsheet or a zip archive, but no readable .xlsx workbook ({first_line(error)}); "
            "save it as .xlsx without a password, or unpack it"
        ) from None
    if sheet:
        titles = find_header(_sample(sheet), wanted)
        rows = itertools.islice(_rows(sheet), titles, None)
        yield from table_records(rows, next(rows)[1], titles, file.name, notes)


def _check_size(archive: zipfile.ZipFile, file_name: str) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise RefusedError(f"{file_name} unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GiB; save it as CSV")
    for sheet in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
        with archive.open(sheet) as member:
            last = _LAST_CELL.search(member.read(4096))
        columns = sum(26**at * (letter - ord("@")) for at, letter in enumerate(reversed(last[1]))) if last else 0
        if last and columns * int(last[2]) > MAX_CELLS:
            raise RefusedError(
                f"a sheet of {file_name} reaches cell {(last[1] + last[2]).decode()}, over the limit of "
                f"{MAX_CELLS:,} cells; delete the rows and columns beyond its table, or save it as CSV"
            )


def _choose(
    workbook: CalamineWorkbook, name: str | None, wanted: Collection[str], file_name: str, notes: list[str]
) -> CalamineSheet | None:
    """The named sheet, else the one visible sheet that has a wanted column. None if it is empty."""
    if name is not None and name not in workbook.sheet_names:
        raise RefusedError(f"{file_name} has no sheet {name!r}, only {_listed(workbook.sheet_names)}; set input.sheet")
    visible = [
        each.name
        for each in workbook.sheets_metadata
        if each.typ == SheetTypeEnum.WorkSheet and each.visible == SheetVisibleEnum.Visible
    ]
    sheets = [sheet for sheet in map(workbook.get_sheet_by_name, [name] if name else visible) if _sample(sheet)]
    usable = [sheet for sheet in sheets if is_named((rows := _sample(sheet))[find_header(rows, wanted)], wanted)]
    if len(usable or sheets) > 1:
        names = _listed([sheet.name for sheet in usable or sheets])
        raise RefusedError(f"{file_name} has several sheets that may hold the rows ({names}); set input.sheet to one")
    if len(sheets) > 1:
        notes.append(f"{file_name}: only its sheet {usable[0].name!r} is read, since no other has the prompt column")
    return next(iter(usable or sheets), None)


def _rows(sheet: CalamineSheet) -> Iterator[tuple[int, Cells]]:
    """Those that hold anything, by the numbers that Excel shows."""
    rows = enumerate(([_text(value) for value in row] for row in (sheet.iter_rows() if sheet.height else [])), 1)
    return ((number, cells) for number, cells in rows if width(cells))


def _sample(sheet: CalamineSheet) -> list[Cells]:
    return [cells for _, cells in itertools.islice(_rows(sheet), SAMPLE_ROWS)]


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float):  # Excel shows 15 digits, which hides the error in 0.1 + 0.2
        return str(int(value)) if value.is_integer() and abs(value) < 1e21 else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value).replace("\r\n", "\n")


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:20]))
