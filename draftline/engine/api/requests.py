"""What is sent to a server. Only the settings that the user wrote are, since servers reject or misread the others."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from draftline.configs import DecodingConfig
from draftline.decoding.noise import candidate_key
from draftline.decoding.types import Request
from draftline.images import Image
from draftline.prompts.chat.messages import images_in

CHAT_PATH, TEXT_PATH = "/chat/completions", "/completions"

_SAME_NAME = {
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "seed", "stop", "min_tokens", "ignore_eos", "skip_special_tokens"),
}
_RECORDED = ("prompt", "reasoning_effort", "parallel_tool_calls")
_UNSUPPORTED = ("no_repeat_ngram_size", "stop_token_sequences", "prompt_logprobs")


class Journal(Protocol):
    """Keeps paid replies from the moment they arrive. Any thread may call it."""

    def find(self, key: str) -> bytes | None: ...

    def add(self, key: str, reply: bytes, tokens: int) -> None: ...


@dataclass(frozen=True, eq=False)
class ApiRequest(Request):
    """A row for a server, which gets one HTTP request for each sample."""

    body: Mapping[str, Any] = field(default_factory=dict)
    job_fields: frozenset[str] = frozenset()
    """The settings in `body` that every row has. A server that rejects one of them will reject every row."""
    journal: Journal | None = None

    @property
    def path(self) -> str:
        return CHAT_PATH if self.conversation else TEXT_PATH

    @property
    def has_images(self) -> bool:
        return bool(self.conversation and images_in(self.conversation.messages))

    @property
    def prompt_options(self) -> str | None:
        """Adds the request's other fields, and any plain prompt, for which a server may give no token ids."""
        options = json.loads(super().prompt_options or "{}")
        options |= {name: self.body[name] for name in _RECORDED if name in self.body}
        return json.dumps(options, ensure_ascii=False) if options else None

    def payload(self, index: int) -> bytes:
        """The body for one sample. Each has a seed of its own, or a server that honours seeds would repeat itself."""
        body = dict(self.body)
        if isinstance(body.get("seed"), int):
            body["seed"] = candidate_key(body["seed"], self.id, index) % 2**31
        return json.dumps(body, default=_as_text).encode()

    def key(self, index: int, payload: bytes) -> str:
        """Names one sample's reply in the journal."""
        return hashlib.sha256(json.dumps([self.id, index]).encode() + payload).hexdigest()[:32]


def _as_text(value: Any) -> str:
    return value.data_url() if isinstance(value, Image) else str(value)


def decoding_gaps(decoding: DecodingConfig) -> Iterator[str]:
    """The settings that OpenAI's protocol has no field for."""
    if decoding.strategy != "sample":
        yield f"strategy: {decoding.strategy}"
    yield from (name for name in _UNSUPPORTED if getattr(decoding, name))
    if decoding.max_thinking_tokens is not None:
        yield "max_thinking_tokens (the server's own field, such as reasoning_effort, goes in model.api.extra_body)"


def decoding_fields(decoding: DecodingConfig, *, chat: bool = True) -> dict[str, Any]:
    """The written settings, under the names that servers know."""
    written = decoding.model_dump(mode="json", include=_SAME_NAME & decoding.model_fields_set)
    fields = {name: value for name, value in written.items() if value not in ([], {})}
    if not chat:  # here a server's own default is 16 tokens, which nobody means
        fields["max_tokens"] = decoding.max_tokens
    elif "max_tokens" in decoding.model_fields_set:
        fields["max_completion_tokens"] = decoding.max_tokens
    if top := decoding.top_logprobs:
        fields |= {"logprobs": True, "top_logprobs": top} if chat else {"logprobs": top}
    if decoding.json_schema is not None:
        schema = {"name": "reply", "schema": decoding.json_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif decoding.regex is not None:
        fields["structured_outputs"] = {"regex": decoding.regex}
    elif decoding.choices is not None:
        fields["structured_outputs"] = {"choice": decoding.choices}
    return fields
