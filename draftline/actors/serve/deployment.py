"""The Ray Serve deployment: each replica holds one engine."""

import asyncio
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from ray.serve.config import BackpressureConfig
from ray.serve.handle import DeploymentHandle
from ray.util.queue import Queue

from draftline.actors.cluster import with_absolute_folders
from draftline.actors.notices import forward_notices
from draftline.actors.pool import Pool, plan_pool
from draftline.configs import EngineSettings, Settings
from draftline.console import say
from draftline.endpoint.auth import key_digest, require_key
from draftline.endpoint.completions import RETRY_AFTER_S, Completions
from draftline.endpoint.intake import Intake, check_width
from draftline.endpoint.metrics import Page
from draftline.endpoint.routes import build_routes
from draftline.endpoint.settings import endpoint_settings
from draftline.engine.backends import ResolvedSettings, create_engine, require_device, resolve
from draftline.engine.protocol import Engine
from draftline.engine.thread import EngineThread
from draftline.errors import DraftlineError

EngineFactory = Callable[[EngineSettings], Engine]

# A replica enforces the queue limit itself, so its 429 has OpenAI's body and /health answers when it is full.
# Ray's own limits lie this far beyond, for a flood that comes faster than a replica can refuse it.
_HEADROOM_REQUESTS = 1024
_METRICS_TIMEOUT_S = 10


@serve.ingress()
class Replica:
    def __init__(
        self,
        config: Settings,
        settings: EngineSettings,
        digest: bytes | None,
        create: EngineFactory,
        news: Queue | None,
    ) -> None:
        """`news` takes this replica's warnings, and the error that stops it from starting, to `draftline serve`."""
        self._digest = digest or key_digest()
        mailbox: Any = None if news is None else news.actor  # the queue's own methods would block the event loop
        forward_notices(mailbox.put_nowait.remote if mailbox else None)
        try:
            require_device(settings.engine.device)
            resolved = resolve(settings)
            self._intake = Intake(config, resolved)
            self._engine = EngineThread(partial(create, resolved.settings))
        except Exception as error:
            unforeseen = DraftlineError(f"the engine did not start: {type(error).__name__}: {error}")
            failure = error if isinstance(error, DraftlineError) else unforeseen
            if news is not None:
                news.put(failure)
            if failure is error:
                raise
            raise failure from error
        self._completions = Completions(self._engine, self._intake, config.serve, self._digest)
        self._draining = False

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self._completions, self._intake, self._digest, self._metrics_page)

    async def check_health(self) -> None:
        """Ray replaces a replica that keeps failing this."""
        if self._engine.failure and not self._draining:
            raise DraftlineError(str(self._engine.failure)) from self._engine.failure.__cause__

    async def drain(self) -> None:
        self._draining = True
        await self._completions.drain()

    async def metrics(self) -> list[Metric]:
        return self._completions.metrics.snapshot(serve.get_replica_context().replica_id.unique_id)

    async def _metrics_page(self) -> bytes:
        """A scrape reaches any one replica, so that one asks them all."""
        asked = self._replicas.broadcast("metrics").results_async(return_exceptions=True)
        try:
            snapshots = await asyncio.wait_for(asked, _METRICS_TIMEOUT_S)
        except TimeoutError:
            snapshots = [await self.metrics()]
        return Page(snapshot for snapshot in snapshots if isinstance(snapshot, list)).render()

    @cached_property
    def _replicas(self) -> DeploymentHandle:
        context = serve.get_replica_context()
        return serve.get_deployment_handle(context.deployment, context.app_name)


def build_app(settings: dict[str, Any]) -> serve.Application:
    """The builder for `serve deploy` and KubeRay's RayService. Its `args` are a settings file's sections."""
    config = endpoint_settings(settings)
    require_key(key_digest(), config.serve, "a deployed endpoint may be open to other machines")
    return plan_app(config)[0]


def most_replicas(config: Settings) -> int | None:
    return config.serve.autoscaling.max_replicas if config.serve.autoscaling else config.serve.replicas


def plan_app(
    config: Settings,
    create: EngineFactory = create_engine,
    *,
    pool: Pool | None = None,
    news: Queue | None = None,
    start_attempts: int = 3,
) -> tuple[serve.Application, ResolvedSettings]:
    """Fit the application to the connected cluster, or refuse its settings. Loads no weights, and waits for no node."""
    limits = config.serve
    check_width(config.decoding, limits)
    pool = pool or plan_pool(config, most_replicas(config))
    resolved = resolve(config.engine_settings(), [config.decoding], pool.hardware)
    for warning in pool.warnings:
        say(f"warning: {warning}")
    scaling: dict[str, Any] = {"num_replicas": pool.actors}
    if limits.autoscaling:
        scaling = {"autoscaling_config": limits.autoscaling.model_dump()}
    deployment = serve.deployment(
        name="engine",
        ray_actor_options=pool.actor_options(),
        max_ongoing_requests=limits.queue_limit + _HEADROOM_REQUESTS,
        max_queued_requests=_HEADROOM_REQUESTS,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=RETRY_AFTER_S),
        max_constructor_retry_count=start_attempts,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=limits.drain_timeout_s + 5,
        **scaling,
    )(Replica)
    return deployment.bind(config, _for_replicas(config, resolved), key_digest(), create, news), resolved


def _for_replicas(config: Settings, resolved: ResolvedSettings) -> EngineSettings:
    """A replica may start days later, in another working directory, on a kind of GPU that is not yet known."""
    model = with_absolute_folders(config.model)
    if commit := resolved.checkpoint.commit:
        model = model.model_copy(update={"revision": commit})
    return resolved.settings.model_copy(update={"model": model})
