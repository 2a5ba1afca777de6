"""The report's figures for one step. A few values of each row go into DuckDB, which counts and ranks them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftline.pipelines.export.histogram import Bin, Histogram, histogram
from draftline.pipelines.export.json_lines import python_values
from draftline.pipelines.export.row_values import RowValue, is_number
from draftline.pipelines.export.scratch import scratch_database
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.store.folder import OutputFolder
from draftline.pipelines.store.rows import FIXED_COLUMNS

_EXAMPLES = 3
_GROUPS = 30
_PASS_RATES = ("0%", "> 0 to 25%", "> 25 to 50%", "> 50 to 75%", "> 75 to < 100%", "100%")
_NOT_MEASURES = (*FIXED_COLUMNS, "duplicate_of_index", "rank", "text_truncated")
_IN_ORDER = "part, row"
_SHUFFLED = "md5(id || '/' || index), part, row"  # the same job always gives the same page


class Place(NamedTuple):
    """Where a row is stored."""

    part: int
    row: int


class Group(NamedTuple):
    value: str | None
    rows: int
    kept: int
    mean_tokens: float | None
    mean_by: float | None


@dataclass
class Figures:
    rows: int = 0
    drop_reasons: dict[str, int] = field(default_factory=dict)
    histograms: list[Histogram] = field(default_factory=list)
    repeats: int = 0
    """Replies whose text another has too, less the first of each."""
    pass_rates: list[Bin] = field(default_factory=list)
    """Source rows by the share of their candidates that was kept. Empty if each has only one."""
    groups: list[Group] = field(default_factory=list)
    more_groups: int = 0
    errors: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[Place]] = field(default_factory=dict)
    """By what they show: `kept`, `highest`, `lowest`, `dropped`, `unsolved`, `errors`, `contaminated`, and
    `copies` with their `originals`."""

    @classmethod
    def of(cls, folder: OutputFolder, units: Iterable[Unit], by: RowValue | None, group: RowValue | None) -> "Figures":
        with scratch_database() as database:
            titles = _load(database, folder, units, by, group)
            if titles is None:
                return cls()
            found = (histogram(database, title, f"value{number}") for number, title in enumerate(titles))
            [(rows, repeats)] = database.sql(
                "SELECT count(*), count(text_hash) - count(DISTINCT text_hash) FROM rows"
            ).fetchall()
            figures = cls(
                rows=rows,
                drop_reasons=_counts(database, "drop_reason"),
                histograms=[each for each in found if each],
                repeats=repeats,
                errors=_counts(database, "error_code"),
                examples=_examples(database, ranked=by is not None),
            )
            if folder.manifest.step and folder.manifest.step.keep:
                figures._add_pass_rates(database)
            if group:
                figures._add_groups(database)
            return figures

    def _add_pass_rates(self, database: duckdb.DuckDBPyConnection) -> None:
        database.execute(
            """CREATE TABLE problems AS
            SELECT count(*) AS tries, count_if(kept) AS passed, min(part) AS part, min(row) AS row
            FROM rows WHERE error_code IS NULL GROUP BY root_id"""
        )
        if not database.sql("SELECT 1 FROM problems WHERE tries > 1 LIMIT 1").fetchall():
            return
        place = "CASE WHEN passed = tries THEN 5 ELSE ceil(4 * passed / tries)::INTEGER END"
        counts = dict(database.sql(f"SELECT {place}, count(*) FROM problems GROUP BY ALL").fetchall())
        rows = [counts.get(number, 0) for number in range(len(_PASS_RATES))]
        self.pass_rates = list(map(Bin, _PASS_RATES, rows, [0, *rows[1:]]))
        self.examples["unsolved"] = _places(database, "problems WHERE passed = 0", f"tries DESC, {_IN_ORDER}")

    def _add_groups(self, database: duckdb.DuckDBPyConnection) -> None:
        # Scaling by a power of two is exact, and keeps a sum of huge values from overflowing.
        found = database.sql(
            f"""SELECT group_value, count(*) AS size, count_if(kept), avg(tokens),
                avg(by_value / 2 ** 64) * 2 ** 64, count(*) OVER ()
            FROM rows WHERE error_code IS NULL GROUP BY group_value ORDER BY size DESC, group_value LIMIT {_GROUPS}"""
        ).fetchall()
        self.groups = [Group(*values) for *values, _ in found]
        self.more_groups = found[0][-1] - len(found) if found else 0


def _load(
    database: duckdb.DuckDBPyConnection,
    folder: OutputFolder,
    units: Iterable[Unit],
    by: RowValue | None,
    group: RowValue | None,
) -> list[str] | None:
    """Fills the table `rows`. Returns titles for its columns `value0`, `value1` and so on, or None with no part."""
    manifest, titles = folder.manifest, None
    for unit in units:
        part = folder.read_part(unit)
        sound, nulls = part["error_code"].is_null(), pa.nulls(len(part), pa.float64())
        ranks = _numbers(by.of(part)) if by else nulls
        values = {by.text: ranks} if by else {}
        if manifest.kind == "generate":
            values |= {
                "Length in tokens": pc.coalesce(pc.list_value_length(part["token_ids"]), part["completion_tokens"]),
                "score": part["score"],
            }
        own = [each.name for each in part.schema if is_number(each.type) and each.name not in _NOT_MEASURES]
        values |= {name: part[name] for name in own}
        written = pc.and_(sound, pc.not_equal(part["finish_reason"], "scored"))
        columns = {
            "part": np.full(len(part), unit.number),
            "row": np.arange(len(part)),
            **{name: part[name] for name in ("id", "index", "root_id", "kept", "drop_reason", "error_code")},
            "text": pc.if_else(written, part["text"], None),
            "tokens": values.get("Length in tokens", nulls),
            "by_value": ranks,
            "group_value": _texts(group.of(part)) if group else nulls,
            "original_id": part["duplicate_of"] if manifest.kind == "dedup" else pa.nulls(len(part), pa.string()),
            "original_index": part["duplicate_of_index"] if manifest.kind == "dedup" else nulls,
            **{f"value{number}": _numbers(column) for number, column in enumerate(values.values())},
        }
        rows = database.from_arrow(pa.table(columns)).select("* EXCLUDE (text), md5_number(text) AS text_hash")
        (rows.create if titles is None else rows.insert_into)("rows")
        titles = list(values)
    return titles


def _numbers(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """As doubles, with NaN as null, since DuckDB ranks it above every number."""
    doubles = column.cast(pa.float64(), safe=False)
    return pc.if_else(pc.is_nan(doubles), None, doubles)


def _texts(column: pa.ChunkedArray) -> pa.Array:
    return pa.array([None if value is None else str(value) for value in python_values(column)], pa.string())


def _counts(database: duckdb.DuckDBPyConnection, column: str) -> dict[str, int]:
    query = f"SELECT {column}, count(*) FROM rows WHERE {column} IS NOT NULL GROUP BY ALL ORDER BY ALL"
    return dict(database.sql(query).fetchall())


def _examples(database: duckdb.DuckDBPyConnection, *, ranked: bool) -> dict[str, list[Place]]:
    # One of each reason for a drop comes before a second of any.
    in_turn = f"row_number() OVER (PARTITION BY drop_reason ORDER BY {_SHUFFLED}), {_SHUFFLED}"
    first_errors = f"QUALIFY row_number() OVER (PARTITION BY error_code ORDER BY {_IN_ORDER}) <= {_EXAMPLES}"
    examples = {
        "kept": _places(database, "rows WHERE kept", _SHUFFLED),
        "dropped": _places(
            database, "rows WHERE error_code IS NULL AND drop_reason NOT IN ('duplicate', 'contaminated')", in_turn
        ),
        "contaminated": _places(database, "rows WHERE drop_reason = 'contaminated'", _SHUFFLED),
        "errors": _places(database, f"rows WHERE error_code IS NOT NULL {first_errors}", _IN_ORDER, 10 * _EXAMPLES),
    }
    for title, direction in {"highest": "DESC", "lowest": "ASC"}.items() if ranked else ():
        order = f"by_value {direction}, {_IN_ORDER}"
        examples[title] = _places(database, "rows WHERE kept AND by_value IS NOT NULL", order)
    copies = f"SELECT * FROM rows WHERE original_id IS NOT NULL ORDER BY {_SHUFFLED} LIMIT {_EXAMPLES}"
    pairs = database.sql(
        f"""SELECT copy.part, copy.row, rows.part, rows.row FROM ({copies}) AS copy
        JOIN rows ON (rows.id, rows.index) = (copy.original_id, copy.original_index) ORDER BY ALL"""
    ).fetchall()
    return examples | {
        "copies": [Place(*each[:2]) for each in pairs],
        "originals": [Place(*each[2:]) for each in pairs],
    }


def _places(database: duckdb.DuckDBPyConnection, rows: str, order: str, limit: int = _EXAMPLES) -> list[Place]:
    found = database.sql(f"SELECT part, row FROM {rows} ORDER BY {order} LIMIT {limit}").fetchall()
    return [Place(*each) for each in found]
