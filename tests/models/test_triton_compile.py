"""The Triton kernels build for real GPUs, with the arguments that their launchers pass; or else they give way."""

import sys
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftline.configs import EngineSettings
from draftline.decoding.sampler import SamplingParams
from draftline.models.architecture import Architecture, AttentionSpec, DeltaNetSpec, LayerSpec, MlpSpec
from draftline.models.batch import Batch, Span
from draftline.models.kernels import Kernels, select_kernels
from draftline.models.kernels.cuda import KernelFallbackWarning, checked_kernels
from draftline.models.kernels.operands import AttentionOperands, DeltaNetOperands, Norm, RouterOperands
from draftline.models.rope import NO_ROPE

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime.jit import JITFunction  # noqa: E402

from draftline.engine.native.picking import triton_sampler  # noqa: E402
from draftline.models.kernels.cuda.kernels import TritonKernels  # noqa: E402

CPU, BFLOAT16 = torch.device("cpu"), torch.bfloat16
QWEN3 = AttentionSpec(32, 8, 128, NO_ROPE, 128**-0.5, head_norms=True)
QWEN3_5 = AttentionSpec(8, 2, 256, NO_ROPE, 256**-0.5, head_norms=True, gated=True)
GEMMA = AttentionSpec(16, 2, 512, NO_ROPE, 1.0, window=1024, cap=50.0, head_norms=True, value_norm=True)
SHAPES = Architecture(8, 8, (LayerSpec(QWEN3, (MlpSpec(8),)),), 1e-6, False)
SHARED_MEMORY = 99 << 10  # the least that a program gets on any GPU from sm_80 on


@pytest.fixture
def compile_for(monkeypatch, tmp_path, tmp_path_factory):
    """After `built = compile_for(80)`, launching a kernel only compiles it for sm_80, and adds it to `built`."""

    def start(capability):
        built, target = [], GPUTarget("cuda", capability, 32)
        gpu = SimpleNamespace(
            get_current_device=lambda: tmp_path,  # Triton keeps a cache for each device, so this one is new
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )

        def build(kernel, *arguments, warmup, run=JITFunction.run, **options):
            built.append(run(kernel, *arguments, warmup=True, **options))

        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
        monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
        monkeypatch.setattr(JITFunction, "run", build)
        return built

    return start


def step(*lengths, pages=64):
    return Batch([Span([0] * length, 0, array("i", range(pages))) for length in lengths], CPU)


def norm(width):
    return Norm(torch.empty(width), 1e-6)


def launch_attention(batch, spec, rotated, dtype=BFLOAT16, first_position=0):
    norms = [norm(spec.head_dim) if wanted else None for wanted in (spec.head_norms, spec.head_norms, spec.value_norm)]
    layer = AttentionOperands(spec, torch.empty(8, 2, rotated // 2), *norms, first_position)
    heads = spec.heads * (1 + spec.gated) + 2 * spec.kv_heads
    projected = torch.empty(len(batch.owners), heads * spec.head_dim, dtype=dtype)
    kernels = TritonKernels(CPU, dtype)
    kernels.attention(projected, layer, torch.empty(4, *kernels.page_shape(spec), dtype=dtype), batch)


def launch_delta_net(batch):
    spec = DeltaNetSpec(16, 16, 128, 128, 4)
    layer = DeltaNetOperands(spec, torch.empty(4, spec.channels), torch.empty(16), torch.empty(16), norm(128))
    projected = torch.empty(len(batch.owners), spec.projected_width, dtype=BFLOAT16)
    stored = torch.empty(1, 3, spec.channels), torch.empty(1, 16, 128, 128)
    TritonKernels(CPU, BFLOAT16).delta_net(projected, layer, *stored, batch)


def launch_mlp(count):
    kernels, x = TritonKernels(CPU, BFLOAT16), torch.empty(count, 4096, dtype=BFLOAT16)
    kernels.pack(torch.empty(4096, 2048, dtype=BFLOAT16), x[0])(x, norm=norm(4096), activation="silu", residual=x)


def launch_experts(count, int8=False):
    kernels, x = TritonKernels(CPU, BFLOAT16, int8=int8), torch.zeros(count, 256, dtype=BFLOAT16)
    routing = kernels.route(x[:, :128], RouterOperands(8, True, torch.empty(128)))
    experts = kernels.pack_experts([torch.zeros(16, 256)] * 128, 128)
    kernels.combine(experts.project_tokens(x, routing, norm(256)), routing)


def launch_sampler(count):
    logits = torch.empty(count, 151936)
    triton_sampler.log_normaliser(logits)
    for pick in (triton_sampler.sample, triton_sampler.draft):
        pick(logits, SamplingParams(*np.ones((4, count)), np.ones(count, np.uint64)))


def launched_kernels():
    """The names of the package's Triton functions that return nothing."""
    modules = [module for name, module in sys.modules.items() if name.startswith("draftline.")]
    functions = {value.fn for module in modules for value in vars(module).values() if isinstance(value, JITFunction)}
    return {f.__name__ for f in functions if f.__annotations__["return"] is None and not f.__name__.startswith("_")}


def assert_built(built, capability):
    for kernel in built:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(compile_for, capability):
    built = compile_for(capability)
    launch_attention(step(1), QWEN3, rotated=128)
    launch_delta_net(step(3))
    for count in (1, 64, 256, 1000):
        launch_mlp(count)
    launch_experts(1)
    launch_experts(1, int8=True)
    launch_sampler(1)
    assert_built(built, capability)
    assert {kernel.name for kernel in built} == launched_kernels()
    for kernel in built:
        if kernel.name in ("attend_tile", "multiply_tile", "multiply_group_tile"):
            assert "mma" in kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("capability", "spec", "rotated", "dtype"),
    [
        (90, QWEN3_5, 64, BFLOAT16),
        (80, GEMMA, 512, BFLOAT16),
        (80, AttentionSpec(7, 1, 80, NO_ROPE, 0.1), 0, torch.float16),
        (90, AttentionSpec(9, 3, 32, NO_ROPE, 0.1), 32, torch.float32),
    ],
    ids=["qwen3.5", "gemma", "float16", "float32"],
)
def test_other_kinds_of_attention_compile(compile_for, capability, spec, rotated, dtype):
    built = compile_for(capability)
    launch_attention(step(1), spec, rotated, dtype)
    assert_built(built, capability)
    assert ("mma." in built[1].asm["ptx"]) == (dtype != torch.float32)  # tensor cores would round float32


def test_steps_of_other_sizes_run_the_same_machine_code(compile_for):
    """Which is what lets a token keep its bits. Only a product's tile follows the batch."""
    built = compile_for(90)
    for lengths, pages in [([1], 64), ([1, 1], 3), ([1, 4, 11], 16), ([1] * 16, 65), ([100], 5)]:
        batch = step(*lengths, pages=pages)
        launch_attention(batch, QWEN3, rotated=128, first_position=pages % 2)
        launch_delta_net(batch)
        launch_mlp(len(lengths))
        launch_experts(len(lengths))
        launch_sampler(len(lengths))
    second_forms = 2  # norms of two widths, and the sampler for drafts
    assert len({kernel.hash for kernel in built}) == len(launched_kernels()) + second_forms


def test_kernels_that_do_not_compile_give_way(compile_for, monkeypatch):
    compile_for(90)
    monkeypatch.setattr("draftline.models.kernels.cuda.launch._TILE_CELLS", 3 * 128)  # not a power of two
    with pytest.warns(KernelFallbackWarning, match="CompilationError"):
        assert type(checked_kernels(CPU, torch.float16, SHAPES)) is Kernels


def select_for_gpu():
    settings = EngineSettings.parse({"model": {"name": "any", "dtype": "bfloat16"}})
    return select_kernels(torch.device("cuda", 0), settings, SHAPES)


def test_an_old_gpu_gets_the_portable_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.warns(KernelFallbackWarning, match="compute capability 8.0"):
        assert type(select_for_gpu()) is Kernels


def test_without_triton_a_gpu_gets_the_portable_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    package = sys.modules["draftline.models.kernels.cuda"]
    for name in [name for name in sys.modules if name.startswith(f"{package.__name__}.")]:
        monkeypatch.delitem(sys.modules, name)
        monkeypatch.delattr(package, name.rpartition(".")[2])
    with pytest.warns(KernelFallbackWarning, match="ModuleNotFoundError.*triton"):
        kernels = select_for_gpu()
    assert (type(kernels), kernels.device.type, kernels.dtype) == (Kernels, "cuda", BFLOAT16)
