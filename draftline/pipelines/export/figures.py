"""What the report page says of a step, gathered a part at a time."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftline.pipelines.input.plan import Unit
from draftline.pipelines.store.folder import OutputFolder

_BINS = 20
_EXAMPLES = 3
_MANTISSA = 2**11
_SHOWN = ("id", "index", "text", "score", "finish_reason")


class Bin(NamedTuple):
    label: str
    count_all: int
    count_kept: int


class Histogram:
    """Values are rounded to eleven bits, which bounds how many differ and needs no range in advance."""

    def __init__(self) -> None:
        self._all: Counter[float] = Counter()
        self._kept: Counter[float] = Counter()

    def add(self, column: pa.ChunkedArray, kept: np.ndarray) -> None:
        values = column.cast(pa.float64(), safe=False).to_numpy()
        fractions, exponents = np.frexp(values)
        rounded, finite = np.ldexp(np.round(fractions * _MANTISSA) / _MANTISSA, exponents), np.isfinite(values)
        self._all.update(rounded[finite].tolist())
        self._kept.update(rounded[finite & kept].tolist())

    def bins(self) -> list[Bin]:
        if not self._all:
            return []
        low, high = min(self._all), max(self._all)
        if low == high:
            return [Bin(f"{low:.4g}", self._all.total(), self._kept.total())]
        if all(value.is_integer() for value in self._all) and high - low < 2**31:
            width = int(high - low) // _BINS + 1
            edges = np.arange(low, high + width + 1, width)[: int(high - low) // width + 2]
            labels = [f"{edge:,.0f}" + (f" to {edge + width - 1:,.0f}" if width > 1 else "") for edge in edges[:-1]]
        else:
            edges = np.linspace(low, high, _BINS + 1)
            labels = [f"{start:.3g} to {end:.3g}" for start, end in itertools.pairwise(edges)]
        counts = [np.histogram(list(each), edges, weights=list(each.values()))[0] for each in (self._all, self._kept)]
        return [Bin(label, int(every), int(kept)) for label, every, kept in zip(labels, *counts, strict=True)]


@dataclass
class Figures:
    histograms: dict[str, Histogram] = field(default_factory=dict)
    duplicates: int | None = None
    """Candidates whose text an earlier one has too. None for a step that only scores."""
    errors: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: OutputFolder, units: Iterable[Unit]) -> "Figures":
        figures, hashes = cls(), bytearray()
        own = list(folder.manifest.step.columns) if folder.manifest.step else []
        random = np.random.default_rng(0)  # the same job always gives the same page
        for unit in units:
            part = folder.read_part(unit)
            figures._add_errors(part)
            if "kept" not in part.column_names:
                part = part.append_column("kept", part["error_code"].is_null())
            part = part.filter(part["token_ids"].is_valid())
            figures._add_histograms(part, own)
            figures._add_examples(part, own, random)
            texts = part["text"].filter(pc.not_equal(part["finish_reason"], "scored"))
            hashes += np.fromiter(map(hash, texts.to_pylist()), np.int64).tobytes()
        if len(every := np.frombuffer(hashes, np.int64)):
            every.sort()
            figures.duplicates = int((every[1:] == every[:-1]).sum())
        return figures

    def _add_errors(self, part: pa.Table) -> None:
        failed = part.select(["id", "error_code", "error_message"]).filter(part["error_code"].is_valid())
        for row in failed.to_pylist():
            if len(found := self.errors.setdefault(row["error_code"], [])) < _EXAMPLES:
                found.append(row)

    def _add_histograms(self, part: pa.Table, own: list[str]) -> None:
        columns = {"Length in tokens": pc.list_value_length(part["token_ids"]), "Score": part["score"]}
        numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        columns |= {f"Column {name}": part[name] for name in own if any(test(part[name].type) for test in numeric)}
        for title, column in columns.items():
            self.histograms.setdefault(title, Histogram()).add(column, part["kept"].to_numpy())

    def _add_examples(self, part: pa.Table, own: list[str], random: np.random.Generator) -> None:
        scores = np.nan_to_num(part["score"].to_numpy(), nan=-np.inf)
        prompt = "prompt_messages" if "prompt_messages" in part.column_names else "input"
        shown = part.select(list(dict.fromkeys([*_SHOWN, "kept", prompt, "input", *own])))
        for title, keys in {"Best": -scores, "Worst": scores, "Random": random.random(len(part))}.items():
            held = self.examples.setdefault(title, [])
            for row in np.argsort(keys, kind="stable")[:_EXAMPLES]:
                if len(held) < _EXAMPLES or keys[row] < held[-1]["_key"]:
                    held.append(shown.slice(row, 1).to_pylist()[0] | {"_key": keys[row]})
                    held[:] = sorted(held, key=lambda each: each["_key"])[:_EXAMPLES]
