"""What every step adds to its rows: the user's `columns`, and the verdict in `kept` and `drop_reason`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftline.configs.step import StepConfig
from draftline.errors import RefusedError, RowError, shortened
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.expressions import Expressions, check_syntax, conditions
from draftline.pipelines.steps.expressions.arrow_types import empty_table
from draftline.pipelines.store.rows import CARRIED_COLUMNS, FIXED_COLUMNS

_LONGEST_REASON = 120


class Verdicts:
    def __init__(
        self, columns: Mapping[str, str], keep: str | None, given: pa.Schema, path: Sequence[str], functions: Functions
    ) -> None:
        """`given` is the schema of the rows to judge. Raises `RefusedError` if an expression does not fit it."""
        check_names(columns, given.names)
        self._names, self._path = list(columns), path
        scope = with_earlier_steps(empty_table(given), path, self._names).schema
        texts, labels = dict(columns), {name: f"columns.{name}" for name in columns} | {"kept": "keep"}
        self._reasons = None
        if keep is not None:
            kind = Expressions(texts | {"kept": keep}, scope, labels, functions).schema.field("kept").type
            if kind != pa.bool_():
                raise RefusedError(f"keep must be true or false, but it gives {kind}; add a comparison", "keep")
            # A row is dropped for the first condition that it fails, so the query gives that condition's number.
            terms = conditions(keep)
            cases = (f"WHEN (\n{term}\n) IS NOT TRUE THEN {number}" for number, term in enumerate(terms))
            texts["kept"] = f"CASE {' '.join(cases)} END"
            self._reasons = pa.array([shortened(" ".join(term.split()), _LONGEST_REASON) for term in terms])
        self._sql = Expressions(texts, scope, labels, functions) if texts else None
        self.columns = [self._sql.schema.field(name) for name in columns] if self._sql else []

    def add_to(self, table: pa.Table, default_drops: pa.ChunkedArray | None = None) -> pa.Table:
        """`table` holds all the candidates of its source rows, in order. It may have a `drop_reason` already."""
        reasons = [] if default_drops is None else [default_drops]
        if "drop_reason" in table.column_names:
            reasons.insert(0, table["drop_reason"])
            table = table.drop_columns("drop_reason")
        if self._sql:
            values, failures = evaluate(self._sql, with_earlier_steps(table, self._path, self._names))
            table = with_failures(table, failures, "columns or keep")
            for name in self._names:
                table = table.append_column(values.field(name), values[name])
            if self._reasons is not None:
                reasons.append(self._reasons.take(values["kept"]))
        reason = pc.coalesce(table["error_code"], *reasons)
        return table.append_column("kept", pc.is_null(reason)).append_column("drop_reason", reason)


def evaluate(sql: Expressions, rows: pa.Table) -> tuple[pa.Table, dict[int, RowError]]:
    """`sql.evaluate` on the rows that have no error. The others get nulls."""
    sound = pc.is_null(rows["error_code"]).to_numpy()
    if sound.all():
        return sql.evaluate(rows)
    values, failures = sql.evaluate(rows.filter(sound))
    numbers = np.flatnonzero(sound)
    return values.take(pa.array(np.cumsum(sound) - 1, mask=~sound)), {int(numbers[n]): e for n, e in failures.items()}


def with_failures(table: pa.Table, failures: Mapping[int, RowError], what: str) -> pa.Table:
    """Gives those rows their errors. They keep their text, so that `--reuse` can copy them once `what` is mended."""
    codes = {row: error.code for row, error in failures.items()}
    messages = {row: shortened(f"{what} failed on this row: {error.message}") for row, error in failures.items()}
    for name, values in (("error_code", codes), ("error_message", messages)) if failures else ():
        column = pa.array([values.get(row) for row in range(len(table))], pa.string())
        table = table.set_column(table.schema.get_field_index(name), name, pc.coalesce(table[name], column))
    return table


def with_earlier_steps(table: pa.Table, path: Sequence[str], own: Sequence[str] = ()) -> pa.Table:
    """Lets SQL write `solve.guess`, or just `guess`, for `input.solve.guess`. Of two such names the nearer wins."""
    taken = {name.lower() for name in (*FIXED_COLUMNS, *table.column_names, *own)}
    for step in reversed(path):
        fields = pc.struct_field(table["input"], step)
        added = [(name, pc.struct_field(fields, name)) for name in fields.type.names if name not in CARRIED_COLUMNS]
        for name, column in [(step, fields), *added]:
            if name.lower() not in taken:
                taken.add(name.lower())
                table = table.append_column(name, column)
    return table


def check_names_and_syntax(config: StepConfig) -> None:
    """All that can be checked without the input."""
    check_names(config.columns)
    for name, text in config.columns.items():
        check_syntax(text, f"columns.{name}")
    if config.keep is not None:
        check_syntax(config.keep, "keep")


def check_names(columns: Collection[str], given: Collection[str] = ()) -> None:
    taken = {name.lower() for name in (*FIXED_COLUMNS, *given)}
    for name in columns:
        if name.lower() in taken:
            raise RefusedError(f"columns.{name}: the output has a column of that name already; choose another")
        taken.add(name.lower())


def dropping(rows: pa.Table, where: Any, reason: str) -> pa.Table:
    """`rows` with a `drop_reason`, which is `reason` for those that `where` says."""
    return rows.append_column("drop_reason", pc.if_else(where, reason, pa.scalar(None, pa.string())))


def failing(rows: pa.Table, where: Any, error: RowError, what: str) -> pa.Table:
    """Gives `error` to the rows `where` says, unless they have one."""
    return with_failures(rows, dict.fromkeys(pc.indices_nonzero(where).to_pylist(), error), what)
