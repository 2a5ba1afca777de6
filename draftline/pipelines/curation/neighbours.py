"""Finding duplicates by the cosine of their embeddings.

Every row is compared with every earlier row that is kept, so none is missed, and the time is quadratic. An approximate
index would be quicker, but its answers depend on the order in which it was built.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from draftline.errors import RefusedError
from draftline.pipelines.curation.blocks import Block, ReadValues, collect
from draftline.pipelines.curation.duplicates import VERDICT
from draftline.pipelines.curation.numbers import Numbers, numbers_differ
from draftline.pipelines.curation.scratch import Tasks, read_table, run_phase, write_table
from draftline.pipelines.curation.words import Integers, compiled, split_words
from draftline.pipelines.store.locations import Location

_COLUMNS = ["id", "index", "vector", "text"]
_MATCHES = pa.schema([("row", pa.int64()), *VERDICT])
_PRODUCTS_AT_ONCE = 1 << 23
# The last bits of a matrix product depend on its shape. So it only proposes the pairs that come this close to the
# threshold, and each of those is worked out again by itself.
_MARGIN = 1e-3

Vectors = NDArray[np.float32]


def find_neighbours(tasks: Tasks, read: ReadValues, threshold: float) -> None:
    """Leave a `VERDICT` for each row. `read` gives `vector`, and a `text` whose numbers must match, which may be ''."""
    for number, block in enumerate(collect(tasks, read)):
        compare = partial(_compare_with_earlier, tasks.scratch, threshold, block)
        run_phase(tasks, f"compare-{number}", compare, dict.fromkeys(range(number)))
        run_phase(tasks, "verdicts", partial(_decide, tasks.scratch, threshold), {number: block})


def _compare_with_earlier(scratch: Location, threshold: float, block: Block, earlier: int, _: None) -> None:
    rows, kept = _Rows.of(block.read(_COLUMNS)), _Rows.of(read_table(_kept_file(scratch, earlier)))
    write_table(_matches_file(block, earlier), _first_matches(rows, kept, threshold))


def _decide(scratch: Location, threshold: float, number: int, block: Block) -> None:
    """Take each row's match in the earliest block that has one, then compare the other rows among themselves."""
    table, matches = block.read(_COLUMNS), _MATCHES.empty_table()
    for earlier in range(number):
        matches = pa.concat_tables([matches, _unmatched(read_table(_matches_file(block, earlier)), matches)])
    rows = _Rows.of(_unmatched(table, matches))
    matches = pa.concat_tables([matches, _first_matches(rows, rows, threshold)])
    write_table(_kept_file(scratch, number), _unmatched(table, matches))
    block.write_verdicts(matches)


@dataclass(frozen=True)
class _Rows:
    table: pa.Table
    vectors: Vectors
    """[rows, dimensions]"""
    numbers: Numbers

    @classmethod
    def of(cls, table: pa.Table) -> "_Rows":
        size = _common_size(pc.list_value_length(table["vector"]).unique().to_pylist())
        vectors = pc.list_flatten(table["vector"]).to_numpy().reshape(len(table), size).copy()
        return cls(table, vectors, Numbers.of(split_words(table["text"].to_pylist())))

    def directions(self) -> Vectors:
        lengths = np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors, dtype=np.float64))
        return (self.vectors / lengths[:, None]).astype(np.float32)


def _first_matches(later: _Rows, earlier: _Rows, threshold: float) -> pa.Table:
    """Each later row's first match. If both are the same rows, a row can match only the kept rows before it."""
    if not (len(later.table) and len(earlier.table)):
        return _MATCHES.empty_table()
    _common_size([later.vectors.shape[1], earlier.vectors.shape[1]])
    places, similarities = np.full(len(later.table), -1), np.zeros(len(later.table))
    left, right, is_same = later.directions(), earlier.directions(), later is earlier
    sides = (later.vectors, later.numbers, earlier.vectors, earlier.numbers)
    step = max(1, _PRODUCTS_AT_ONCE // len(right))
    for start in range(0, len(left), step):
        products = left[start : start + step] @ (right[: start + step] if is_same else right).T
        _scan(products, start, is_same, threshold, sides, places, similarities)
    found = places >= 0
    names = earlier.table.select(["id", "index"]).take(places[found]).columns
    return pa.table([later.table["row"].filter(found), *names, similarities[found]], _MATCHES)


@compiled
def _scan(
    products: Vectors,
    start: int,
    is_same: bool,
    threshold: float,
    sides: tuple[Any, ...],
    places: Integers,
    similarities: NDArray[np.float64],
) -> None:
    """Fill `places` and `similarities` for the later rows from `start`. `products` is [those rows, earlier rows]."""
    left, left_numbers, right, right_numbers = sides
    for row in range(start, start + len(products)):
        for other in range(row if is_same else len(right)):
            if products[row - start, other] < threshold - _MARGIN or (is_same and places[other] >= 0):
                continue
            if numbers_differ(left_numbers, row, right_numbers, other):
                continue
            cosine = _cosine(left[row], right[other])
            if cosine >= threshold:
                places[row], similarities[row] = other, cosine
                break


@compiled
def _cosine(left: Vectors, right: Vectors) -> float:
    product = left_square = right_square = 0.0
    for i in range(len(left)):
        a, b = np.float64(left[i]), np.float64(right[i])
        product, left_square, right_square = product + a * b, left_square + a * a, right_square + b * b
    return min(1.0, product / np.sqrt(left_square * right_square))


def _common_size(sizes: list[int]) -> int:
    if len(set(sizes)) > 1:
        raise RefusedError(f"vector gives lists of {min(sizes)} and of {max(sizes)} numbers; they need one length")
    return max(sizes, default=0)


def _unmatched(table: pa.Table, matches: pa.Table) -> pa.Table:
    return table.filter(~np.isin(table["row"].to_numpy(), matches["row"].to_numpy()))


def _kept_file(scratch: Location, block: int) -> Location:
    return scratch / "kept" / f"{block}.parquet"


def _matches_file(block: Block, earlier: int) -> Location:
    return block.scratch / "matches" / f"{min(block.units)}-{earlier}.parquet"
