"""One part of a step that generates, round by round, until every row has enough candidates kept."""

import itertools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from draftline.actors.model import Batch, FollowUp, Model
from draftline.engine.table import results_table
from draftline.pipelines.generation.reuse import StoredCandidates
from draftline.pipelines.generation.samples import Samples
from draftline.pipelines.steps.part import Part

if TYPE_CHECKING:
    from draftline.pipelines.steps.generate import Generate


class Rounds:
    """Draws and judges a part's candidates. Only `until` takes more than one round."""

    _given: pa.Table
    _samples: Samples

    def __init__(self, step: "Generate", part: Part, model: Model) -> None:
        self._step, self._part, self._model = step, part, model
        self._wanted: dict[int, Sequence[int]] = {}
        """The indices to draw next for each row, by its position."""
        self._paused = 0.0

    def run(self) -> pa.Table:
        part, model = self._part, self._model
        settled: list[tuple[pa.Table, np.ndarray]] = []
        for number in itertools.count():
            results = model.generate(f"{self._step.name}:{part.unit.number}:{number}", self._next_batch)
            if results and model.engine:
                part.kernel_paths[model.engine.kernel_path] = model.engine.reproducible
            self._samples.add(results)
            settled.append(self._judge())
            self._paused = time.time()
            if not self._wanted:
                break
        part.totals += self._samples.totals
        part.kernel_paths |= self._samples.kernel_paths
        if len(settled) == 1:
            return settled[0][0]
        tables, owners = zip(*settled, strict=True)
        return pa.concat_tables(tables).take(np.concatenate(owners).argsort(kind="stable"))

    def _next_batch(self) -> Batch:
        """The next round's requests. The first call, made when the engine is about to need rows, reads them."""
        if self._paused:
            self._part.waited += time.time() - self._paused
            return Batch(self._samples.requests(self._wanted), self._held_bytes, follow_up=self._follow_up())
        step, part = self._step, self._part
        self._given = step.parent.read(part, replies=False)
        rows = step.rows(self._given, part.source)
        stored = self._stored([row.id for row in rows])
        self._samples = Samples(rows, step.encoder(self._model.source, part.journal), stored)
        self._unsettled = np.arange(len(rows))
        requests = self._samples.requests()
        part.totals.not_reused = dict(+stored[-1].misses) if part.old else {}
        part.tally.rows = len(rows)
        if step.config.until:  # a row may need further rounds, so it counts as done only when it has been judged
            return Batch(requests, self._held_bytes, follow_up=self._follow_up())
        part.tally.rows_done = len(rows) - len(requests)
        return Batch(requests, self._held_bytes, part.tally, self._follow_up())

    def _follow_up(self) -> FollowUp | None:
        """With `call_tools`, what takes a row on from its first turn."""
        if (loop := self._step.tool_loop(self._model.source, self._part.journal)) is None:
            return None
        return lambda request, first, ask: loop.run(self._samples.row_of(request), request, first, ask)

    @property
    def _held_bytes(self) -> int:
        """The size of the part's rows. The source rows may be far the larger, since they still hold their images."""
        return max(self._given.nbytes, self._part.source.nbytes)

    def _stored(self, ids: Sequence[str]) -> list[StoredCandidates]:
        part, source, stored = self._part, self._model.source, []
        if part.replaces:
            folder = part.output.step(self._step.name)
            stored.append(StoredCandidates(folder, [part.unit], ids, source, is_other_job=False))
            stored[0].is_trusted = part.is_current
        if part.old:
            units = part.old.units_of(self._given["root_id"].unique().to_pylist())
            stored.append(StoredCandidates(part.old.folder, units, ids, source, is_other_job=True))
        return stored

    def _judge(self) -> tuple[pa.Table, np.ndarray]:
        """Judges the unsettled rows' candidates. Returns those that are settled now, with their rows' positions."""
        results = self._samples.results(self._unsettled.tolist())
        owners = np.repeat(self._unsettled, [len(result.candidates) or 1 for result in results])
        table = results_table(results)
        for name in ("input", "root_id"):
            table = table.append_column(name, self._given[name].take(owners))
        table = self._step.judged(table)
        self._wanted = self._shortfall(table, owners)
        if self._wanted:  # `keep` may compare all the candidates of a source row, so they settle together
            roots = self._given["root_id"].combine_chunks().dictionary_encode().indices.to_numpy()
            is_settled = ~np.isin(roots[owners], roots[list(self._wanted)])
            self._unsettled = np.unique(owners[~is_settled])
            table, owners = table.filter(is_settled), owners[is_settled]
        self._part.tally.rows_done = self._part.tally.rows - len(self._wanted)
        self._part.tally.candidates += len(table)
        self._part.tally.kept += int(table["kept"].to_numpy().sum())
        return table, owners

    def _shortfall(self, table: pa.Table, owners: np.ndarray) -> dict[int, Sequence[int]]:
        """The next indices of each row that has too few kept."""
        if (until := self._step.config.until) is None or not len(table):
            return {}
        drawn = np.bincount(owners, table["text"].is_valid().to_numpy()).astype(np.int64)
        kept = np.bincount(owners, table["kept"].to_numpy())
        wanted: dict[int, Sequence[int]] = {}
        for position in np.flatnonzero((drawn > 0) & (drawn < until.max_n) & (kept < until.kept)).tolist():
            decoding, start = self._samples.rows[position].decoding, int(drawn[position])
            if decoding.strategy == "sample":  # a row's own settings may say otherwise
                wanted[position] = range(start, min(start + decoding.n, until.max_n))
        return wanted
