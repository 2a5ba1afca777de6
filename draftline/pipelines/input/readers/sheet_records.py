"""One sheet of an Excel workbook. Every cell becomes text, as it would in a CSV file."""

import datetime
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from draftline.console import first_line
from draftline.errors import RefusedError
from draftline.pipelines.input.files import InputFile
from draftline.pipelines.input.readers.header import SAMPLE_ROWS, Cells, NoValue, TableReader, width
from draftline.pipelines.input.readers.record import Record

MAX_UNPACKED_BYTES = 2**30  # a workbook's shared texts are held in memory


def read_sheet(file: InputFile, name: str | None, table: TableReader) -> Iterator[Record]:
    import openpyxl  # slow to import

    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions that it would not write back
    with file.open() as raw:
        data = io.BytesIO(raw.read())
    if not data.getbuffer().nbytes:
        raise RefusedError(f"{file.name} is an empty file, not a workbook; save it again, or leave it out")
    try:
        if sum(member.file_size for member in zipfile.ZipFile(data).infolist()) > MAX_UNPACKED_BYTES:
            raise RefusedError(f"{file.name} unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GiB; save it as CSV")
        # One view holds the formulas' saved results. The other tells a formula without one from an empty cell.
        results, formulas = (openpyxl.load_workbook(data, read_only=True, data_only=each) for each in (True, False))
        sheets = {sheet.title: (sheet, formulas[sheet.title]) for sheet in results.worksheets}
        if chosen := _choose(sheets, name, table):
            titles = table.find_header(_sample(sheets[chosen]))
            rows = itertools.islice(_rows(sheets[chosen]), titles, None)
            yield from table.records(rows, next(rows)[1], titles)
    except RefusedError:
        raise
    except (zipfile.BadZipFile, OSError, LookupError, ValueError, TypeError, SyntaxError, RuntimeError) as error:
        raise RefusedError(
            f"{file.name} is a spreadsheet or a zip archive, but no readable .xlsx workbook ({first_line(error)}); "
            "save it as .xlsx without a password, or unpack it"
        ) from None


def _choose(sheets: dict[str, Any], name: str | None, table: TableReader) -> str | None:
    """The named sheet, else the one visible sheet that has a wanted column. None if it is empty."""
    if name is not None and name not in sheets:
        raise RefusedError(f"{table.name} has no sheet {name!r}, only {_listed(list(sheets))}; set input.sheet")
    titles = [name] if name else [title for title, (sheet, _) in sheets.items() if sheet.sheet_state == "visible"]
    samples = {title: rows for title in titles if (rows := _sample(sheets[title]))}
    if not samples:
        _explain_emptiness(sheets, name, table)
    usable = [title for title, rows in samples.items() if table.is_named(rows[table.find_header(rows)])]
    if len(choices := usable or list(samples)) > 1:
        cause = f"{table.name} has several sheets that may hold the rows ({_listed(choices)})"
        raise RefusedError(f"{cause}; set input.sheet to one")
    if len(samples) > 1:
        table.notes.append(f"{table.name}: only its sheet {usable[0]!r} is read, since no other has the prompt column")
    return next(iter(choices), None)


def _explain_emptiness(sheets: dict[str, Any], name: str | None, table: TableReader) -> None:
    """Refuses a workbook whose cells are all in sheets that would not be read, and notes one that has none."""
    if filled := [title for title, views in sheets.items() if _sample(views)]:
        empty = f"its sheet {name!r} is" if name else "its visible sheets are"
        raise RefusedError(f"{table.name} has cells only in {_listed(filled)}, and {empty} empty; set input.sheet")
    table.notes.append(f"{table.name}: every sheet is empty")


def _rows(views: Any) -> Iterator[tuple[int, Cells]]:
    """The rows that hold anything, by the numbers that Excel shows."""
    for view in views:
        view.reset_dimensions()  # some tools state too few rows, and a stray cell would pad every row
    for number, (results, formulas) in enumerate(zip(*views, strict=True), 1):
        if results and width(cells := list(map(_text, results, formulas))):
            yield number, cells


def _sample(views: Any) -> list[Cells]:
    rows = [cells for _, cells in itertools.islice(_rows(views), SAMPLE_ROWS)]
    longest = max(map(len, rows), default=0)
    return [cells + [""] * (longest - len(cells)) for cells in rows]


def _text(cell: Any, formula: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return NoValue(f"holds the error {value}")
    if value is None:
        is_unsaved = formula.data_type == "f" and cell.data_type == "n"
        return NoValue("holds a formula with no saved result") if is_unsaved else ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float):  # Excel shows 15 digits, which hides the error in 0.1 + 0.2
        return str(int(value)) if value.is_integer() and abs(value) < 1e21 else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(unescape(str(value)).replace("\r\n", "\n"))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:20]))
