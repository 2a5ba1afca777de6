"""Generated turns in a form that their model's chat template gives back whole.

Templates differ. Qwen3's reads `reasoning_content` and `tool_calls`, gpt-oss's reads `thinking`, and SmolLM3's reads
only `content`. A trainer never sees what the template passes over, so each form is tried on a sample turn.
"""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from draftline.configs import ModelConfig
from draftline.decoding.types import ToolCall
from draftline.errors import DraftlineError, RefusedError
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.call_formats import CallLayout
from draftline.prompts.chat.formats import ReplyFormat
from draftline.prompts.conversation import Message

_REASONING = "reasoning_content"
_REMEDY = (
    "choose for the template that you will train with: --replies fields writes reasoning_content and tool_calls, "
    "and --replies inline writes both into content"
)


class Form(NamedTuple):
    reasoning_key: str | None
    """None puts the reasoning into `content`."""
    inline_calls: bool


_FIELDS, _INLINE = Form(_REASONING, False), Form(None, True)
_BY_PREFERENCE = (_FIELDS, Form("reasoning", False), Form("thinking", False), Form(None, False), _INLINE)


class _Shape(NamedTuple):
    """What a turn holds. A template may drop the content beside a call, or take only one call."""

    has_reasoning: bool
    has_content: bool
    calls: int


class _Markup(NamedTuple):
    """How a model marks its reasoning and calls in text."""

    opening: str = "<think>"
    closing: str = "</think>"
    calls: CallLayout = CallLayout(("<tool_call>",), "\n", tail="}\n</tool_call>", separator="\n<tool_call>\n")


class ReplyForms:
    def __init__(self, wanted: str | None) -> None:
        """`wanted` is `fields` or `inline`. With None, the template of each turn's own model decides."""
        self._wanted = {"fields": _FIELDS, "inline": _INLINE, None: None}[wanted]
        self._templates: dict[str, _Template] = {}
        self._chosen: dict[_Shape, dict[Form, str]] = {}

    def of(self, turn: Message, text: str | None, model: ModelConfig | None, options: Mapping[str, Any]) -> Message:
        """Rewrites one assistant turn. `text` is that turn as it was generated, if it is known."""
        shape = _Shape(_REASONING in turn, bool(turn.get("content")), min(len(turn.get("tool_calls") or []), 2))
        if not (shape.has_reasoning or shape.calls):
            return turn
        key = f"{model.name} {model.revision} {model.adapter} {bool(model.api)}" if model else ""
        template = self._templates.get(key) or self._templates.setdefault(key, _Template(model))
        form = self._wanted or template.form_for(turn, shape, options)
        if form is None and not (turn.get(_REASONING) or shape.calls):  # only an empty block of reasoning is lost
            return {name: value for name, value in turn.items() if name != _REASONING}
        if form is None:
            raise RefusedError(f"{template.failure}; {_REMEDY}", "--replies")
        models = self._chosen.setdefault(shape, {})
        models[form] = template.name
        if len(models) > 1 and len(set(models.values())) > 1:
            names = " and ".join(models.values())
            raise RefusedError(f"the chat templates of {names} read replies in different ways; {_REMEDY}", "--replies")
        return _in_form(turn, text, form, _Markup() if form.reasoning_key else template.markup)


class _Template:
    def __init__(self, model: ModelConfig | None) -> None:
        self._model, self.name = model, model.name if model else "the model"
        self._forms: dict[tuple[_Shape, bool, str], Form | None] = {}
        self.failure = f"the chat template of {self.name} drops a reply's reasoning or calls, however they are written"

    def form_for(self, turn: Message, shape: _Shape, options: Mapping[str, Any]) -> Form | None:
        """The first form in which the template shows all that the turn holds."""
        if self._model and self._model.api:  # it has no template here, and its server gave these very fields
            return _FIELDS
        switches = {name: each for name, each in options.get("chat_template_kwargs", {}).items() if type(each) is bool}
        key = (shape, "tools" in options, str(switches))
        if key not in self._forms:
            self._forms[key] = next((form for form in _BY_PREFERENCE if self._shows(turn, shape, form, options)), None)
        return self._forms[key]

    @cached_property
    def markup(self) -> _Markup:
        if self._tokenizer is None:
            return _Markup()
        reply_format = ReplyFormat(self._tokenizer)
        markup = _Markup(calls=reply_format.layout) if reply_format.forced is reply_format.calls else _Markup()
        markers = reply_format.markers
        return markup._replace(opening=markers.open_text, closing=markers.close_text) if markers else markup

    @cached_property
    def _tokenizer(self) -> Any:
        cause = "the folder of the step that ran it is missing"
        try:
            if self._model and not self._model.api:
                return Checkpoint.open(self._model).tokenizer
        except DraftlineError as error:
            cause = str(error)
        self.failure = f"replies hold reasoning or calls, and the chat template of {self.name} cannot be read ({cause})"
        return None

    def _shows(self, turn: Message, shape: _Shape, form: Form, options: Mapping[str, Any]) -> bool:
        if self._tokenizer is None:
            return False
        sample: Message = {"role": "assistant", "content": "sampleAnswer" if shape.has_content else ""}
        if shape.has_reasoning:
            sample[_REASONING] = "sampleThought"
        names = [f"sampleTool{number}" for number in range(shape.calls)]
        if names:  # with the real calls' ids, which some templates check
            functions = [{"name": name, "arguments": {"text": "sampleArgument"}} for name in names]
            calls = zip(turn["tool_calls"], functions, strict=False)
            sample["tool_calls"] = [call | {"function": function} for call, function in calls]
        messages = [{"role": "user", "content": "Hello"}, _in_form(sample, None, form, self.markup)]
        try:
            shown = self._tokenizer.apply_chat_template(
                messages, tools=options.get("tools"), tokenize=False, **options.get("chat_template_kwargs", {})
            )
        except Exception:  # a template may raise anything at a form that it does not take
            return False
        wanted = [sample["content"], sample.get(_REASONING, ""), *names, "sampleArgument" if names else ""]
        return all(each in shown for each in wanted)


def _in_form(turn: Message, text: str | None, form: Form, markup: _Markup) -> Message:
    turn = dict(turn)
    reasoning = turn.pop(_REASONING, None)
    if form.reasoning_key:
        return turn | ({form.reasoning_key: reasoning} if reasoning else {})
    calls = turn.pop("tool_calls", []) if form.inline_calls else []
    has_reasoning = reasoning is None or markup.closing in (text or "")
    has_calls = not calls or any(marker in (text or "") for marker in markup.calls.markers or [""])
    # The stored text is exact, unless it lacks markers that are special tokens or holds calls that stay fields.
    if text and has_reasoning and has_calls and "tool_calls" not in turn:
        opened_by_prompt = reasoning is not None and markup.opening not in text.partition(markup.closing)[0]
        return turn | {"content": f"{markup.opening}\n{text}" if opened_by_prompt else text}
    thought = f"{markup.opening}\n{reasoning}\n{markup.closing}\n\n" if reasoning else ""
    written = markup.calls.write([_as_stored(call["function"]) for call in calls]) if calls else ""
    return turn | {"content": thought + "\n".join(filter(None, [turn.get("content"), written]))}


def _as_stored(function: Mapping[str, Any]) -> ToolCall:
    return ToolCall(name=function["name"], arguments=json.dumps(function["arguments"], ensure_ascii=False))
