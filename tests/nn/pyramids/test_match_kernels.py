import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.nn.pyramids.match_kernels import Chi2Kernel, IntersectionKernel, KernelSum, LinearKernel
from tests.reference.pyramid import pair_sums


def test_each_kernel_sees_its_own_slice(device):
    a, b = torch.rand(4, 9, dtype=torch.float64, device=device), torch.rand(3, 9, dtype=torch.float64, device=device)
    kernel = KernelSum([IntersectionKernel(), Chi2Kernel(0.3), LinearKernel()], [2, 3, 4], [1.0, 2.0, 0.5])
    expected = (
        pair_sums(a[:, :2], b[:, :2], chi2=False)
        + 2 * torch.exp(-0.3 * pair_sums(a[:, 2:5], b[:, 2:5], chi2=True))
        + 0.5 * a[:, 5:] @ b[:, 5:].T
    )
    assert_close(kernel(a, b), expected)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="each with a width"):
        KernelSum([LinearKernel()], [2, 3])
    with pytest.raises(ValueError, match="width 2"):
        KernelSum([LinearKernel()], [2])(torch.ones(1, 3), torch.ones(1, 3))
    with pytest.raises(ValueError, match="gamma"):
        Chi2Kernel(0.0)
