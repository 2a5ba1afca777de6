import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from draftline import JobConfig
from draftline.configs.settings_file import assign
from draftline.pipelines.driver.executors import LocalExecutor
from draftline.pipelines.driver.ray_executor import RayExecutor
from draftline.pipelines.driver.run import Options, run_on
from tests.pipelines.dice import Dice
from tests.pipelines.engines import Trivial, write_model

ROOT = Path(__file__).parents[2]


class Bench:
    """A folder with a trivial model, an input folder and an output path, and the ways to run a job on them."""

    def __init__(self, folder):
        self.folder, self.input, self.output = folder, folder / "in", folder / "out"
        self.input.mkdir()
        self.model = write_model(folder / "model")
        self.loader = Trivial(folder)
        self.drivers, self.on_ray = [], True
        self._background = None

    def write(self, name, records):
        """A JSON Lines input file. A string is written as it is."""
        lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
        (self.input / name).write_text("".join(f"{line}\n" for line in lines))

    def settings(self, **dotted):
        values = {"model": {"name": self.model}, "input": {"paths": [str(self.input)]}}
        for key, value in ({"output__path": str(self.output)} | dotted).items():
            assign(values, key.replace("__", "."), value)
        return values

    def config(self, **dotted):
        return JobConfig.parse(self.settings(**dotted))

    def run(self, *, limit=None, retry_failed=False, reuse=None, verify=False, functions=(), **dotted):
        config, options = self.config(**dotted), Options(limit, retry_failed, reuse, verify, functions)
        if not self.on_ray:
            return run_on(LocalExecutor(self.loader), config, options)
        with RayExecutor(config.cluster.address, self.loader) as executor:
            return run_on(executor, config, options)

    def start(self, *, environment=None, **dotted):
        """The command line in a process of its own."""
        path = self.folder / f"job-{len(self.drivers)}.yaml"
        path.write_text(json.dumps(self.settings(**dotted)))
        self.drivers.append(
            subprocess.Popen(
                [sys.executable, "-m", "tests.pipelines.driver", self.folder, "run", path],
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | (environment or {}),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
            )
        )
        return self.drivers[-1]

    @contextlib.contextmanager
    def in_background(self, **dotted):
        """Run a job while the block watches it. Rows that wait are let go when the block ends."""
        with ThreadPoolExecutor(1) as thread:
            self._background = thread.submit(self.run, **dotted)
            try:
                yield
            finally:
                self.signal("go")
            self._background.result()

    def wait_until(self, condition):
        deadline = time.monotonic() + 400
        while not condition():
            assert time.monotonic() < deadline
            assert not self.drivers or self.drivers[-1].poll() is None, self.drivers[-1].stdout.read()
            assert not (self._background and self._background.done()), self._background.result()
            time.sleep(0.1)

    def signal(self, name):
        (self.folder / name).touch()

    def parts(self):
        return sorted(self.output.glob("part-*.parquet"))

    def rows(self, step=""):
        return pq.read_table(self.output / step).to_pylist()

    def engine_rows(self):
        """The id of every row that an engine was given."""
        return [row_id for row_id, _ in self.loader.read("rows")]


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    for driver in bench.drivers:
        with driver:
            driver.kill()


@pytest.fixture
def inline(bench, tiny):
    """A bench whose jobs run in this process, with no Ray, on the dice engine and a real tokenizer."""
    bench.model, bench.loader = tiny(), Dice(bench.folder)
    bench.on_ray = False
    return bench
