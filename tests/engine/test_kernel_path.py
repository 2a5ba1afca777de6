"""What a loaded engine says of its kernels, and which GPU it takes."""

import pytest
import torch

from draftline.configs import EngineSettings
from draftline.engine.backends import Hardware, create_engine
from draftline.engine.native.loading import _device
from draftline.engine.thread import EngineThread
from draftline.errors import RefusedError
from tests.pretend_gpu import pretend_gpu, without_triton


def settings(folder, device="cpu", reproducible="auto", **model):
    engine = {"backend": "native", "device": device, "kv_cache_gib": 0.01, "reproducible": reproducible}
    return EngineSettings.parse(
        {"model": {"name": folder, **model}, "engine": engine, "speculation": {"method": "off"}}
    )


def test_each_precision_has_its_own_kernel_path(tiny):
    paths = []
    for model in ({}, {"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int8"}, {"dtype": "float16"}):
        thread = EngineThread(lambda model=model: create_engine(settings(tiny(), max_length=40, **model)))
        thread.close()
        assert (thread.context_length, thread.reproducible) == (40, model.get("dtype") != "float16")
        paths.append(thread.kernel_path)
    assert paths[0] == paths[1] and len(set(paths)) == 4
    assert all(path.startswith("native cpu ") for path in paths)


def test_a_fall_back_from_triton_shows_and_is_refused_if_reproducible_was_written(tiny):
    with without_triton(), pretend_gpu():
        engine = create_engine(settings(tiny(), "cuda", dtype="float32"))
        assert (engine.kernel_path, engine.reproducible) == ("native cuda sm90 pytorch float32 pytorch-sampler", False)
        with pytest.raises(RefusedError, match=r"engine\.reproducible is true.*auto"):
            create_engine(settings(tiny(), "cuda", reproducible=True, dtype="float32"))


def test_cuda_means_the_current_gpu(tiny, monkeypatch):
    for name, value in {"is_available": True, "is_initialized": True, "device_count": 4, "current_device": 3}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5) if index == 3 else (9, 0))
    assert [_device(name).index for name in ("auto", "cuda", "cuda:0", "cuda:1")] == [3, 3, 0, 1]
    assert [Hardware.here(settings(tiny(), name)).bfloat16 for name in ("cuda", "cuda:0")] == [False, True]
