"""`draftline.LLM`: the engine in the caller's own process, with no Ray."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from draftline.configs import DecodingConfig, EngineSettings
from draftline.decoding.types import LogitsProcessor, Request, Result, StopCondition, Update
from draftline.engine.backends import choose_backend, create_engine, uses_gpu
from draftline.engine.prompts import PromptEncoder
from draftline.engine.protocol import Engine
from draftline.errors import DraftlineError, RefusedError, RowError
from draftline.models.checkpoint import Checkpoint


class LLM:
    """A loaded model. Takes the `model` keys, and the `engine` and `speculation` sections, as keywords.

    Use one from one thread at a time.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        engine: Mapping[str, Any] | None = None,
        speculation: Mapping[str, Any] | None = None,
        **model: Any,
    ) -> None:
        settings = EngineSettings.parse(
            {"model": {"name": name, **model}, "engine": engine, "speculation": speculation}
        )
        self._on_gpu = uses_gpu(settings)
        self._settings = choose_backend(settings, [], on_gpu=self._on_gpu).pin(settings)
        self._encoder = PromptEncoder(Checkpoint.open(settings.model))
        self._open_engine: Engine | None = create_engine(self._settings)
        # A stream may be left open while other calls step the engine, so updates wait here for their reader.
        self._mail: dict[Request, deque[Update]] = {}

    def generate(
        self,
        prompts: Iterable[Any] | str,
        ids: Iterable[Any] | None = None,
        *,
        continuations: Sequence[Any] | None = None,
        logits_processor: LogitsProcessor | None = None,
        stop_condition: StopCondition | None = None,
        **decoding: Any,
    ) -> list[Result]:
        """One result per prompt, in order. A prompt is text, a list of chat messages or a list of token ids.

        `continuations` holds, for each prompt, one continuation to score or a list of them. Both callables
        are given the tokens generated so far, without the prompt.
        """
        rows: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        if rows and (isinstance(rows[0], Mapping) or type(rows[0]) is int):
            rows = [rows]  # one conversation or one list of token ids
        row_ids = [str(row_id) for row_id in (range(len(rows)) if ids is None else ids)]
        if continuations is not None:
            decoding.setdefault("strategy", "score")
        config = self._decoding(decoding)
        if continuations is not None and config.strategy != "score":
            raise RefusedError(f"continuations need strategy='score', not {config.strategy!r}")
        per_row = [continuations] if isinstance(continuations, str) else continuations
        per_row = [None] * len(rows) if per_row is None else per_row
        for name, values in (("ids", row_ids), ("continuations", per_row)):
            if len(values) != len(rows):
                raise RefusedError(f"{name} has {len(values)} entries for {len(rows)} prompts; give one for each")

        pending: list[Request | Result] = []
        try:
            for row_id, prompt, continuation in zip(row_ids, rows, per_row, strict=True):
                try:
                    request = self._encoder.request(row_id, prompt, config, continuation)
                    request = replace(request, logits_processor=logits_processor, stop_condition=stop_condition)
                    pending.append(self._add(request))
                except RowError as error:
                    pending.append(Result.failed(row_id, error))
            return [row if isinstance(row, Result) else self._result(row) for row in pending]
        finally:
            self._drop(row for row in pending if isinstance(row, Request))

    def stream(
        self,
        prompt: Any,
        *,
        id: str = "0",
        logits_processor: LogitsProcessor | None = None,
        stop_condition: StopCondition | None = None,
        **decoding: Any,
    ) -> Iterator[str]:
        """Yield one sample's text as it comes. The pieces join to what `generate` gives for the same id."""
        config = self._decoding(decoding)
        if config.strategy != "sample" or config.n != 1:
            raise RefusedError("stream yields one sample; use generate for n > 1, beams and scoring")
        request = self._encoder.request(str(id), prompt, config)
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
        choose_backend(self._settings, [config], on_gpu=self._on_gpu)
        return config

    def _add(self, request: Request) -> Request:
        self._engine.add(request)
        self._mail[request] = deque()
        return request

    def _drop(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._mail.pop(request, None)
            if self._open_engine is not None:
                self._open_engine.cancel(request)

    def _next_update(self, request: Request) -> Update:
        while not self._mail[request]:
            for update in self._engine.step():
                self._mail[update.request].append(update)
        return self._mail[request].popleft()

    def _result(self, request: Request) -> Result:
        while (result := self._next_update(request).result) is None:
            pass
        return result

    def _pieces(self, request: Request) -> Iterator[str]:
        self._add(request)
        try:
            result = None
            while result is None:
                update = self._next_update(request)
                yield from (delta.text for delta in update.deltas if delta.text)
                result = update.result
            if result.error_code:
                raise RowError(result.error_code, result.error_message or "")
        finally:
            self._drop([request])
