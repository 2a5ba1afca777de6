"""What `LLM`, the job's actors and Serve need from a backend."""

from typing import Protocol

from draftline.decoding.types import Request, Update


class Engine(Protocol):
    """A continuous batch. Not thread-safe: `EngineThread` shares one among concurrent callers.

    An engine may also have `prepare(request)`, which any thread may call before `add`. It compiles the request's
    grammar, so that `add` is quick, or raises `RowError`.
    """

    @property
    def kernel_path(self) -> str:
        """What about the device and kernels can change a row's bits, such as "native cuda sm90 triton bfloat16"."""

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its output may have together. It is `model.max_length` if that is set."""

    @property
    def reproducible(self) -> bool:
        """Whether a row is independent of its batch. A fall back from the GPU's kernels can make it false."""

    def add(self, request: Request) -> None:
        """Queue a request, or raise `RowError` if it can never run here."""

    def cancel(self, request: Request) -> None:
        """Drop a request and free what it holds. It gets no further update. Unknown requests are ignored."""

    def step(self) -> list[Update]:
        """Advance the batch. A row's failure is its result; an exception means that the engine is dead."""

    @property
    def busy(self) -> bool:
        """Whether any request still awaits its result."""

    def stats(self) -> dict[str, float]:
        """Counters and gauges. One that the backend cannot measure is left out.

        Counters: steps, prompt_tokens, cached_prompt_tokens, generated_tokens, drafted_tokens, accepted_tokens,
        verified_steps, preemptions, images_embedded.
        Gauges: running_requests, waiting_requests, pages_used, pages_peak, pages_total.
        """

    def close(self) -> None:
        """Free the model and its cache."""
