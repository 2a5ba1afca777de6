"""The Ray Serve deployment: each replica holds one engine."""

import asyncio
import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve
from ray.serve.config import BackpressureConfig
from ray.serve.handle import DeploymentHandle

from draftline.actors.cluster import plan_pool
from draftline.actors.serve.auth import key_digest
from draftline.actors.serve.completions import RETRY_AFTER_S, Completions
from draftline.actors.serve.intake import Intake, check_width
from draftline.actors.serve.metrics import Page
from draftline.actors.serve.routes import build_routes
from draftline.configs import EngineSettings, JobConfig
from draftline.engine.backends import Choice, Hardware, choose_backend, create_engine, resolve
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
        self, config: JobConfig, settings: EngineSettings, on_gpu: bool, digest: bytes | None, create: EngineFactory
    ) -> None:
        self._digest = digest or key_digest()
        try:
            self._intake = Intake(config, resolve(settings, hardware=Hardware(on_gpu)))
            self._engine = EngineThread(partial(create, settings))
        except DraftlineError:
            raise
        except Exception as error:  # `draftline serve` finds the cause in Ray's report by this type
            raise DraftlineError(f"the engine did not start: {type(error).__name__}: {error}") from error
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
    return plan_app(JobConfig.parse(settings))[0]


def plan_app(
    config: JobConfig, create: EngineFactory = create_engine, *, start_attempts: int = 3
) -> tuple[serve.Application, Choice]:
    """Fit the application to the connected cluster, or refuse its settings. Loads no weights."""
    limits = config.serve
    check_width(config.decoding, limits)
    pool = plan_pool(config, limits.autoscaling.max_replicas if limits.autoscaling else limits.replicas)
    settings = _with_absolute_folders(config.engine_settings())
    on_gpu = pool.gpus > 0
    choice = choose_backend(settings, [config.decoding], on_gpu=on_gpu)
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
    return deployment.bind(config, choice.pin(settings), on_gpu, key_digest(), create), choice


def _with_absolute_folders(settings: EngineSettings) -> EngineSettings:
    """A replica on a joined cluster has another working directory."""
    given = {"name": settings.model.name, "mtp_head": settings.model.mtp_head}
    folders = {key: os.path.abspath(path) for key, path in given.items() if path and os.path.isdir(path)}
    return settings.model_copy(update={"model": settings.model.model_copy(update=folders)})
