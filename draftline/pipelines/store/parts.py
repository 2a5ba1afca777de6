"""The Parquet parts, and the totals that each carries in its footer."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from draftline.pipelines.input.schema import json_columns
from draftline.prompts.arrow_records import FromJson, record_values

EXPRESSION_ERROR = "expression_error"
"""The one error that a candidate can have while its siblings stay sound."""
_FOOTER_KEY = b"draftline"
_COUNTERS = ("errors", "finish_reasons")


class Totals(BaseModel):
    """`rows` and `errors` count input rows. A prompt counts once, however many candidates it has."""

    rows: int = 0
    errors: dict[str, int] = {}
    prompt_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    verified_steps: int = 0
    # The rest count output rows.
    finish_reasons: dict[str, int] = {}
    kept: int = 0
    reused: int = 0
    expression_errors: int = 0

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    def __add__(self, other: "Totals") -> "Totals":
        sums = {name: value + getattr(other, name) for name, value in self if name not in _COUNTERS}
        counts = {name: Counter(getattr(self, name)) + Counter(getattr(other, name)) for name in _COUNTERS}
        return Totals(**sums, **counts)

    @classmethod
    def of(cls, part: pa.Table) -> "Totals":
        """All that a part's rows tell, which leaves out speculation and reuse."""
        first = pc.equal(part["index"], 0).to_numpy()
        sound = pc.is_null(part["error_code"]).to_numpy()
        has_sound = np.bincount(np.cumsum(first) - 1, sound) > 0
        generated = pc.not_equal(part["finish_reason"], "scored")
        return cls(
            rows=int(first.sum()),
            errors=_counts(part["error_code"].filter(first).filter(~has_sound)),
            prompt_tokens=_total(pc.list_value_length(part["prompt_token_ids"]).filter(first)),
            generated_tokens=_total(pc.list_value_length(part["token_ids"]).filter(generated)),
            finish_reasons=_counts(part["finish_reason"]),
            kept=_total(part["kept"]) if "kept" in part.column_names else int(sound.sum()),
            expression_errors=_total(pc.equal(part["error_code"], EXPRESSION_ERROR)),
        )


class Footer(BaseModel):
    job_id: str
    unit: int
    totals: Totals
    started: float = 0.0
    ended: float = 0.0
    """When the part was under way, in seconds since the epoch. Format 1 has neither."""
    waited: float = 0.0
    """How much of that it spent between rounds of `until`, while other parts had their turn."""
    digest: str = ""
    """Of what a step's part hands on to later steps."""
    parent_digest: str = ""
    """That of the part which these rows came from. Once it differs, this part is out of date."""


def encode_part(table: pa.Table, footer: Footer) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_FOOTER_KEY: footer.model_dump_json()})
    return bytes(sink.getvalue())


def decode_part(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    part = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    table = part.read(columns, use_threads=False).replace_schema_metadata()
    if len(table) != part.metadata.num_rows:
        raise pa.ArrowInvalid("it holds fewer rows than its footer says")
    return table


def decode_footer(tail: bytes) -> Footer | None:
    """From a part's last bytes. None if they are not a whole footer of ours."""
    try:
        return Footer.model_validate_json(pq.read_metadata(pa.BufferReader(tail)).metadata[_FOOTER_KEY])
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        return None


def input_values(inputs: pa.Array | pa.ChunkedArray, schema: pa.Schema) -> list[dict[str, Any]]:
    """An `input` column's records, with JSON text turned back into its value. One that was never parsed is empty."""
    records = [record or {} for record in record_values(inputs)]
    for name in json_columns(schema):
        for record in records:
            if record.get(name) is not None:
                record[name] = json.loads(record[name], object_hook=FromJson)
    return records


def _counts(column: pa.ChunkedArray) -> dict[str, int]:
    return {each["values"]: each["counts"] for each in pc.value_counts(column).to_pylist()}


def _total(column: pa.ChunkedArray) -> int:
    return int(pc.sum(column).as_py() or 0)
