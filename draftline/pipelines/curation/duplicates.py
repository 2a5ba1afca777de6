"""Finding duplicate texts in a set that no process holds.

A row is a duplicate if it matches an earlier row that is kept. So a dropped row always names a kept row that it was
itself compared with, and a chain of small changes never links two unlike texts.

The rows that share a key form a bucket. Comparing all pairs in a bucket would take quadratic time, so the work goes in
rounds. Each pairs the rows that are still kept with a few others in their buckets, compares the pairs that are new, and
works out again which rows are dropped. Nothing in a round depends on how the rows are cut into units or blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from draftline.pipelines.curation.blocks import Block, ReadValues, block_of, collect
from draftline.pipelines.curation.matchers import Matcher
from draftline.pipelines.curation.scratch import (
    Addressed,
    Piece,
    Tasks,
    address,
    query,
    read_bytes,
    read_table,
    run_phase,
    shuffle,
    write_table,
)
from draftline.pipelines.curation.words import Integers, batches, compiled
from draftline.pipelines.store.locations import Location

VERDICT = pa.schema({"duplicate_of": pa.string(), "duplicate_of_index": pa.int32(), "similarity": pa.float64()})

# A row is paired with the first rows of its bucket, and with those just before it. Each entry gives how many of each,
# and the most rounds. The narrow rounds come first, because they clear a bucket of many copies with one pair a row.
_SCHEDULE = ((1, 0, 2), (8, 8, 8))
_SORT_MEMORY_MB = 256
_KEYS = pa.schema({"key": pa.uint64(), "row": pa.int64()})
# A pair is one integer, later row * 2^32 + earlier row, so pairs sort by their later row and then by their earlier one.
_MATCHES = pa.schema([("pair", pa.int64()), *VERDICT])
_EARLIER = 2**32 - 1


def find_duplicates(tasks: Tasks, read: ReadValues, matcher: Matcher) -> None:
    """Leave a `VERDICT` for each row. `read` gives the column `text`."""
    blocks = collect(tasks, read)
    keys = shuffle(tasks, "keys", partial(_make_keys, matcher, len(blocks)), dict(enumerate(blocks)))
    buckets = shuffle(tasks, "buckets", _keep_shared_keys, keys)
    current = _Round(tasks.scratch, blocks, matcher, 0)
    dropped = current.begin()
    for first, previous, rounds in _SCHEDULE:
        for _ in range(rounds):
            name = f"round-{current.number}"
            pairs = shuffle(tasks, f"{name}/pair", partial(current.pair, first, previous), buckets)
            requests = shuffle(tasks, f"{name}/request", current.request, pairs)
            texts = shuffle(tasks, f"{name}/send", current.send, requests)
            run_phase(tasks, f"{name}/compare", current.compare, texts)
            current = _Round(tasks.scratch, blocks, matcher, current.number + 1)
            before, dropped = dropped, current.begin()
            if np.array_equal(before, dropped):
                break
    run_phase(tasks, "verdicts", current.write_verdicts, dict(enumerate(blocks)))


def _make_keys(matcher: Matcher, partitions: int, _: int, block: Block) -> Addressed:
    tables = [_KEYS.empty_table()]
    for table in block.tables(["text"]):
        for batch in batches(_lengths(table)):
            rows = table[batch]
            keys = matcher.keys(rows["text"].to_pylist())
            tables.append(pa.table([keys.ravel(), rows["row"].to_numpy().repeat(keys.shape[1])], _KEYS))
    table = pa.concat_tables(tables).combine_chunks()
    return address(table, (table["key"].to_numpy() % partitions).astype(np.int16))


def _keep_shared_keys(partition: int, pieces: list[Piece]) -> Addressed:
    """Most keys belong to one row, and no round needs to read those."""
    sql = "SELECT key, row FROM given QUALIFY count(*) OVER (PARTITION BY key) > 1 ORDER BY row, key"
    return ((partition, table) for table in query(sql, _KEYS, map(Piece.read, pieces), _SORT_MEMORY_MB))


@dataclass(frozen=True)
class _Round:
    """The phases of one round, in order. `begin` runs in the driver, and the others as tasks."""

    scratch: Location
    blocks: list[Block]
    matcher: Matcher
    number: int

    def begin(self) -> NDArray[np.uint8]:
        """Store and return a bit for each row: whether the matches of the earlier rounds drop it."""
        dropped = np.zeros(sum(block.rows for block in self.blocks) // 8 + 1, np.uint8)
        for block in range(len(self.blocks)):
            _drop_matches(self._so_far("matches", block, _MATCHES)["pair"].to_numpy(), dropped)
        self._dropped_file.write(dropped.tobytes())
        return dropped

    def pair(self, first: int, previous: int, _: int, buckets: list[Piece]) -> Addressed:
        """Send the pairs from one partition of the buckets to the blocks of their later rows."""
        dropped = self._dropped()
        kept = (table.filter(~_bits(dropped, table["row"].to_numpy())) for table in map(Piece.read, buckets))
        partners = [f"nth_value(row, {n + 1}) OVER bucket" for n in range(first)]
        partners += [f"lag(row, {n + 1}) OVER bucket" for n in range(previous)]
        sql = f"""
            SELECT (row << 32) + earlier AS pair FROM (
                SELECT row, unnest(list_distinct([{", ".join(partners)}])) AS earlier FROM given
                WINDOW bucket AS (PARTITION BY key ORDER BY row ROWS UNBOUNDED PRECEDING)
            ) WHERE earlier < row ORDER BY pair
        """
        for table in query(sql, _KEYS, kept, _SORT_MEMORY_MB):
            yield from address(table, block_of(table["pair"].to_numpy() >> 32, self.blocks))

    def request(self, block: int, pieces: list[Piece]) -> Addressed:
        """Store a block's new pairs, and ask for the texts of their earlier rows."""
        pairs = np.concatenate([piece.read()["pair"].to_numpy() for piece in pieces])
        compared = self._so_far("pairs", block, pa.schema({"pair": pa.int64()}))["pair"].to_numpy()
        pairs = np.setdiff1d(pairs, compared)
        write_table(self._file("pairs", block, self.number), pa.table({"pair": pairs}))
        rows = np.unique(pairs & _EARLIER)
        return address(pa.table({"row": rows, "asker": np.full(len(rows), block)}), block_of(rows, self.blocks))

    def send(self, block: int, requests: list[Piece]) -> Addressed:
        """Give each block that asked the rows that it asked for."""
        tables = [piece.read() for piece in requests]
        wanted = np.concatenate([table["row"].to_numpy() for table in tables])
        rows = self.blocks[block].read(["id", "index", "text"], wanted).combine_chunks()
        for table in tables:
            yield table["asker"][0].as_py(), _rows_of(rows, table["row"].to_numpy())

    def compare(self, block: int, texts: list[Piece]) -> None:
        """Store those of a block's new pairs that match."""
        pairs = read_table(self._file("pairs", block, self.number))["pair"].to_numpy()
        later = self.blocks[block].read(["text"], pairs >> 32).combine_chunks()
        matches = [_MATCHES.empty_table()]
        for earlier in map(Piece.read, texts):
            matches += self._matches(pairs[np.isin(pairs & _EARLIER, earlier["row"].to_numpy())], later, earlier)
        write_table(self._file("matches", block, self.number), pa.concat_tables(matches))

    def write_verdicts(self, number: int, block: Block) -> None:
        """Each dropped row names the earliest kept row that it matched."""
        matches = self._so_far("matches", number, _MATCHES)
        matches = matches.filter(~_bits(self._dropped(), matches["pair"].to_numpy() & _EARLIER))
        rows, firsts = np.unique(matches["pair"].to_numpy() >> 32, return_index=True)
        block.write_verdicts(matches.select(VERDICT.names).take(firsts).append_column("row", pa.array(rows)))

    def _matches(self, pairs: Integers, later: pa.Table, earlier: pa.Table) -> Iterator[pa.Table]:
        left, right = _places(later, pairs >> 32), _places(earlier, pairs & _EARLIER)
        for batch in batches(_lengths(later)[left] + _lengths(earlier)[right]):
            # A text that is in many pairs is cut into words only once.
            lefts, left_places = np.unique(left[batch], return_inverse=True)
            rights, right_places = np.unique(right[batch], return_inverse=True)
            texts = later["text"].take(lefts).to_pylist() + earlier["text"].take(rights).to_pylist()
            similarities = self.matcher.compare(texts, np.column_stack([left_places, len(lefts) + right_places]))
            names = earlier.select(["id", "index"]).take(right[batch]).columns
            yield pa.table([pairs[batch], *names, similarities], _MATCHES).filter(similarities > 0)

    def _so_far(self, kind: str, block: int, schema: pa.Schema) -> pa.Table:
        """A block's pairs or matches from the earlier rounds, in order."""
        files = [self._file(kind, block, number) for number in range(self.number)]
        tables = [read_table(file) for file in files if file.exists()]
        return pa.concat_tables([schema.empty_table(), *tables]).sort_by("pair")

    def _file(self, kind: str, block: int, number: int) -> Location:
        return self.scratch / f"round-{number}" / kind / f"{block}.parquet"

    @property
    def _dropped_file(self) -> Location:
        return self.scratch / f"round-{self.number}" / "dropped"

    def _dropped(self) -> NDArray[np.uint8]:
        return np.frombuffer(read_bytes(self._dropped_file), np.uint8)


def _lengths(rows: pa.Table) -> Integers:
    return pc.binary_length(rows["text"]).to_numpy().astype(np.int64)


def _places(table: pa.Table, rows: Integers) -> Integers:
    return np.searchsorted(table["row"].to_numpy(), rows)


def _rows_of(table: pa.Table, rows: Integers) -> pa.Table:
    return table.take(_places(table, rows))


def _bits(bitmap: NDArray[np.uint8], rows: Integers) -> NDArray[np.bool_]:
    return (bitmap[rows >> 3] >> (rows & 7)) & 1 == 1


@compiled
def _drop_matches(pairs: Integers, dropped: NDArray[np.uint8]) -> None:
    """Drop the later row of each pair whose earlier row is kept. In order, the earlier row's verdict is final."""
    for pair in pairs:
        later, earlier = pair >> 32, pair & _EARLIER
        if not (dropped[earlier >> 3] >> (earlier & 7)) & 1:
            dropped[later >> 3] |= 1 << (later & 7)
