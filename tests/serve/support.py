"""Starting an endpoint on loopback, and reading its state."""

import contextlib
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import free_port

KEY = "sk-test-0123456789"
MODEL = "tiny"
PATIENCE_S = 240
QUICK_TO_LOAD = {"speculation": {"method": "off"}, "engine": {"kv_cache_gib": 0.05}}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value


class Endpoint:
    def __init__(self, port, prefix=""):
        self.port = port
        self.url = f"http://127.0.0.1:{port}{prefix}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE_S)

    def complete(self, prompt="Hello", *, extra=None, **fields):
        return self.client.completions.create(model=MODEL, prompt=prompt, extra_body=extra, **fields)

    def chat(self, messages, *, extra=None, **fields):
        return self.client.chat.completions.create(model=MODEL, messages=messages, extra_body=extra, **fields)

    def raw(self, path, body=None, key=KEY):
        """The status and the body."""
        request = urllib.request.Request(self.url + path, body, {"Authorization": f"Bearer {key}"} if key else {})
        try:
            response = urllib.request.urlopen(request, timeout=PATIENCE_S)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read().decode()

    def samples(self):
        families = text_string_to_metric_families(self.raw("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metrics(self):
        """Each figure summed over the replicas, as `name` or `name:status`."""
        totals = Counter()
        for name, labels, value, *_ in self.samples():
            totals[name.removeprefix("draftline_") + (f":{labels['status']}" if "status" in labels else "")] += value
        return totals


@contextlib.contextmanager
def serve_command(model, log, *settings):
    """`draftline serve`, once it is ready. Gives the process and its endpoint."""
    port = free_port()
    command = [sys.executable, "-m", "draftline.cli", "serve", "--model", model, "--port", str(port)]
    command += [f"--set={setting}" for setting in (f"serve.model_name={MODEL}", "cluster.cpus_per_actor=1", *settings)]
    with log.open("w") as output:
        process = psutil.Popen(
            command, env={**os.environ, "DRAFTLINE_API_KEY": KEY}, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        wait_for(lambda: "Serving at" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process, Endpoint(port)
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(PATIENCE_S)
