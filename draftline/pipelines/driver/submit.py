"""`draftline submit`: run a job on a cluster through Ray's Jobs API."""

import asyncio
import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient
from ruamel.yaml import YAML

import draftline
from draftline.actors.cluster import environment
from draftline.actors.ray_internals import quieten_job_client
from draftline.console import first_line, last_line, say
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.config import JobConfig
from draftline.pipelines.driver.shared_paths import local_paths, with_absolute_paths
from draftline.pipelines.functions import Functions

# The settings and the script below travel as a module, not as `working_dir`: each node unpacks that afresh, so nodes
# that share Ray's folder would delete the driver's working directory under it.
_PARCEL = "draftline_job"
_ENTRYPOINT = f'IFS=:; for d in $PYTHONPATH; do [ -d "$d/{_PARCEL}" ] && break; done; sh "$d/{_PARCEL}/run.sh"'
# `python` on a node's PATH is not Ray's own if Ray was started from an inactive venv. The raylet, which is an
# ancestor of every job, has the right one among its arguments.
_RUN_SCRIPT = r"""
python= pid=$PPID
while [ -z "$python" ] && [ "${pid:-0}" -gt 1 ]; do
    python=$(ps -ww -o args= -p $pid 2>/dev/null | sed -n 's/.*--python_worker_command=\([^ ]*\).*/\1/p')
    pid=$(ps -o ppid= -p $pid 2>/dev/null | tr -d ' ')
done
[ -x "$python" ] || python=python
here=$(dirname "$0")
set -- "$@" "$here/job.yaml"
for file in "$here"/functions-*/*; do [ -f "$file" ] && set -- "$@" --functions "$file"; done
exec "$python" -m "$@"
"""
_NETWORK_ERRORS = (OSError, RuntimeError, aiohttp.ClientError)
_OUTAGE_LIMIT_S = 120
_REFUSED, _FAILED, _INTERRUPTED = 2, 1, 130


def submit_job(config: JobConfig, *, address: str, wait: bool = True, functions: Sequence[Path] = ()) -> int:
    """Ship this package, `config` and the files of `functions`, and follow the job's log.

    Returns its exit status, or 0 if not `wait`.
    Nothing of this process's environment is sent, since a job's environment is visible to the cluster's users.
    """
    if not (config.input.paths or config.input.seeds) or not config.output.path:
        raise RefusedError("a job needs input.paths and output.path; add them to the settings file or with --set")
    Functions.load(functions).close()  # a file that cannot be loaded is refused here
    config = with_absolute_paths(config)
    url = _jobs_url(address)
    with _refusals(url), _shipment(config, functions) as runtime_env:
        client = _connect(url)

        def start(arguments: str) -> str:
            return client.submit_job(entrypoint=f"{_ENTRYPOINT} {arguments}", runtime_env=runtime_env)

        if local_paths(config):
            _await_path_check(client, start("draftline.pipelines.driver.shared_paths"))
        job = start("draftline.cli run")
    say(f"Submitted {job} to {_shown(url)}")
    if not wait:
        print(job)
        return 0
    try:
        details = _follow(client, job, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        say(f"The job goes on. To stop it: ray job stop --address {_shown(url)} {job}")
        return _INTERRUPTED
    if details.status == JobStatus.SUCCEEDED:
        return 0
    if details.driver_exit_code in (_REFUSED, _FAILED, _INTERRUPTED):  # its log has said why
        return details.driver_exit_code
    say(f"{job} ended as {details.status}: {first_line(details.message)} The same command resumes it.")
    return _INTERRUPTED if details.status == JobStatus.STOPPED else _FAILED


def _jobs_url(address: str) -> str:
    url = address if "://" in address else f"http://{address}"
    if not url.startswith(("http://", "https://")):
        raise RefusedError("--address takes the URL of Ray's dashboard, such as http://127.0.0.1:8265")
    return url


def _shown(url: str) -> str:
    """`url` without any user name and password."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _connect(url: str) -> JobSubmissionClient:
    quieten_job_client()
    with environment({"RAY_API_SERVER_ADDRESS": url}):  # RAY_ADDRESS would win over the argument
        return JobSubmissionClient(url)


@contextlib.contextmanager
def _refusals(url: str) -> Iterator[None]:
    try:
        yield
    except AuthenticationError:
        raise RefusedError(
            f"Ray's token is missing or wrong for {_shown(url)}; put what `ray get-auth-token` prints on the head "
            "node in RAY_AUTH_TOKEN, or set RAY_AUTH_MODE=disabled if the cluster has no token"
        ) from None
    except DraftlineError:
        raise
    except (*_NETWORK_ERRORS, KeyError, ValueError) as error:
        cause = first_line(str(error).replace(url.rstrip("/"), _shown(url)))
        raise RefusedError(
            f"cannot submit to {_shown(url)} ({cause}); --address takes the URL of Ray's dashboard, usually port 8265"
        ) from None


@contextlib.contextmanager
def _shipment(config: JobConfig, functions: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """The job's runtime environment. The settings go as a file, which the job's listing does not show."""
    settings = config.model_dump(mode="json", exclude_unset=True, exclude={"cluster": {"address"}})
    with tempfile.TemporaryDirectory() as folder:
        parcel = Path(folder, _PARCEL)
        parcel.mkdir()
        yaml = YAML(pure=True)
        yaml.allow_unicode = False  # unescaped, U+0085 would be read back as a space
        yaml.dump(settings, parcel / "job.yaml")
        for number, file in enumerate(functions):
            (parcel / f"functions-{number:03}").mkdir()
            shutil.copy(file, parcel / f"functions-{number:03}")
        (parcel / "run.sh").write_text(_RUN_SCRIPT)
        yield {"py_modules": [str(parcel), os.path.dirname(draftline.__file__)], "excludes": ["__pycache__"]}


def _await_path_check(client: JobSubmissionClient, job: str) -> None:
    say("Checking that the cluster's nodes see the local paths")
    log: list[str] = []
    details = _follow(client, job, log.append)
    if details.status == JobStatus.SUCCEEDED:
        return
    ending = last_line("".join(log))
    if details.driver_exit_code == _REFUSED:
        raise RefusedError(ending)
    raise DraftlineError(
        f"the cluster could not run Draftline ({ending or first_line(details.message)}); "
        "its nodes need Draftline's dependencies installed"
    )


def _follow(client: JobSubmissionClient, job: str, show: Callable[[str], None]) -> JobDetails:
    """Pass on the job's log until the job ends, reconnecting if the link drops."""
    shown = 0

    async def tail() -> None:
        nonlocal shown
        position = 0
        async for text in client.tail_job_logs(job):  # always from the beginning
            position += len(text)
            if position > shown:
                show(text[max(0, len(text) - (position - shown)) :])
                shown = position

    lost_at = None
    while True:
        with contextlib.suppress(*_NETWORK_ERRORS):
            asyncio.run(tail())
        try:
            details = client.get_job_info(job)
            if details.status.is_terminal():
                show(client.get_job_logs(job)[shown:] if details.driver_node_id else "")
                return details
            lost_at = None
        except _NETWORK_ERRORS:
            lost_at = lost_at or time.monotonic()
            if time.monotonic() - lost_at > _OUTAGE_LIMIT_S:
                raise DraftlineError(
                    f"lost touch with the cluster; {job} may still run, see `draftline status`"
                ) from None
        time.sleep(1)
