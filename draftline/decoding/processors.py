"""Biases, penalties and bans, in transformers' order. Each is one indexed update for the whole batch.

They read a row's tokens afresh each step, so forks and rejected drafts leave no state to repair.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from draftline.decoding.query import Query
from draftline.decoding.types import Request
from draftline.devices import upload
from draftline.errors import RowError

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little").view(np.bool_)


def reads_context(request: Request) -> bool:
    decoding = request.decoding
    penalised = decoding.repetition_penalty != 1 or decoding.presence_penalty or decoding.frequency_penalty
    return bool(penalised or decoding.no_repeat_ngram_size or request.logits_processor)


def has_processors(query: Query) -> bool:
    masked = query.banned or query.allowed or query.forced is not None
    return query.context is not None or bool(masked or query.request.decoding.logit_bias)


class _Edits:
    """Cells of a [rows, vocabulary] matrix, each with a value."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, NDArray[np.int64], Any]] = []

    def add(self, row: int, tokens: Any, values: Any = 0.0) -> None:
        self._parts.append((row, np.asarray(tokens, np.int64), values))

    def apply(self, scores: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Replace each cell by `change(cell, value)`. A repeated cell changes once."""
        if self._parts:
            cells = np.concatenate([row * scores.shape[1] + tokens for row, tokens, _ in self._parts])
            values = np.concatenate([np.full(len(tokens), value, np.float32) for _, tokens, value in self._parts])
            index, flat = upload(cells, scores.device), scores.view(-1)
            flat[index] = change(flat[index], upload(values, scores.device))


@np.errstate(over="ignore")  # a bias or penalty beyond float32 is infinite
def apply_processors(scores: Tensor, queries: Sequence[Query]) -> None:
    """Edit `scores` [queries, vocabulary] in place."""
    biases, repeats, counts, bans = _Edits(), _Edits(), _Edits(), _Edits()
    bias_arrays: dict[Request, tuple[NDArray[np.int64], NDArray[np.float64]]] = {}  # a row's samples share them
    for row, query in enumerate(queries):
        try:
            if bias := query.request.decoding.logit_bias:
                if query.request not in bias_arrays:
                    bias_arrays[query.request] = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float64)
                biases.add(row, *bias_arrays[query.request])
            if query.banned:
                bans.add(row, list(query.banned))
            _add_context_edits(row, query, repeats, counts, bans)
        except Exception as error:
            query.error = RowError.of(error)
    biases.apply(scores, torch.add)
    repeats.apply(scores, lambda cells, penalty: torch.where(cells < 0, cells * penalty, cells / penalty))
    counts.apply(scores, torch.sub)
    bans.apply(scores, lambda cells, _: torch.full_like(cells, -torch.inf))
    _apply_callables(scores, queries)
    _apply_grammars(scores, queries)  # after the rest, so that nothing can undo it
    _apply_forced(scores, queries)


def _add_context_edits(row: int, query: Query, repeats: _Edits, counts: _Edits, bans: _Edits) -> None:
    if query.context is None:
        return
    decoding, context = query.request.decoding, np.frombuffer(query.context, np.int32)
    if decoding.repetition_penalty != 1:
        repeats.add(row, context, decoding.repetition_penalty)
    if decoding.presence_penalty or decoding.frequency_penalty:
        seen, times = np.unique(context[len(query.request.prompt_token_ids) :], return_counts=True)
        counts.add(row, seen, decoding.presence_penalty + decoding.frequency_penalty * times)
    if decoding.no_repeat_ngram_size:
        bans.add(row, _ngram_completions(context, decoding.no_repeat_ngram_size))


def _ngram_completions(tokens: NDArray[np.int32], size: int) -> NDArray[np.int32]:
    """The tokens that would repeat an n-gram."""
    if size == 1:
        return tokens
    if size > len(tokens):
        return tokens[:0]
    ngrams = sliding_window_view(tokens, size)  # [len(tokens) - size + 1, size]
    ngrams = ngrams[ngrams[:, -2] == tokens[-1]]  # in ordinary text this leaves few
    return ngrams[(ngrams[:, :-1] == tokens[1 - size :]).all(1), -1]


def _apply_callables(scores: Tensor, queries: Sequence[Query]) -> None:
    for row, query in enumerate(queries):
        request = query.request
        if request.logits_processor and query.context is not None:
            try:
                output = query.context[len(request.prompt_token_ids) :].tolist()
                scores[row] = torch.as_tensor(request.logits_processor(output, scores[row]), device=scores.device)
            except Exception as error:
                query.error = RowError("callback_error", f"logits_processor failed: {error!r}")


def _apply_forced(scores: Tensor, queries: Sequence[Query]) -> None:
    forced = {row: query.forced for row, query in enumerate(queries) if query.forced is not None}
    if forced:
        rows = upload(list(forced), scores.device)
        scores.index_fill_(0, rows, -torch.inf)
        scores.view(-1).index_fill_(0, rows * scores.shape[1] + upload(list(forced.values()), scores.device), 0)


def _apply_grammars(scores: Tensor, queries: Sequence[Query]) -> None:
    masks = {row: query.allowed for row, query in enumerate(queries) if query.allowed}
    if not masks:
        return
    packed = np.zeros((len(queries), -(-scores.shape[1] // 8)), np.uint8)
    for row, mask in masks.items():
        packed[row] = ~np.frombuffer(mask, np.uint8, count=packed.shape[1])
    forbidden = upload(_BITS, scores.device).index_select(0, upload(packed, scores.device).flatten().int())
    scores.masked_fill_(forbidden.view(len(queries), -1)[:, : scores.shape[1]], -torch.inf)
