"""Ranking the whole set, and choosing its best rows."""

import itertools
from fractions import Fraction
from functools import partial

import numpy as np
import pyarrow as pa

from draftline.pipelines.curation.blocks import Block, ReadValues, collect
from draftline.pipelines.curation.scratch import Tasks, query, run_phase
from draftline.pipelines.curation.words import Integers

_SORT_MEMORY_MB = 96
_VERDICTS = pa.schema({"row": pa.int64(), "rank": pa.int64(), "selected": pa.bool_()})


def rank_rows(tasks: Tasks, read: ReadValues, top: int | None, fraction: float | None) -> None:
    """Leave `rank` and `selected` for each row, or nulls if its `by` is null. `read` gives `by` and `per`."""
    if fraction is None:
        selected = f"rank <= {top}"
    else:
        # rank <= ceil(fraction * size), in whole numbers, since 0.07 * 100 is above 7 in floating point.
        numerator, denominator = Fraction(fraction).limit_denominator(10**9).as_integer_ratio()
        selected = f"rank = 1 OR (rank - 1) * {denominator} < {numerator} * count(*) OVER (PARTITION BY per)"
    if blocks := collect(tasks, read):
        run_phase(tasks, "verdicts", partial(_rank, selected), {0: blocks})


def _rank(selected: str, _: int, blocks: list[Block]) -> None:
    sql = f"""
        SELECT row, row_number() OVER (PARTITION BY per ORDER BY "by" DESC, id, index, row) AS rank,
            {selected} AS selected
        FROM given WHERE "by" IS NOT NULL ORDER BY row
    """
    tables = itertools.chain.from_iterable(block.tables(["id", "index", "by", "per"]) for block in blocks)
    first = next(tables)
    ranked = query(sql, first.schema, itertools.chain([first], tables), _SORT_MEMORY_MB)
    waiting = _VERDICTS.empty_table()
    for block in blocks:
        end = block.first_row + block.rows
        while not (len(waiting) and _rows(waiting)[-1] >= end) and (more := next(ranked, None)) is not None:
            waiting = pa.concat_tables([waiting, more])
        count = int(np.searchsorted(_rows(waiting), end))
        block.write_verdicts(waiting[:count])
        waiting = waiting[count:]


def _rows(table: pa.Table) -> Integers:
    return table["row"].to_numpy()
