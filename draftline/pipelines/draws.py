"""One part in the making: which candidates its rows still need, and which of those can be copied."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from draftline.configs.step import UntilConfig
from draftline.decoding.types import Request, Result
from draftline.engine.table import results_table
from draftline.pipelines.recipe.rows import UnitRows
from draftline.pipelines.reuse import Stock
from draftline.pipelines.steps.columns import StepColumns
from draftline.prompts.rows import Row, RowEncoder

_OWNER = "_owner"  # the position of a candidate's row in the unit
_DRAFT_COUNTS = ("drafted_tokens", "accepted_tokens", "verified_steps")


class Draws:
    """Call `next_rows`, generate them and `add` the results, until `finished`. Only `until` takes a second round."""

    def __init__(
        self,
        rows: UnitRows,
        *,
        encoder: RowEncoder | None,
        context: int,
        stocks: Sequence[Stock],
        columns: StepColumns | None,
        until: UntilConfig | None,
    ) -> None:
        """Without `encoder`, the rows go to the worker as they are, and nothing is copied."""
        self._unit, self._context, self._stocks, self._columns, self._until = rows, context, stocks, columns, until
        self._encoded = [encoder.encode(row) for row in rows.rows] if encoder else None
        self._wanted: dict[int, Sequence[int] | None] = dict.fromkeys(range(len(rows.rows)))
        self._asked: list[int] = []
        self._ready: list[pa.Table] = []  # drawn, for source rows that are not yet settled
        self._settled: list[pa.Table] = []
        self.copied: Counter[Stock] = Counter()
        self.drafts: Counter[str] = Counter()

    @property
    def finished(self) -> bool:
        return not self._wanted

    def next_rows(self) -> list[Row]:
        if self._encoded is None:
            self._asked = list(self._wanted)
            return self._unit.rows
        asked: dict[int, Row] = {}
        failed: dict[int, Result] = {}
        copies: dict[Stock, dict[int, int]] = {stock: {} for stock in self._stocks}
        for position, indices in self._wanted.items():
            row, request = self._unit.rows[position], self._encoded[position]
            if isinstance(request, Result):
                failed[position] = request
                continue
            first = range(len(request.continuations or []) or request.decoding.n)
            lacking = indices or first
            for stock in self._stocks:
                found = stock.find(row, request, lacking, self._context)
                copies[stock].update(dict.fromkeys(found.values(), position))
                lacking = [index for index in lacking if index not in found] if found else lacking
            if lacking:
                row.request = request if lacking is first else _drawing(request, lacking)
                asked[position] = row
        for stock, owners in copies.items():
            self.copied[stock] += len(owners)
            self._hold(stock.table.take(pa.array(list(owners), pa.int64())), list(owners.values()))
        if failed:
            self._hold(results_table(list(failed.values())), list(failed))
        self._asked = list(asked)
        return list(asked.values())

    def add(self, results: Sequence[Result]) -> None:
        for name in _DRAFT_COUNTS:
            self.drafts[name] += sum(getattr(result, name) for result in results)
        if self._ready and (failed := [at for at, each in zip(self._asked, results, strict=True) if each.error_code]):
            # A row has candidates or one error, never both.
            self._ready = [table.filter(~np.isin(table[_OWNER].to_numpy(), failed)) for table in self._ready]
        counts = [1 if result.error_code else len(result.candidates) for result in results]
        self._hold(results_table(results), np.repeat(np.array(self._asked, np.int64), counts))
        drawn = _in_order(self._ready)
        table = drawn.append_column("input", self._unit.inputs.take(drawn[_OWNER].combine_chunks()))
        if self._columns:
            table = self._columns.add_to(table.append_column("root_id", self._unit.root_ids.take(drawn[_OWNER])))
        self._wanted = dict(self._shortfall(table, self._until)) if self._until else {}
        self._ready = []
        if self._wanted:  # `keep` may compare all the candidates of a source row, so they settle together
            roots = self._unit.root_ids.dictionary_encode().indices.to_numpy()
            unsettled = np.isin(roots[drawn[_OWNER].to_numpy()], roots[list(self._wanted)])
            self._ready, table = [drawn.filter(unsettled)], table.filter(~unsettled)
        self._settled.append(table)

    def table(self) -> pa.Table:
        return _in_order(self._settled).drop_columns(_OWNER)

    def _hold(self, table: pa.Table, owners: Sequence[int] | np.ndarray) -> None:
        self._ready.append(table.append_column(_OWNER, pa.array(owners, pa.int64())))

    def _shortfall(self, table: pa.Table, until: UntilConfig) -> list[tuple[int, Sequence[int]]]:
        """The next indices of each row that has too few kept."""
        owners = table[_OWNER].to_numpy()
        drawn = np.bincount(owners, table["token_ids"].is_valid().to_numpy()).astype(np.int64)
        kept = np.bincount(owners, table["kept"].to_numpy())
        wanted: list[tuple[int, Sequence[int]]] = []
        for position in np.flatnonzero((drawn > 0) & (drawn < until.max_n) & (kept < until.kept)).tolist():
            decoding, start = self._unit.rows[position].decoding, int(drawn[position])
            if decoding.strategy == "sample":  # a row's own settings may say otherwise
                wanted.append((position, range(start, min(start + decoding.n, until.max_n))))
        return wanted


def _drawing(request: Request, indices: Sequence[int]) -> Request:
    decoding = request.decoding
    if decoding.n != len(indices):
        decoding = decoding.model_copy(update={"n": len(indices)})
    return replace(request, decoding=decoding, indices=tuple(indices))


def _in_order(tables: list[pa.Table]) -> pa.Table:
    """Each table is in order already, so a single one is not copied."""
    filled = [table for table in tables if len(table)] or tables[:1]
    if len(filled) == 1:
        return filled[0]
    return pa.concat_tables(filled).sort_by([(_OWNER, "ascending"), ("index", "ascending")])
