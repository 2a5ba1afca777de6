import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from draftline.models.kernels.cpu import formats, linear, simd
from draftline.models.kernels.cpu.kernels import CpuKernels
from draftline.models.kernels.cpu.matrices import PanelMatrix
from draftline.models.kernels.cpu.memory import Arena
from draftline.models.kernels.matrices import hadamard
from draftline.models.kernels.operands import Norm


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 70), (96, 2100)])
def test_products_match_float64_and_do_not_depend_on_the_batch(stored, outputs, inputs):
    torch.manual_seed(0)
    kernels = CpuKernels()
    weight, bias = torch.randn(outputs, inputs).to(stored), torch.randn(outputs)
    matrix, norm = kernels.pack(weight, bias), Norm(torch.randn(inputs), 1e-5)
    x, gate_up, residual = torch.randn(131, inputs), torch.randn(131, 2 * inputs), torch.randn(131, outputs)

    def results(rows):
        added = matrix(gate_up[rows], activation="silu", residual=residual[rows].clone())
        return torch.stack([matrix(x[rows]), matrix(x[rows], norm=norm), added])

    gate, up = gate_up.chunk(2, dim=1)
    staged = torch.stack([x, F.rms_norm(x, [inputs], norm.weight, norm.eps), F.silu(gate) * up])
    expected = F.linear(staged.double(), weight.double(), bias.double())
    expected[2] += residual
    whole = results(slice(None))
    torch.testing.assert_close(whole.double(), expected, atol=1e-3, rtol=1e-5)
    for count in range(1, 15):
        assert torch.equal(results(slice(3, 3 + count)), whole[:, 3 : 3 + count])


NARROW = {"rounded": linear.ROUNDED, "bfloat16": linear.BFLOAT16, "int8": linear.INT8, "pairs": linear.INT8_PAIRS}


def packed(weight, format):
    return PanelMatrix([weight], 1, None, format, Arena())


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 71), (40, 384), (96, 2304)])
def test_narrow_products_are_near_float64_and_do_not_depend_on_the_batch(name, outputs, inputs):
    """A format that this processor has no instruction for runs in generic vector code."""
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs), torch.randn(131, inputs)
    matrix, is_int8 = packed(weight, NARROW[name]), NARROW[name] >= linear.INT8
    whole = matrix(x)
    expected = x.double() @ weight.double().T if is_int8 else x.bfloat16().double() @ weight.bfloat16().double().T
    assert (whole - expected).abs().max() < (0.1 if is_int8 else 1e-5) * inputs**0.5
    for count in range(1, 27):
        assert torch.equal(matrix(x[3 : 3 + count]), whole[3 : 3 + count])
    torch.testing.assert_close(matrix.rows(torch.arange(outputs)), weight, atol=0.06, rtol=0)


@pytest.mark.parametrize("name", ["int8", "pairs"])
def test_integer_sums_never_overflow(name):
    """Each row meets itself and its negative, in the shapes that give the largest sums once they are rotated."""
    torch.manual_seed(0)
    densities = torch.linspace(0.02, 1, 60)[:, None]
    flat = (torch.rand(60, 2048) < densities).float()
    rotated = torch.cat([flat, flat * torch.randn(60, 2048).sign(), flat * torch.randn(60, 2048).abs()])
    rows = hadamard(torch.cat([rotated, -rotated])) * torch.logspace(-12, 12, 360)[:, None]
    lengths = rows.double().norm(dim=1)
    error = packed(rows, NARROW[name])(rows) - rows.double() @ rows.double().T
    assert (error / lengths / lengths[:, None]).abs().max() < 0.025  # one wrapped sum would be 0.03


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_input_that_is_not_a_number_spoils_its_own_row_and_no_other(name, bad):
    x = torch.randn(3, 2048)
    x[1, 700], x[2] = bad, 0
    out = packed(torch.randn(20, 2048), NARROW[name])(x)
    assert out[0].isfinite().all() and not out[1].isfinite().any() and not out[2].any()


def test_a_product_that_is_wrong_on_this_processor_gives_way(monkeypatch):
    best, product = formats.checked_format(True), PanelMatrix.__call__
    monkeypatch.setattr(PanelMatrix, "__call__", lambda m, x: product(m, x) * (1.1 if m._panels.format == best else 1))
    with pytest.warns(UserWarning, match="wrong on this processor"):
        assert {best, formats.checked_format.__wrapped__(True)} == {linear.INT8, linear.INT8_PAIRS}


COMPILE_TILES = """
import importlib, sys
import numba
from llvmlite import binding, ir
from draftline.models.kernels.cpu import processor, tiles
binding.initialize_native_target(), binding.initialize_native_asmprinter()
for features in sys.argv[1:]:
    numba.config.CPU_FEATURES = features
    for name in ("processor", "simd", "tiles"):
        importlib.reload(sys.modules[f"draftline.models.kernels.cpu.{name}"])
    tiles.TILE_ROWS, module = 2, ir.Module()
    for name in tiles.TILES:
        tiles.define_tile(module, name).linkage = ""
    machine = binding.Target.from_default_triple().create_target_machine(features=features, opt=1)
    machine.emit_object(binding.parse_assembly(str(module)))
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    print(*sorted({line.replace("{vex}", "").split()[0] for line in assembly.splitlines() if line.strip()}))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM is built for the host's architecture only")
def test_the_tiles_compile_to_each_processors_own_instructions():
    avx2, avx512 = "+avx2,+fma", "+avx2,+fma,+avx512f,+avx512bw,+avx512vl"
    expected = {
        "+sse2": set(),
        avx2: {"vpmaddubsw"},
        f"{avx2},+avxvnni": {"vpmaddubsw", "vpdpbusd", "vpdpwssd"},
        avx512: {"vpmaddubsw"},
        f"{avx512},+avx512vnni,+avx512bf16": {"vpmaddubsw", "vpdpbusd", "vpdpwssd", "vdpbf16ps"},
    }
    command = [sys.executable, "-c", COMPILE_TILES, *expected]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    special = set().union(*expected.values())
    assert [set(line.split()) & special for line in lines] == list(expected.values())


def test_exp_is_accurate_over_its_whole_range():
    @numba.njit
    def exp(values):
        return np.array([simd.exp(value) for value in values])

    values = np.linspace(-87, 88, 100_001, dtype=np.float32)
    np.testing.assert_allclose(exp(values), np.exp(values.astype(np.float64)), rtol=3e-7)
    np.testing.assert_array_equal(exp(np.array([0, -100, -np.inf, np.nan], np.float32)), [1, 0, 0, np.nan])
