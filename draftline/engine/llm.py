"""`draftline.LLM`: the engine in the caller's own process, with no Ray."""

import datetime
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from draftline.configs import DecodingConfig, EngineSettings, InputConfig
from draftline.decoding.types import LogitsProcessor, Request, Result, StopCondition, Update
from draftline.engine.api.faults import StoppedError
from draftline.engine.backends import resolve
from draftline.engine.protocol import Engine
from draftline.engine.source import open_source
from draftline.errors import DraftlineError, RefusedError, RowError
from draftline.prompts.chat.dates import today
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.image_sources import LocalImageReader
from draftline.prompts.layouts import ends_with_assistant, final_assistant_refusal
from draftline.prompts.rows import Row
from draftline.prompts.tables import read_table

if TYPE_CHECKING:
    import pyarrow as pa


class Results(list[Result]):
    """One result for each prompt, in order."""

    def to_arrow(self) -> "pa.Table":
        """A job's output columns, less `input`: one row for each candidate or error."""
        from draftline.engine.table import results_table

        return results_table(self)


class LLM:
    """A loaded model. Takes the `model` keys, and the `engine` and `speculation` sections, as keywords.

    `date` is the date that chat templates print, unless a call gives its own. Use one from one thread at a time.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        engine: Mapping[str, Any] | None = None,
        speculation: Mapping[str, Any] | None = None,
        date: datetime.date | str | None = None,
        **model: Any,
    ) -> None:
        self._date = _parse_date(date)
        settings = EngineSettings.parse(
            {"model": {"name": name, **model}, "engine": engine, "speculation": speculation}
        )
        self._resolved = resolve(settings)
        self._encoder = open_source(self._resolved.settings.model).encoder(InputConfig(chat=False))
        self._open_engine: Engine | None = self._resolved.create_engine()
        # A stream may be left open while other calls step the engine, so updates wait here for their reader.
        self._unread: dict[Request, deque[Update]] = {}

    def generate(
        self,
        prompts: Iterable[Any] | str,
        ids: Iterable[Any] | None = None,
        *,
        continuations: Sequence[Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        final_assistant: str | None = None,
        special_tokens: str | None = None,
        date: datetime.date | str | None = None,
        logits_processor: LogitsProcessor | None = None,
        stop_condition: StopCondition | None = None,
        **decoding: Any,
    ) -> Results:
        """One result per prompt, in order. A prompt is text, a list of chat messages or a list of token ids.

        `prompts` may also be a pandas frame, a Hugging Face dataset or an Arrow table, whose columns are read as a
        job reads them. `continuations` holds, for each prompt, one continuation to score or a list of them. Both
        callables are given the tokens generated so far, without the prompt.
        """
        if continuations is not None:
            decoding.setdefault("strategy", "score")
        config = self._decoding(decoding)
        if continuations is not None and config.strategy != "score":
            raise RefusedError(f"continuations need strategy='score', not {config.strategy!r}", "continuations")
        options = self._options(ChatOptions(tools, chat_template_kwargs, final_assistant, special_tokens), date)
        rows = _rows(prompts, config, ids, [continuations] if isinstance(continuations, str) else continuations)
        _check_final_turns(rows, options)

        pending: list[Request | Result] = []
        try:
            for row in rows:
                try:
                    request = self._request(row, options)
                    request = replace(request, logits_processor=logits_processor, stop_condition=stop_condition)
                    pending.append(self._add(request))
                except RowError as error:
                    pending.append(Result.failed(row.id, error))
            _warn([each for each in pending if isinstance(each, Request)])
            return self._results(pending)
        finally:
            self._drop(row for row in pending if isinstance(row, Request))

    def stream(
        self,
        prompt: Any,
        *,
        id: str = "0",
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        final_assistant: str | None = None,
        special_tokens: str | None = None,
        date: datetime.date | str | None = None,
        logits_processor: LogitsProcessor | None = None,
        stop_condition: StopCondition | None = None,
        **decoding: Any,
    ) -> Iterator[str]:
        """Yield one sample's text as it comes. The pieces join to what `generate` gives for the same id."""
        config = self._decoding(decoding)
        if config.strategy != "sample" or config.n != 1:
            raise RefusedError("stream yields one sample; use generate for n > 1, beams and scoring")
        options = self._options(ChatOptions(tools, chat_template_kwargs, final_assistant, special_tokens), date)
        row = Row(str(id), "", config, prompt)
        _check_final_turns([row], options)
        request = self._request(row, options)
        _warn([request])
        return self._pieces(
            replace(request, stream=True, logits_processor=logits_processor, stop_condition=stop_condition)
        )

    def stats(self) -> dict[str, float]:
        """Counters since the model was loaded, and the cache's present use."""
        return self._engine.stats()

    def close(self) -> None:
        if self._open_engine is not None:
            self._open_engine.close()
            self._open_engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise DraftlineError("this LLM is closed; make a new one")
        return self._open_engine

    def _decoding(self, values: dict[str, Any]) -> DecodingConfig:
        config = DecodingConfig.parse(values)
        self._resolved.check(config)
        return config

    def _options(self, options: ChatOptions, date: datetime.date | str | None) -> ChatOptions:
        """One call's options, checked. The date is settled here, so that all its rows print the same."""
        try:
            return self._encoder.checked(replace(options, date=_parse_date(date) or self._date or today()))
        except RowError as error:
            raise RefusedError(error.message, error.field) from None

    def _request(self, row: Row, options: ChatOptions) -> Request:
        if row.error:
            raise row.error
        options, prompt = options.under(row.chat), LocalImageReader().read_all(row.prompt)
        if isinstance(prompt, str) and prompt and (options.tools or options.chat_template_kwargs):
            prompt = [{"role": "user", "content": prompt}]  # only the chat template can use them
        if isinstance(request := self._encoder.encode(replace(row, prompt=prompt, chat=options)), Result):
            raise _error_of(request)
        return request

    def _add(self, request: Request) -> Request:
        self._engine.add(request)
        self._unread[request] = deque()
        return request

    def _drop(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._unread.pop(request, None)
            if self._open_engine is not None:
                self._open_engine.cancel(request)

    def _next_update(self, request: Request) -> Update:
        while not self._unread[request]:
            for update in self._engine.step():
                self._unread[update.request].append(update)
        return self._unread[request].popleft()

    def _results(self, pending: Sequence[Request | Result]) -> Results:
        """Steps the engine until each request has its result.

        If a server stops the call, the error carries the results that were paid for.
        """
        done: dict[Request, Result] = {}
        requests = [row for row in pending if isinstance(row, Request)]
        try:
            for request in requests:
                done[request] = self._result(request)
        except StoppedError as error:
            done |= {request: self._result(request) for request in requests if self._unread[request]}
            error.results = Results(done.values())
            raise
        return Results(row if isinstance(row, Result) else done[row] for row in pending)

    def _result(self, request: Request) -> Result:
        while (result := self._next_update(request).result) is None:
            pass
        return self._encoder.finish(request, result)

    def _pieces(self, request: Request) -> Iterator[str]:
        self._add(request)
        try:
            result = None
            while result is None:
                update = self._next_update(request)
                yield from (delta.text for delta in update.deltas if delta.text)
                result = update.result
            if result.error_code:
                raise _error_of(result)
        finally:
            self._drop([request])


def _error_of(result: Result) -> RowError:
    return RowError(result.error_code or "", result.error_message or "", result.error_field)


def _parse_date(date: datetime.date | str | None) -> datetime.date | None:
    return InputConfig.parse({"date": date}).date


def _check_final_turns(rows: list[Row], options: ChatOptions) -> None:
    if options.final_assistant is None and (answered := sum(ends_with_assistant(row.prompt) for row in rows)):
        raise final_assistant_refusal(answered, "final_assistant")


def _rows(
    prompts: Any, decoding: DecodingConfig, ids: Iterable[Any] | None, continuations: Sequence[Any] | None
) -> list[Row]:
    """A row for each prompt. `ids` and `continuations`, where given, replace a table's own."""
    if (rows := read_table(prompts, decoding)) is None:
        given = [prompts] if isinstance(prompts, str) else list(prompts)
        if given and (isinstance(given[0], Mapping) or type(given[0]) is int):
            given = [given]  # one conversation or one list of token ids
        rows = [Row(str(position), "", decoding, prompt) for position, prompt in enumerate(given)]
    row_ids = [row.id for row in rows] if ids is None else list(ids)
    per_row = [row.continuation for row in rows] if continuations is None else continuations
    for name, values in (("ids", row_ids), ("continuations", per_row)):
        if len(values) != len(rows):
            raise RefusedError(f"{name} has {len(values)} entries for {len(rows)} prompts; give one for each", name)
    return [
        replace(row, id=str(row_id), continuation=continuation)
        for row, row_id, continuation in zip(rows, row_ids, per_row, strict=True)
    ]


def _warn(requests: list[Request]) -> None:
    for note in dict.fromkeys(note for request in requests for note in request.notes):
        warnings.warn(note, stacklevel=3)
