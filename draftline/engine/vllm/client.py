"""vLLM's engine, spoken to in plain Python values. This is the only module that imports vLLM."""

import contextlib
import copy
import dataclasses
import difflib
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from vllm import EngineArgs, LLMEngine, SamplingParams, __version__, envs
from vllm.config import StructuredOutputsConfig
from vllm.config.logging import LoggingConfig
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.metrics.loggers import StatLoggerBase

from draftline.devices import cpu_name
from draftline.engine.vllm.arguments import FIT_CONTEXT
from draftline.engine.vllm.causes import Causes
from draftline.engine.vllm.sampling import Submission
from draftline.engine.vllm.tracks import Output, Scored
from draftline.errors import DraftlineError, RefusedError, RowError, invalid_row
from draftline.models.checkpoint import Checkpoint
from draftline.models.vision.processors import marker_token


class Client:
    """Talks to vLLM's engine core, which runs ahead in a process of its own. `outputs` takes its next step's output."""

    def __init__(self, arguments: dict[str, Any], checkpoint: Checkpoint, *, on_gpu: bool) -> None:
        if on_gpu == current_platform.is_cpu():
            wanted = "a GPU" if on_gpu else "the CPU"
            raise RefusedError(f"the installed vLLM is not built for {wanted}; use engine.backend: native")
        self.counters: Counter[str] = Counter(steps=0, preemptions=0, drafted_tokens=0, accepted_tokens=0)
        self.cache_use = 0.0
        self._checkpoint = checkpoint
        # A row's samples are submitted one after another, and share its decoded images.
        self._pixels = lru_cache(maxsize=1)(lambda images: [image.pixels() for image in images])
        self._causes = Causes()
        self._engine = _start(arguments, lambda config, index: _Recorder(self), self._causes)
        self._adapter = LoRARequest("adapter", 1, str(checkpoint.adapter.folder)) if checkpoint.adapter else None
        if self._adapter:
            self._load_adapter()
        self.max_length = min(int(self._engine.model_config.max_model_len), checkpoint.max_length)
        if checkpoint.model.max_length and self.max_length < checkpoint.max_length:
            self.close()
            raise RefusedError(
                f"model.max_length is {checkpoint.max_length:,}, but engine.vllm_args.max_model_len leaves a context "
                f"of {self.max_length:,} tokens; remove one of them"
            )
        if arguments["max_model_len"] == FIT_CONTEXT and self.max_length < checkpoint.max_length:
            warnings.warn(
                f"vLLM has room for a context of {self.max_length:,} tokens, not the model's "
                f"{checkpoint.max_length:,}, so longer prompts fail and longer outputs are cut; "
                "set model.max_length to choose the limit",
                stacklevel=1,
            )
        self.dtype = str(self._engine.model_config.dtype).removeprefix("torch.")
        self.version = __version__
        self.device = _device_name(on_gpu, arguments.get("device_ids", [0])[0])
        self.pages = int(self._engine.vllm_config.cache_config.num_gpu_blocks)

    def submit(self, key: str, submission: Submission) -> None:
        constraint = submission.constraint
        try:
            parameters = SamplingParams(
                **submission.sampling,
                structured_outputs=StructuredOutputsParams(**constraint) if constraint else None,
                output_kind=RequestOutputKind.DELTA,
                detokenize=False,
                flat_logprobs=True,
            )
            prompt = {"type": "token", "prompt_token_ids": submission.tokens}
            if submission.images:
                prompt = self._with_images(submission)
            self._engine.add_request(key, prompt, parameters, lora_request=self._adapter)
        except (VLLMClientError, ValueError) as error:
            raise invalid_row(f"vLLM refused the row: {error}") from None

    def abort(self, keys: list[str]) -> None:
        if keys:
            self._engine.abort_request(keys)

    def outputs(self) -> list[tuple[str, Output]]:
        """Blocks until a step ends, so call it only while something is in flight."""
        try:
            return [(output.request_id, _read(output)) for output in self._engine.step()]
        except Exception as error:
            raise DraftlineError(f"vLLM failed: {self._causes.first() or error}") from error

    def close(self) -> None:
        self._engine.engine_core.shutdown()
        self._causes.close()

    def _with_images(self, submission: Submission) -> Any:
        """Builds vLLM's form of a prompt with images.

        It takes one marker for each, and puts in the image's tokens itself.
        """
        tokens, images = list(submission.tokens), tuple(placed.image for placed in submission.images)
        for placed in reversed(submission.images):
            tokens[placed.start : placed.end] = [marker_token(self._checkpoint)]
        prompt = {
            "prompt_token_ids": tokens,
            "multi_modal_data": {"image": self._pixels(images)},
            "multi_modal_uuids": {"image": [image.name for image in images]},
        }
        try:
            (rendered,) = self._engine.renderer.render_cmpl([prompt])
        except Exception as error:  # an image processor may raise anything
            raise invalid_row(f"vLLM refused the row's images: {error}", "image") from None
        if tokens != submission.tokens and list(rendered["prompt_token_ids"]) != submission.tokens:
            raise RowError(
                "engine_error", "vLLM gives the image other tokens than were planned; try engine.backend: native"
            )
        return rendered

    def _load_adapter(self) -> None:
        """Loads the adapter now, since a failure during the first request would kill the engine."""
        try:
            self._engine.add_lora(self._adapter)
        except Exception as error:
            self.close()
            raise RefusedError(f"vLLM refused model.adapter ({error}); try engine.backend: native") from None


class _Recorder(StatLoggerBase):
    def __init__(self, client: Client) -> None:
        self._client = client

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        counters = self._client.counters
        if iteration_stats:
            counters.update(steps=1, preemptions=iteration_stats.num_preempted_reqs)
        if scheduler_stats:
            self._client.cache_use = scheduler_stats.kv_cache_usage
            if drafts := scheduler_stats.spec_decoding_stats:
                counters.update(drafted_tokens=drafts.num_draft_tokens, accepted_tokens=drafts.num_accepted_tokens)

    def log_engine_initialized(self) -> None:
        pass


def _start(arguments: dict[str, Any], recorder: Any, causes: Causes) -> Any:
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for key in arguments.keys() - known:
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
        raise RefusedError(f"engine.vllm_args: vLLM has no argument {key!r} (did you mean {nearest!r}?)")
    arguments = copy.deepcopy(arguments)  # vLLM writes into nested settings
    if envs.VLLM_CONFIGURE_LOGGING and not envs.VLLM_LOGGING_CONFIG_PATH and "logging_config" not in arguments:
        file = causes.logging_config_file(envs.VLLM_LOGGING_LEVEL, envs.VLLM_LOGGING_STREAM)
        arguments["logging_config"] = LoggingConfig(pylogging_config_file=file)
    try:
        arguments["structured_outputs_config"] = StructuredOutputsConfig(**arguments["structured_outputs_config"])
        with _main_module_hidden():  # LLM_CLASS selects vLLM's batch sizes for throughput
            return LLMEngine.from_engine_args(EngineArgs(**arguments), UsageContext.LLM_CLASS, stat_loggers=[recorder])
    except (VLLMClientError, ValueError, TypeError) as error:
        raise RefusedError(f"vLLM refused the model or its settings: {_cause(error)}") from None
    except Exception as error:
        cause = causes.first() or f"{type(error).__name__}: {error}"
        raise DraftlineError(f"vLLM did not start: {cause} (VLLM_LOGGING_LEVEL=INFO shows more)") from error


def _device_name(on_gpu: bool, index: int) -> str:
    """Names the device. vLLM asks the driver for that, where PyTorch would take memory on the GPU for this process."""
    capability = current_platform.get_device_capability(index) if on_gpu else None
    return f"cuda sm{capability.to_int()}" if capability else cpu_name()


def _cause(error: Exception) -> str:
    # pydantic's own text quotes every argument, and one may be a secret.
    problems = getattr(error, "errors", None)
    if not callable(problems):
        return str(error)
    return "; ".join(" ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in problems())


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """A spawned process would otherwise run the user's script again, unless it had a `__main__` guard."""
    main = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {name: main.pop(name) for name in ("__file__", "__spec__") if name in main}
    main["__spec__"] = None
    try:
        yield
    finally:
        main.update(hidden)


def _read(output: Any) -> Output:
    completion = output.outputs[0]
    drafts = completion.spec_decode_metrics
    return Output(
        tokens=_scored(completion.logprobs),
        prompt=_scored(output.prompt_logprobs),
        finish_reason=completion.finish_reason,
        cached_tokens=output.num_cached_tokens or 0,
        drafted_tokens=drafts.num_draft_tokens if drafts else 0,
        accepted_tokens=sum(count * steps for count, steps in enumerate(drafts.histogram)) if drafts else 0,
    )


def _scored(flat: Any) -> list[Scored]:
    """Unpacks vLLM's flat logprobs.

    Each position lists its own token, then the best ones. A prompt's first position is empty.
    """
    if not flat:
        return []
    ids, logprobs = flat.token_ids, flat.logprobs
    return [
        Scored(ids[start], logprobs[start], ids[start + 1 : end], logprobs[start + 1 : end])
        for start, end in pairwise([*flat.start_indices, len(ids)])
        if end > start
    ]
