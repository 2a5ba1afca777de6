"""A model's chat template: messages in, tokens out, and a check that nothing given to it was passed over."""

import contextlib
import re
from functools import cached_property
from typing import Any, NamedTuple

from draftline.decoding.spelling import Spelling
from draftline.decoding.thinking import Markers
from draftline.errors import RowError, invalid_row, shortened
from draftline.prompts.chat.control import ControlTokens
from draftline.prompts.chat.messages import Message
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.tokenizing import encode_text

QUOTED_TOKEN_NOTE = (
    "a message spells out one of the model's control tokens, which is encoded as ordinary text; "
    "set input.special_tokens: parse if it should be the real token"
)
UNUSED_TOOLS_NOTE = "tools are given, but the prompt does not show them, so the model cannot know of them"
UNUSED_CALLS_NOTE = (
    "this model's chat template leaves an earlier turn's tool_calls out of the prompt; "
    "write the call into that message's content if the model should see it"
)
_SAMPLE_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
_TRACE = re.compile(r"dlTrace(\d+)x")


class Rendered(NamedTuple):
    text: str
    quotes_tokens: bool


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def render(self, messages: list[Message], options: ChatOptions) -> Rendered:
        """Raises `RowError`. Only `encode` can read the text of one that quotes control tokens."""
        tools, kwargs = options.shown_tools, options.chat_template_kwargs or {}
        as_text = options.special_tokens != "parse"
        if as_text:
            messages, tools = self._control.hide(messages), self._control.hide(tools)
            # A bare string may well be meant as a token, as `bos_token` is. Lists hold documents and tools.
            kwargs = {key: each if isinstance(each, str) else self._control.hide(each) for key, each in kwargs.items()}
        continued = options.final_assistant == "continue" and messages[-1]["role"] == "assistant"
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=not continued,
                continue_final_message=continued,
                **kwargs,
            )
        except Exception as error:  # a template may raise anything
            raise invalid_row(f"the chat template refused the messages: {shortened(error, 300)}", "messages") from None
        return Rendered(text, as_text and self._control.any_hidden(text))

    def encode(self, text: str, *, quotes_tokens: bool) -> list[int]:
        """The template has placed any BOS."""
        return self._control.encode(text) if quotes_tokens else encode_text(self.tokenizer, text)

    def audit(self, messages: list[Message], options: ChatOptions, rendered: Rendered) -> list[str]:
        """Raises `RowError` for a message that left no trace. Gives notes on lesser losses."""
        self._check_traces(messages, options, rendered.text)
        notes = [QUOTED_TOKEN_NOTE] if rendered.quotes_tokens else []
        if options.shown_tools and self._renders_as(rendered, messages, options.without_tools()):
            notes.append(UNUSED_TOOLS_NOTE)
        if any("tool_calls" in message for message in messages):
            bare = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
            notes += [UNUSED_CALLS_NOTE] if self._renders_as(rendered, bare, options) else []
        return notes

    def _renders_as(self, rendered: Rendered, messages: list[Message], options: ChatOptions) -> bool:
        try:
            return self.render(messages, options) == rendered
        except RowError:
            return False

    def _check_traces(self, messages: list[Message], options: ChatOptions, text: str) -> None:
        if _plainly_shown(messages, text):
            return
        # A template may rework a message's text, and another message may have the same, so each gets a tag.
        # Some show a turn's calls in place of its content.
        wanted = [at for at, message in enumerate(messages) if message["content"] and "tool_calls" not in message]
        tagged = list(messages)
        for at in wanted:
            tagged[at] = {**messages[at], "content": f"{messages[at]['content']}dlTrace{at}x"}
        try:
            shown = set(map(int, _TRACE.findall(self.render(tagged, options).text)))
        except RowError:  # it parses the content, and so does read it
            return
        for at in wanted:
            if at not in shown:
                role = shortened(messages[at]["role"], 40)
                raise invalid_row(
                    f"the chat template leaves a message with the role {role!r} out of the prompt; "
                    "give it a role and a place that this model knows",
                    "messages",
                )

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


def _plainly_shown(messages: list[Message], text: str) -> bool:
    """Whether the roles are the usual ones, and `text` holds each content in order."""
    end = 0
    for at, message in enumerate(messages):
        content = message["content"].strip()
        usual = message["role"] in ("user", "assistant") or (message["role"], at) == ("system", 0)
        if not usual or (start := text.find(content, end)) < 0:
            return False
        end = start + len(content)
    return True
