"""The team of threads that runs the CPU kernels. `benchmarks/busy.py` times it."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch

from draftline.devices import cpu_quota
from draftline.engine.native.picking.cpu_sampler import topk
from draftline.models.kernels.cpu.parallel import TEAM_FIELDS, THREADS, parallel_for
from draftline.models.kernels.cpu.threads import single_threaded_torch, team


@numba.njit(nogil=True)
def _count(index, counts, failing):
    if index == failing:
        raise MemoryError
    counts[index] += 1


@numba.njit(nogil=True)
def count_in_loops(team, counts, loops, failing):
    for loop in range(loops):
        parallel_for(team, loop % (len(counts) + 1), _count, (counts, failing))


def counted(team, failing=-1):
    counts = np.zeros(9, np.int64)
    count_in_loops(team, counts, 100_000, failing)
    return counts.tolist()


EXPECTED = [10_000 * (9 - index) for index in range(9)]


def test_each_task_runs_once_while_several_callers_share_the_team():
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(lambda _: counted(team()), range(6))) == [EXPECTED] * 6


def test_a_loop_waits_for_no_thread_that_has_not_taken_a_task():
    absent = np.zeros(TEAM_FIELDS, np.int64)
    absent[THREADS] = 8
    assert counted(absent) == EXPECTED


def test_a_failed_task_fails_its_loop_and_no_later_one():
    with pytest.raises(MemoryError):
        counted(team(), failing=4)
    assert counted(team()) == EXPECTED


def test_pytorch_gives_up_its_threads_only_on_the_stepping_thread_and_only_for_the_step():
    threads, size = torch.get_num_threads(), team()[THREADS]
    with single_threaded_torch(), ThreadPoolExecutor(1) as other:
        assert (torch.get_num_threads(), team()[THREADS]) == (1, size)
        assert other.submit(torch.get_num_threads).result() == threads
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("k", [1, 5, 300])
def test_topk_is_pytorchs_even_among_ties_and_bans(k):
    distinct = torch.randn(4, 300, generator=torch.Generator().manual_seed(0))
    banned, spoiled = (distinct.masked_fill(distinct < 2.3, value) for value in (-torch.inf, torch.nan))
    one_spoiled = distinct.index_fill(1, torch.tensor([7]), torch.nan)
    for scores in (distinct, distinct.round(), banned, spoiled, one_spoiled):
        torch.testing.assert_close(topk(scores, k), tuple(torch.topk(scores, k)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "400000 100000"}, 1),
        ("2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_quota_is_found(tmp_path, groups, files, cores):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{key}": files[key] for key in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == cores
