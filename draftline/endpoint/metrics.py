"""One replica's Prometheus figures, and the page that joins those of all replicas."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

_COUNTERS = {
    "prompt_tokens": "Prompt tokens taken in.",
    "cached_prompt_tokens": "Prompt tokens found in the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Draft tokens put to the model.",
    "accepted_tokens": "Draft tokens that the model accepted.",
    "preemptions": "Times a request gave up its pages to others.",
    "steps": "Engine steps.",
}
_GAUGES = {
    "held_prompts": "Prompts counted against serve.queue_limit.",
    "running_requests": "Prompts in the engine's batch.",
    "waiting_requests": "Prompts waiting for room in the batch.",
    "pages_used": "Cache pages held by requests.",
    "pages_total": "Cache pages in the pool.",
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, read_stats: Callable[[], dict[str, float]]) -> None:
        self._read_stats = read_stats
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("draftline_requests", "Generation requests ended.", ["status"], registry=registry)
        self.first_token = Histogram(
            "draftline_time_to_first_token_seconds",
            "From a streamed request's arrival to its first chunk.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "draftline_request_seconds",
            "From a successful request's arrival to its last byte.",
            buckets=_SECONDS,
            registry=registry,
        )

    def snapshot(self, replica: str) -> list[Metric]:
        families = [*self._engine_figures(), *self._registry.collect()]
        for family in families:
            family.samples = [
                sample._replace(labels={**sample.labels, "replica": replica})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families

    def _engine_figures(self) -> Iterator[Metric]:
        for name, value in self._read_stats().items():
            if name in _COUNTERS:
                yield CounterMetricFamily(f"draftline_{name}", _COUNTERS[name], value)
            elif name in _GAUGES:
                yield GaugeMetricFamily(f"draftline_{name}", _GAUGES[name], value)


class Page(Collector):
    """Several replicas' snapshots, with each family declared once as Prometheus requires."""

    def __init__(self, snapshots: Iterable[list[Metric]]) -> None:
        self._families: dict[str, Metric] = {}
        for family in (family for snapshot in snapshots for family in snapshot):
            joined = self._families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            joined.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def render(self) -> bytes:
        return generate_latest(self)
