"""The Parquet parts, and the totals that each carries in its footer."""

import hashlib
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

FORMAT_VERSION = 3
CANDIDATE_ERRORS = ("expression_error", "function_error")
"""The errors that a candidate can have while its siblings stay sound."""
FOOTER_BYTES = 2**16
"""This much of a part's end usually holds its whole footer."""
_FOOTER_KEY = b"draftline"
_COUNTERS = ("errors", "finish_reasons", "drop_reasons", "not_reused")


class Totals(BaseModel):
    """`rows` and `errors` count the rows that a step read. A prompt counts once, however many candidates it has."""

    rows: int = 0
    errors: dict[str, int] = {}
    prompt_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    verified_steps: int = 0
    reused_tokens: int = 0
    """Those of `generated_tokens` that were copied from another job, and so took no step."""
    paid_tokens: int = 0
    """What a server has counted for this part, with the replies that failed or were replaced."""
    not_reused: dict[str, int] = {}
    """The rows that `--reuse` could not copy, by the reason."""
    # The rest count output rows.
    finish_reasons: dict[str, int] = {}
    drop_reasons: dict[str, int] = {}
    candidates: int = 0
    kept: int = 0
    reused: int = 0
    expression_errors: int = 0

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @property
    def has_errors(self) -> bool:
        return bool(self.errors or self.expression_errors)

    def __add__(self, other: "Totals") -> "Totals":
        sums = {name: value + getattr(other, name) for name, value in self if name not in _COUNTERS}
        counts = {name: Counter(getattr(self, name)) + Counter(getattr(other, name)) for name in _COUNTERS}
        return Totals(**sums, **counts)

    @classmethod
    def of(cls, part: pa.Table, *, branches: bool, generates: bool) -> "Totals":
        """All that a part's rows tell, which leaves out speculation and reuse.

        With `branches`, each row that the step read gave all the candidates of one id. Only a step that `generates`
        counts tokens, since the others hand on replies that are counted already.
        """
        first = pc.equal(part["index"], 0).to_numpy() if branches else np.ones(len(part), bool)
        has_sound = np.bincount(np.cumsum(first) - 1, pc.is_null(part["error_code"]).to_numpy()) > 0
        totals = cls(
            rows=int(first.sum()),
            errors=_counts(part["error_code"].filter(first).filter(~has_sound)),
            drop_reasons=_counts(part["drop_reason"]),
            candidates=len(part) - _total(pc.equal(part["finish_reason"], "error")),
            kept=_total(part["kept"]),
            expression_errors=_total(pc.is_in(part["error_code"], pa.array(CANDIDATE_ERRORS))),
        )
        if generates:
            totals.prompt_tokens = _total(part["prompt_tokens"].filter(first))
            totals.generated_tokens = _total(part["completion_tokens"])
            totals.finish_reasons = _counts(part["finish_reason"])
        return totals


class Footer(BaseModel):
    format_version: int = 2
    """Formats 1 and 2 did not say. `migrations` tells them apart by their columns."""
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
    """That of the parts which these rows came from. Once it differs, this part is out of date."""
    kernel_paths: list[str] = []
    """The devices and kernels that generated its rows, copied ones too. Rows from two of them may differ in bits."""
    reproducible: bool = True
    """Whether all of those kernels keep a row independent of its batch. An engine may fall back to some that do not."""
    context_length: int | None = None
    """The engine's, which a backend may have cut to fit its memory."""


def joined_digest(digests: Sequence[str]) -> str:
    """The `parent_digest` of a part that was made from parts with these digests."""
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()[:32]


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
    return {each["values"]: each["counts"] for each in pc.value_counts(column.drop_null()).to_pylist()}


def _total(column: pa.ChunkedArray) -> int:
    return int(pc.sum(column).as_py() or 0)
