"""The Engine protocol on vLLM. It schedules and samples; stops, text and columns are decided here."""

import itertools
import os
import tempfile
from collections import Counter, defaultdict
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from draftline.configs import DecodingConfig, EngineSettings
from draftline.decoding.types import Delta, Request, Result, Update
from draftline.devices import cpu_threads, gpu_index
from draftline.engine.checks import RequestChecker
from draftline.engine.vllm.arguments import default_environment, engine_arguments
from draftline.engine.vllm.checks import decoding_gaps, image_gaps
from draftline.engine.vllm.sampling import constraint_of
from draftline.engine.vllm.tracks import Guide, Output, SampledTrack, Track, Tracks
from draftline.errors import DraftlineError, RowError, invalid_row
from draftline.models.checkpoint import Checkpoint


def startup_lock(settings: EngineSettings) -> AbstractContextManager[Any]:
    """Makes the engines that share a GPU start one at a time.

    vLLM sizes its cache by how much the GPU's free memory falls while it loads, so it would count a neighbour's too.
    """
    if settings.memory_share == 1:
        return nullcontext()
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace("/", "-")  # Ray names each actor's GPU here
    return FileLock(Path(tempfile.gettempdir(), f"draftline-{os.getuid()}-gpu-{gpu}.lock"))


class VllmEngine:
    def __init__(self, settings: EngineSettings, *, on_gpu: bool) -> None:
        self._settings, self._on_gpu = settings, on_gpu
        self._checkpoint = Checkpoint.open(settings.model, weights=True)
        if on_gpu:  # vLLM's own processes would not know this one's current GPU
            engine = settings.engine.model_copy(update={"device": f"cuda:{gpu_index(settings.engine.device)}"})
            settings = settings.model_copy(update={"engine": engine})
        arguments = engine_arguments(settings, self._checkpoint, on_gpu=on_gpu)
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        for name, value in default_environment(on_gpu=on_gpu, threads=cpu_threads()).items():
            os.environ.setdefault(name, value)
        self._checker = RequestChecker(self._checkpoint)
        self._keys = map(str, itertools.count())
        self._rows: dict[Request, Tracks] = {}
        self._in_flight: dict[str, Track] = {}
        self._counters: Counter[str] = Counter(prompt_tokens=0, cached_prompt_tokens=0, generated_tokens=0)
        self._held: list[Request] = []
        """Requests that wait for the vision tower to be loaded."""
        self._tower_failure: RowError | None = None
        if settings.engine.vllm_args.get("language_model_only"):
            self._tower_failure = invalid_row(
                "images need the vision tower; remove engine.vllm_args.language_model_only"
            )
        with startup_lock(settings):
            self._start(arguments)
            self._warm_up()

    @property
    def kernel_path(self) -> str:
        client, gpus = self._client, self._settings.gpus
        return f"vllm {client.version} {client.device} {client.dtype}{f' on {gpus} GPUs' if gpus > 1 else ''}"

    @property
    def context_length(self) -> int:
        return self._client.max_length

    @property
    def reproducible(self) -> bool:
        return False

    def prepare(self, request: Request) -> None:
        self._checker.prepare(request)

    def add(self, request: Request) -> None:
        self._check(request)
        if self._held or (request.images and self._arguments.get("language_model_only")):
            self._held.append(request)
        else:
            self._begin(request)

    def cancel(self, request: Request) -> None:
        if request in self._held:
            self._held.remove(request)
        if row := self._rows.pop(request, None):
            self._client.abort(list(row.in_flight))
            for key in row.in_flight:
                del self._in_flight[key]

    def step(self) -> list[Update]:
        if self._held and not self._rows:
            return self._load_tower()
        deltas: defaultdict[Request, list[Delta]] = defaultdict(list)
        results: dict[Request, Result] = {}
        for key, output in self._client.outputs() if self.busy else []:
            track = self._in_flight.get(key)
            if track is None:  # its row failed earlier in this step
                continue
            request = track.request
            try:
                self._advance(key, track, output)
            except RowError as error:
                self.cancel(request)
                results[request] = Result.failed(request.id, error)
                continue
            if request.stream and isinstance(track, SampledTrack):
                deltas[request].append(track.delta())
            if not self._rows[request].in_flight:
                results[request] = self._rows.pop(request).result()
        return [Update(request, deltas[request], results.get(request)) for request in {**deltas, **results}]

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._held)

    def stats(self) -> dict[str, float]:
        running = sum(row.started for row in self._rows.values())
        # vLLM reports only while it steps, so its last figure outlives the last request.
        cache_use = self._client.cache_use if self.busy else 0
        return {
            **self._counters,
            **self._client.counters,
            "running_requests": running,
            "waiting_requests": len(self._rows) + len(self._held) - running,
            "pages_used": round(cache_use * self._client.pages),
            "pages_total": self._client.pages,
        }

    def close(self) -> None:
        self._client.close()

    def _start(self, arguments: dict[str, Any]) -> None:
        from draftline.engine.vllm.client import Client  # vLLM reads some of the environment as it is imported

        self._client = Client(arguments, self._checkpoint, on_gpu=self._on_gpu)
        self._arguments = arguments

    def _load_tower(self) -> list[Update]:
        """Starts vLLM again with its vision tower, then adds the held requests. Returns those that it refuses.

        vLLM begins without the tower, which takes memory from the cache and needs libraries that text does not.
        """
        held, self._held, updates = self._held, [], []
        if any(request.images for request in held):
            counters, same = self._client.counters, self._arguments | {"max_model_len": self._client.max_length}
            self._client.close()
            with startup_lock(self._settings):
                try:
                    self._start(same | {"language_model_only": False})
                except DraftlineError as error:
                    self._tower_failure = RowError("engine_error", f"with its vision tower, {error}", "image")
                    self._start(same)
            self._client.counters.update(counters)
        for request in held:
            try:
                self.add(request)
            except RowError as error:
                updates.append(Update(request, result=Result.failed(request.id, error)))
        return updates

    def _warm_up(self) -> None:
        """Runs two short rows, so that vLLM compiles its logprob code while loading.

        It does so on first use, for one row and again for several.
        """
        for tokens in (2, 4):
            self.add(Request("", [0], DecodingConfig(max_tokens=tokens, temperature=0, ignore_eos=True)))
        while self.busy:
            self.step()
        for counters in (self._counters, self._client.counters):
            counters.subtract(counters.copy())

    def _check(self, request: Request) -> None:
        if request.images and self._tower_failure:
            raise self._tower_failure
        gaps = list(decoding_gaps(self._settings, request.decoding, on_gpu=self._on_gpu))
        if request.images:
            gaps += image_gaps(request, self._checkpoint)
        if request.logits_processor or request.stop_condition:
            gaps.append("logits_processor or stop_condition")
        if gaps:
            raise invalid_row(f"vLLM does not support {'; '.join(gaps)}; set engine.backend: native")
        # vllm_args may have shortened the context that the prompt was fitted to.
        room = max(map(len, request.continuations or [[]])) if request.decoding.strategy == "score" else 1
        length, limit = len(request.prompt_token_ids), self._client.max_length
        if length + room > limit:
            raise RowError(
                "prompt_too_long", f"the prompt has {length} tokens, too many for vLLM's context of {limit}", "prompt"
            )

    def _begin(self, request: Request) -> None:
        matcher = self._checker.matcher(request)
        guide = Guide(matcher, constraint_of(request, self._checker.grammars)) if matcher else None
        row = self._rows[request] = Tracks(request, self._checkpoint, self._client.max_length, guide)
        try:
            for track in row.tracks:
                self._submit(row, track)
        except RowError:
            self.cancel(request)
            raise

    def _submit(self, row: Tracks, track: Track) -> None:
        if track.submission:
            key = next(self._keys)
            self._client.submit(key, track.submission)
            self._in_flight[key] = track
            row.in_flight.add(key)

    def _advance(self, key: str, track: Track, output: Output) -> None:
        if output.finish_reason not in (None, "stop", "length"):
            raise RowError("engine_error", f"vLLM ended the row with {output.finish_reason!r}")
        row, submission = self._rows[track.request], track.submission
        sampling, tokens_before = track.finish_reason is None, len(track.tokens)
        track.take(output)
        if not row.started:
            row.started = True
            prompt_tokens = len(track.request.prompt_token_ids)
            self._counters.update(prompt_tokens=prompt_tokens, cached_prompt_tokens=output.cached_tokens)
        if sampling:
            self._counters["generated_tokens"] += len(track.tokens) - tokens_before
            row.verified_steps += bool(output.tokens)
            row.drafted_tokens += output.drafted_tokens
            row.accepted_tokens += output.accepted_tokens
        if track.submission is not submission:
            if not output.finish_reason:
                self._client.abort([key])
            del self._in_flight[key]
            row.in_flight.remove(key)
            self._submit(row, track)
