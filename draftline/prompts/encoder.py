"""Turning a row's prompt into a request: the one way that jobs, `LLM` and Serve share."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from draftline.configs import DecodingConfig, InputConfig
from draftline.decoding.types import Conversation, PromptImage, Request
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.audit import check_nothing_left_out
from draftline.prompts.chat.call_ids import needs_short_ids, with_short_ids
from draftline.prompts.chat.dates import today
from draftline.prompts.chat.image_tokens import ImageTokens
from draftline.prompts.chat.messages import Message, clean_messages, images_in
from draftline.prompts.chat.options import NO_OPTIONS, ChatOptions, within_limit
from draftline.prompts.chat.reasoning import Reasoning
from draftline.prompts.chat.reply_checks import ReplyChecks
from draftline.prompts.chat.template import QUOTED_TOKEN_NOTE, ChatTemplate, Rendered
from draftline.prompts.chat.truncation import truncated
from draftline.prompts.shapes import is_conversation, is_token_list, plain, shaped
from draftline.prompts.tokenizing import encode_continuation, encode_text, encode_within, enough_of_end

THINKING_MAX_TOKENS = 32_768
"""The default `max_tokens` of a model that thinks, where its context is that long."""


class _Room(NamedTuple):
    """How many tokens a prompt may have."""

    most: int
    wanted: int
    """Truncation aims for this, which leaves room for the reply."""


class _Prompt(NamedTuple):
    tokens: list[int]
    conversation: Conversation | None = None
    notes: tuple[str, ...] = ()
    images: tuple[PromptImage, ...] = ()


class PromptEncoder:
    """Turns prompts into requests. It needs the tokenizer and the config, but no weights.

    `chat` says whether plain text is wrapped as a user message; a message list always gets the chat template.
    `truncate` shortens a prompt that is too long, which is otherwise an error.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        chat: bool | str = False,
        system: str | None = None,
        truncate: bool = False,
        options: ChatOptions = NO_OPTIONS,
    ) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = checkpoint.tokenizer
        self.max_length = checkpoint.max_length
        self._chat = bool(self.tokenizer.chat_template if chat == "auto" else chat)
        self._system = system
        self._truncate = truncate
        try:
            self._options = self.checked(options)
        except RowError as error:
            raise RefusedError(f"input.{error.message}", error.field) from None
        if self._chat and not self.tokenizer.chat_template:
            raise RefusedError(f"{checkpoint.model.name} has no chat template; set input.chat: false", "chat")
        if system is not None and not self._chat:
            message = "input.system needs the chat template; without one, put the text in input.template"
            raise RefusedError(message, "system")
        self._image_tokens = ImageTokens(checkpoint)
        self._reply_checks = ReplyChecks(checkpoint)
        if self._chat:
            self._reply_checks.at_start(self._options)

    @classmethod
    def of(cls, checkpoint: Checkpoint, config: InputConfig, *, verbatim: bool = False) -> Self:
        """Makes the encoder for a job's settings.

        `verbatim` is for completions, whose text never gets the chat template.
        """
        truncate = config.on_too_long == "truncate"
        if verbatim:
            return cls(checkpoint, truncate=truncate)
        options = ChatOptions.of(config)
        return cls(checkpoint, chat=config.chat, system=config.system, truncate=truncate, options=options)

    def checked(self, options: ChatOptions) -> ChatOptions:
        """Options that are meant for many rows, parsed. Raises `RowError` if the model could use them for none."""
        options = options.checked()
        if self.tokenizer.chat_template:
            self._template.check_arguments(options)
        else:
            _check_no_arguments(options, f"{self.checkpoint.model.name} does not have")
        return options

    def request(
        self,
        row_id: str,
        prompt: Any,
        decoding: DecodingConfig,
        continuation: Any = None,
        options: ChatOptions = NO_OPTIONS,
    ) -> Request:
        """Makes the request for one prompt.

        Raises `RowError` with `invalid_row` or `prompt_too_long`. `continuation` is for scoring only.
        """
        options = self._options if options == NO_OPTIONS else self._options.under(options)
        scoring = decoding.strategy == "score"
        continuations = self._encode_continuations(continuation) if scoring and continuation is not None else None
        prompt = shaped(prompt, chat=self._chat)
        if is_conversation(prompt):
            options = self._reasoning.with_effort(replace(options, date=options.date or today()))
            decoding = decoding if scoring else self._with_room_to_think(decoding, options)
        room = self._room(decoding, continuations)
        tokens, conversation, notes, images = self._encode(prompt, options, room, scoring=scoring)
        if scoring and not continuations and len(tokens) < 2:
            raise invalid_row("scoring a prompt by itself needs at least two tokens", "prompt")
        if conversation:
            decoding = self._reply_checks.decoding_for(decoding, options)
        return Request(row_id, tokens, decoding, continuations, conversation=conversation, notes=notes, images=images)

    def encode(self, prompt: Any) -> list[int]:
        """The tokens of a prompt that may fill the whole context."""
        return self._encode(
            shaped(prompt, chat=self._chat), self._options, _Room(self.max_length, self.max_length)
        ).tokens

    def settle_max_tokens(self, decoding: DecodingConfig) -> DecodingConfig:
        """Returns `decoding` with a written `max_tokens`, for a job to store. A model that thinks gets room to finish.

        A request that has none gets the same default from `request`, by its own template arguments.
        """
        if self._chat:
            decoding = self._with_room_to_think(decoding, self._options)
        return decoding.model_copy(update={"max_tokens": decoding.max_tokens})

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            problem = f"the prompt is a conversation, but {self.checkpoint.model.name} has no chat template"
            raise invalid_row(f"{problem}; give plain text, with no system or history column", "messages")
        return ChatTemplate(self.tokenizer)

    @cached_property
    def _reasoning(self) -> Reasoning:
        return Reasoning(self._template)

    @cached_property
    def _needs_short_ids(self) -> bool:
        return needs_short_ids(self._template)

    def _with_room_to_think(self, decoding: DecodingConfig, options: ChatOptions) -> DecodingConfig:
        if "max_tokens" in decoding.model_fields_set or not self._reasoning.is_on(options, self._system):
            return decoding
        wanted = max(THINKING_MAX_TOKENS, 2 * (decoding.max_thinking_tokens or 0))
        return decoding.model_copy(update={"max_tokens": max(decoding.max_tokens, min(wanted, self.max_length))})

    def _room(self, decoding: DecodingConfig, continuations: list[list[int]] | None) -> _Room:
        needed = wanted = max(map(len, continuations or [[]])) if decoding.strategy == "score" else 1
        if decoding.strategy != "score" and self._truncate:
            wanted = max(1, min(decoding.max_tokens, self.max_length // 2))
        return _Room(self.max_length - needed, self.max_length - wanted)

    def _encode(self, prompt: Any, options: ChatOptions, room: _Room, *, scoring: bool = False) -> _Prompt:
        if is_conversation(prompt):
            return self._encode_messages(prompt, options, room, scoring=scoring)
        tokens = self._encode_text(prompt, room) if isinstance(prompt, str) else prompt
        _check_no_arguments(options, "this prompt does not get")
        return _Prompt(self._fit(self._checked(tokens, "prompt"), room))

    def _encode_text(self, text: str, room: _Room) -> list[int]:
        if self._truncate:
            return self._with_bos(enough_of_end(self._with_bos, text, room.most))
        if (tokens := encode_within(self._with_bos, text, room.most)) is None:
            raise self._too_long(None, room)
        return tokens

    def _with_bos(self, text: str) -> list[int]:
        """The tokens of a text, with the tokenizer's BOS unless the text begins with its own."""
        tokens, bos = encode_text(self.tokenizer, text, special=True), self.tokenizer.bos_token_id
        doubled = tokens[:2] == [bos, bos] and tokens != encode_text(self.tokenizer, text)
        return tokens[1:] if doubled else tokens

    def _encode_messages(self, given: list[Any], options: ChatOptions, room: _Room, *, scoring: bool) -> _Prompt:
        template, reasoning = self._template, self._reasoning
        template.check_arguments(options)
        messages = clean_messages(given, system=self._system, final_assistant=options.final_assistant)
        if any("tool_calls" in message for message in messages) and self._needs_short_ids:
            messages = with_short_ids(messages)
        if images_in(messages):
            self._image_tokens.check_can_see()
        continues = options.continues(messages)
        # What is scored is an answer, so it must not stand where the model expects its reasoning.
        skips_thinking = scoring and not reasoning.is_chosen(options)
        if skips_thinking:
            options = reasoning.switched_off(options)

        def attempt(kept: list[Message]) -> tuple[Rendered, list[int] | None, tuple[PromptImage, ...]]:
            rendered = template.render(kept, options)
            text = reasoning.closed(rendered.text) if skips_thinking and not continues else rendered.text
            encode = partial(template.encode, quotes_tokens=rendered.quotes_tokens)
            tokens, images = encode_within(encode, text, room.most), images_in(kept)
            if tokens is None or not images:
                return rendered, tokens, ()
            return rendered, *self._image_tokens.expand(tokens, images)

        def count(kept: list[Message]) -> float:
            tokens = attempt(kept)[1]
            return math.inf if tokens is None else len(tokens)

        rendered, tokens, images = attempt(messages)
        if self._truncate and (tokens is None or len(tokens) > room.wanted):
            # Where the system message and the tools leave no such room, the conversation runs whole if it can.
            messages = truncated(messages, room.wanted, count, self.tokenizer) or messages
            rendered, tokens, images = attempt(messages)
        if tokens is None or len(tokens) > room.most:
            raise self._too_long(tokens, room, images)
        check_nothing_left_out(template, messages, options, rendered.text)
        arguments = options.chat_template_kwargs or None
        conversation = Conversation(messages, options.tools or None, options.choice, arguments, continues)
        notes = (QUOTED_TOKEN_NOTE,) if rendered.quotes_tokens else ()
        return _Prompt(self._checked(tokens, "prompt"), conversation, notes, images)

    def _encode_continuations(self, given: Any) -> list[list[int]]:
        given = plain(given)
        several = given if isinstance(given, list) and given and not is_token_list(given) else [given]
        within_limit("continuation", several)
        encoded = []
        for continuation in map(plain, several):
            if isinstance(continuation, str):
                tokens = encode_within(partial(encode_continuation, self.tokenizer), continuation, self.max_length)
            elif is_token_list(continuation):
                tokens = [int(token) for token in continuation]
            else:
                raise invalid_row("a continuation must be text or a list of token ids", "continuation")
            if tokens is None:
                message = f"a continuation has more tokens than fit a context of {self.max_length}"
                raise RowError("prompt_too_long", message, "continuation")
            encoded.append(self._checked(tokens, "continuation"))
        return encoded

    def _checked(self, tokens: list[int], field: str) -> list[int]:
        if not tokens:
            raise invalid_row(f"the {field} is empty", field)
        if min(tokens) < 0 or max(tokens) >= self.checkpoint.vocab_size:
            raise invalid_row(f"the {field} holds a token id outside 0 to {self.checkpoint.vocab_size - 1}", field)
        return tokens

    def _fit(self, tokens: list[int], room: _Room) -> list[int]:
        """Check the prompt's length, or cut its oldest tokens after any BOS."""
        allowed = room.wanted if self._truncate else room.most
        if len(tokens) <= allowed:
            return tokens
        if not self._truncate or allowed < 1:
            raise self._too_long(tokens, room)
        bos = tokens[:1] if tokens[0] == self.tokenizer.bos_token_id and allowed > 1 else []
        return bos + tokens[len(tokens) - allowed + len(bos) :]

    def _too_long(self, tokens: list[int] | None, room: _Room, images: tuple[PromptImage, ...] = ()) -> RowError:
        most = max(room.most, 0)
        count = f"more than {most}" if tokens is None else len(tokens)
        message = f"the prompt has {count} tokens, but only {most} fit a context of {self.max_length}"
        if taken := sum(placed.end - placed.start for placed in images):
            message += f"; its images take {taken}, and model.image_options can make them smaller"
        return RowError("prompt_too_long", message, "prompt")


def _check_no_arguments(options: ChatOptions, why_not: str) -> None:
    """Raises `RowError` for what only a chat template could show the model."""
    for name in ("tools", "chat_template_kwargs"):
        if getattr(options, name):
            raise invalid_row(f"{name} need a chat template, which {why_not}; remove them", name)
