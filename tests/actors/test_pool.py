"""The plan for a cluster's actors, from the nodes that Ray reports."""

import pytest
import ray

from draftline.actors import pool
from draftline.configs import Settings
from draftline.errors import RefusedError

HEAD = {"node:__internal_head__": 1}


@pytest.fixture
def plan(monkeypatch):
    def planned(*workers, device="auto", **cluster):
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": node} for node in (HEAD, *workers)])
        monkeypatch.setattr(pool, "started_by_this_process", lambda: False)
        return pool.plan_pool(Settings.parse({"model": "m", "engine": {"device": device}, "cluster": cluster}))

    return planned


@pytest.mark.parametrize("asking", [{"gpus_per_actor": 1}, {"device": "cuda"}])
def test_a_job_that_asks_for_gpus_is_never_planned_on_the_cpu(plan, asking):
    planned = plan({"CPU": 8}, actors=4, **asking)
    assert (planned.actors, planned.gpus, planned.room, planned.hardware.gpu, planned.warnings) == (4, 1, 0, True, ())


def test_only_an_unchosen_fall_to_the_cpu_is_warned_of(plan):
    assert "cluster.gpus_per_actor: 1" in plan({"CPU": 8}).warnings[0]
    assert not plan({"CPU": 8}, device="cpu").warnings
    assert not plan({"CPU": 8, "GPU": 1}).warnings


def test_no_gpus_per_actor_means_the_cpu_on_a_gpu_node_too(plan):
    planned = plan({"CPU": 8, "GPU": 2}, gpus_per_actor=0)
    assert (planned.gpus, planned.hardware.gpu, planned.warnings) == (0, False, ())


@pytest.mark.parametrize(("gpus_per_actor", "actors"), [(None, 6), (2, 2), (0.5, 12), (0.4, 12)])
def test_actors_fill_the_gpus_that_are_up(plan, gpus_per_actor, actors):
    assert plan({"CPU": 8, "GPU": 3}, {"CPU": 8, "GPU": 3}, gpus_per_actor=gpus_per_actor).actors == actors


def test_cpu_actors_reserve_enough_to_make_a_cluster_grow(plan):
    assert plan(actors=3).actor_options()["num_cpus"] == 1


def test_a_t4_is_known_to_lack_bfloat16(plan):
    assert not plan({"CPU": 4, "GPU": 1, "accelerator_type:T4": 1}).hardware.bfloat16
    assert plan({"CPU": 4, "GPU": 1, "accelerator_type:L4": 1}).hardware.bfloat16


def test_a_numbered_gpu_is_refused_up_front(plan):
    with pytest.raises(RefusedError, match="CUDA_VISIBLE_DEVICES=1"):
        plan({"CPU": 8, "GPU": 2}, device="cuda:1")
    assert plan({"CPU": 8, "GPU": 2}, device="cuda:0").gpus == 1


def test_half_a_gpu_is_half_of_its_memory():
    shares = [Settings.parse({"model": "m", "cluster": {"gpus_per_actor": gpus}}) for gpus in (None, 0, 0.5, 2)]
    assert [config.engine_settings().memory_share for config in shares] == [1, 1, 0.5, 1]
