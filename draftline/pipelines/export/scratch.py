"""Temporary room on disk, for what is too large to hold in memory."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb

from draftline.console import first_line
from draftline.errors import DraftlineError

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "memory_limit": "1GB",
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
}


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="draftline-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def writing_scratch() -> Iterator[None]:
    """Explains a failure to write there."""
    try:
        yield
    except (OSError, duckdb.IOException) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise DraftlineError(
            f"cannot write temporary files in {tempfile.gettempdir()} ({cause}); set TMPDIR to a folder with room"
        ) from None


@contextlib.contextmanager
def scratch_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """An empty DuckDB database that spills to disk. Users' SQL never runs in it."""
    with (
        scratch_folder() as folder,
        writing_scratch(),
        duckdb.connect(folder / "rows.db", config=_SETTINGS) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        yield database
