"""A check that a chat template passed over none of the messages, calls and tools that it was given."""

import re
from dataclasses import replace
from typing import Any

from draftline.errors import RowError, invalid_row, shortened
from draftline.prompts.chat.messages import Message, parts_of, text_part
from draftline.prompts.chat.options import ChatOptions, definition
from draftline.prompts.chat.template import TOOLS_LEFT_OUT, ChatTemplate


def check_nothing_left_out(template: ChatTemplate, messages: list[Message], options: ChatOptions, text: str) -> None:
    """Raises `RowError` unless `text`, the rendered prompt, shows everything."""
    if not _plainly_shown(messages, text):
        _check_tags(template, messages, options)
    # A forced call needs no tools in the prompt, since its grammar spells them.
    if options.tools and options.choice == "auto" and _text(template, messages, replace(options, tools=None)) == text:
        raise invalid_row(TOOLS_LEFT_OUT, "tools")


def _plainly_shown(messages: list[Message], text: str) -> bool:
    """Whether the conversation has only the usual roles and no calls, and `text` holds each content in order."""
    end = 0
    for at, message in enumerate(messages):
        usual = message["role"] in ("user", "assistant") or (message["role"], at) == ("system", 0)
        if not usual or "tool_calls" in message:
            return False
        for content in (part.get("text", "").strip() for part in parts_of(message)):
            if (start := text.find(content, end)) < 0:
                return False
            end = start + len(content)
    return True


def _check_tags(template: ChatTemplate, messages: list[Message], options: ChatOptions) -> None:
    """Render again with a tag on each message and call, since a template may rework a text and two may be alike."""
    tagged: list[Message] = []
    losses: list[str] = []  # what to say if the tag of that number is missing

    def tag(text: Any, loss: str) -> str:
        losses.append(loss)
        return f"{text}dlTrace{len(losses) - 1}x"

    for number, message in enumerate(messages, 1):
        if "tool_calls" in message:  # some templates show a turn's calls in place of its content
            loss = f"a tool call of message {number} out of the prompt; write it in the content, not in tool_calls"
            calls = [_renamed(call, tag(definition(call).get("name"), loss)) for call in message["tool_calls"]]
            message = {**message, "tool_calls": calls}
        elif message["content"]:
            role = shortened(message["role"], 40)
            loss = f"a message with the role {role!r} out of the prompt; give it a role and a place that it knows"
            content = message["content"]
            content = tag(content, loss) if isinstance(content, str) else [*content, text_part(tag("", loss))]
            message = {**message, "content": content}
        tagged.append(message)
    if (text := _text(template, tagged, options)) is None:
        return  # a template that fails on a tag parses what was tagged, and so does read it
    shown = set(map(int, re.findall(r"dlTrace(\d+)x", text)))
    for number, loss in enumerate(losses):
        if number not in shown:
            raise invalid_row(f"the model's chat template leaves {loss}", "messages")


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    function = {**definition(call), "name": name}
    return function if definition(call) is call else {**call, "function": function}


def _text(template: ChatTemplate, messages: list[Message], options: ChatOptions) -> str | None:
    try:
        return template.render(messages, options).text
    except RowError:
        return None
