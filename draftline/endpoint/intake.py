"""From a request body to engine requests, within the endpoint's limits."""

import logging
import secrets
from dataclasses import replace
from typing import Any

from draftline.configs import DecodingConfig, ServeConfig, Settings
from draftline.decoding.types import Candidate, Request, Result
from draftline.engine.backends import ResolvedSettings
from draftline.errors import RefusedError, RowError, shortened
from draftline.openai_format import ApiError, Call, Vocabulary, parse_body
from draftline.prompts.chat.replies import ReplyParser
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.shapes import is_token_list

_CODE_AT_OPENAI = {"prompt_too_long": "context_length_exceeded"}
_CALLERS_FAULT = {"invalid_row", "prompt_too_long", "request_too_large", "grammar_error"}


class Intake:
    def __init__(self, config: Settings, resolved: ResolvedSettings) -> None:
        self.model_name = config.serve.model_name or config.model.name
        self._config = config
        self._resolved = resolved
        checkpoint = resolved.checkpoint
        self._text_encoder = PromptEncoder.of(checkpoint, config.input, verbatim=True)
        # Messages always get the template. `input.chat: false` only lets a model that is refused for chat start, to
        # answer completions.
        chat = False if config.input.chat is False and config.input.system is None else "auto"
        self._chat_encoder = PromptEncoder.of(checkpoint, config.input.model_copy(update={"chat": chat}))
        self._noted: set[str] = set()
        self.replies = ReplyParser(checkpoint)
        self.max_length = checkpoint.max_length
        self.vocabulary = Vocabulary(checkpoint.tokenizer)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.model_name):
            message = f"the model {shortened(name, 100)!r} is not served here; use {self.model_name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def read(self, url: str, body: Any) -> Call:
        # Under 2**53, so that JavaScript can send the seed back unchanged.
        base, limits = self._config.decoding.model_copy(update={"seed": secrets.randbits(53)}), self._config.serve
        call = parse_body(url, body, base)
        self.check_model(call.model)
        check_width(call.decoding, limits)
        logprobs_field = "top_logprobs" if "top_logprobs" in call.fields else "logprobs"
        _at_most(call.logprobs or 0, logprobs_field, limits, "max_top_logprobs")
        _at_most(len(call.prompts), "prompt", limits, "queue_limit", what="the number of prompts")
        if isinstance(call.continuation, list) and not is_token_list(call.continuation):
            _at_most(len(call.continuation), "continuation", limits, "max_n", what="the number of continuations")
        return call

    def prepare(self, call: Call) -> list[Request | Result]:
        """Returns for each prompt what the engine must run, or its result if that needs no model. May take a while."""
        try:
            self._resolved.check(call.decoding)
        except RefusedError as error:
            raise call.refusal(error) from None
        rows = []
        for row in range(len(call.prompts)):
            try:
                rows.append(self._prepare_row(call, row))
            except RowError as error:
                raise row_failure(call, row, error) from None
        return rows

    def _prepare_row(self, call: Call, row: int) -> Request | Result:
        encoder = self._chat_encoder if call.chat else self._text_encoder
        row_id, prompt = call.row_ids[row], call.prompts[row]
        if call.scores_prompt and not call.chat and len(prompt := encoder.encode(prompt)) == 1:
            empty = Candidate(row_id, 0, "", [], [], None, 0.0, 0.0, "scored", prompt)  # nothing predicts a first token
            return Result(row_id, [empty], prompt_token_ids=prompt)
        request = encoder.request(row_id, prompt, call.decoding, call.continuation, call.options)
        for note in set(request.notes) - self._noted:
            self._noted.add(note)
            logging.getLogger(__name__).warning(note)
        # A prompt's logprobs come only with the result, and they must be sent first.
        return replace(request, stream=call.stream and not call.decoding.prompt_logprobs, caller=id(call))


def check_width(decoding: DecodingConfig, limits: ServeConfig) -> None:
    _at_most(decoding.n, "n", limits, "max_n")
    if decoding.strategy == "beam":
        _at_most(decoding.num_beams, "num_beams", limits, "max_beams")


def row_failure(call: Call, row: int, error: RowError) -> ApiError:
    message = (f"prompt {row}: " if len(call.prompts) > 1 else "") + error.message
    if error.code not in _CALLERS_FAULT:
        return ApiError(message, status=500, code=error.code)
    param = call.param_of(error.field) or call.param_of("prompt")
    return ApiError(message, param, code=_CODE_AT_OPENAI.get(error.code, error.code))


def _at_most(value: int, param: str, limits: ServeConfig, setting: str, what: str | None = None) -> None:
    limit = getattr(limits, setting)
    if value > limit:
        raise ApiError(f"{what or param} is {value}, but this server allows {limit} (serve.{setting})", param)
