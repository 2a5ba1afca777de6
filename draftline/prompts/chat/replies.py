"""A reply's reasoning, answer and tool calls. Whole or streamed, it takes the same path, so the two agree."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import regex

from draftline.decoding.stops import Stops, TextStream
from draftline.decoding.types import Candidate, Request, Result, ToolCall
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.call_formats import CallFormat, Field
from draftline.prompts.chat.call_readers import Schemas
from draftline.prompts.chat.formats import ReplyFormat
from draftline.prompts.chat.options import definition

_T = TypeVar("_T")

_NO_ANCHOR = {"start_anchor_pattern": r"\A"}
_TEXT: Field = {"content": "text", "content_args": {"strip": False}}
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


@dataclass
class ReplyParts:
    """A reply, or what some of its tokens added to it."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Splits a model's replies into their parts. That takes milliseconds each, so keep it off the engine's thread."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def finish(self, request: Request, result: Result) -> Result:
        """The engine's result with its chat columns. Any that a stored candidate already has are worked out again."""
        if result.error_code:
            return result
        plan = self._plan_for(request)
        return _replace(
            result,
            candidates=[_with_parts(candidate, plan) for candidate in result.candidates],
            prompt_messages=request.prompt_messages,
            prompt_options=request.prompt_options,
            notes=request.notes,
        )

    def stream(self, request: Request) -> "ReplyStream | None":
        """Starts parsing one candidate of `request`. Returns None where the text is all content."""
        plan = self._plan_for(request)
        return ReplyStream(plan) if plan else None

    @cached_property
    def _format(self) -> ReplyFormat:
        return ReplyFormat(self._checkpoint.tokenizer)

    @cached_property
    def _delimiters(self) -> frozenset[int]:
        return self._format.special_delimiters()

    def _plan_for(self, request: Request) -> "_ParsePlan | None":
        form, decoding, conversation = self._format, request.decoding, request.conversation
        tools, choice = (conversation.tools, conversation.tool_choice) if conversation else (None, "auto")
        if decoding.strategy == "score":
            return None
        # The grammar of a strict tool leaves an answer free, and holds only the calls.
        exact = decoding.constrained if choice == "forced" else decoding.answer_constraint is not None
        anchor, prefix = _NO_ANCHOR, form.opening_of(request.prompt_token_ids)
        reasoning, content, calls = form.reasoning, form.markup, form.calls
        if exact:
            calls = form.forced if choice == "forced" or decoding.tool_grammar else None
            if not form.has_channels:
                # Reasoning can only come first, and what looks like a marker after it is part of the answer.
                reasoning, content = _only_first(reasoning) if reasoning and (form.markers or prefix) else None, None
        elif form.shipped:
            reasoning, content = map(form.shipped["fields"].get, ("reasoning", "content"))
            anchor = {key: value for key, value in form.shipped.items() if key.startswith("start_anchor")}
            prefix = form.tokenizer.backend_tokenizer.decode(request.prompt_token_ids, skip_special_tokens=False)
        if calls and (choice == "none" or (calls.bare and not tools)):
            calls = None
        if not (reasoning or content or calls):
            return None
        regions = {"content": _as_text(content or {})}
        if reasoning:
            regions["reasoning"] = _as_text(reasoning)
        if calls:
            regions["tool_calls"] = _as_call_text(calls.region)
        schemas = {tool["name"]: tool.get("parameters") for tool in map(definition, tools or [])}
        stops = Stops(request, self._checkpoint, keep=self._delimiters)
        return _ParsePlan({**anchor, "fields": regions}, prefix, calls, schemas, stops, exact)


@dataclass(frozen=True)
class _ParsePlan:
    template: dict[str, Any]
    """Finds the regions, each as text. transformers' parser would raise on a bad call, and lose the rest."""
    prefix: str
    calls: CallFormat | None
    schemas: Schemas
    stops: Stops
    exact: bool
    """Whether a grammar wrote the answer, so that every character of it counts."""


class ReplyStream:
    """One candidate's parts, as its tokens come. A tool call comes whole, once it is known to be well formed."""

    def __init__(self, plan: _ParsePlan) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._plan = plan
        self._parser = ResponseParser(plan.template, prefix=plan.prefix)
        self._text_stream = TextStream(plan.stops)
        self._tokens: list[int] = []
        self._raw = ""
        self._content_closed = False
        self._reasoning = _Joiner("\n\n", leading=r"\s+", after_marker=True)
        markup = r"[\r\n]+" if plan.exact else r"\s*\n|\s+"  # an answer's first indent is its own
        # The parser may have held back space that ends the prefix, and will give it as content.
        self._content = _Joiner("\n", leading=markup, after_marker=plan.prefix[-1:].isspace())

    def push(self, tokens: Sequence[int], finish_reason: str | None = None) -> ReplyParts:
        """What these next tokens add. `finish_reason` comes with the last."""
        self._tokens += tokens
        stream = self._text_stream
        text = stream.finish(self._plan.stops.text(self._tokens)) if finish_reason else stream.push(tokens)
        self._raw += text
        parts = ReplyParts()
        self._take(self._parser.feed(text), parts)
        if finish_reason:
            self._take(self._parser.finalize()[1], parts, finish_reason)
            parts.content += self._content.rest()
        return parts

    def _take(self, events: list[dict[str, Any]], parts: ReplyParts, finish_reason: str | None = None) -> None:
        for event in events:
            name, kind = event["field"], event["type"]
            if name == "content" and kind == "region_open" and self._content_closed:
                self._content.marker()  # only markup lay between two stretches of the answer
            elif name == "content" and kind == "region_chunk":
                parts.content += self._content.add(event["text"])
            elif name == "reasoning" and kind == "region_chunk":
                parts.reasoning += self._reasoning.add(event["text"])
            elif name == "reasoning":
                self._reasoning.marker()
                self._content.marker()
            elif name == "tool_calls" and kind == "region_close":
                self._take_call(event["value"]["opening"] + event["value"]["body"], parts, finish_reason)
            self._content_closed = (name, kind) == ("content", "region_close")

    def _take_call(self, written: str, parts: ReplyParts, finish_reason: str | None) -> None:
        """Adds the calls in `written` to `parts`.

        A call that is malformed or cut off stays in the content, as it was written.
        """
        form, schemas = self._plan.calls, self._plan.schemas
        assert form
        closed = finish_reason is None or not self._raw.endswith(written)
        unbounded = not form.region.keys() & {"close", "close_pattern"} and finish_reason == "stop"
        calls, rest = form.read(written, schemas) if closed or unbounded or form.shows_end else ([], written)
        # What follows calls that no marker has closed is the answer. Inside their markers it is a fault.
        if (rest.strip() and (closed or form.bare)) or (form.bare and any(c["name"] not in schemas for c in calls)):
            calls = []
        if calls and not (self._plan.exact and self._content.started):  # a grammar's answer may quote a call
            parts.tool_calls += calls
            self._content.marker()
            parts.content += self._content.add(rest)
        else:
            closing = form.region.get("close") if closed else None
            parts.content += self._content.add(written + (closing if isinstance(closing, str) else ""))


class _Joiner:
    """Joins the stretches of one field's text. Space beside a marker is markup, and any other space is kept."""

    def __init__(self, separator: str, *, leading: str, after_marker: bool = False) -> None:
        self._separator, self._leading = separator, re.compile(leading)
        self._after_marker = after_marker
        self.started = False
        self._held = ""

    def marker(self) -> None:
        self._after_marker, self._held = True, ""

    def add(self, text: str) -> str:
        if not (body := text.rstrip()):
            self._held += text
            return ""
        shown, self._held = self._held + body, text[len(body) :]
        if self._after_marker:
            markup = self._leading.match(shown)
            shown = (self._separator if self.started else "") + shown[markup.end() if markup else 0 :]
        self.started, self._after_marker = True, False
        return shown

    def rest(self) -> str:
        return "" if self._after_marker else self._held


def holds_broken_call(calls: CallFormat | None, content: str) -> bool:
    """Whether a parsed reply's content holds what was meant as a call, which stays there only if it is malformed."""
    if calls is None or calls.bare:  # with no marker, a broken call cannot be told from an answer
        return False
    close, markers = calls.region.get("close"), calls.layout.markers if calls.layout else ()
    stands_alone = content.lstrip().startswith(markers) or (isinstance(close, str) and content.rstrip().endswith(close))
    return stands_alone or regex.search(_opening(calls.region), content, regex.DOTALL) is not None


def _with_parts(candidate: Candidate, plan: _ParsePlan | None) -> Candidate:
    if plan is None:
        return _replace(candidate, reasoning=None, content=candidate.text, tool_calls=None)
    parts = ReplyStream(plan).push(candidate.token_ids, candidate.finish_reason)
    reasoning, calls = parts.reasoning or None, parts.tool_calls or None
    return _replace(candidate, reasoning=reasoning, content=parts.content, tool_calls=calls)


def _replace(value: _T, **changes: Any) -> _T:
    """Copies a dataclass with changes.

    `dataclasses.replace` would read the top tokens, which turns their arrays into lists, and is several times slower.
    """
    copied = object.__new__(type(value))
    vars(copied).update(vars(value), **changes)
    return copied


def _only_first(spec: Field) -> Field:
    return {"open_pattern": rf"\A(?:{_opening(spec)})", "close": spec["close"]}


def _as_text(spec: Field) -> Field:
    delimiters = {key: value for key, value in spec.items() if key in _DELIMITERS}
    return delimiters | _TEXT | {"transform": "{content}"}  # a pattern may have named groups only with a transform


def _as_call_text(spec: Field) -> Field:
    closing = {key: value for key, value in spec.items() if key in ("close", "close_pattern")}
    transform = {"opening": "{opening}", "body": "{content}"}
    return closing | _TEXT | {"open_pattern": f"(?P<opening>{_opening(spec)})", "transform": transform}


def _opening(spec: Field) -> str:
    """A pattern for what opens the field."""
    literals = spec.get("open", [])
    literals = sorted([literals] if isinstance(literals, str) else literals, key=len, reverse=True)
    return str(spec.get("open_pattern") or "|".join(map(re.escape, literals)))
