"""The fields of a chat request that shape its prompt: tools, template arguments and a turn to continue."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, StrictBool

from draftline.errors import RowError
from draftline.openai_format.errors import ApiError
from draftline.prompts.chat.options import ChatOptions, definition


class ChatFields(BaseModel):
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: StrictBool | None = None
    add_generation_prompt: StrictBool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def options(self) -> ChatOptions:
        """Converts the fields to checked options. Raises `ApiError`."""
        if self.add_generation_prompt == bool(self.continue_final_message):
            message = "add_generation_prompt must be the opposite of continue_final_message; leave it out"
            raise ApiError(message, "add_generation_prompt")
        if any(tool.get("type", "function") != "function" for tool in self.tools or []):
            raise ApiError("tools must be of type function", "tools", code="unsupported_parameter")
        final_assistant = {None: None, True: "continue", False: "reply"}[self.continue_final_message]
        try:
            return ChatOptions(
                self.tools,
                self.chat_template_kwargs,
                final_assistant,
                tool_choice=self._choice(),
                parallel_tool_calls=self.parallel_tool_calls,
                reasoning_effort=self.reasoning_effort,
                default_final_assistant="reply",  # as at OpenAI
            ).checked()
        except RowError as error:
            raise ApiError(error.message, error.field) from None

    def _choice(self) -> str | Mapping[str, str] | None:
        choice = self.tool_choice
        if choice is None or (isinstance(choice, str) and choice in ("auto", "none", "required")):
            return choice
        if isinstance(choice, Mapping) and isinstance(name := definition(choice).get("name"), str):
            return {"name": name}
        named = '{"type": "function", "function": {"name": ...}}'
        raise ApiError(f"tool_choice must be auto, none, required or {named}", "tool_choice")
