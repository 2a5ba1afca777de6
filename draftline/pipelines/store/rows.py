"""The one form of a row: the columns that the input and every step give."""

import pyarrow as pa
import pyarrow.compute as pc

from draftline.engine.table import RESULT_COLUMNS

VERDICT_COLUMNS = ("root_id", "kept", "drop_reason")
"""A plain job stores none of these, since they follow from its `id` and `error_code`."""
FIXED_COLUMNS = (*RESULT_COLUMNS.names, "input", *VERDICT_COLUMNS)
CARRIED_COLUMNS = (
    *("id", "index", "text", "reasoning", "content", "tool_calls", "turns"),
    *("logprob", "score", "finish_reason", "prompt_messages", "prompt_options"),
)
"""What later steps see of a candidate, with the step's own columns. Every descendant would repeat its token lists."""
UNFINISHED = {"length": "cut_off", "max_turns": "max_turns"}
"""The `finish_reason` of each kind of reply that did not reach its end, with the `drop_reason` that it gets."""


def row_schema(inputs: pa.Schema) -> pa.Schema:
    """The rows that a step reads. It adds the columns of its kind, the user's, `kept` and `drop_reason`."""
    return pa.schema([*RESULT_COLUMNS, ("input", input_type(inputs)), ("root_id", pa.string())])


def input_type(inputs: pa.Schema) -> pa.StructType:
    """`input` holds the source row's columns, then one struct for each step that the row came through."""
    return pa.struct([field.remove_metadata() for field in inputs])


def filled(columns: dict[str, pa.Array | pa.ChunkedArray], schema: pa.Schema) -> pa.Table:
    """A table of `schema`, with nulls in the columns that are not given."""
    rows = len(columns["id"])
    arrays = [columns[field.name] if field.name in columns else pa.nulls(rows, field.type) for field in schema]
    return pa.table(arrays, schema=schema)


def candidate_ids(rows: pa.Table) -> pa.ChunkedArray:
    """`id/index`, which tells a row from its siblings."""
    return pc.binary_join_element_wise(rows["id"], rows["index"].cast(pa.string()), "/")


def is_unfinished(finish_reasons: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.is_in(finish_reasons, pa.array(UNFINISHED))


def with_plain_verdicts(table: pa.Table) -> pa.Table:
    """A plain job keeps every row that has no error."""
    verdicts = (table["id"], pc.is_null(table["error_code"]), table["error_code"])
    return pa.table([*table.columns, *verdicts], [*table.column_names, *VERDICT_COLUMNS])
