"""Histograms of a column in DuckDB, with round edges that are shown exactly."""

import itertools
import math
from decimal import Decimal, localcontext
from typing import NamedTuple

import duckdb

_MOST_BINS = 12
_DIGITS = 40  # enough for any edge, since a double has 17


class Bin(NamedTuple):
    label: str
    rows: int
    kept: int


class Histogram(NamedTuple):
    title: str
    bins: list[Bin]
    low: float
    median: float
    high: float
    without_value: int
    """Rows whose value is null, NaN or infinite."""


def histogram(database: duckdb.DuckDBPyConnection, title: str, column: str) -> Histogram | None:
    """Of a DOUBLE column of the table `rows`, less its error rows. None if it has no finite value."""
    values = f"(SELECT {column} AS value, kept FROM rows WHERE error_code IS NULL AND isfinite({column}))"
    [(low, median, high, whole, without_value)] = database.sql(
        f"""SELECT min(value), quantile_disc(value, 0.5), max(value), bool_and(value = floor(value)),
            (SELECT count(*) FROM rows WHERE error_code IS NULL) - count(*) FROM {values}"""
    ).fetchall()
    if low is None:
        return None
    starts, labels = _bins(low, high, whole)
    place = "list_count(list_filter($starts::DOUBLE[], lambda start: start <= value))"
    query = f"SELECT {place}, count(*), count_if(kept) FROM {values} GROUP BY ALL"
    counts = {number: (rows, kept) for number, rows, kept in database.execute(query, {"starts": starts[1:]}).fetchall()}
    bins = [Bin(label, *counts.get(number, (0, 0))) for number, label in enumerate(labels)]
    return Histogram(title, bins, low, median, high, without_value)


def number_text(value: float | Decimal) -> str:
    """The shortest text that gives the value back."""
    with localcontext(prec=_DIGITS):
        exact = Decimal(str(value)).normalize() + 0
        return f"{exact:,f}" if -6 <= exact.adjusted() < 16 or not exact else f"{exact.normalize():e}"


def _bins(low: float, high: float, whole: bool) -> tuple[list[float], list[str]]:
    """Each bin's first value, and its label. Decimals cannot overflow, and keep an edge such as 0.3 exact."""
    if low == high:
        return [low], [number_text(low)]
    with localcontext(prec=_DIGITS):
        first, last = Decimal(str(low)), Decimal(str(high))
        whole = whole and max(-first, last) < 2**53
        exponent = (last - first).adjusted() - 1
        widths = (
            Decimal(digit).scaleb(power)
            for power in itertools.count(max(exponent, 0) if whole else exponent)
            for digit in (1, 2, 5)
        )
        width = next(each for each in widths if math.floor(last / each) - math.floor(first / each) < _MOST_BINS)
        starts = [width * number for number in range(math.floor(first / width), math.floor(last / width) + 1)]
        if whole:
            ends = ["" if width == 1 else f" to {number_text(start + width - 1)}" for start in starts]
        else:
            ends = ["" if start == last else f" to < {number_text(start + width)}" for start in starts]
    return list(map(float, starts)), [number_text(start) + end for start, end in zip(starts, ends, strict=True)]
