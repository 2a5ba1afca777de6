import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from draftline.models.kernels.cpu import simd
from draftline.models.kernels.cpu.kernels import CpuKernels
from draftline.models.kernels.operands import Norm


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 70), (96, 2100)])
def test_products_match_float64_and_do_not_depend_on_the_batch(stored, outputs, inputs):
    torch.manual_seed(0)
    kernels = CpuKernels()
    weight, bias = torch.randn(outputs, inputs).to(stored), torch.randn(outputs)
    linear, norm = kernels.pack(weight, bias), Norm(torch.randn(inputs), 1e-5)
    x, gate_up, residual = torch.randn(131, inputs), torch.randn(131, 2 * inputs), torch.randn(131, outputs)

    def results(rows):
        added = linear(gate_up[rows], activation="silu", residual=residual[rows].clone())
        return torch.stack([linear(x[rows]), linear(x[rows], norm=norm), added])

    gate, up = gate_up.chunk(2, dim=1)
    staged = torch.stack([x, F.rms_norm(x, [inputs], norm.weight, norm.eps), F.silu(gate) * up])
    expected = F.linear(staged.double(), weight.double(), bias.double())
    expected[2] += residual
    whole = results(slice(None))
    torch.testing.assert_close(whole.double(), expected, atol=1e-3, rtol=1e-5)
    for count in range(1, 15):
        assert torch.equal(results(slice(3, 3 + count)), whole[:, 3 : 3 + count])


def test_exp_is_accurate_over_its_whole_range():
    @numba.njit
    def exp(values):
        return np.array([simd.exp(value) for value in values])

    values = np.linspace(-87, 88, 100_001, dtype=np.float32)
    np.testing.assert_allclose(exp(values), np.exp(values.astype(np.float64)), rtol=3e-7)
    np.testing.assert_array_equal(exp(np.array([0, -100, -np.inf, np.nan], np.float32)), [1, 0, 0, np.nan])
