"""A small stage with nothing to generate runs in the driver, and what it cannot copy goes to a worker."""

import subprocess
import sys

from draftline.pipelines.driver.executors import LocalExecutor
from draftline.pipelines.driver.run import Options, run_on


class Distant(LocalExecutor):
    """Stands for a worker that is slow to start, and notes the units that it is given."""

    def __init__(self, loader):
        super().__init__(loader)
        self.given = []

    def place(self, settings):
        return super().place(settings)._replace(driver_can_replace=True)

    def running(self, stage, units):
        self.given += [unit.number for unit in units]
        return super().running(stage, units)


def run(bench, output, keep, reuse=None):
    steps = [
        {"name": "answer", "template": "{{ prompt }}", "keep": keep},
        {"name": "best", "kind": "select", "by": "token_ids[1]", "top": 3},
    ]
    bench.output, executor = bench.folder / output, Distant(bench.loader)
    run_on(executor, bench.config(steps=steps, output__rows_per_part=2), Options(reuse=reuse and bench.folder / reuse))
    return executor.given, bench.rows("answer"), bench.rows("best")


def test_a_worker_starts_only_when_a_row_needs_the_model(bench):
    rows = [{"id": number, "prompt": "x"} for number in range(8)]
    bench.write("a.jsonl", rows)
    assert run(bench, "old", "true")[0] == [0, 1, 2, 3]
    assert run(bench, "copied", "token_ids[1] > 99", reuse="old")[0] == []
    assert len(bench.loader.read("loads")) == 1

    rows[5]["prompt"] = "y"
    bench.write("a.jsonl", rows)
    given, *mixed = run(bench, "mixed", "token_ids[1] > 99", reuse="old")
    assert 2 in given
    assert bench.engine_rows()[8:] == ["5"]
    assert mixed == list(run(bench, "fresh", "token_ids[1] > 99")[1:])


def test_a_small_recipe_with_no_model_starts_no_ray(bench):
    bench.write("a.jsonl", [{"size": 3}])
    settings = bench.settings(steps=[{"name": "twice", "kind": "compute", "columns": {"more": "2 * input.size"}}])
    script = f"import ray, draftline\nray.init = None\ndraftline.run_job(draftline.JobConfig.parse({settings!r}))"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert [row["more"] for row in bench.rows("twice")] == [6]
