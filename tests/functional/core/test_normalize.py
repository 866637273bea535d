import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.core.normalize import l2_normalize, power_normalize
from ssnet_torch.nn.second_order.descriptors import PowerNorm
from tests.reference.second_order import power


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1])
def test_power_matches_equation_30(alpha, device):
    x = torch.tensor([-9.0, -0.01, 0.3, 300.0], dtype=torch.float64, device=device, requires_grad=True)
    assert_close(PowerNorm(alpha)(x).detach().cpu().numpy(), power(x.detach().cpu().numpy(), alpha))
    assert torch.autograd.gradcheck(PowerNorm(alpha), x)


@pytest.mark.parametrize("alpha", [0.1, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_power_is_exact_with_a_finite_slope_at_zero(alpha, dtype, device):
    x = torch.tensor([0.0, 1e-30, -1e-30], dtype=dtype, device=device, requires_grad=True)
    result = power_normalize(x, alpha)
    assert_close(result.detach().cpu().numpy(), power(x.detach().cpu().float().numpy(), alpha), rtol=1e-5, atol=0)
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1000] * 3


def test_power_keeps_nan(device):
    assert power_normalize(torch.tensor([torch.nan, 4.0], device=device)).isnan().tolist() == [True, False]


@pytest.mark.parametrize("alpha", [0, 2])
def test_power_rejects_other_exponents(alpha):
    with pytest.raises(ValueError, match="alpha must be in"):
        power_normalize(torch.ones(1), alpha)


def test_l2_gives_a_zero_vector_no_gradient(device):
    x = torch.tensor([[3.0, 4.0], [0.0, 0.0]], device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(l2_normalize(x)[:, 0].sum(), x)
    assert_close(gradient.cpu(), torch.tensor([[16 / 125, -12 / 125], [0, 0]]))
