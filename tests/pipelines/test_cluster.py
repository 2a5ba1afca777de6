"""A job on a cluster that might grow, and what its actors have to tell the user."""

import logging
import warnings
from dataclasses import dataclass

import pytest

from draftline import DraftlineError, RefusedError
from draftline.actors import pool
from draftline.pipelines.driver import ray_executor
from tests.pipelines.engines import Trivial

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture
def may_grow(monkeypatch):
    monkeypatch.setattr(pool, "started_by_this_process", lambda: False)


@dataclass(frozen=True)
class Talkative(Trivial):
    def engine(self, config):
        warnings.warn("the Triton kernels cannot be used", RuntimeWarning, stacklevel=1)
        warnings.warn("some library's plans", FutureWarning, stacklevel=1)
        logging.getLogger("draftline.engine").info("another dtype is faster here")
        return super().engine(config)


def test_a_job_runs_on_the_actors_that_fit_and_passes_on_their_warnings_once(bench, may_grow, capsys):
    bench.write("a.jsonl", [{"prompt": "x"}] * 12)
    bench.loader = Talkative(bench.folder, actors=2)
    assert bench.run(cluster__actors=3, cluster__cpus_per_actor=2).rows_done == 12
    printed = capsys.readouterr().err
    assert "2 fit now, and the rest join as the cluster grows" in printed
    assert printed.count("warning: the Triton kernels cannot be used\n") == 1
    assert printed.count("\nanother dtype is faster here\n") == 1
    assert printed.count("warning: no node that is up has a GPU") == 1
    assert "some library's plans" not in printed


def test_units_that_share_a_block_are_reported_one_by_one(bench, monkeypatch):
    monkeypatch.setattr(ray_executor, "_ENOUGH_BLOCKS", 1)
    monkeypatch.setattr(ray_executor, "_BLOCKS_PER_CALL", 0)
    bench.write("a.jsonl", [{"prompt": ""}] * 200 + [{"prompt": "WAIT"}])
    with pytest.raises(DraftlineError, match="200 of the first 200 rows failed"):  # though the block never ends
        bench.run(output__rows_per_part=100)
    assert len(bench.parts()) == 2


def test_the_wait_for_a_first_node_is_bounded_and_pins_nothing(bench, may_grow, capsys, monkeypatch):
    monkeypatch.setattr(pool, "_LEAST_WAIT_S", 0)
    bench.write("a.jsonl", [{"prompt": "x"}])
    with pytest.raises(RefusedError, match=r"no node had 1 GPU\(s\) free within cluster.wait_minutes \(0.01\)"):
        bench.run(cluster__gpus_per_actor=1, cluster__wait_minutes=0.01)
    assert "Waiting for a node with 1 GPU(s) free" in capsys.readouterr().err
    assert not bench.output.exists()
