"""The Parquet parts: their columns, and the totals that each carries in its footer."""

import io
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from draftline.decoding.types import Result

_CANDIDATE_COLUMNS = pa.schema(
    {
        "id": pa.string(),
        "index": pa.int32(),
        "text": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "token_logprobs": pa.list_(pa.float32()),
        "sampling_logprobs": pa.list_(pa.float32()),
        "logprob": pa.float64(),
        "score": pa.float64(),
        "finish_reason": pa.string(),
        "prompt_token_ids": pa.list_(pa.int32()),
        "prompt_logprobs": pa.list_(pa.float32()),
        "top_token_ids": pa.list_(pa.list_(pa.int32())),
        "top_logprobs": pa.list_(pa.list_(pa.float32())),
    }
)
CANDIDATE_COLUMNS = tuple(_CANDIDATE_COLUMNS.names)
_FOOTER_KEY = b"draftline"


class Totals(BaseModel):
    """`rows` and `errors` count input rows. A prompt counts once, however many candidates it has."""

    rows: int = 0
    errors: dict[str, int] = {}
    prompt_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    verified_steps: int = 0

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    def __add__(self, other: "Totals") -> "Totals":
        sums = {name: value + getattr(other, name) for name, value in self if name != "errors"}
        return Totals(errors=Counter(self.errors) + Counter(other.errors), **sums)

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Totals":
        candidates = [candidate for result in results for candidate in result.candidates]
        return cls(
            rows=len(results),
            errors=Counter(result.error_code for result in results if result.error_code),
            prompt_tokens=sum(len(result.candidates[0].prompt_token_ids) for result in results if result.candidates),
            generated_tokens=sum(len(each.token_ids) for each in candidates if each.finish_reason != "scored"),
            drafted_tokens=sum(result.drafted_tokens for result in results),
            accepted_tokens=sum(result.accepted_tokens for result in results),
            verified_steps=sum(result.verified_steps for result in results),
        )

    def without_errors(self) -> "Totals":
        return self.model_copy(update={"rows": self.rows - self.failed, "errors": {}})


class Footer(BaseModel):
    job_id: str
    unit: int
    totals: Totals


def results_table(results: Sequence[Result], inputs: pa.StructArray) -> pa.Table:
    """One row for each candidate or error. `inputs` has one entry for each result."""
    owners, rows = [], []
    for position, result in enumerate(results):
        failure = {"id": result.id, "index": 0, "finish_reason": "error"}
        for row in [failure] if result.error_code else map(vars, result.candidates):
            owners.append(position)
            rows.append(row)
    columns = {field.name: pa.array([row.get(field.name) for row in rows], field.type) for field in _CANDIDATE_COLUMNS}
    for name in ("error_code", "error_message"):
        columns[name] = pa.array([_storable(getattr(results[position], name)) for position in owners], pa.string())
    return pa.table(columns | {"input": inputs.take(pa.array(owners, pa.int64()))})


def encode_part(table: pa.Table, footer: Footer) -> bytes:
    sink = io.BytesIO()
    with pq.ParquetWriter(sink, table.schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_FOOTER_KEY: footer.model_dump_json()})
    return sink.getvalue()


def decode_part(data: bytes, columns: Sequence[str] | None = None) -> pa.Table:
    part = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    return part.read(columns, use_threads=False).replace_schema_metadata()


def decode_footer(tail: bytes) -> Footer | None:
    """From a part's last bytes. None if they are not a whole footer of ours."""
    try:
        return Footer.model_validate_json(pq.read_metadata(pa.BufferReader(tail)).metadata[_FOOTER_KEY])
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
        return None


def _storable(message: str | None) -> str | None:
    """A message may quote text that is not valid Unicode."""
    return message and message.encode(errors="backslashreplace").decode()
