"""Users' SQL on stored rows: the values of `--where`, `--column`, `--prompt`, `--by` and `--group`."""

import pyarrow as pa

from draftline.errors import DraftlineError, RefusedError, shortened
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.expressions import Expressions
from draftline.pipelines.steps.expressions.arrow_types import empty_table
from draftline.pipelines.steps.verdicts import evaluate, with_earlier_steps
from draftline.pipelines.store.folder import Inventory, OutputFolder
from draftline.pipelines.store.rows import row_schema

_NUMBERS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)


class Scope:
    """What SQL can name in a step's rows: their columns, the earlier steps' and the user's functions."""

    def __init__(self, folder: OutputFolder, inventory: Inventory, functions: Functions) -> None:
        self._path, self.functions = folder.manifest.path, functions
        unit = next(iter(inventory.done), None)  # only a part tells the types of the step's own columns
        self.stored = folder.read_part(unit).schema if unit else row_schema(folder.manifest.plan.columns())
        self.schema = self.of(empty_table(self.stored)).schema

    def of(self, rows: pa.Table) -> pa.Table:
        return with_earlier_steps(rows, self._path)


class RowValue:
    """One flag's SQL. Raises `RefusedError` if it does not fit the columns."""

    def __init__(self, scope: Scope, flag: str, text: str) -> None:
        self._scope, self._flag, self.text = scope, flag, text
        self._expressions = Expressions({"_value": text}, scope.schema, {"_value": flag}, scope.functions)
        self.type, self.columns_used = self._expressions.schema[0].type, self._expressions.columns_used

    @classmethod
    def number(cls, scope: Scope, flag: str, text: str) -> "RowValue":
        value = cls(scope, flag, text)
        if not is_number(value.type):
            raise RefusedError(
                f"{flag} must give a number, but it gives {value.type}; use TRY_CAST(... AS DOUBLE)", flag
            )
        return value

    def of(self, rows: pa.Table) -> pa.ChunkedArray:
        """Null for error rows. A failure on any other row ends the command, since its line would be wrong."""
        values, failures = evaluate(self._expressions, self._scope.of(rows))
        for row, failure in failures.items():
            place = f"row {shortened(rows['id'][row].as_py(), 80)!r}, index {rows['index'][row].as_py()}"
            raise DraftlineError(f"{self._flag} failed on {place}: {failure.message}")
        return values[0]


def is_number(kind: pa.DataType) -> bool:
    return any(is_kind(kind) for is_kind in _NUMBERS)
