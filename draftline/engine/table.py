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
_FAILURE = dict.fromkeys(CANDIDATE_COLUMNS) | {"index": 0, "finish_reason": "error"}


def results_table(results: Sequence[Result], inputs: pa.Array | None = None) -> pa.Table:
    """One row for each candidate or error. `inputs` has one entry for each result, and becomes the column `input`."""
    owners: list[int] = []
    rows: list[dict[str, Any]] = []
    for position, result in enumerate(results):
        # `vars` leaves a candidate's top tokens as arrays.
        for row in [_FAILURE | {"id": result.id}] if result.error_code else map(vars, result.candidates):
            owners.append(position)
            rows.append(row)
    columns = {name: [row[name] for row in rows] for name in CANDIDATE_COLUMNS}
    columns |= {name: [_storable(getattr(results[owner], name)) for owner in owners] for name in _OF_RESULT}
    table = pa.table({field.name: _column(columns[field.name], field.type) for field in RESULT_COLUMNS})
    return table if inputs is None else table.append_column("input", inputs.take(pa.array(owners, pa.int64())))


def _column(values: list[Any], kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if not pa.types.is_list(kind) or np.ndarray not in set(map(type, values)):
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
