import pytest
import torch
from sklearn.metrics import pairwise
from torch.testing import assert_close

from ssnet_torch.functional.pyramids.match_kernels import chi2_distance, chi2_kernel, intersection_kernel, linear_kernel

every_kernel = pytest.mark.parametrize("kernel", [intersection_kernel, chi2_kernel, linear_kernel])


def test_sparse_histograms_match_scikit_learn(device):
    a, b = torch.randn(9, 50, dtype=torch.float64).relu(), torch.randn(6, 50, dtype=torch.float64).relu()
    x, y = a.to(device), b.to(device)
    assert_close(chi2_kernel(x, y, 0.1).cpu().numpy(), pairwise.chi2_kernel(a.numpy(), b.numpy(), gamma=0.1))
    overlap = (a.sum(1)[:, None] + b.sum(1) - torch.from_numpy(pairwise.manhattan_distances(a, b))) / 2
    assert_close(intersection_kernel(x, y).cpu(), overlap)


def test_signed_chi2_compares_the_parts_of_each_sign():
    x = torch.randn(5, 20, dtype=torch.float64)
    assert_close(chi2_distance(x, x).numpy(), -pairwise.additive_chi2_kernel(torch.cat([x, -x], 1).relu().numpy()))


@every_kernel
def test_gradcheck(kernel, device):
    a, b = (torch.randn(n, 3, dtype=torch.float64, device=device, requires_grad=True) for n in (2, 5))
    assert torch.autograd.gradcheck(kernel, (a, b))
    assert torch.autograd.gradcheck(lambda x: kernel(x, x), b)


@every_kernel
def test_compiled_under_autocast_equals_float32(kernel, device):
    a, b = torch.rand(4, 6, device=device, requires_grad=True), torch.rand(3, 6, device=device).half()
    expected = kernel(a, b.float())
    with torch.autocast(device.type, torch.bfloat16):
        result = torch.compile(lambda a, b: kernel(a, b), fullgraph=True, backend="aot_eager")(a, b)
    assert_close((result, torch.autograd.grad(result.sum(), a)), (expected, torch.autograd.grad(expected.sum(), a)))


def test_counts_and_mismatched_widths():
    assert intersection_kernel(torch.tensor([[3, 1]]), torch.tensor([[2, 5]])).tolist() == [[3.0]]
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 4\)"):
        intersection_kernel(torch.ones(2, 3), torch.ones(2, 4))
