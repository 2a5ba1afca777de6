"""Answers a step's queries: logits a chunk at a time, then one transfer to the host."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from draftline.configs import DecodingConfig
from draftline.decoding import sampler
from draftline.decoding.noise import streams
from draftline.decoding.processors import apply_processors, has_processors
from draftline.decoding.query import Kind, Query
from draftline.decoding.sequence import compact_top
from draftline.devices import upload
from draftline.engine.checks import numerical_error
from draftline.errors import RowError
from draftline.models.kernels.cuda import require_triton_target, warn_on_failure

_CHUNK_LOGITS = {"cpu": 4 << 20, "cuda": 64 << 20}
_MIN_CHUNK_ROWS = 48  # fewer would spend the time reading the LM head


def sampler_for(device: torch.device) -> ModuleType:
    if device.type != "cpu":
        return _gpu_sampler(device)
    from draftline.engine.native.picking import cpu_sampler

    return cpu_sampler


def has_invariant_sampler(device: torch.device) -> bool:
    """False after a fall back to PyTorch's, with which a row can depend on its batch."""
    return sampler_for(device) is not sampler


@cache
def _gpu_sampler(device: torch.device) -> ModuleType:
    with warn_on_failure(
        f"the Triton sampler cannot be used on {device}, so a slower PyTorch one will run, "
        "with which a row can depend on its batch"
    ):
        from draftline.engine.native.picking import triton_sampler

        require_triton_target(device)
        triton_sampler.check(device)
        return triton_sampler
    return sampler


class Picker:
    def __init__(self, logits: Callable[[Tensor], Tensor], vocab_size: int, device: torch.device) -> None:
        self._logits = logits
        self._device = device
        self._sampler = sampler_for(device)
        self._topk = self._sampler.topk if device.type == "cpu" else sampler.stable_topk
        self._chunk_rows = max(_MIN_CHUNK_ROWS, _CHUNK_LOGITS.get(device.type, 0) // vocab_size)

    def answer(self, hidden: Tensor, asked: Sequence[tuple[int, Query]]) -> None:
        """Fill in the queries. Each comes with its row of `hidden` [T, hidden]."""
        if not asked:
            return
        asked = sorted(asked, key=lambda pair: pair[1].kind)
        groups: list[tuple[list[Query], list[Tensor]]] = []
        size = math.ceil(len(asked) / math.ceil(len(asked) / self._chunk_rows))
        for start in range(0, len(asked), size):
            rows, queries = zip(*asked[start : start + size], strict=True)
            logits = self._logits(hidden[upload(rows, self._device)])
            for _, members in groupby(queries, key=lambda query: query.kind):
                group = list(members)
                groups.append((group, self._evaluate(logits[: len(group)], group)))
                logits = logits[len(group) :]
        tensors = [tensor for _, results in groups for tensor in results]
        host = torch.cat([tensor.flatten().double() for tensor in tensors]).cpu().split([t.numel() for t in tensors])
        tables = iter([part.view(tensor.shape).numpy() for part, tensor in zip(host, tensors, strict=True)])
        for group, results in groups:
            columns = [next(tables) for _ in results]
            for answer in zip(group, *(column.tolist() for column in columns[:3]), *columns[3:], strict=True):
                _record(*answer)

    def _evaluate(self, logits: Tensor, queries: list[Query]) -> list[Tensor]:
        """Answers queries of one kind.

        Returns their tokens, and those tokens' own and processed log-probabilities, each [R, width]. If any query wants
        them, the model's best tokens and their log-probabilities follow.
        """
        normaliser = self._sampler.log_normaliser(logits)[:, None]
        kind, processed = queries[0].kind, any(map(has_processors, queries))
        if kind == Kind.SCORE:
            tokens = upload([query.target for query in queries], self._device)[:, None]
            chosen = torch.zeros_like(normaliser)
        elif kind == Kind.SAMPLE:
            scores = logits.clone() if processed else logits
            if processed:
                apply_processors(scores, queries)
            tokens, chosen = (part[:, None] for part in self._sampler.sample(scores, _sampling_params(queries)))
        else:
            scores = logits - normaliser  # as in transformers, beams' processors act on log-probabilities
            apply_processors(scores, queries)
            chosen, tokens = self._topk(scores, min(max(query.width for query in queries), logits.shape[1]))
        results = [tokens, logits.gather(1, tokens) - normaliser, chosen]
        top = max(query.request.decoding.top_logprobs for query in queries)
        if top:
            top_logits, top_tokens = self._topk(logits, min(top, logits.shape[1]))
            results += [top_tokens, top_logits - normaliser]
        return results


def sampling_params(decodings: list[DecodingConfig], keys: list[int], positions: list[int]) -> sampler.SamplingParams:
    """Gathers the settings and noise of rows with these keys, at `positions` that count generated tokens from 0."""
    settings = np.array([(d.temperature, d.top_k, d.top_p, d.min_p) for d in decodings], np.float64).T.copy()
    return sampler.SamplingParams._make([*settings, streams(keys, positions)])


def _sampling_params(queries: list[Query]) -> sampler.SamplingParams:
    return sampling_params(
        [query.request.decoding for query in queries],
        [query.key for query in queries],
        [query.position + 1 - len(query.request.prompt_token_ids) for query in queries],
    )


def _record(
    query: Query,
    tokens: list[float],
    logprobs: list[float],
    processed: list[float],
    top_tokens: Sequence[float] = (),
    top_logprobs: Sequence[float] = (),
) -> None:
    top = query.request.decoding.top_logprobs
    query.tokens, query.logprobs, query.processed_logprobs = tokens, logprobs, processed
    query.top = compact_top(top_tokens[:top], top_logprobs[:top]) if top else ()
    if math.isnan(logprobs[0]):
        query.error = numerical_error()
    elif math.isnan(processed[0]) and not query.error:
        query.error = RowError("no_token_allowed", "the bans, biases and constraints together leave no possible token")
