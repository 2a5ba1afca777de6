"""Turning a row's prompt into a request: the one way that jobs, `LLM` and Serve share."""

import math
from collections.abc import Mapping
from functools import cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple, Self

from draftline.configs import DecodingConfig, InputConfig
from draftline.decoding.thinking import Markers
from draftline.decoding.types import Conversation, Request
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.forced_calls import forcing_call
from draftline.prompts.chat.formats import ReplyFormat
from draftline.prompts.chat.messages import Message, clean_messages, plain
from draftline.prompts.chat.options import NO_OPTIONS, ChatOptions, within_limit
from draftline.prompts.chat.template import UNUSED_TOOLS_NOTE, ChatTemplate, Rendered
from draftline.prompts.chat.truncation import truncated
from draftline.prompts.tokenizing import Encode, encode_continuation, encode_text, encode_within, enough_of_end

SCORING_IN_REASONING_NOTE = (
    "the prompt ends inside an open think block, so continuations are scored as the start of the reasoning; "
    "to score answers, set chat_template_kwargs: {enable_thinking: false}"
)
UNUSED_KWARGS_NOTE = "chat_template_kwargs are given for a prompt that gets no chat template, so they change nothing"


class _Room(NamedTuple):
    """How many tokens a prompt may have."""

    most: int
    wanted: int
    """Truncation aims for this, which leaves room for the reply."""


class _Prompt(NamedTuple):
    tokens: list[int]
    conversation: Conversation | None = None
    notes: tuple[str, ...] = ()


class PromptEncoder:
    """Needs the tokenizer and the config, but no weights.

    `chat` says whether plain text is wrapped as a user message; a message list always gets the chat template.
    `truncation` is a value of `input.truncation`, or None to refuse a prompt that is too long.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        chat: bool | str = False,
        system: str | None = None,
        truncation: str | None = None,
        options: ChatOptions = NO_OPTIONS,
    ) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = checkpoint.tokenizer
        self.max_length = checkpoint.max_length
        self._template = ChatTemplate(self.tokenizer) if self.tokenizer.chat_template else None
        self._chat = self._template is not None if chat == "auto" else bool(chat)
        self._system = system
        self._truncation = truncation
        try:
            self._options = options.checked()
        except RowError as error:
            raise RefusedError(f"input.{error.message}", error.field) from None
        if self._chat and not self._template:
            raise RefusedError(f"{checkpoint.model.name} has no chat template; set input.chat: false", "chat")
        if system is not None and not self._chat:
            message = "input.system needs the chat template; without one, put the text in input.template"
            raise RefusedError(message, "system")

    @classmethod
    def of(cls, checkpoint: Checkpoint, config: InputConfig, *, verbatim: bool = False) -> Self:
        """With a job's settings. `verbatim` is for completions, whose text never gets the chat template."""
        truncation = config.truncation if config.on_too_long == "truncate" else None
        if verbatim:
            return cls(checkpoint, truncation=truncation)
        options = ChatOptions.of(config)
        return cls(checkpoint, chat=config.chat, system=config.system, truncation=truncation, options=options)

    def request(
        self,
        row_id: str,
        prompt: Any,
        decoding: DecodingConfig,
        continuation: Any = None,
        options: ChatOptions = NO_OPTIONS,
    ) -> Request:
        """Raises `RowError` with `invalid_row` or `prompt_too_long`. `continuation` is for scoring only."""
        options = self._options if options == NO_OPTIONS else self._options.under(options)
        scoring = decoding.strategy == "score"
        continuations = self._encode_continuations(continuation) if scoring and continuation is not None else None
        tokens, conversation, notes = self._encode(prompt, options, self._room(decoding, continuations))
        if scoring and not continuations and len(tokens) < 2:
            raise invalid_row("scoring a prompt by itself needs at least two tokens", "prompt")
        if continuations and self._markers and self._markers.left_open(tokens):
            notes += (SCORING_IN_REASONING_NOTE,)
        if conversation and conversation.tool_choice == "forced":
            decoding = forcing_call(decoding, options, self._reply_format)
        return Request(row_id, tokens, decoding, continuations, conversation=conversation, notes=notes)

    def encode(self, prompt: Any) -> list[int]:
        """A prompt that may fill the whole context."""
        return self._encode(prompt, self._options, _Room(self.max_length, self.max_length)).tokens

    @cached_property
    def _markers(self) -> Markers | None:
        return Markers.find(self.tokenizer) if self._template else None

    @cached_property
    def _reply_format(self) -> ReplyFormat:
        return ReplyFormat(self.tokenizer)

    def _room(self, decoding: DecodingConfig, continuations: list[list[int]] | None) -> _Room:
        needed = wanted = max(map(len, continuations or [[]])) if decoding.strategy == "score" else 1
        if decoding.strategy != "score" and self._truncation == "messages":
            wanted = max(1, min(decoding.max_tokens, self.max_length // 2))
        return _Room(self.max_length - needed, self.max_length - wanted)

    def _encode(self, prompt: Any, options: ChatOptions, room: _Room) -> _Prompt:
        prompt = plain(prompt)
        if prompt is None or (isinstance(prompt, str | list) and not prompt):
            raise invalid_row("the prompt is null" if prompt is None else "the prompt is empty", "prompt")
        if isinstance(prompt, str) and self._chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and isinstance(prompt[0], Mapping):
            return self._encode_messages(prompt, options, room)
        if isinstance(prompt, str):
            tokens = self._tokens_of(self._encode_plain, prompt, room)
        elif is_token_list(prompt):
            tokens = [int(token) for token in prompt]
        else:
            raise invalid_row("the prompt must be text, a list of chat messages or a list of token ids", "prompt")
        unused = {UNUSED_TOOLS_NOTE: options.tools, UNUSED_KWARGS_NOTE: options.chat_template_kwargs}
        return _Prompt(self._fit(self._checked(tokens, "prompt"), room), notes=tuple(filter(unused.get, unused)))

    def _encode_plain(self, text: str) -> list[int]:
        tokens, bos = encode_text(self.tokenizer, text, special=True), self.tokenizer.bos_token_id
        doubled = tokens[:2] == [bos, bos] and tokens != encode_text(self.tokenizer, text)
        return tokens[1:] if doubled else tokens

    def _encode_messages(self, given: list[Any], options: ChatOptions, room: _Room) -> _Prompt:
        if (template := self._template) is None:
            name = self.checkpoint.model.name
            raise invalid_row(f"the prompt is a list of messages, but {name} has no chat template", "messages")
        messages = clean_messages(given, system=self._system, final_assistant=options.final_assistant)
        rendered = template.render(messages, options)
        encode = partial(template.encode, quotes_tokens=rendered.quotes_tokens)
        if self._truncation == "tokens":
            tokens: list[int] | None = self._fit(encode(rendered.text), room)
        else:
            tokens = encode_within(encode, rendered.text, room.most)
        if self._truncation == "messages" and (tokens is None or len(tokens) > room.wanted):
            messages, rendered, tokens = self._shortened(template, messages, options, room)
        if tokens is None or len(tokens) > room.most:
            raise self._too_long(tokens, room)
        notes = template.audit(messages, options, rendered)
        conversation = Conversation(messages, options.tools or None, options.choice)
        return _Prompt(self._checked(tokens, "prompt"), conversation, tuple(notes))

    def _shortened(
        self, template: ChatTemplate, messages: list[Message], options: ChatOptions, room: _Room
    ) -> tuple[list[Message], Rendered, list[int] | None]:
        def attempt(kept: list[Message]) -> tuple[list[Message], Rendered, list[int] | None]:
            text, quotes_tokens = rendered = template.render(kept, options)
            return kept, rendered, encode_within(partial(template.encode, quotes_tokens=quotes_tokens), text, room.most)

        def count(kept: list[Message]) -> float:
            tokens = attempt(kept)[2]
            return math.inf if tokens is None else len(tokens)

        # Where the system message and the tools leave no such room, the conversation runs whole if it can.
        return attempt(truncated(messages, room.wanted, count, self.tokenizer) or messages)

    def _tokens_of(self, encode: Encode, text: str, room: _Room) -> list[int]:
        if self._truncation == "tokens":
            return encode(text)
        if self._truncation:
            return encode(enough_of_end(encode, text, room.most))
        if (tokens := encode_within(encode, text, room.most)) is None:
            raise self._too_long(None, room)
        return tokens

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
        allowed = room.wanted if self._truncation else room.most
        if len(tokens) <= allowed:
            return tokens
        if not self._truncation or allowed < 1:
            raise self._too_long(tokens, room)
        bos = tokens[:1] if tokens[0] == self.tokenizer.bos_token_id and allowed > 1 else []
        return bos + tokens[len(tokens) - allowed + len(bos) :]

    def _too_long(self, tokens: list[int] | None, room: _Room) -> RowError:
        most = max(room.most, 0)
        count = f"more than {most}" if tokens is None else len(tokens)
        message = f"the prompt has {count} tokens, but only {most} fit a context of {self.max_length}"
        return RowError("prompt_too_long", message, "prompt")


def is_token_list(value: Any) -> bool:
    return isinstance(value, list) and all(
        issubclass(kind, Integral) and kind is not bool for kind in {*map(type, value)}
    )
