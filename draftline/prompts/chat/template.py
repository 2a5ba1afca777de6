"""A model's chat template: the arguments that it reads, and messages in, tokens out."""

import contextlib
import itertools
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from draftline.decoding.spelling import Spelling
from draftline.decoding.thinking import Markers
from draftline.errors import invalid_row, shortened
from draftline.prompts.chat.control import ControlTokens
from draftline.prompts.chat.dates import STRFTIME_MACRO, date_arguments, today
from draftline.prompts.chat.messages import Message, parts_of, text_part
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.tokenizing import encode_text

QUOTED_TOKEN_NOTE = (
    "a message spells out one of the model's control tokens, which is encoded as ordinary text; "
    "set special_tokens to parse if it should be the real token"
)
TOOLS_LEFT_OUT = "tools are given, but the model's chat template leaves them out; remove them, or use another model"
_SAMPLE_TEXT = "dlSample"
_SAMPLE_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class Rendered(NamedTuple):
    text: str
    quotes_tokens: bool


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        given = tokenizer.chat_template
        self.source: str = "\n".join(given.values()) if isinstance(given, dict) else given
        """The template's text. Some tokenizers have several, such as one for tools, and this joins them."""

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template's code uses. An argument of any other name can change nothing."""
        tokens = []
        with contextlib.suppress(jinja2.TemplateSyntaxError):  # rendering reports it
            tokens = [token[1:] for token in jinja2.Environment().lex(self.source) if token[1] != "whitespace"]
        pairs = itertools.pairwise(tokens)
        return frozenset(text for (_, before), (kind, text) in pairs if kind == "name" and before != ".")

    def check_arguments(self, options: ChatOptions) -> None:
        """Raises `RowError` for tools or an argument that the template never reads."""
        if options.tools and options.choice == "auto" and "tools" not in self.variables:
            raise invalid_row(TOOLS_LEFT_OUT, "tools")
        for name in options.chat_template_kwargs or ():
            if name not in self.variables:
                message = f"chat_template_kwargs has {shortened(name, 60)!r}, which the model's chat template ignores"
                raise invalid_row(f"{message}; correct or remove it", "chat_template_kwargs")

    def render(self, messages: list[Message], options: ChatOptions, *, finished: bool = False) -> Rendered:
        """The prompt's text, which only `encode` can read if it quotes control tokens. Raises `RowError`.

        `finished` renders a whole conversation, which no reply is to follow.
        """
        tools, kwargs = options.shown_tools, options.chat_template_kwargs or {}
        messages = list(map(self._as_read, messages))
        as_text = options.special_tokens != "parse"
        if as_text:
            hide = self._control.hide
            messages, tools = hide(list(map(self._without_split_tokens, messages))), hide(tools)
            # An argument such as `bos_token` is meant as a token. Any other may hold a row's own text.
            kwargs = {key: each if key.endswith("_token") else hide(each) for key, each in kwargs.items()}
        continued = not finished and options.continues(messages)
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._dated_source(tools),
                tokenize=False,
                add_generation_prompt=not (continued or finished),
                continue_final_message=continued,
                **date_arguments(options.date or today(), self.variables) | kwargs,
            )
        except Exception as error:  # a template may raise anything
            raise invalid_row(f"the chat template refused the messages: {shortened(error, 300)}", "messages") from None
        return Rendered(text, as_text and self._control.any_hidden(text))

    def encode(self, text: str, *, quotes_tokens: bool) -> list[int]:
        """The tokens of a rendered prompt. The template has placed any BOS."""
        return self._control.encode(text) if quotes_tokens else encode_text(self.tokenizer, text)

    def _as_read(self, message: Message) -> Message:
        """Returns a message as the template reads it, which is with each image's place but without the image."""
        if not isinstance(message.get("content"), list) and not self._needs_parts:
            return message
        return {**message, "content": [{"type": "image"} if "image" in part else part for part in parts_of(message)]}

    def _without_split_tokens(self, message: Message) -> Message:
        """Joins neighbouring text parts that spell a control token together, so that it is hidden like any other."""
        if not isinstance(message.get("content"), list):
            return message
        hide = self._control.hide
        parts: list[dict[str, Any]] = []
        for is_text, group in itertools.groupby(message["content"], key=lambda part: "text" in part):
            run = list(group)
            texts = [part["text"] for part in run] if is_text else []
            parts += run if hide("".join(texts)) == "".join(hide(texts)) else [text_part("".join(texts))]
        return {**message, "content": parts}

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it prints a content only if that is a list of parts, as some vision models' templates do."""

        def prints(content: Any) -> bool:
            with contextlib.suppress(Exception):
                chat = [{"role": "user", "content": content}]
                return _SAMPLE_TEXT in self.tokenizer.apply_chat_template(chat, tokenize=False)
            return False

        return "image" in self.source and not prints(_SAMPLE_TEXT) and prints(parts_of({"content": _SAMPLE_TEXT}))

    def _dated_source(self, tools: list[dict[str, Any]] | None) -> str | None:
        """The text to render in place of a template that reads the clock. None for any other."""
        if "strftime_now" not in self.variables:
            return None
        return f"{STRFTIME_MACRO}{self.tokenizer.get_chat_template(tools=tools)}"

    @cached_property
    def _control(self) -> ControlTokens:
        """The special tokens, and the tokens that frame a turn, which some tokenizers do not flag as special."""
        spelling, sample = Spelling.of(self.tokenizer), ""
        with contextlib.suppress(Exception):
            sample = self.tokenizer.apply_chat_template(_SAMPLE_CHAT, tokenize=False, add_generation_prompt=True)
        framing = {name for name in spelling.added.values() if name.startswith(("<", "[")) and name in sample}
        if markers := Markers.find(self.tokenizer):  # templates look for these in earlier replies
            framing -= {markers.open_text, markers.close_text}
        return ControlTokens(self.tokenizer, {*spelling.special.values(), *framing})
