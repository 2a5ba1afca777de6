"""Making sure, before a model runs, that its replies can be read.

A chat template shows how its model writes. So a sample turn is rendered by the template and parsed as a reply, and
a model whose reasoning or tool call does not come back is refused.
"""

import contextlib
import json
import os
import re
from functools import cached_property
from typing import Any

from draftline.configs import DecodingConfig
from draftline.decoding.types import Conversation, Request, ToolCall
from draftline.errors import RefusedError, invalid_row, shortened
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.forced_calls import is_strict, with_forced_call, with_optional_calls
from draftline.prompts.chat.formats import REASONING_KEYS, ReplyFormat
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.chat.replies import ReplyParser, ReplyParts
from draftline.prompts.conversation import call_id

_QUESTION = {"role": "user", "content": "When is high tide?"}
_THOUGHT, _ANSWER, _PORT = "The moon decides that.", "Soon after noon.", "Hammerfest"
_PROPERTIES = {
    "days": {"type": "integer", "description": "How many days ahead"},
    "port": {"type": "string", "description": "The name of a port"},
}
_FUNCTION = {
    "name": "find_tide",
    "description": "Finds the next high tide",
    "parameters": {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ARGUMENTS = {"days": 2, "port": _PORT}
_CALL = ToolCall(name="find_tide", arguments=json.dumps(_ARGUMENTS))
_SHIP_A_TEMPLATE = "or describe the format in a response_template in its tokenizer_config.json"


class ReplyChecks:
    """Checks that the replies of a model with a chat template can be read. Each sample is parsed once."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def at_start(self, options: ChatOptions) -> None:
        """Raises `RefusedError` if the model's reasoning cannot be read, or calls to the job's own tools."""
        if problem := self._reasoning_problem:
            raise RefusedError(problem, "chat")
        if options.tools and options.choice == "auto" and (problem := self._tools_problem(options)):
            raise RefusedError(f"input.tools: {problem}", "tools")

    def decoding_for(self, decoding: DecodingConfig, options: ChatOptions) -> DecodingConfig:
        """A conversation's settings, with the grammar that its tools need. Raises `RowError`."""
        if options.choice == "forced":
            return with_forced_call(decoding, options, self._format)
        if decoding.strategy == "score":
            return decoding
        if problem := self._reasoning_problem:
            raise invalid_row(problem, "messages")
        if not options.shown_tools:
            return decoding
        if problem := self._tools_problem(options):
            raise invalid_row(problem, "tools")
        if (constraint := decoding.answer_constraint) and not self._format.layout.markers:
            raise invalid_row(
                f"{constraint} would keep {self._name} from calling its tools, since no grammar can hold the form of "
                "its calls; leave out the tools or the constraint, or send a request's tool_choice: none",
                constraint,
            )
        needs_grammar = constraint or any(map(is_strict, options.tools))
        return with_optional_calls(decoding, options, self._format) if needs_grammar else decoding

    @cached_property
    def _format(self) -> ReplyFormat:
        return ReplyFormat(self._checkpoint.tokenizer)

    @property
    def _name(self) -> str:
        return shortened(self._checkpoint.model.name, 100)

    def _tools_problem(self, options: ChatOptions) -> str | None:
        if self._loses_calls:
            return (
                f"{self._name} writes tool calls in a form that cannot be parsed; leave out the tools, "
                f"force a call with a request's tool_choice, {_SHIP_A_TEMPLATE}"
            )
        if any(map(is_strict, options.tools)) and not self._format.layout.markers:
            return (
                f"a tool has strict: true, which cannot be enforced in the form that {self._name} writes calls in; "
                "leave out strict, or force a call with a request's tool_choice"
            )
        return None

    @cached_property
    def _reasoning_problem(self) -> str | None:
        written, parts = self._parsed({"content": _ANSWER}, tools=None)
        if _reasoning_returns(written, parts) and (_ANSWER in parts.content or _ANSWER not in written):
            return None
        return (
            f"{self._name} writes its reasoning in a form that cannot be told from its answer; "
            f"set input.chat: false and write the whole prompt yourself, {_SHIP_A_TEMPLATE}"
        )

    @cached_property
    def _loses_calls(self) -> bool:
        call = {"id": call_id(), "type": "function", "function": {"name": _CALL["name"], "arguments": _ARGUMENTS}}
        written, parts = self._parsed({"content": "", "tool_calls": [call]}, _TOOLS)
        if _PORT in written:
            return parts.tool_calls != [_CALL] or not _reasoning_returns(written, parts)
        # Some templates show no earlier call, and only ask for a format. One that does not even show the tools is
        # refused for that, when a prompt is rendered.
        return self._format.calls is None and _CALL["name"] in self._rendered([_QUESTION], _TOOLS)

    def _parsed(self, turn: dict[str, Any], tools: list[dict[str, Any]] | None) -> tuple[str, ReplyParts]:
        """An assistant's turn with reasoning, as the template writes it and as the parser reads that."""
        turn = {"role": "assistant", **dict.fromkeys(REASONING_KEYS, _THOUGHT), **turn}
        prompt, written = _split(self._rendered([_QUESTION], tools), self._rendered([_QUESTION, turn], tools))
        encode = self._checkpoint.tokenizer.backend_tokenizer.encode
        before, tokens = (encode(text, add_special_tokens=False).ids for text in (prompt, written))
        request = Request("sample", before, DecodingConfig(), conversation=Conversation([_QUESTION], tools))
        stream = ReplyParser(self._checkpoint).stream(request)
        return written, stream.push(tokens, "stop") if stream else ReplyParts(content=written)

    def _rendered(self, messages: list[Any], tools: list[dict[str, Any]] | None) -> str:
        """Empty if the template refuses the sample, which then shows nothing about the model."""
        with contextlib.suppress(Exception):  # a template may raise anything
            asks = messages[-1]["role"] == "user"
            render = self._checkpoint.tokenizer.apply_chat_template
            return str(render(messages, tools=tools, tokenize=False, add_generation_prompt=asks, enable_thinking=True))
        return ""


def _split(prompt: str, whole: str) -> tuple[str, str]:
    """Cuts `whole` where the model would begin to write. A template may open a new turn otherwise than a past one."""
    question = _QUESTION["content"]
    before, found, after = whole.partition(question)
    shared = os.path.commonprefix([prompt.partition(question)[2], after])  # noqa: RUF071 (these are no paths)
    shared = re.sub(r"<[^<>]*\Z", "", shared)  # two markers may begin alike
    return before + found + shared, after[len(shared) :]


def _reasoning_returns(written: str, parts: ReplyParts) -> bool:
    return _THOUGHT not in written or (_THOUGHT in parts.reasoning and _THOUGHT not in parts.content)
