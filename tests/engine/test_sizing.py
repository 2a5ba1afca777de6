"""How much of a GPU, or of a machine's memory, the cache takes."""

from array import array

import psutil
import pytest
import torch

from draftline.configs import EngineSettings
from draftline.engine.native import sizing
from draftline.engine.native.host_memory import HostMemory, host_memory
from draftline.engine.native.loading import load_decoder
from draftline.errors import RefusedError
from draftline.models.batch import Span
from draftline.models.runner import cache_layout
from tests.engines import make_parts
from tests.pretend_gpu import pretend_gpu, without_triton

GIB, MIB = 1 << 30, 1 << 20
SMALL, LARGE = 23_040, 196_608  # a token's bytes in bfloat16, on SmolLM2's 135M and 1.7B


@pytest.mark.parametrize(
    ("total", "free", "engines", "token_bytes", "expected"),
    [
        (24, 20, 1, SMALL, 4),
        (24, 20, 1, LARGE, 10),
        (512, 500, 1, LARGE, 24),
        (24, 6, 1, LARGE, 3),
        (24, 22, 4, LARGE, 2),
        (24, 16, 4, LARGE, 2),
    ],
    ids=["small model", "large model", "large machine", "beside another program", "loaded first", "loaded last"],
)
def test_a_cpu_cache_follows_the_model_the_memory_and_the_other_engines(total, free, engines, token_bytes, expected):
    assert sizing.cpu_cache_bytes(HostMemory(total * GIB, free * GIB, 2 * GIB), engines, token_bytes) == expected * GIB


def test_more_engines_than_the_memory_holds_are_refused():
    with pytest.raises(RefusedError, match=r"12 engine\(s\) of 2 GiB each .* lower cluster\.actors"):
        sizing.cpu_cache_bytes(HostMemory(24 * GIB, 22 * GIB, 2 * GIB), 12, SMALL)


def test_the_default_cache_is_divided_among_a_machines_engines(tiny, monkeypatch):
    settings = EngineSettings.parse({"model": {"name": tiny(), "dtype": "float32"}, "engine": {"device": "cpu"}})
    _, decoder = load_decoder(settings)
    monkeypatch.setattr(sizing, "host_memory", lambda: HostMemory(64 * MIB, 32 * MIB, 0))
    for engines in (1, 4):
        monkeypatch.setenv("DRAFTLINE_ENGINES_PER_MACHINE", str(engines))
        pages = sizing.sized_runner(decoder, None, settings).cache.pages
        assert pages == 16 * MIB // engines // cache_layout(decoder, None).page_bytes
    monkeypatch.setenv("DRAFTLINE_ENGINES_PER_MACHINE", "0")
    with pytest.raises(RefusedError, match="DRAFTLINE_ENGINES_PER_MACHINE"):
        sizing.sized_runner(decoder, None, settings)


@pytest.mark.parametrize(
    ("groups", "folder", "limit", "usage", "prefix"),
    [
        ("0::/pod/box", "pod", "memory.max", "memory.current", ""),
        ("3:memory:/docker/1", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_containers_limit_is_found_and_its_cached_files_count_as_free(tmp_path, groups, folder, limit, usage, prefix):
    group = tmp_path / "sys/fs/cgroup" / folder
    for name, text in {
        tmp_path / "proc/self/cgroup": groups,
        group / limit: 100 * MIB,
        group / usage: 70 * MIB,
        group / "memory.stat": f"anon 5\n{prefix}active_file {10 * MIB}\n{prefix}inactive_file {20 * MIB}",
    }.items():
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text(f"{text}\n")
    assert host_memory(tmp_path)[:2] == (100 * MIB, 60 * MIB)
    (group / limit).write_text("max\n")
    assert host_memory(tmp_path).total == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("share", "free", "expected"),
    [(1, 70, 61), (0.5, 70, 25), (0.5, 30, 25), (0.25, 70, 7), (1, 20, 16)],
    ids=["whole", "half, loaded first", "half, loaded second", "quarter", "beside another program"],
)
def test_the_cache_takes_its_share_of_the_gpu_less_weights_and_workspace(share, free, expected):
    sizes = {"total": 80 * GIB, "free": free * GIB, "held": 10 * GIB, "workspace": 2 * GIB}
    assert sizing.gpu_cache_bytes(share=share, **sizes) == expected * GIB


def test_a_share_that_the_weights_fill_is_refused():
    with pytest.raises(RefusedError, match="leave 0 GiB of this engine's 8 on the GPU, and a step needs 2"):
        sizing.gpu_cache_bytes(total=80 * GIB, free=70 * GIB, held=10 * GIB, share=0.1, workspace=2 * GIB)


def test_the_workspace_is_measured_at_load_and_left_free_within_the_share(tiny, monkeypatch):
    memory, workspaces = 16 << 20, []
    for prefill in (128, 512):
        monkeypatch.setitem(sizing.PREFILL_TOKENS, "cuda", prefill)
        model = {"name": tiny("qwen3"), "dtype": "float32"}
        engine = {"device": "cuda", "max_sequences": 4}
        settings = EngineSettings.parse({"model": model, "engine": engine, "memory_share": 0.75})
        with without_triton(), pretend_gpu(memory=memory) as gpu:
            _, decoder = load_decoder(settings)
            weights = gpu.allocated()
            workspaces.append(sizing.measure_workspace(decoder, None, settings))
            pages = sizing.sized_runner(decoder, None, settings).cache.pages
        page = cache_layout(decoder, None).page_bytes
        assert workspaces[-1] > (prefill + 4 * 16) * 300 * 4  # the step's logits alone
        assert pages * page == pytest.approx(0.9 * (0.75 * memory - weights) - workspaces[-1], abs=2 * page)
    assert workspaces[1] > 2 * workspaces[0]


@torch.inference_mode()
def test_a_pass_keeps_the_delta_net_projections_of_its_draft_rows_only(tiny):
    runner = make_parts(tiny("qwen3_5")).runner
    runner.cache.fill(0, paged=False)
    prompt, drafted = Span([1] * 60, 0, array("i", [0, 1]), 0), Span([1, 2, 3, 4], 0, array("i", [2]), 1, drafts=3)
    assert runner.forward([prompt]).draft_inputs == []
    kept = runner.forward([prompt, drafted]).draft_inputs
    assert [len(part) for part in kept] == [3, 3]
    assert all(part.untyped_storage().nbytes() == part.nbytes for part in kept)  # no view keeps the prompt's alive
