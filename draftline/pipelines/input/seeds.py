"""`input.seeds`: rows made from lists of values. Any row can be made from its number alone."""

import bisect
import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from draftline.configs import InputConfig
from draftline.configs.seeds import SeedColumn
from draftline.errors import RefusedError
from draftline.pipelines.input.chunks import FileReader
from draftline.pipelines.input.files import find_files
from draftline.pipelines.input.readers.record import Record
from draftline.pipelines.input.schema import ColumnTypes, infer_types
from draftline.pipelines.input.source_rows import place_name
from draftline.pipelines.input.staging import chunk_table
from draftline.pipelines.store.locations import Location
from draftline.prompts.arrow_records import record_values, without_padding
from draftline.prompts.columns import cell, find_column, fold, missing_column, prompt_candidates

MAX_ROWS = 100_000_000
MAX_VALUE_BYTES = 256 * 2**20
"""For the values of one column, since every worker holds them all."""


@dataclass(frozen=True)
class _Column:
    name: str
    values: list[str]
    """As JSON text."""
    bounds: list[float] | None
    """The running sums of the weights."""
    occurrences: list[int]
    """For each value, how many equal ones come before it."""

    def draw(self, seed: int, row: int) -> int:
        """The position of a row's value."""
        number = int.from_bytes(_digest([seed, row, self.name]))  # uniform below 2^64
        if self.bounds is None:
            return number * len(self.values) >> 64
        return bisect.bisect_right(self.bounds, (number >> 11) / 2**53 * self.bounds[-1])


@dataclass(frozen=True)
class Seeds:
    columns: list[_Column]
    drawn_rows: int | None
    """None for every combination."""
    seed: int | None
    """None for the job's own."""

    @classmethod
    def load(cls, config: InputConfig, output: Location | None) -> "Seeds":
        assert config.seeds
        if config.paths or config.id_column:
            raise RefusedError("input.seeds makes its own rows and ids; remove it, or input.paths and input.id_column")
        if len(set(map(fold, config.seeds.columns))) < len(config.seeds.columns):
            raise RefusedError("two of input.seeds.columns differ only in letter case; rename one")
        columns = []
        for name, given in config.seeds.columns.items():
            listed = [json.dumps(value, ensure_ascii=False) for value in given.values or ()]
            values = listed or list(_values_in_files(name, given, config, output))
            if not values:
                raise RefusedError(f"the files of input.seeds.columns.{name} hold no rows; check its paths")
            bounds = list(itertools.accumulate(given.weights)) if given.weights else None
            columns.append(_Column(name, values, bounds, list(_occurrences(values))))
        seeds = cls(columns, config.seeds.rows, config.seeds.seed)
        if seeds.rows > MAX_ROWS:
            cause = f"input.seeds gives {seeds.rows:,} rows, over the limit of {MAX_ROWS:,}"
            raise RefusedError(f"{cause}; set input.seeds.rows to the number to draw")
        return seeds

    @property
    def rows(self) -> int:
        return self.drawn_rows or math.prod(len(column.values) for column in self.columns)

    @property
    def row_bytes(self) -> int:
        """Of an average row."""
        return sum(sum(map(len, column.values)) // len(column.values) for column in self.columns)

    def digest(self) -> str:
        described = [self.drawn_rows, self.seed, *([each.name, each.values, each.bounds] for each in self.columns)]
        return f"sha256:{hashlib.sha256(json.dumps(described).encode()).hexdigest()}"

    def types(self) -> ColumnTypes:
        return infer_types({column.name: json.loads(value)} for column in self.columns for value in column.values)

    def records(self, seed: int, count: int) -> Iterator[Record]:
        for row in range(count):
            text = self._text(self._positions(seed, row))
            yield Record(row + 1, json.loads(text), text)

    def table(self, seed: int, start: int, rows: int) -> pa.Table:
        """Some rows, in the form of a staged chunk."""
        chosen = {row: self._positions(seed, row) for row in range(start, start + rows)}
        ids = [f"seeds:{row + 1 if self.drawn_rows else self._name(positions)}" for row, positions in chosen.items()]
        texts = pa.array(map(self._text, chosen.values()), pa.large_string())
        return chunk_table(ids, [row + 1 for row in chosen], [None] * rows, texts)

    def _positions(self, seed: int, row: int) -> list[int]:
        """Which value each column has. Among all combinations, the last column changes fastest."""
        if self.drawn_rows:
            return [column.draw(seed, row) for column in self.columns]
        positions = []
        for column in reversed(self.columns):
            row, position = divmod(row, len(column.values))
            positions.append(position)
        return positions[::-1]

    def _text(self, positions: list[int]) -> str:
        pairs = zip(self.columns, positions, strict=True)
        return "{" + ", ".join(f"{json.dumps(column.name)}: {column.values[at]}" for column, at in pairs) + "}"

    def _name(self, positions: list[int]) -> str:
        """A combination is named by its values, so that it keeps its id, and its samples, when a list grows."""
        pairs = zip(self.columns, positions, strict=True)
        return _digest(sorted([each.name, each.values[at], each.occurrences[at]] for each, at in pairs), 10).hex()


def _values_in_files(name: str, given: SeedColumn, config: InputConfig, output: Location | None) -> Iterator[str]:
    how = {key: getattr(config, key) for key in ("format", "encoding", "delimiter", "quotes", "sheet")}
    config, setting = InputConfig(paths=given.paths, prompt_column=given.column, **how), f"input.seeds.columns.{name}"
    size = 0
    for file in find_files(config, output)[0]:
        reader = FileReader(file, config)
        names = prompt_candidates(config) if given.column else (name, *file.prompt_candidates(config))
        for chunk in reader.chunks():
            column = find_column(tuple(chunk.types), names)
            if chunk.types and not column:
                raise missing_column(f"{file.name} has no column {names[0]!r}", [*chunk.types], f"set {setting}.column")
            records = chunk.table["record"].combine_chunks()
            for row, record in zip(chunk.table.drop_columns("record").to_pylist(), record_values(records), strict=True):
                if row["error"] or (value := cell(record or {}, column)) in (None, ""):
                    cause = row["error"] or f"its {column} is empty"
                    raise RefusedError(f"{setting}: {place_name(file.name, reader.format, row['line'])}: {cause}")
                value = without_padding(value) if pa.types.is_struct(records.type) else value
                text = json.dumps(value, ensure_ascii=False, default=str)
                if (size := size + len(text)) > MAX_VALUE_BYTES:
                    limit = f"the limit of {MAX_VALUE_BYTES // 2**20} MiB of values"
                    raise RefusedError(f"{setting} is over {limit}; take fewer files, or use them as input.paths")
                yield text


def _occurrences(values: list[str]) -> Iterator[int]:
    seen = Counter[str]()
    for value in values:
        yield seen[value]
        seen[value] += 1


def _digest(value: object, size: int = 8) -> bytes:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=size).digest()
