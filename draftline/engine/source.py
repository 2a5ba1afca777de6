"""What jobs and `LLM` need to know of a model besides its engine. A checkpoint can tell them, and so can a URL."""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any, Protocol

from draftline.configs import DecodingConfig, InputConfig, ModelConfig
from draftline.decoding.types import Candidate, Request, Result
from draftline.engine.api.encoder import ApiEncoder
from draftline.engine.api.requests import ApiRequest, Journal, decoding_fields
from draftline.models.checkpoint import Checkpoint
from draftline.models.vision.processors import can_see
from draftline.prompts.conversation import image_paths
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.rows import Encoder, RowEncoder


class ModelSource(Protocol):
    @property
    def revision(self) -> str:
        """Names this exact model in a manifest."""

    def matches(self, stored_revision: str) -> bool:
        """Whether this is the model that a job recorded."""

    def pins(self) -> dict[str, Any]:
        """The `model` settings that make every worker and every resume find this very model."""

    @property
    def has_chat_template(self) -> bool: ...

    @property
    def can_see(self) -> bool:
        """Whether it may be shown images. A server is left to refuse them itself."""

    def settled(self, decoding: DecodingConfig, config: InputConfig) -> DecodingConfig:
        """Returns `decoding` with the defaults that depend on the model, for a job to store."""

    def encoder(
        self, config: InputConfig, decoding: DecodingConfig | None = None, journal: Journal | None = None
    ) -> Encoder:
        """Makes the encoder for a job's settings.

        `decoding` is the job's own. If replies are paid for, `journal` keeps them as they arrive.
        """

    def shown(self, request: Request) -> str:
        """What the model is given for a request, as text for the user."""

    def same_prompt(self, request: Request, stored: Result) -> bool:
        """Whether the model was shown for `stored` what it would be for `request`."""

    def can_copy(self, stored: Candidate, drawn_with: DecodingConfig, request: Request) -> bool:
        """Whether a sample serves a request whose settings have the same values, but for `n` and `max_tokens`."""


def open_source(model: ModelConfig) -> ModelSource:
    return RemoteSource(model) if model.api else LocalSource(Checkpoint.open(model))


class LocalSource:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._encoders: list[tuple[InputConfig, RowEncoder]] = []

    @property
    def revision(self) -> str:
        return self.checkpoint.revision

    def matches(self, stored_revision: str) -> bool:
        return self.checkpoint.matches(stored_revision)

    def pins(self) -> dict[str, Any]:
        commit, adapter = self.checkpoint.commit, self.checkpoint.adapter
        pins = {"revision": commit} if commit else {"name": os.path.abspath(self.checkpoint.folder)}
        return pins | ({"adapter": adapter.pinned} if adapter else {})

    @property
    def has_chat_template(self) -> bool:
        return bool(self.checkpoint.tokenizer.chat_template)

    @property
    def can_see(self) -> bool:
        return can_see(self.checkpoint)

    def settled(self, decoding: DecodingConfig, config: InputConfig) -> DecodingConfig:
        return PromptEncoder.of(self.checkpoint, config).settle_max_tokens(decoding)

    def encoder(
        self, config: InputConfig, decoding: DecodingConfig | None = None, journal: Journal | None = None
    ) -> RowEncoder:
        """Returns the encoder for `config`. Each is kept, since making one tries out the chat template."""
        for known, encoder in self._encoders:
            if known is config:
                return encoder
        self._encoders.append((config, encoder := RowEncoder(self.checkpoint, config)))
        return encoder

    def shown(self, request: Request) -> str:
        return str(self.checkpoint.tokenizer.decode(request.prompt_token_ids, clean_up_tokenization_spaces=False))

    def same_prompt(self, request: Request, stored: Result) -> bool:
        if stored.prompt_token_ids != request.prompt_token_ids:
            return False
        # All images of one size have the same tokens.
        return [str(placed.image) for placed in request.images] == image_paths(
            json.loads(stored.prompt_messages or "[]")
        )

    def can_copy(self, stored: Candidate, drawn_with: DecodingConfig, request: Request) -> bool:
        if stored.turns:  # `max_tokens` holds for each turn of a run of tools
            gained = request.decoding.max_tokens - drawn_with.max_tokens
            return gained == 0 or (gained > 0 and stored.finish_reason != "length")
        room = min(request.decoding.max_tokens, self.checkpoint.max_length - len(request.prompt_token_ids))
        return len(stored.token_ids) == room or (len(stored.token_ids) < room and stored.finish_reason == "stop")


@dataclass(frozen=True)
class RemoteSource:
    """A model behind a URL. It is known by its name and `extra_body`, so its server may move and its limits change."""

    model: ModelConfig

    @property
    def revision(self) -> str:
        assert self.model.api
        identity = json.dumps([self.model.name, dict(sorted(self.model.api.extra_body.items()))])
        return f"api-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"

    def matches(self, stored_revision: str) -> bool:
        return stored_revision == self.revision

    def pins(self) -> dict[str, Any]:
        return {}

    @property
    def has_chat_template(self) -> bool:
        return True

    @property
    def can_see(self) -> bool:
        return True

    def settled(self, decoding: DecodingConfig, config: InputConfig) -> DecodingConfig:
        return decoding

    def encoder(
        self, config: InputConfig, decoding: DecodingConfig | None = None, journal: Journal | None = None
    ) -> ApiEncoder:
        return ApiEncoder(self.model, config, decoding, journal)

    def shown(self, request: Request) -> str:
        assert isinstance(request, ApiRequest)
        body = json.loads(request.payload(0))
        return f"POST {request.path} {json.dumps(body, ensure_ascii=False, indent=1)}"

    def same_prompt(self, request: Request, stored: Result) -> bool:
        return (stored.prompt_messages, stored.prompt_options) == (request.prompt_messages, request.prompt_options)

    def can_copy(self, stored: Candidate, drawn_with: DecodingConfig, request: Request) -> bool:
        before, now = decoding_fields(drawn_with), decoding_fields(request.decoding)
        had_room, room = (each.pop("max_completion_tokens", None) for each in (before, now))
        most_used = stored.completion_tokens or had_room  # a server may have counted nothing
        fits = room is None or (most_used is not None and most_used <= room)
        return before == now and (room == had_room or (fits and stored.finish_reason == "stop"))
