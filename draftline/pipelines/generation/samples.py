"""The candidates of one part in the making: which its rows still need, and which of those can be copied."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from draftline.decoding.types import Candidate, Request, Result
from draftline.pipelines.generation.reuse import StoredCandidates
from draftline.pipelines.store.parts import Totals
from draftline.prompts.rows import Encoder, Row

_DRAFT_COUNTS = ("drafted_tokens", "accepted_tokens", "verified_steps")


class Samples:
    """In each round, call `requests` for some rows, generate what it returns, and `add` the results."""

    def __init__(self, rows: Sequence[Row], encoder: Encoder, stored: Sequence[StoredCandidates] = ()) -> None:
        self.rows, self._encoder, self._stored = rows, encoder, stored
        self.totals, self.kernel_paths = Totals(), dict[str, bool]()
        """Of what was drafted and copied."""
        self._requests = [encoder.encode(row) for row in rows]
        self._results = [each if isinstance(each, Result) else None for each in self._requests]
        self._asked: dict[Request, int] = {}
        """This round's requests, with their rows' positions."""
        _log_notes(self._requests)

    def requests(self, wanted: Mapping[int, Sequence[int]] | None = None) -> list[Request]:
        """`wanted` has some rows' indices, by position. Without it, every row gets those that its settings ask for."""
        self._asked = {}
        for position, indices in (wanted or dict.fromkeys(range(len(self.rows)), ())).items():
            if isinstance(request := self._requests[position], Result):
                continue
            usual = range(len(request.continuations or []) or request.decoding.n)
            lacking = indices or usual
            for stored in self._stored:
                if lacking and (found := stored.find(self.rows[position], request, lacking)):
                    self._keep(position, request, Result(request.id, list(found.values())))
                    if stored.is_other_job:
                        self.totals.reused += len(found)
                        self.totals.reused_tokens += sum(each.completion_tokens or 0 for each in found.values())
                    self.kernel_paths |= stored.kernel_paths
                    lacking = [index for index in lacking if index not in found]
            if lacking:
                self._asked[request if lacking is usual else _drawing(request, lacking)] = position
        return list(self._asked)

    def row_of(self, request: Request) -> Row:
        return self.rows[self._asked[request]]

    def add(self, results: Sequence[Result]) -> None:
        self.totals += Totals(**{name: sum(getattr(each, name) for each in results) for name in _DRAFT_COUNTS})
        for (request, position), result in zip(self._asked.items(), results, strict=True):
            if result.error_code:  # a row has candidates or one error, never both
                self._results[position] = self.rows[position].failed(result.error_code, result.error_message or "")
            else:
                self._keep(position, request, result)

    def results(self, positions: Sequence[int]) -> list[Result]:
        return [result for position in positions if (result := self._results[position])]

    def _keep(self, position: int, request: Request, result: Result) -> None:
        """Adds candidates to a row. Copied ones are parsed again, so that their columns are a fresh run's."""
        if result.candidates[0].turns:  # a run of tools was parsed turn by turn, and lacks only the prompt's columns
            result = replace(self._encoder.finish(request, Result(result.id)), candidates=result.candidates)
        else:
            result = self._encoder.finish(request, result)
        if earlier := self._results[position]:
            result = replace(result, candidates=sorted([*earlier.candidates, *result.candidates], key=_index))
        self._results[position] = result


def _log_notes(requests: Sequence[Request | Result]) -> None:
    """Logs the encoder's warnings, each once. A worker's log reaches the user."""
    for note in {note for request in requests for note in request.notes}:
        logging.getLogger(__name__).warning(note)


def _index(candidate: Candidate) -> int:
    return candidate.index


def _drawing(request: Request, indices: Sequence[int]) -> Request:
    decoding = request.decoding
    if decoding.n != len(indices):
        decoding = decoding.model_copy(update={"n": len(indices)})
    return replace(request, decoding=decoding, indices=tuple(indices))
