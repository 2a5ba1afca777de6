"""`draftline submit` against a real two-node cluster on loopback, with token auth."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import yaml

import draftline
from draftline import JobConfig
from draftline.errors import RefusedError
from draftline.pipelines.driver.shared_paths import local_paths, with_absolute_paths
from draftline.pipelines.driver.submit import _shipment, submit_job
from tests.processes import commands, free_port, kill_all
from tests.relay import Relay

TOKEN = "0123456789abcdef" * 4
SECRET = "aws-secret-that-must-stay-here"
PATIENCE_S = 400
CLUSTER = """
import sys
from ray._private.utils import write_ray_address
from ray.cluster_utils import Cluster

folder, port = sys.argv[1:]
shared = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "dashboard_agent_listen_port": 0}
cluster = Cluster(True, head_node_args={"temp_dir": folder, "dashboard_port": int(port), **shared})
write_ray_address(cluster.address, folder)  # or a job could join another Ray on this machine
worker = cluster.add_node(**shared)
print("raylet", worker.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
# The command line, shipping a job that only prints and waits for the file `go`.
WAITING_JOB = """
import os, signal
from draftline import cli
from draftline.pipelines.driver import submit

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
submit.local_paths = lambda config: []
submit._RUN_SCRIPT = f"echo before; until [ -e {os.getcwd()}/go ]; do sleep 0.1; done; echo after"
cli.main()
"""


@pytest.fixture(scope="module")
def cluster():
    """The Jobs API's URL, and the second node's raylet."""
    home, port = tempfile.mkdtemp(prefix="ray"), free_port()  # short, since Ray's socket paths go below it
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # without it Ray asks cloud metadata addresses
    switches = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_TOKEN": TOKEN}
    environment = {**os.environ, **switches, "HOME": home, "RAY_worker_niceness": "0"}  # or a busy machine starves it
    command = [sys.executable, "-c", CLUSTER, home, str(port)]
    with psutil.Popen(command, env=environment, cwd=home, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        raylet = psutil.Process(next(int(line.split()[1]) for line in process.stdout if line.startswith(b"raylet")))
        yield f"http://127.0.0.1:{port}", raylet
        started = process.children(recursive=True)
        process.communicate()
    kill_all(psutil.wait_procs(started, timeout=5)[1])
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture
def job(tmp_path, tiny):
    """A folder with a settings file whose paths are relative."""
    rows = [{"id": f"row-{number}", "prompt": f"Prompt {number}"} for number in range(240)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        # In float32, each node would first compile the CPU kernels for its fresh copy of the package.
        "model": {"name": tiny(), "dtype": "float16"},
        "input": {"paths": ["in.jsonl"], "chat": False},
        "output": {"path": "out", "rows_per_part": 4},
        "decoding": {"max_tokens": 8, "seed": 5, "ignore_eos": True},
        "engine": {"max_sequences": 2, "kv_cache_gib": 0.05},
        "speculation": {"method": "off"},
        "cluster": {"actors": 2, "cpus_per_actor": 1},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path


def submit(folder, url, *arguments, token=TOKEN, program=("-m", "draftline.cli")):
    # RAY_ADDRESS names a closed port: --address must win over it.
    own = {"RAY_AUTH_TOKEN": token, "AWS_SECRET_ACCESS_KEY": SECRET, "RAY_ADDRESS": f"http://127.0.0.1:{free_port()}"}
    command = [sys.executable, *program, "submit", "job.yaml", "--address", url, *arguments]
    with (folder / "log").open("w") as log:
        return subprocess.Popen(command, cwd=folder, env=os.environ | own, stdout=log, stderr=subprocess.STDOUT)


def outcome(folder, process):
    status = process.wait(PATIENCE_S)
    return status, (folder / "log").read_text()


def wait_until(condition, folder, process):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
        time.sleep(0.02)


def listing(url):
    request = urllib.request.Request(f"{url}/api/jobs/", headers={"Authorization": f"Bearer {TOKEN}"})
    with urllib.request.urlopen(request, timeout=PATIENCE_S) as response:
        return response.read().decode()


def test_a_wrong_token_is_refused(cluster, job):
    status, log = outcome(job, submit(job, cluster[0], token="f" * 64))
    assert (status, len(log.splitlines())) == (2, 1)
    assert "RAY_AUTH_TOKEN" in log
    assert "f" * 64 not in log


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_path_that_only_the_submitter_sees_is_refused(cluster, job):
    mine = "/proc/self/cwd/in.jsonl"
    status, log = outcome(job, submit(job, cluster[0], "--set", f"input.paths={mine}", "--no-wait"))
    assert status == 2
    assert f"cannot see the local path {mine}; use s3://" in log.splitlines()[-1]
    assert sorted(path.name for path in job.iterdir()) == ["in.jsonl", "job.yaml", "log"]


def test_the_jobs_own_refusal_and_status_come_back(cluster, job):
    status, log = outcome(job, submit(job, cluster[0], "--set", "input.prompt_column=absent"))
    assert (status, log.count("error:")) == (2, 1)
    assert "absent" in log.splitlines()[-1]


@pytest.fixture
def waiting_job(job):
    yield job
    (job / "go").touch()


def start_waiting(folder, url):
    process = submit(folder, url, program=("-c", WAITING_JOB))
    wait_until(lambda: "before\n" in (folder / "log").read_text(), folder, process)
    return process


def state_of_the_job_in(log, url):
    name = re.search(r"Submitted (\S+)", log)[1]
    return next(entry["status"] for entry in json.loads(listing(url)) if entry["submission_id"] == name)


def test_a_dropped_link_loses_and_repeats_no_log_line(cluster, waiting_job):
    with Relay(int(cluster[0].rpartition(":")[2])) as relay:
        process = start_waiting(waiting_job, relay.url)
        relay.cut()
        (waiting_job / "go").touch()
        status, log = outcome(waiting_job, process)
    assert (status, re.findall("^(before|after)$", log, re.MULTILINE)) == (0, ["before", "after"])


def test_ctrl_c_leaves_the_job_running_and_says_how_to_stop_it(cluster, waiting_job):
    process = start_waiting(waiting_job, cluster[0])
    process.send_signal(signal.SIGINT)
    status, log = outcome(waiting_job, process)
    assert (status, "ray job stop" in log, "Traceback" in log) == (130, True, False)
    assert state_of_the_job_in(log, cluster[0]) in ("PENDING", "RUNNING")


def test_no_wait_prints_the_id_of_a_job_that_goes_on(cluster, waiting_job):
    status, log = outcome(waiting_job, submit(waiting_job, cluster[0], "--no-wait", program=("-c", WAITING_JOB)))
    assert (status, f"Submitted {log.splitlines()[-1]} " in log) == (0, True)
    assert state_of_the_job_in(log, cluster[0]) in ("PENDING", "RUNNING")


def test_a_job_survives_the_loss_of_a_node(cluster, job, tiny):
    url, raylet = cluster
    process = submit(job, url)

    def hosts_an_engine():
        return any("MapWorker" in command for command in commands(raylet.children(recursive=True)).values())

    wait_until(lambda: any(job.glob("out/part-*.parquet")) and hosts_an_engine(), job, process)
    kill_all([raylet, *raylet.children(recursive=True)])
    assert len(list(job.glob("out/part-*.parquet"))) < 60

    status, log = outcome(job, process)
    assert status == 0, log
    rows = pq.read_table(job / "out").to_pylist()
    ids = [f"row-{number}" for number in range(240)]
    assert sorted(row["id"] for row in rows) == sorted(ids)
    with draftline.LLM(tiny(), dtype="float16", speculation={"method": "off"}) as llm:
        prompts = [f"Prompt {number}" for number in range(240)]
        results = llm.generate(prompts, ids, max_tokens=8, seed=5, ignore_eos=True)
    expected = {result.id: result.candidates[0].token_ids for result in results}
    assert sum(row["token_ids"] == expected[row["id"]] for row in rows) >= 200  # float16 flips some near-ties
    for shown in (log, listing(url)):
        assert TOKEN not in shown and SECRET not in shown


@pytest.mark.parametrize(
    ("address", "message"),
    [("ray://127.0.0.1:{}", "URL of Ray's dashboard"), ("me:hunter2@127.0.0.1:{}", "cannot submit")],
)
def test_a_wrong_address_is_refused(job, monkeypatch, address, message):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    with pytest.raises(RefusedError, match=message) as caught:
        submit_job(JobConfig.from_yaml(job / "job.yaml"), address=address.format(free_port()))
    assert "hunter2" not in str(caught.value)


def test_settings_reach_the_cluster_as_they_were_given():
    decoding = {"stop": ["1e3", "089", "no", "\x85\U0001f600"], "temperature": 1e-7, "logit_bias": {7: -2}, "n": 2}
    given = {"model": {"name": "m", "revision": None}, "input": {"paths": ["hf://datasets/a/b"], "chat": False}}
    config = JobConfig.parse(given | {"decoding": decoding})
    with _shipment(with_absolute_paths(config), []) as shipment:
        assert JobConfig.from_yaml(Path(shipment["py_modules"][0], "job.yaml")) == config


def test_the_image_root_is_a_local_path_and_a_servers_name_for_its_model_is_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = {"name": "/models/teacher", "api": {"url": "http://127.0.0.1:8000/v1"}}
    config = with_absolute_paths(JobConfig.parse({"model": model, "input": {"image_root": "photos"}}))
    assert local_paths(config) == [("input.image_root", str(tmp_path / "photos"))]


def test_a_job_without_input_is_refused_before_connecting():
    with pytest.raises(RefusedError, match=r"input\.paths"):
        submit_job(JobConfig.parse({"model": "m"}), address=f"127.0.0.1:{free_port()}")
