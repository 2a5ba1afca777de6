"""The Triton kernels build for real GPUs, with the arguments that their launchers pass; or else they give way."""

import sys
from array import array
from types import SimpleNamespace

import pytest
import torch

from draftline.configs import EngineSettings
from draftline.models.batch import Batch, Span
from draftline.models.families import parse_architecture
from draftline.models.kernels import Kernels, select_kernels
from draftline.models.kernels.cuda import KernelFallbackWarning, checked_kernels

triton = pytest.importorskip("triton")

CPU = torch.device("cpu")
SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 8}
SHAPES = parse_architecture({"model_type": "qwen3", "num_key_value_heads": 2, **SIZES})
SHARED_MEMORY = 99 << 10  # the least that a program gets on any GPU from sm_80 on


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """After `built = compile_for(80)`, launching a kernel only compiles it for sm_80, and adds it to `built`."""
    from triton.backends.compiler import GPUTarget

    from draftline.models.kernels.cuda.attention import attend_tile
    from draftline.models.kernels.cuda.delta_net import advance_columns

    def start(capability):
        built, target = [], GPUTarget("cuda", capability, 32)
        gpu = SimpleNamespace(
            get_current_device=lambda: tmp_path,  # Triton keeps a cache for each device, so this one is new
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
        for kernel in (attend_tile, advance_columns):

            def build(*arguments, warmup, run=kernel.run, **options):
                built.append(run(*arguments, warmup=True, **options))

            monkeypatch.setattr(kernel, "run", build)
        return built

    return start


def step(*lengths, pages=4):
    return Batch([Span([0] * length, 0, array("i", range(pages))) for length in lengths], CPU).tensors


def launch_attention(batch, dtype, heads, kv_heads, head_dim, first_position=0):
    from draftline.models.kernels.cuda.attention import paged_attention

    queries = torch.empty(len(batch.owners), heads, head_dim, dtype=dtype)
    paged_attention(queries, torch.empty(4, 2, kv_heads, 32, head_dim, dtype=dtype), batch, first_position)


def launch_delta_rule(batch):
    from draftline.models.kernels.cuda.delta_net import delta_rule

    vectors, scalars = torch.empty(len(batch.owners), 16, 128), torch.empty(len(batch.owners), 16)
    delta_rule(vectors, vectors, vectors, scalars, scalars, torch.empty(1, 16, 128, 128), batch)


def assert_built(kernel, capability):
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    assert kernel.asm["cubin"].startswith(b"\x7fELF")
    assert kernel.metadata.shared <= SHARED_MEMORY


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("tokens", "dtype", "heads", "kv_heads", "head_dim"),
    [
        (1, torch.bfloat16, 32, 8, 128),
        (100, torch.bfloat16, 32, 8, 128),
        (100, torch.bfloat16, 8, 2, 256),
        (1, torch.float16, 7, 1, 80),
        (1, torch.float32, 9, 3, 64),
    ],
    ids=str,
)
def test_attention_compiles(compile_for, capability, tokens, dtype, heads, kv_heads, head_dim):
    built = compile_for(capability)
    launch_attention(step(tokens), dtype, heads, kv_heads, head_dim)
    assert_built(built[0], capability)
    assert ("mma." in built[0].asm["ptx"]) == (dtype != torch.float32)  # tensor cores would round float32


@pytest.mark.parametrize("capability", [80, 90])
def test_the_delta_rule_compiles(compile_for, capability):
    built = compile_for(capability)
    launch_delta_rule(step(3))
    assert_built(built[0], capability)


def test_steps_of_other_sizes_compile_nothing_more(compile_for):
    built = compile_for(90)
    for sequences, pages in [(1, 1), (2, 3), (3, 16), (16, 5)]:
        batch = step(*[1] * sequences, pages=pages)
        launch_attention(batch, torch.bfloat16, 4, 1, 64, first_position=sequences % 2)
        launch_delta_rule(batch)
    assert len({kernel.hash for kernel in built}) == 2


def test_kernels_that_do_not_compile_give_way(compile_for, monkeypatch):
    compile_for(90)
    monkeypatch.setattr("draftline.models.kernels.cuda.attention._LARGEST_TILE", 48)  # not a power of two
    with pytest.warns(KernelFallbackWarning, match="CompilationError"):
        assert type(checked_kernels(CPU, torch.float16, SHAPES)) is Kernels


def test_an_old_gpu_gets_the_portable_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.warns(KernelFallbackWarning, match="compute capability 8.0"):
        assert (
            type(
                select_kernels(
                    torch.device("cuda", 0),
                    EngineSettings.parse({"model": {"name": "any", "dtype": "float16"}}),
                    SHAPES,
                )
            )
            is Kernels
        )


def test_without_triton_a_gpu_gets_the_portable_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for module in ("kernels", "attention", "delta_net"):
        monkeypatch.delitem(sys.modules, f"draftline.models.kernels.cuda.{module}", raising=False)
    with pytest.warns(KernelFallbackWarning, match="ModuleNotFoundError.*triton"):
        kernels = select_kernels(
            torch.device("cuda", 0), EngineSettings.parse({"model": {"name": "any", "dtype": "bfloat16"}}), SHAPES
        )
    assert (type(kernels), kernels.device.type, kernels.dtype) == (Kernels, "cuda", torch.bfloat16)
