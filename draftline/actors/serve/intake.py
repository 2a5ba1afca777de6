"""From a request body to engine requests, within the endpoint's limits."""

import secrets
from dataclasses import replace
from typing import Any

from draftline.configs import DecodingConfig, JobConfig, ServeConfig
from draftline.decoding.types import Candidate, Request, Result
from draftline.engine.backends import ResolvedSettings
from draftline.engine.prompts import PromptEncoder, is_token_list
from draftline.errors import RefusedError, RowError
from draftline.openai_format import ApiError, Call, Vocabulary, parse_body

_CODE_AT_OPENAI = {"prompt_too_long": "context_length_exceeded"}
_CALLERS_FAULT = {"invalid_row", "prompt_too_long", "request_too_large", "grammar_error"}


class Intake:
    def __init__(self, config: JobConfig, resolved: ResolvedSettings) -> None:
        self.model_name = config.serve.model_name or config.model.name
        self._config = config
        self._resolved = resolved
        checkpoint = resolved.checkpoint
        truncate = config.input.on_too_long == "truncate"
        self._text_encoder = PromptEncoder(checkpoint, truncate=truncate)
        self._chat_encoder = PromptEncoder(checkpoint, chat="auto", system=config.input.system, truncate=truncate)
        self.max_length = checkpoint.max_length
        self.vocabulary = Vocabulary(checkpoint.tokenizer)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model_name):
            message = f"the model {name!r} is not served here; use {self.model_name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def read(self, url: str, body: Any) -> Call:
        # Under 2**53, so that JavaScript can send the seed back unchanged.
        call = parse_body(url, body, self._config.decoding.model_copy(update={"seed": secrets.randbits(53)}))
        self.check_model(call.model)
        limits = self._config.serve
        check_width(call.decoding, limits)
        logprobs_field = "top_logprobs" if "top_logprobs" in call.fields else "logprobs"
        _at_most(call.logprobs or 0, logprobs_field, limits, "max_top_logprobs")
        _at_most(len(call.prompts), "prompt", limits, "queue_limit", what="the number of prompts")
        if isinstance(call.continuation, list) and not is_token_list(call.continuation):
            _at_most(len(call.continuation), "continuation", limits, "max_n", what="the number of continuations")
        return call

    def prepare(self, call: Call) -> list[Request | Result]:
        """For each prompt, what the engine must run, or its result if that needs no model. May take a while."""
        try:
            self._resolved.check(call.decoding)
        except RefusedError as error:
            raise call.refusal(error) from None
        rows = []
        for row in range(len(call.prompts)):
            try:
                rows.append(self._prepare_row(call, row))
            except RowError as error:
                raise row_failure(call, row, error.code, error.message) from None
        return rows

    def _prepare_row(self, call: Call, row: int) -> Request | Result:
        encoder = self._chat_encoder if call.chat else self._text_encoder
        row_id, tokens = call.row_ids[row], encoder.encode(call.prompts[row])
        if call.scores_prompt and len(tokens) == 1:  # nothing predicts a first token
            return Result(
                row_id, [Candidate(row_id, 0, "", [], [], None, 0.0, 0.0, "scored", tokens)], prompt_token_ids=tokens
            )
        request = encoder.request(row_id, tokens, call.decoding, call.continuation)
        # A prompt's logprobs come only with the result, and they must be sent first.
        return replace(request, stream=call.stream and not call.decoding.prompt_logprobs)


def check_width(decoding: DecodingConfig, limits: ServeConfig) -> None:
    _at_most(decoding.n, "n", limits, "max_n")
    if decoding.strategy == "beam":
        _at_most(decoding.num_beams, "num_beams", limits, "max_beams")


def row_failure(call: Call, row: int, code: str, message: str) -> ApiError:
    where = f"prompt {row}: " if len(call.prompts) > 1 else ""
    if code not in _CALLERS_FAULT:
        return ApiError(where + message, status=500, code=code)
    prompt_field = "messages" if call.chat else "prompt"
    named = (word for word in message.replace(":", " ").split() if word in call.fields and word != "model")
    param = prompt_field if code == "prompt_too_long" else next(named, prompt_field)
    return ApiError(where + message, param, code=_CODE_AT_OPENAI.get(code, code))


def _at_most(value: int, param: str, limits: ServeConfig, setting: str, what: str | None = None) -> None:
    limit = getattr(limits, setting)
    if value > limit:
        raise ApiError(f"{what or param} is {value}, but this server allows {limit} (serve.{setting})", param)
