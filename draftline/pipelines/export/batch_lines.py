"""A job's rows as the lines of an OpenAI Batch result file."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from draftline.decoding.types import Candidate, Result
from draftline.engine.table import CANDIDATE_COLUMNS
from draftline.models.checkpoint import Checkpoint
from draftline.openai_format import CHAT_URL, Call, Reply, Vocabulary, batch_call, parse_body
from draftline.pipelines.export.json_lines import Line
from draftline.pipelines.input.plan import Unit
from draftline.pipelines.store.manifest import Manifest
from draftline.pipelines.tools.trajectory import PER_TOKEN


class BatchLines:
    """Makes the lines. The same job always gives the same file."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._config = manifest, manifest.config
        self._created = int(datetime.fromisoformat(manifest.created_at).timestamp())
        # Rows that came from no Batch file are answered as chat requests with the job's settings.
        self._plain_call = parse_body(CHAT_URL, {"messages": [{}]}, self._config.decoding)

    def of(self, unit: Unit, rows: Iterable[Line]) -> Iterator[Line]:
        from_batch_file = self._manifest.reads_batch(unit)
        for row_id, group in itertools.groupby(rows, lambda row: row["id"]):
            candidates = list(map(_as_one_reply, group))
            first = candidates[0]
            key = hashlib.sha256(f"{self._manifest.job_id}{row_id}".encode()).hexdigest()[:32]
            line = {"id": f"batch_req_{key}", "custom_id": row_id, "response": None, "error": None}
            if first["error_code"]:
                yield line | {"error": {"code": first["error_code"], "message": first["error_message"]}}
                continue
            call = batch_call(first["input"], self._config.decoding) if from_batch_file else self._plain_call
            if self._config.model.api:
                body = self._remote_body(call, candidates, key)
                yield line | {"response": {"status_code": 200, "request_id": f"req_{key}", "body": body}}
                continue
            result = Result(
                row_id,
                [Candidate(**{name: row[name] for name in CANDIDATE_COLUMNS if name in row}) for row in candidates],
            )
            reply = Reply(call, self._config.model.name, self._vocabulary(call), key=key, created=self._created)
            yield line | {"response": {"status_code": 200, "request_id": f"req_{key}", "body": reply.body([result])}}

    def _remote_body(self, call: Call, rows: list[Line], key: str) -> Line:
        """From a model behind a URL there is text and the server's counts, but no tokenizer to spell tokens with."""
        no_tokens: Line = {
            "token_ids": [],
            "token_logprobs": [],
            "prompt_token_ids": [],
            "top_token_ids": None,
            "score": 0,
        }
        candidates = [Candidate(**{name: row[name] for name in CANDIDATE_COLUMNS} | no_tokens) for row in rows]
        call = replace(call, logprobs=None, echo=call.echo and isinstance(call.prompts[0], str))
        reply = Reply(call, self._config.model.name, Vocabulary(None), key=key, created=self._created)
        body = reply.body([Result(rows[0]["id"], candidates)])
        for choice, row in zip(body["choices"], rows, strict=True):
            choice |= {"token_ids": row["token_ids"], "score": row["score"]}
        prompt, completion = rows[0]["prompt_tokens"] or 0, sum(row["completion_tokens"] or 0 for row in rows)
        body["usage"] = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return body

    def _vocabulary(self, call: Call) -> Vocabulary:
        """Only logprobs and `echo` need the tokenizer, so most exports work without the model."""
        return self._spellings if call.echo or call.logprobs is not None else Vocabulary(None)

    @cached_property
    def _spellings(self) -> Vocabulary:
        return Vocabulary(Checkpoint.open(self._config.model).tokenizer)


def _as_one_reply(row: Line) -> Line:
    """A run of tools as one reply with only the answer. Its calls would read as ones that the client must run."""
    if not row.get("turns"):
        return row
    if logprobs := row["token_logprobs"]:  # the tokens of the tools' results have none, and were not generated
        written = [logprob is not None for logprob in logprobs]
        row = row | {
            name: row[name] and list(itertools.compress(row[name], written)) for name in ("token_ids", *PER_TOKEN)
        }
    return row | {"tool_calls": None, "finish_reason": "stop" if row["finish_reason"] == "stop" else "length"}
