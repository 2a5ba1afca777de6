"""Turning rows into requests for a server, which does the templating and the tokenizing itself."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from draftline.configs import DecodingConfig, InputConfig, ModelConfig
from draftline.decoding.types import Conversation, Request, Result
from draftline.engine.api.constraints import check_constraint
from draftline.engine.api.requests import ApiRequest, Journal, decoding_fields, decoding_gaps
from draftline.errors import RefusedError, RowError, invalid_row
from draftline.prompts.chat.messages import Message, as_openai, clean_messages
from draftline.prompts.chat.options import NO_OPTIONS, ChatOptions, definition
from draftline.prompts.conversation import call_id
from draftline.prompts.rows import Row
from draftline.prompts.shapes import is_conversation, shaped
from draftline.prompts.tokenizing import valid_unicode


class ApiEncoder:
    """`RowEncoder`'s counterpart for a remote model. Making one refuses settings that no row could run under.

    `decoding` is the job's own, if rows may override it. Their replies are kept in `journal`.
    """

    def __init__(
        self, model: ModelConfig, config: InputConfig, decoding: DecodingConfig | None, journal: Journal | None
    ) -> None:
        assert model.api
        self._name, self._config, self._decoding, self._journal = model.name, config, decoding, journal
        self._extra = dict(model.api.extra_body)
        if urlsplit(model.api.url).hostname == "openrouter.ai":  # or it silently drops what a provider lacks
            self._extra["provider"] = {"require_parameters": True, **(self._extra.get("provider") or {})}
        if config.on_too_long == "truncate":
            message = "input.on_too_long: truncate needs a tokenizer, which a model behind a URL lacks; remove it"
            raise RefusedError(message, "on_too_long")
        if config.system is not None and not config.chat:
            message = "input.system needs input.chat; without it, put the text in input.template"
            raise RefusedError(message, "system")
        try:
            self._options = self.checked(ChatOptions.of(config))
        except RowError as error:
            raise RefusedError(f"input.{error.message}", error.field) from None

    def checked(self, options: ChatOptions) -> ChatOptions:
        return options.checked()

    def encode(self, row: Row) -> Request | Result:
        try:
            if row.error:
                raise row.error
            return self._request(row)
        except RowError as error:
            return row.failed(error.code, error.message, error.field)

    def finish(self, request: Request | None, result: Result) -> Result:
        if request is None or result.error_code:
            return result
        return replace(result, prompt_messages=request.prompt_messages, prompt_options=request.prompt_options)

    def _request(self, row: Row) -> ApiRequest:
        if gaps := list(decoding_gaps(row.decoding)):
            raise invalid_row(f"a model behind a URL does not support {'; '.join(gaps)}", "decoding")
        try:
            check_constraint(row.decoding)
        except RefusedError as refusal:
            raise RowError.invalid(refusal) from None
        options = (NO_OPTIONS if row.verbatim else self._options).under(row.chat)
        conversation, body = self._prompt(row, options)
        chat = conversation is not None
        settings = decoding_fields(row.decoding, chat=chat)
        usual = decoding_fields(self._decoding or row.decoding, chat=chat)
        job_fields = {name for name, value in settings.items() if usual.get(name) == value} | self._extra.keys()
        if self._options.chat_template_kwargs:
            job_fields.add("chat_template_kwargs")
        body = _merged({"model": self._name, **body, **settings}, self._extra)
        return ApiRequest(
            row.id,
            [],
            row.decoding,
            conversation=conversation,
            body=body,
            job_fields=frozenset(job_fields & body.keys()),
            journal=self._journal,
        )

    def _prompt(self, row: Row, options: ChatOptions) -> tuple[Conversation | None, dict[str, Any]]:
        """The conversation, if the prompt is one, and the fields that carry the prompt."""
        prompt = shaped(row.prompt, chat=bool(self._config.chat) and not row.verbatim)
        if is_conversation(prompt):
            messages = clean_messages(prompt, system=self._config.system, final_assistant=options.final_assistant)
            arguments, continues = options.chat_template_kwargs or None, options.continues(messages)
            conversation = Conversation(messages, options.tools or None, options.choice, arguments, continues)
            valid_unicode(json.dumps([messages, options.tools, arguments], ensure_ascii=False, default=str))
            return conversation, _chat_fields(conversation, options)
        if options.tools or options.chat_template_kwargs:
            raise invalid_row("tools and chat_template_kwargs need a conversation, and this prompt is none", "tools")
        return None, {"prompt": valid_unicode(prompt) if isinstance(prompt, str) else prompt}


def _merged(body: dict[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Merges `extra` into `body`, at any depth. A null in `extra` takes that field out."""
    for name, value in extra.items():
        body[name] = _merged(dict(body[name]), value) if _are_objects(body.get(name), value) else value
    return {name: value for name, value in body.items() if value is not None}


def _are_objects(*values: Any) -> bool:
    return all(isinstance(value, dict) for value in values)


def _chat_fields(conversation: Conversation, options: ChatOptions) -> dict[str, Any]:
    choice: Any = options.tool_choice
    if isinstance(choice, Mapping):
        choice = {"type": "function", "function": dict(choice)}
    fields: dict[str, Any] = {
        "messages": _sent_messages(as_openai(conversation.messages)),
        "chat_template_kwargs": conversation.chat_template_kwargs,
        "reasoning_effort": options.reasoning_effort,
    }
    if conversation.tools:
        tools = [{"type": "function", "function": _function_of(tool)} for tool in conversation.tools]
        fields |= {"tools": tools, "tool_choice": choice, "parallel_tool_calls": options.parallel_tool_calls}
    if conversation.continues:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return fields


def _function_of(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in definition(tool).items() if name != "type"}


def _sent_messages(messages: list[Message]) -> list[Message]:
    """Messages in OpenAI's form. Keys that only a provider knows, such as a thought signature, stay as they are.

    Datasets often lack the ids that servers require, so calls get some, and results take them in order.
    """
    sent, unanswered = [], []
    for position, message in enumerate(map(dict, messages)):
        if "reasoning" in message:  # `clean_messages` has added the other name, and a server wants its own back
            del message["reasoning_content"]
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_sent_call(call, call_id(position, number)) for number, call in enumerate(calls)]
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            answered = message.setdefault("tool_call_id", unanswered[0])
            unanswered = [each for each in unanswered if each != answered]
        sent.append(message)
    return sent


def _sent_call(call: Mapping[str, Any], spare_id: str) -> dict[str, Any]:
    given = definition(call)
    function = {"name": given.get("name"), "arguments": json.dumps(given.get("arguments", {}), ensure_ascii=False)}
    others = {} if given is call else call
    return {**others, "id": call.get("id") or spare_id, "type": "function", "function": function}
