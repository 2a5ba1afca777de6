"""Whether a chat template makes its model think, and how to switch that off."""

from dataclasses import replace
from functools import cached_property

from draftline.decoding.thinking import Markers, spells_think
from draftline.errors import RowError, invalid_row
from draftline.prompts.chat.messages import Message
from draftline.prompts.chat.options import NO_OPTIONS, ChatOptions
from draftline.prompts.chat.template import ChatTemplate, Rendered

# The template arguments that decide whether a model thinks, each with its values for on and off.
_SWITCHES = {"enable_thinking": (True, False), "thinking": (True, False), "thinking_budget": (-1, 0)}
_FINAL_CHANNEL = "<|channel|>final<|message|>"  # what opens an answer of gpt-oss, which has no switch
_QUESTION: list[Message] = [{"role": "user", "content": "a"}]


class Reasoning:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._markers = Markers.find(template.tokenizer)
        markers = self._markers
        self._opening, self._closing = (markers.open_text, markers.close_text) if markers else ("<think>", "</think>")

    def is_on(self, options: ChatOptions, system: str | None = None) -> bool:
        """Whether the model thinks before it answers, under these template arguments and system message."""
        if not self._is_possible:
            return False
        messages = _QUESTION if system is None else [{"role": "system", "content": system}, *_QUESTION]
        # Only the arguments count, and documents among them would only make the sample slower to render.
        arguments = {key: each for key, each in (options.chat_template_kwargs or {}).items() if type(each) is not list}
        options = ChatOptions(chat_template_kwargs=arguments, date=options.date)
        if (prompt := self._sample(options, messages)) is None:
            return True
        if self._markers and (marker := self._markers.last_in_turn(self._tokens(prompt))) is not None:
            return marker == self._markers.open
        off = replace(options, chat_template_kwargs=arguments | self._off)
        return not self._off or prompt != self._sample(off, messages)

    def with_effort(self, options: ChatOptions) -> ChatOptions:
        """Turns OpenAI's `reasoning_effort` into the arguments that this template reads. Raises `RowError`."""
        if (effort := options.reasoning_effort) is None:
            return options
        arguments: dict[str, object] = {name: _SWITCHES[name][effort == "none"] for name in self._off}
        if "reasoning_effort" in self._template.variables:
            arguments["reasoning_effort"] = effort
        if not arguments and self.is_on(options) == (effort == "none"):
            can = "cannot switch thinking off" if effort == "none" else "has no way to ask for thinking"
            raise invalid_row(f"the model's chat template {can}; leave out reasoning_effort", "reasoning_effort")
        return replace(options, reasoning_effort=None).with_arguments(arguments)

    @staticmethod
    def is_chosen(options: ChatOptions) -> bool:
        """Whether the template arguments say anything about thinking."""
        return not {*_SWITCHES, "reasoning_effort"}.isdisjoint(options.chat_template_kwargs or ())

    def switched_off(self, options: ChatOptions) -> ChatOptions:
        return options.with_arguments(self._off)

    def closed(self, prompt: str) -> str:
        """A rendered prompt with an end to the reasoning that it opens. Some templates always open it."""
        if prompt.rstrip().endswith(self._opening):
            return f"{prompt}\n{self._closing}\n\n"
        if prompt.endswith("<|start|>assistant") and _FINAL_CHANNEL in self._template.source:
            return prompt + _FINAL_CHANNEL
        return prompt

    @cached_property
    def _off(self) -> dict[str, object]:
        """The argument that switches thinking off, if the template has one."""
        for name, values in _SWITCHES.items():
            if name in self._template.variables:
                on, off = (self._sample(NO_OPTIONS.with_arguments({name: value})) for value in values)
                if on != off:
                    return {name: values[1]}
        return {}

    @cached_property
    def _is_possible(self) -> bool:
        """Whether the template knows of thinking. Markers in the vocabulary do not show it: Granite 4.0 has them."""
        template = self._template
        mentioned = self._opening in template.source or self._closing in template.source
        has_argument = bool(self._off) or "reasoning_effort" in template.variables
        return mentioned or has_argument or spells_think(template.tokenizer)

    def _sample(self, options: ChatOptions, messages: list[Message] = _QUESTION) -> Rendered | None:
        try:
            return self._template.render(messages, options)
        except RowError:
            return None

    def _tokens(self, prompt: Rendered) -> list[int]:
        return self._template.encode(prompt.text, quotes_tokens=prompt.quotes_tokens)
