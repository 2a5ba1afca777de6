"""`draftline export`: a job's parts as one JSON Lines file, in input order."""

import base64
import contextlib
import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any

from draftline.console import say
from draftline.decoding.types import Candidate, Result
from draftline.errors import DraftlineError, RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.openai_format import CHAT_URL, Call, Reply, Vocabulary, parse_body
from draftline.openai_format.logprobs import finite
from draftline.pipelines.input.rows import batch_call
from draftline.pipelines.input.schema import json_columns
from draftline.pipelines.output.folder import OutputFolder
from draftline.pipelines.output.manifest import Manifest, Unit
from draftline.pipelines.output.parts import CANDIDATE_COLUMNS
from draftline.pipelines.output.report import JobReport
from draftline.pipelines.storage import Location

Line = dict[str, Any]


def export_results(output: str, to: str, file_format: str) -> None:
    folder, target = OutputFolder.open(output), Location.parse(to)
    if f"{target}/".startswith(f"{folder.location}/"):
        raise RefusedError(f"{target} is inside the job's folder, which must hold only parts; export elsewhere")
    if str(target) in folder.manifest.config.input.paths:
        raise RefusedError(f"{target} is the job's input; export elsewhere")
    inventory = folder.inventory()
    batch = _BatchLines(folder.manifest) if file_format == "openai-batch" else None
    count = 0
    with target.writing() as file:
        for unit in inventory.done:
            rows = _read_rows(folder, unit)
            for line in batch.of(unit, rows) if batch else rows:
                file.write(_encode(line))
                count += 1
    report = JobReport.of(folder, inventory)
    if report.rows_done < report.rows_total:
        raise DraftlineError(
            f"the job is incomplete, so {target} holds only {report.rows_done:,} of {report.rows_total:,} input rows; "
            "finish the job and export again"
        )
    say(f"Wrote {count:,} lines to {target}")


def _read_rows(folder: OutputFolder, unit: Unit) -> list[Line]:
    rows: list[Line] = folder.read_part(unit).to_pylist(maps_as_pydicts="lossy")
    for name in json_columns(folder.manifest.plan.columns()):
        for row in rows:
            if row["input"] and row["input"][name] is not None:
                row["input"][name] = json.loads(row["input"][name])
    return rows


class _BatchLines:
    """Writes the lines of an OpenAI Batch result file. The same job always gives the same file."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._config = manifest, manifest.config
        self._created = int(datetime.fromisoformat(manifest.created_at).timestamp())
        # Rows that came from no Batch file are answered as chat requests with the job's settings.
        self._plain_call = parse_body(CHAT_URL, {"messages": [{}]}, self._config.decoding)

    def of(self, unit: Unit, rows: list[Line]) -> Iterator[Line]:
        from_batch_file = self._manifest.plan.files[unit.file].format == "openai-batch"
        for row_id, group in itertools.groupby(rows, lambda row: row["id"]):
            candidates = list(group)
            first = candidates[0]
            key = hashlib.sha256(f"{self._manifest.job_id}{row_id}".encode()).hexdigest()[:32]
            line = {"id": f"batch_req_{key}", "custom_id": row_id, "response": None, "error": None}
            if first["error_code"]:
                yield line | {"error": {"code": first["error_code"], "message": first["error_message"]}}
                continue
            call = batch_call(first["input"], self._config.decoding) if from_batch_file else self._plain_call
            result = Result(
                row_id, [Candidate(**{name: row[name] for name in CANDIDATE_COLUMNS}) for row in candidates]
            )
            reply = Reply(call, self._config.model.name, self._vocabulary(call), key=key, created=self._created)
            yield line | {"response": {"status_code": 200, "request_id": f"req_{key}", "body": reply.body([result])}}

    def _vocabulary(self, call: Call) -> Vocabulary:
        """Only logprobs and `echo` need the tokenizer, so most exports work without the model."""
        return self._spellings if call.echo or call.logprobs is not None else Vocabulary(None)

    @cached_property
    def _spellings(self) -> Vocabulary:
        return Vocabulary(Checkpoint.open(self._config.model).tokenizer)


def _encode(line: Line) -> bytes:
    with contextlib.suppress(ValueError):
        return f"{json.dumps(line, ensure_ascii=False, allow_nan=False, default=_as_text)}\n".encode()
    return f"{json.dumps(_as_json(line), ensure_ascii=False, default=_as_text)}\n".encode()


def _as_json(value: Any) -> Any:
    """JSON has no infinity or NaN. Minus infinity, a possible logprob, is written as OpenAI writes it."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return finite(value) if value < 0 else None
    return value


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)
