"""`draftline serve`: start the endpoint, wait for a signal, drain."""

import contextlib
import ipaddress
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Iterator

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus, ReplicaState
from ray.util.queue import Queue

from draftline.actors.cluster import beside_driver, ray_session
from draftline.actors.notices import Repeats
from draftline.actors.pool import await_pool
from draftline.actors.serve.deployment import most_replicas, plan_app
from draftline.configs import ServeConfig, Settings
from draftline.console import last_line, say
from draftline.endpoint.auth import key_digest, require_key
from draftline.endpoint.proxy import PROXY_ENVIRONMENT
from draftline.errors import DraftlineError, RefusedError
from draftline.models.checkpoint import Checkpoint

_APPLICATION = "draftline"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WATCH_PERIOD_S = 5
_STEP_ALLOWANCE_S = 5
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}
# An engine on CPUs stalls whenever one of its threads is displaced, as it is by each turn of Serve's control loop.
_CONTROLLER = {"runtime_env": {"env_vars": {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5", **PROXY_ENVIRONMENT}}}


class _News:
    """What the replicas have to tell the user. Ray Serve passes on a failed start only as a traceback's text."""

    def __init__(self) -> None:
        self.queue = Queue(actor_options=beside_driver())
        self._repeats = Repeats()

    def say_notices(self) -> DraftlineError | None:
        """Returns why a replica did not start, if one has said so since the last call."""
        failure = None
        for item in self.queue.get_nowait_batch(self.queue.size()):
            if isinstance(item, DraftlineError):
                failure = item
            elif not item.is_advice and self._repeats.is_new(item):
                say(str(item))
        return failure


def run_server(config: Settings, *, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve until SIGINT or SIGTERM, then let the requests in flight finish. Call it from the main thread."""
    address = _free_address(host, port, config.serve)
    with _signals_interrupt():
        Checkpoint.open(config.model)
        with ray_session(config.cluster.address):
            pool, news = await_pool(config, most_replicas(config)), _News()
            application, plan = plan_app(config, pool=pool, news=news.queue, start_attempts=1)
            say(f"Loading {config.model.name} on the {plan.backend} backend ({plan.reason}), in {plan.dtype}")
            with _serve_instance(address, port):
                target = serve.RunTarget(application, name=_APPLICATION, logging_config=_LOGGING)
                [replicas] = serve.run_many([target], wait_for_applications_running=False)
                _wait_until_running(news, max(1, pool.room) if pool.room < pool.actors else math.inf)
                with contextlib.suppress(KeyboardInterrupt):
                    say(f"Serving at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
                    _watch(news)
                _drain(replicas, config.serve.drain_timeout_s)


def _free_address(host: str, port: int, config: ServeConfig) -> str:
    """The address of `host`, if it may be served and its port is free. Ray's proxy would quietly share a port."""
    try:
        family, _, _, _, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        if not ipaddress.ip_address(where[0]).is_loopback:
            require_key(key_digest(), config, f"{host} is open to other machines")
        socket.create_server(where, family=family).close()
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0  # below zero for a name that does not resolve
        cause = os.strerror(number) if number > 0 else getattr(error, "strerror", error)
        raise RefusedError(f"cannot listen on {host}:{port} ({cause}); choose another --host or --port") from None
    return str(where[0])


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    before = {number: signal.signal(number, signal.default_int_handler) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _serve_instance(address: str, port: int) -> Iterator[None]:
    logging.getLogger("ray.serve").disabled = True
    if serve.status().applications:
        raise RefusedError("this cluster already runs Ray Serve; add the endpoint to it with `serve deploy`")
    try:
        try:
            serve.start(
                "HeadOnly",
                http_options={"host": address, "port": port},
                logging_config=_LOGGING,
                controller_options=_CONTROLLER,
            )
        except (RayError, RuntimeError, TimeoutError) as error:
            raise DraftlineError(f"Ray Serve did not start: {last_line(error)}") from None
        yield
    finally:
        serve.shutdown()


def _wait_until_running(news: _News, enough: float) -> None:
    """Replicas beyond `enough` need nodes that are not up yet, and join later."""
    while True:
        status = serve.status().applications[_APPLICATION]
        if failure := news.say_notices():
            raise failure
        deployments = status.deployments.values()
        running = sum(deployment.replica_states.get(ReplicaState.RUNNING, 0) for deployment in deployments)
        if status.status == ApplicationStatus.RUNNING or running >= enough:
            return
        if status.status == ApplicationStatus.DEPLOY_FAILED:
            report = "\n".join([status.message, *(deployment.message for deployment in deployments)])
            raise DraftlineError(f"the endpoint did not start: {report.strip()}")
        time.sleep(0.2)


def _watch(news: _News) -> None:
    """Say when the endpoint's health changes. Ends only by an exception."""
    healthy = True
    while True:
        time.sleep(_WATCH_PERIOD_S)
        try:
            status = serve.status().applications[_APPLICATION].status
        except (KeyError, RayError, RayServeException):
            raise DraftlineError("the endpoint was removed, or its Ray cluster has stopped") from None
        if failure := news.say_notices():
            say(f"warning: a replica did not start: {failure}")
        if healthy != (status != ApplicationStatus.UNHEALTHY):
            healthy = not healthy
            say("All replicas are healthy again" if healthy else "warning: a replica failed and is being replaced")


def _drain(replicas: DeploymentHandle, timeout_s: float) -> None:
    say(f"Stopping: requests in flight have {timeout_s:g} s to finish. Signal again to stop now.")
    with contextlib.suppress(TimeoutError, RayServeException):
        replicas.broadcast("drain").results(timeout_s=timeout_s + _STEP_ALLOWANCE_S, return_exceptions=True)
    serve.delete(_APPLICATION)  # lets the last bytes out, whereas `serve.shutdown` kills the proxy at once
