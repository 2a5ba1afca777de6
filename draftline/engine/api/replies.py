"""Reading a server's reply."""

import json
import math
import re
from typing import Any

from pydantic import BaseModel, Field, field_validator

from draftline.configs import DecodingConfig
from draftline.decoding.types import Candidate, ToolCall, length_normalised
from draftline.engine.api.constraints import check_answer
from draftline.engine.api.requests import ApiRequest
from draftline.errors import RowError, shortened
from draftline.prompts.conversation import call_id

BYTES_PER_TOKEN = 3
"""For estimates. English has about four, so this errs on the side of a budget."""

_FINISHED = {"stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"}
_CUT_OFF = {"length", "max_tokens", "model_length"}
_NOT_HANDED_BACK = ("refusal", "annotations", "audio", "function_call")
_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)
# Some chat templates open the reasoning in the prompt, so the reply has only the closing marker, on a line of its own.
_OPENED_THOUGHT = re.compile(r"((?:(?!<think>).)*?)^</think>$\s*", re.DOTALL | re.MULTILINE)


class _Function(BaseModel):
    name: str
    arguments: Any = None

    @property
    def text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments or "{}"
        return json.dumps(self.arguments or {}, ensure_ascii=False)


class _Call(BaseModel, extra="allow"):
    id: str | None = None
    function: _Function


class _Message(BaseModel, extra="allow"):
    content: str | list[dict[str, Any]] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None

    def text_of(self, kind: str) -> str:
        """The `text` or the `thinking` of the content, which Mistral gives as a list of parts."""
        if not isinstance(self.content, list):
            return (self.content or "") if kind == "text" else ""
        values = [part.get(kind) or "" for part in self.content if part.get("type") == kind]
        return "".join(each if isinstance(each, str) else _Message(content=each).text_of("text") for each in values)


class _Token(BaseModel):
    token: str = ""
    logprob: float
    top_logprobs: list["_Token"] | None = None


class _Logprobs(BaseModel):
    """A reply's log-probabilities. A chat reply has `content`, and a completion the other two fields."""

    content: list[_Token] | None = None
    token_logprobs: list[float] | None = None
    top_logprobs: list[dict[str, float]] | None = None

    def tokens(self) -> list[_Token]:
        tokens = self.content or [_Token(logprob=logprob) for logprob in self.token_logprobs or []]
        for token, top in zip(tokens, self.top_logprobs or [], strict=False):
            token.top_logprobs = [_Token(token=text, logprob=top[text]) for text in sorted(top, key=lambda t: -top[t])]
        return tokens


class _Choice(BaseModel):
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None

    @field_validator("message", "text", mode="before")
    @classmethod
    def _whole_characters(cls, value: Any) -> Any:
        """Replaces half of a character, which JSON can spell where a reply is cut off, and Parquet cannot hold."""
        text = json.dumps(value, ensure_ascii=False)
        return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

    @field_validator("finish_reason")
    @classmethod
    def _not_broken_off(cls, reason: str | None) -> str | None:
        if reason in ("error", "abort", "insufficient_system_resource"):
            raise ValueError(f"the reply broke off with {reason}")
        return reason and reason.lower()

    def model_post_init(self, context: Any) -> None:
        if self.message is None and self.text is None and self.finish_reason in (None, *_FINISHED):
            raise ValueError("the choice has neither a message nor text")


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class Reply(BaseModel):
    """The parts of a response that are read. A body that does not validate is asked for again."""

    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None

    def paid_tokens(self, payload: bytes) -> int:
        """What the reply cost. Gemini counts thinking only in the total, and some servers count nothing."""
        usage = self.usage or _Usage()
        stated = max(usage.total_tokens or 0, (usage.prompt_tokens or 0) + (usage.completion_tokens or 0))
        written = self.choices[0].model_dump(include={"message", "text"}, exclude_none=True)
        return stated or (len(payload) + len(str(written))) // BYTES_PER_TOKEN

    def candidate(self, request: ApiRequest, index: int) -> Candidate:
        """Converts the reply to a candidate.

        Raises `RowError` for a reply that was filtered, or that ignores the row's constraint.
        """
        choice, usage = self.choices[0], self.usage or _Usage()
        message, reason = choice.message or _Message(content=choice.text), choice.finish_reason or "stop"
        if message.refusal or reason.startswith("content_filter"):
            raise RowError("content_filter", f"the server withheld its reply ({message.refusal or reason})")
        if reason not in _FINISHED | _CUT_OFF:
            raise RowError("invalid_reply", f"the server ended its reply with {shortened(reason, 60)!r}")
        text = content = message.text_of("text")
        reasoning = message.reasoning or message.reasoning_content or message.text_of("thinking")
        if request.conversation and not reasoning and (thought := _thought_in(text)):
            reasoning, content = thought[1].strip(), text[thought.end() :]  # from a server with no reasoning parser
        calls = [ToolCall(name=each.function.name, arguments=each.function.text) for each in message.tool_calls or []]
        if reason in _FINISHED and not calls:
            check_answer(content, request.decoding)
        columns: dict[str, Any] = {
            "finish_reason": "length" if reason in _CUT_OFF else "stop",
            "token_ids": choice.token_ids,
            "prompt_token_ids": self.prompt_token_ids or choice.prompt_token_ids,
            **_logprob_columns(choice.logprobs.tokens() if choice.logprobs else [], request.decoding),
        }
        return Candidate(
            request.id,
            index,
            text,
            sampling_logprobs=None,
            reasoning=reasoning or None,
            content=content,
            tool_calls=calls or None,
            message=_handed_back(message, request, index) if request.conversation else None,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            **columns,
        )


def _thought_in(text: str) -> re.Match[str] | None:
    """Finds the reasoning that opens a reply's text. It is the first group, and the answer follows the match."""
    return _LEADING_THOUGHT.match(text) or (_OPENED_THOUGHT.match(text) if "</think>" in text else None)


def _logprob_columns(tokens: list[_Token], decoding: DecodingConfig) -> dict[str, Any]:
    if not tokens:
        return dict.fromkeys(("token_logprobs", "logprob", "score"))
    logprobs = [token.logprob for token in tokens]
    total = math.fsum(logprobs)
    score = length_normalised(total, len(logprobs), decoding.length_penalty)
    columns = {"token_logprobs": logprobs, "logprob": total, "score": score}
    top = [(token.top_logprobs or [])[: decoding.top_logprobs] for token in tokens]
    if any(top):
        columns["top_logprobs"] = [[each.logprob for each in best] for best in top]
        # vLLM spells tokens this way under `return_tokens_as_token_ids`. Other servers give only their text.
        if all(re.fullmatch(r"token_id:\d+", each.token) for best in top for each in best):
            columns["top_token_ids"] = [[int(each.token.partition(":")[2]) for each in best] for best in top]
    return columns


def _handed_back(message: _Message, request: ApiRequest, index: int) -> dict[str, Any]:
    """The turn for a later request, with all that the provider added to it, such as signatures of its reasoning."""
    turn = message.model_dump(exclude_none=True, exclude={*_NOT_HANDED_BACK, "tool_calls"})
    turn |= {"role": "assistant", "content": message.content or ""}
    for number, call in enumerate(message.tool_calls or []):
        function = {"name": call.function.name, "arguments": _well_formed(call.function.text)}
        own_id = call.id or call_id(request.id, index, request.prompt_messages, number)
        others = call.model_dump(exclude_none=True, exclude={"index"})
        turn.setdefault("tool_calls", []).append(others | {"id": own_id, "type": "function", "function": function})
    return turn


def _well_formed(arguments: str) -> str:
    """Replaces arguments that are no JSON object by `{}`, since servers reject a conversation that holds any."""
    try:
        return arguments if isinstance(json.loads(arguments), dict) else "{}"
    except (ValueError, RecursionError):
        return "{}"
