"""How much of a GPU the cache takes."""

from array import array

import pytest
import torch

from draftline.configs import EngineSettings
from draftline.engine.native import sizing
from draftline.engine.native.loading import load_decoder
from draftline.errors import RefusedError
from draftline.models.batch import Span
from draftline.models.runner import cache_layout
from tests.engines import make_parts
from tests.pretend_gpu import pretend_gpu, without_triton

GIB = 1 << 30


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
