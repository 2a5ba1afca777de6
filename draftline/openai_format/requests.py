"""Reading a completions or chat request body."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError

from draftline.configs import DecodingConfig
from draftline.configs.decoding import CONSTRAINTS
from draftline.configs.limits import MAX_TOP_LOGPROBS, check_limits
from draftline.errors import RefusedError, shortened
from draftline.openai_format.chat_fields import ChatFields
from draftline.openai_format.errors import ApiError
from draftline.prompts.chat.options import NO_OPTIONS, ChatOptions
from draftline.prompts.shapes import is_token_list

COMPLETIONS_URL = "/v1/completions"
CHAT_URL = "/v1/chat/completions"

# These label, route, store or pad a request at OpenAI, or are hints that only its own models know.
_IGNORED = {
    "include_obfuscation",
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
}
# What we cannot do, or only in chat, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "prediction": (),
    "reasoning_effort": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "web_search_options": (),
}
_SETTINGS = {*DecodingConfig.model_fields, *DecodingConfig.aliases}
# The other body fields that a setting or an input may have come from.
_SOURCES = {
    "choices": ("structured_outputs",),
    "json_schema": ("response_format", "structured_outputs"),
    "max_tokens": ("max_completion_tokens", "max_new_tokens"),
    "min_tokens": ("min_new_tokens",),
    "n": ("num_return_sequences",),
    "prompt": ("messages",),
    "regex": ("structured_outputs",),
    "strategy": ("num_beams",),
    "top_logprobs": ("logprobs",),
}


@dataclass(frozen=True)
class Call:
    """One request body, understood."""

    chat: bool
    model: str | None
    prompts: list[Any]
    """Each is text or token ids. A chat call has one: its messages."""
    row_ids: list[str]
    continuation: Any
    decoding: DecodingConfig
    fields: frozenset[str]
    """The names that the body gave a value."""
    logprobs: int | None
    """How many alternatives to show beside each token's logprob. None shows no logprobs."""
    prompt_logprobs: bool
    echo: bool
    stream: bool
    include_usage: bool
    options: ChatOptions = NO_OPTIONS

    @property
    def scores_prompt(self) -> bool:
        """Whether the candidate is the prompt itself, so that nothing is generated."""
        return self.decoding.strategy == "score" and self.continuation is None

    def refusal(self, error: RefusedError) -> ApiError:
        """A refusal of this call's settings, pinned on the body field at fault."""
        return _refusal(error, self.fields)

    def param_of(self, field: str | None) -> str | None:
        """The body field that gave an error's `field`, if any did."""
        return _param(field, self.fields)


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _StreamOptions(_Part):
    include_usage: StrictBool | None = None
    include_obfuscation: StrictBool | None = None


class _NamedSchema(_Part):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")


class _ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(_Part):
    """vLLM's spelling of the constraints."""

    json_schema: Any = Field(None, alias="json")
    regex: Any = None
    choices: Any = Field(None, alias="choice")


class _Body(BaseModel):
    """The fields that are not plain decoding settings."""

    model: str | None = None
    row_id: Any = None
    continuation: Any = None
    stream: StrictBool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    max_completion_tokens: StrictInt | None = None
    top_logprobs: StrictInt | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.type != "text"


class _CompletionsBody(_Body):
    prompt: Any
    logprobs: StrictInt | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: StrictBool = False
    best_of: StrictInt | None = None


class _ChatBody(_Body, ChatFields):
    messages: list[dict[str, Any]] = Field(min_length=1)
    logprobs: StrictBool = False


def parse_body(url: str, body: Any, base: DecodingConfig) -> Call:
    """Read `body`, whose settings go on top of `base`. Raises `ApiError`."""
    if url not in (COMPLETIONS_URL, CHAT_URL):
        raise ApiError(
            f"the url must be {COMPLETIONS_URL} or {CHAT_URL}, not {shortened(url, 80)!r}", "url", status=404
        )
    if not isinstance(body, Mapping):
        raise ApiError("the body must be a JSON object")
    given = {key: value for key, value in body.items() if value is not None}
    parsed = _validate(_ChatBody if url == CHAT_URL else _CompletionsBody, given)
    prompts = _split_prompts(parsed.prompt) if isinstance(parsed, _CompletionsBody) else [parsed.messages]
    echo = isinstance(parsed, _CompletionsBody) and parsed.echo
    logprobs = _logprobs(parsed)

    settings = {key: value for key, value in given.items() if key in _SETTINGS and key != "top_logprobs"}
    try:
        decoding = base.override(_translate(parsed, DecodingConfig.resolve_aliases(settings), base))
    except ApiError:
        raise
    except RefusedError as error:
        raise _refusal(error, frozenset(given)) from None
    if isinstance(parsed, _CompletionsBody) and parsed.best_of not in (None, decoding.n):
        raise ApiError("best_of must equal n; ask for n choices and keep those with the best score", "best_of")
    if parsed.continuation is not None and decoding.strategy != "score":
        raise ApiError(f"continuation is for scoring, not for strategy: {decoding.strategy}", "continuation")

    options = parsed.options() if isinstance(parsed, _ChatBody) else NO_OPTIONS
    if options.choice == "forced" and (given.keys() & CONSTRAINTS or parsed.wants_json or parsed.structured_outputs):
        message = "tool_choice forces a call, so leave out response_format, json_schema, regex and choices"
        raise ApiError(message, "tool_choice")

    needed = {
        "top_logprobs": max(decoding.top_logprobs, logprobs or 0),
        "prompt_logprobs": decoding.prompt_logprobs or (echo and logprobs is not None),
    }
    return Call(
        chat=url == CHAT_URL,
        model=parsed.model,
        prompts=prompts,
        row_ids=_row_ids(parsed.row_id, len(prompts)),
        continuation=parsed.continuation,
        decoding=decoding.model_copy(update=needed),
        fields=frozenset(given),
        logprobs=logprobs,
        prompt_logprobs=decoding.prompt_logprobs,
        echo=echo,
        stream=parsed.stream,
        include_usage=bool(parsed.stream_options.include_usage),
        options=options,
    )


def _validate(
    shape: type[_ChatBody] | type[_CompletionsBody], given: Mapping[str, Any]
) -> _ChatBody | _CompletionsBody:
    known = {*shape.model_fields, *_SETTINGS, *_IGNORED}
    for key, value in given.items():
        if key in _UNSUPPORTED and key not in known:
            if value not in _UNSUPPORTED[key]:
                raise ApiError(f"{key} is not supported; leave it out", key, code="unsupported_parameter")
        elif key not in known:
            key = shortened(key, 60)
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.7)
            remedy = f"did you mean {nearest[0]!r}?" if nearest else "leave it out"
            raise ApiError(f"unknown parameter {key!r} for this url; {remedy}", key, code="unknown_parameter")
    try:
        check_limits({key: given.get(key) for key in ("messages", "tools", "chat_template_kwargs")})
        return shape.model_validate(given)
    except RefusedError as error:
        raise ApiError(str(error), error.field) from None
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
        where = shortened(".".join(map(str, problem["loc"])), 120)
        raise ApiError(f"{where}: {problem['msg']}", str(problem["loc"][0])) from None


def _translate(body: _Body, settings: dict[str, Any], base: DecodingConfig) -> dict[str, Any]:
    """Adds OpenAI's fields to `settings`, under our names."""
    limit = body.max_completion_tokens
    if limit is not None and settings.setdefault("max_tokens", limit) != limit:
        raise ApiError("max_completion_tokens and max_tokens differ; give one", "max_completion_tokens")
    if isinstance(body, _CompletionsBody) and settings.get("max_tokens") == 0:
        del settings["max_tokens"]
        if settings.setdefault("strategy", "score") != "score":
            raise ApiError("max_tokens: 0 scores the prompt; leave out strategy, or ask for a token", "max_tokens")
    if body.continuation is not None:
        settings.setdefault("strategy", "score")
    if settings.get("top_p") == 0 and settings.get("strategy", base.strategy) != "beam":
        settings |= {"top_p": 1.0, "temperature": 0.0}  # the smallest nucleus is the likeliest token alone
    if body.structured_outputs:
        if settings.keys() & CONSTRAINTS:
            raise ApiError("give only one of structured_outputs, json_schema, regex and choices", "structured_outputs")
        settings |= body.structured_outputs.model_dump(exclude_none=True)
    if body.response_format and body.wants_json:
        if settings.keys() & CONSTRAINTS:
            raise ApiError("give only one of response_format, json_schema, regex and choices", "response_format")
        settings["json_schema"] = _schema(body.response_format)
    return settings


def _schema(wanted: _ResponseFormat) -> dict[str, Any]:
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None or wanted.json_schema.definition is None:
        raise ApiError("a response_format of type json_schema needs json_schema.schema", "response_format")
    return wanted.json_schema.definition


def _logprobs(body: _ChatBody | _CompletionsBody) -> int | None:
    if isinstance(body, _CompletionsBody):
        return body.logprobs if body.top_logprobs is None else max(body.top_logprobs, body.logprobs or 0)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs: true", "top_logprobs")
    return (body.top_logprobs or 0) if body.logprobs else None


def _split_prompts(prompt: Any) -> list[Any]:
    if isinstance(prompt, str) or is_token_list(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(isinstance(item, str) or is_token_list(item) for item in prompt):
        return prompt
    raise ApiError("prompt must be text, a list of token ids, or a list of either", "prompt")


def _row_ids(given: Any, prompts: int) -> list[str]:
    if given is None:
        return [str(position) for position in range(prompts)]
    ids = given if isinstance(given, list) else [given]
    if len(ids) != prompts or not all(type(row_id) in (str, int) for row_id in ids):
        raise ApiError(f"row_id must hold one string or integer for each prompt, and there are {prompts}", "row_id")
    texts = [str(row_id) for row_id in ids]
    if any(re.search("[\ud800-\udfff]", text) for text in texts):
        raise ApiError("row_id holds a lone surrogate, which is not valid Unicode", "row_id")
    return texts


def _param(field: str | None, fields: frozenset[str]) -> str | None:
    return next((name for name in (field, *_SOURCES.get(field or "", ())) if name in fields), None)


def _refusal(error: RefusedError, fields: frozenset[str]) -> ApiError:
    param = _param(error.field, fields)
    return ApiError(str(error) if param in (None, error.field) else f"{param}: {error}", param)
