"""Engines that call tools: one that plays a script, and a random model that a grammar holds to calls and answers."""

import json
from dataclasses import dataclass, field, replace

from draftline.actors.model import Loader
from draftline.decoding.stops import Stops
from draftline.decoding.types import Candidate, Result, Update
from draftline.errors import RowError
from tests.chat_models import spelled

ANSWER = "The tide is high."


def call(name, **arguments):
    """As the test template writes a call."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass(frozen=True)
class Scripts(Loader):
    """`replies` has each row's replies in order, after which it answers. They are spelled a letter at a time.

    A reply may be a function of the request, which gives the text or raises.
    """

    replies: dict
    asked: list = field(default_factory=list)

    def engine(self, settings):
        return Player(self, self.checkpoint(settings))


class Player:
    kernel_path, context_length, reproducible = "scripted", 0, True

    def __init__(self, scripts, checkpoint):
        self._scripts, self._checkpoint, self._waiting = scripts, checkpoint, []

    def add(self, request):
        self._scripts.asked.append(request)
        self._waiting.append(request)

    def step(self):
        requests, self._waiting = self._waiting, []
        return [Update(request, result=self._result(request)) for request in requests]

    def _result(self, request):
        tokenizer, script = self._checkpoint.tokenizer, self._scripts.replies.get(request.id, [])
        turn = sum(message["role"] == "assistant" for message in request.conversation.messages)
        reply = script[turn] if turn < len(script) else ANSWER
        try:
            text = reply(request) if callable(reply) else reply
        except RowError as error:
            return Result.failed(request.id, error)
        stops, whole = Stops(request, self._checkpoint), [*spelled(tokenizer, text), tokenizer.eos_token_id]
        tokens = whole[: stops.max_tokens]
        scores = [-0.25] * len(tokens)
        values = (tokens, scores, scores, sum(scores), -0.25, "stop" if tokens == whole else "length")
        candidates = [
            Candidate(request.id, index, stops.text(tokens), *values, request.prompt_token_ids)
            for index in request.sample_indices
        ]
        return Result(request.id, candidates, verified_steps=len(candidates))

    def cancel(self, request):
        self._waiting = [each for each in self._waiting if each is not request]

    @property
    def busy(self):
        return bool(self._waiting)

    def stats(self):
        return {}

    def close(self):
        pass


@dataclass(frozen=True)
class Guided(Loader):
    """The real engine, whose every reply is a call of `add` or a few letters."""

    engines: list = field(default_factory=list)

    def engine(self, settings):
        self.engines.append(GuidedEngine(super().engine(settings), self.checkpoint(settings).tokenizer))
        return self.engines[-1]


class GuidedEngine:
    def __init__(self, engine, tokenizer):
        self._engine, self._given, self.last_stats = engine, {}, {}
        opening, closing = tokenizer.convert_tokens_to_ids(["<tool_call>", "</tool_call>"])
        body = r'\n\{"name": "add", "arguments": \{"a": [1-9], "b": [1-9]\}\}\n'
        self._grammar = f"start: <[{opening}]> /{body}/ <[{closing}]> | /@[ab]{{2}}/"

    def add(self, request):
        guided = replace(request, decoding=request.decoding.with_tool_grammar(self._grammar))
        self._given[guided] = request
        self._engine.add(guided)

    def step(self):
        updates = [replace(update, request=self._given[update.request]) for update in self._engine.step()]
        self.last_stats = self._engine.stats()
        return updates

    def __getattr__(self, name):
        return getattr(self._engine, name)
