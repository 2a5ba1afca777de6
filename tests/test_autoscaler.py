"""Jobs and an endpoint under Ray's own autoscaler, whose nodes are local processes. The head has no CPUs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import torch

from tests.processes import commands, free_port, kill_all
from tests.serve.support import KEY, MODEL, Endpoint

ROOT = Path(__file__).parent.parent
TOKEN = "0123456789abcdef" * 4
PATIENCE_S = 400
ROWS = 240
START_UP_LIMITS = (  # too short for a busy machine
    "RAY_worker_register_timeout_seconds",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT",
)
STORE = {"object_store_memory": 100_000_000}
NODE_TYPES = {
    "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0},
    "cpu": {"resources": {"CPU": 1, **STORE}, "max_workers": 4},
    "gpu": {"resources": {"CPU": 1, "GPU": 1, **STORE}, "max_workers": 1},
}
# The models are float16: in float32, each node would first compile the CPU kernels for its copy of the package.
QUICK = {"engine": {"max_sequences": 2, "kv_cache_gib": 0.05}, "speculation": {"method": "off"}}


class Cluster:
    def __init__(self, home):
        port, dashboard = free_port(), free_port()
        self.home, self.url = Path(home), f"http://127.0.0.1:{dashboard}"
        provider = {"type": "fake_multinode", "use_node_id_as_ip": True, "gcs_address": f"127.0.0.1:{port}"}
        commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
        self._config = {
            "cluster_name": "local",
            "max_workers": 5,
            "upscaling_speed": 10,
            "head_node_type": "ray.head.default",
            "provider": provider | {"disable_node_updaters": True, "disable_launch_config_check": True},
            "available_node_types": {name: kind | {"node_config": {}} for name, kind in NODE_TYPES.items()},
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "file_mounts_sync_continuously": False,
            **{name: [] for name in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
            **{f"{name}_commands": [] for name in commands},
        }
        self._configure(idle_timeout_minutes=30)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # without it Ray asks cloud metadata addresses
        self.environment = os.environ | {
            "HOME": home,
            "PYTHONPATH": str(ROOT),
            "DRAFTLINE_API_KEY": KEY,
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to loopback
            "RAY_worker_niceness": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "0",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            **dict.fromkeys(START_UP_LIMITS, str(PATIENCE_S)),
            "AUTOSCALER_METRIC_PORT": str(free_port()),
        }
        options = {
            "num-cpus": 0,
            "num-gpus": 0,
            "port": port,
            "dashboard-port": dashboard,
            "ray-client-server-port": free_port(),
            "dashboard-agent-listen-port": free_port(),
            "min-worker-port": 0,
            "max-worker-port": 0,
            "object-store-memory": STORE["object_store_memory"],
            "temp-dir": home,
            "autoscaling-config": self.home / "autoscaler.json",
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        self.head = self.start("ray.scripts.scripts", "start", "--head", "--block", *flags, log=self.home / "log")

    def _configure(self, **changes):
        """The autoscaler reads its file again at each turn."""
        (self.home / "draft.json").write_text(json.dumps(self._config | changes))
        (self.home / "draft.json").replace(self.home / "autoscaler.json")

    def shrink(self):
        self._configure(idle_timeout_minutes=0.01)
        wait_until(lambda: not self.workers(), self.workers)
        self._configure(idle_timeout_minutes=30)

    def start(self, module, *arguments, log):
        with log.open("w") as output:
            command = [sys.executable, "-m", module, *map(str, arguments)]
            return psutil.Popen(command, env=self.environment, cwd=self.home, stdout=output, stderr=subprocess.STDOUT)

    def ask(self, path, method="GET"):
        request = urllib.request.Request(self.url + path, headers={"Authorization": f"Bearer {TOKEN}"}, method=method)
        with urllib.request.urlopen(request, timeout=PATIENCE_S) as response:
            return json.loads(response.read() or "null")

    def workers(self):
        """The raylets that the autoscaler has started."""
        family = commands(self.head.children(recursive=True))
        raylets = [process for process, command in family.items() if "raylet/raylet " in command]
        return [raylet for raylet in raylets if "__internal_head__" not in family[raylet]]

    def submit(self, folder, model, **sections):
        rows = [{"id": f"row-{number}", "prompt": f"Prompt {number}"} for number in range(ROWS)]
        (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {
            "model": {"name": model, "dtype": "float16"},
            "input": {"paths": [str(folder / "in.jsonl")], "chat": False},
            "output": {"path": str(folder / "out"), "rows_per_part": 2},
            "decoding": {"max_tokens": 8, "ignore_eos": True},
        }
        (folder / "job.yaml").write_text(json.dumps(settings | QUICK | sections))
        return self.start("draftline.cli", "submit", folder / "job.yaml", "--address", self.url, log=folder / "log")


def wait_until(condition, explain):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.3)
    return value


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(tempfile.mkdtemp(prefix="ray"))  # short, since Ray's socket paths go below it
    log = cluster.home / "log"
    try:
        wait_until(lambda: "--block" in log.read_text() or cluster.head.poll() is not None, log.read_text)
        assert cluster.head.poll() is None, log.read_text()
        yield cluster
    finally:
        if cluster.head.poll() is None:
            kill_all([cluster.head, *cluster.head.children(recursive=True)])
        cluster.head.wait()
        shutil.rmtree(cluster.home, ignore_errors=True)


def test_a_deployed_endpoint_gets_its_nodes_and_follows_the_load(cluster, tiny, tmp_path):
    endpoint = Endpoint(free_port())
    scaling = {"max_replicas": 2, "target_ongoing_requests": 1, "upscale_delay_s": 0, "downscale_delay_s": 1}
    arguments = {"model": {"name": tiny(), "dtype": "float16"}, "serve": {"model_name": MODEL, "autoscaling": scaling}}
    hasty = {"name": "engine", "autoscaling_config": scaling | {"look_back_period_s": 2, "metrics_interval_s": 0.5}}
    application = {"name": "draftline", "import_path": "draftline.actors.serve:build_app", "args": arguments | QUICK}
    deployment = {
        "proxy_location": "HeadOnly",  # the nodes share one machine's ports
        "http_options": {"host": "127.0.0.1", "port": endpoint.port},
        "applications": [application | {"deployments": [hasty]}],
    }
    (tmp_path / "serve.yaml").write_text(json.dumps(deployment))
    cluster.shrink()
    command = ("ray.serve.scripts", "deploy", tmp_path / "serve.yaml", "--address", cluster.url)
    assert cluster.start(*command, log=tmp_path / "log").wait(PATIENCE_S) == 0, (tmp_path / "log").read_text()

    def status():
        return cluster.ask("/api/serve/applications/")["applications"]["draftline"]

    def replicas():
        time.sleep(0.5)
        now = status()
        assert now["status"] != "DEPLOY_FAILED", now
        return [replica["state"] for replica in now["deployments"].get("engine", {}).get("replicas", [])]

    def load():
        while not enough.is_set():
            assert endpoint.complete(max_tokens=50, extra={"ignore_eos": True}).usage.completion_tokens == 50

    try:
        wait_until(lambda: replicas() == ["RUNNING"] and status()["status"] == "RUNNING", status)
        assert endpoint.complete(max_tokens=3, extra={"ignore_eos": True}).usage.completion_tokens == 3
        enough = threading.Event()
        with ThreadPoolExecutor(4) as threads:
            clients = [threads.submit(load) for _ in range(4)]
            try:
                wait_until(lambda: replicas() == ["RUNNING"] * 2 or any(each.done() for each in clients), status)
                assert len(cluster.workers()) == 2
            finally:
                enough.set()
        assert [client.result() for client in clients] == [None] * 4
        wait_until(lambda: replicas() == ["RUNNING"], status)
    finally:
        cluster.ask("/api/serve/applications/", "DELETE")


def test_a_submitted_job_grows_the_cluster_and_survives_the_loss_of_a_node(cluster, tiny, tmp_path):
    cluster.shrink()
    job, log = cluster.submit(tmp_path, tiny(), cluster={"actors": 2, "cpus_per_actor": 1}), tmp_path / "log"

    def host_at_work():
        assert job.poll() is None, log.read_text()
        for raylet in cluster.workers() if any(tmp_path.glob("out/part-*.parquet")) else []:
            if any("MapWorker" in command and ".submit" in command for command in commands(raylet.children()).values()):
                return raylet

    raylet = wait_until(host_at_work, log.read_text)
    kill_all([raylet, *raylet.children(recursive=True)])
    assert len(list(tmp_path.glob("out/part-*.parquet"))) < ROWS // 2

    assert job.wait(PATIENCE_S) == 0, log.read_text()
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert [(row["id"], len(row["token_ids"])) for row in rows] == [(f"row-{number}", 8) for number in range(ROWS)]
    assert "Waiting for a node with 1 CPU(s)" in log.read_text()
    assert "warning: no node that is up has a GPU" in log.read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU must be a pretended one")
def test_a_job_waits_for_its_gpu_and_fails_clearly_if_pytorch_cannot_use_it(cluster, tiny, tmp_path):
    job = cluster.submit(tmp_path, tiny(), cluster={"actors": 2, "gpus_per_actor": 1})
    status, log = job.wait(PATIENCE_S), (tmp_path / "log").read_text()
    assert status == 2, log
    assert "Waiting for a node with 1 GPU(s)" in log
    assert "Workers  2, each with 1 GPU(s); 1 fit now" in log
    assert "PyTorch sees 0 GPUs" in log.splitlines()[-1]
    assert "Traceback" not in log
    assert not any(tmp_path.glob("out/*"))
