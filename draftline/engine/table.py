"""Results as an Arrow table: the columns of a job's output."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from draftline.decoding.types import Result

RESULT_COLUMNS = pa.schema(
    {
        "id": pa.string(),
        "index": pa.int32(),
        "text": pa.string(),
        "reasoning": pa.string(),
        "content": pa.string(),
        "tool_calls": pa.list_(pa.struct({"name": pa.string(), "arguments": pa.string()})),
        "turns": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "token_logprobs": pa.list_(pa.float32()),
        "sampling_logprobs": pa.list_(pa.float32()),
        "logprob": pa.float64(),
        "score": pa.float64(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int32(),
        "completion_tokens": pa.int32(),
        "prompt_messages": pa.string(),
        "prompt_options": pa.string(),
        "prompt_token_ids": pa.list_(pa.int32()),
        "prompt_logprobs": pa.list_(pa.float32()),
        "top_token_ids": pa.list_(pa.list_(pa.int32())),
        "top_logprobs": pa.list_(pa.list_(pa.float32())),
        "error_code": pa.string(),
        "error_message": pa.string(),
    }
)
_OF_RESULT = ("prompt_messages", "prompt_options", "error_code", "error_message")
CANDIDATE_COLUMNS = tuple(name for name in RESULT_COLUMNS.names if name not in _OF_RESULT)


def results_table(results: Sequence[Result], inputs: pa.Array | None = None) -> pa.Table:
    """One row for each candidate or error. `inputs` has one entry for each result, and becomes the column `input`."""
    owners, rows = [], []
    for position, result in enumerate(results):
        shared = {name: _storable(getattr(result, name)) for name in _OF_RESULT}
        failure = {"id": result.id, "index": 0, "finish_reason": "error"}
        # `vars` leaves a candidate's top tokens as arrays.
        for row in [failure] if result.error_code else map(vars, result.candidates):
            owners.append(position)
            rows.append(row | shared)
    table = pa.table(
        {field.name: _column([row.get(field.name) for row in rows], field.type) for field in RESULT_COLUMNS}
    )
    return table if inputs is None else table.append_column("input", inputs.take(pa.array(owners, pa.int64())))


def _column(values: list[Any], kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if not any(isinstance(value, np.ndarray) for value in values):
        return pa.array(values, kind)
    return pa.chunked_array(
        [_matrix(value) if isinstance(value, np.ndarray) else pa.array([value], kind) for value in values], kind
    )


def _matrix(values: np.ndarray) -> pa.Array:
    """One cell that holds `values` [positions, top], without a copy."""
    starts = np.arange(len(values) + 1, dtype=np.int32) * np.int32(values.shape[-1])
    return pa.ListArray.from_arrays([0, len(values)], pa.ListArray.from_arrays(starts, pa.array(values.ravel())))


def _storable(message: str | None) -> str | None:
    """Escapes the lone surrogates that a message may quote, which Arrow cannot hold."""
    return message and message.encode(errors="backslashreplace").decode()
