import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.kernels.intersection import op
from tests.reference import pyramid as reference

both_terms = pytest.mark.parametrize("chi2", [False, True], ids=["minimum", "chi2"])


def check_values_and_gradient(loops, shape, chi2, dtype, device):
    n, m, width = shape
    a, b = torch.randn(width, n, dtype=dtype, device=device).T, torch.randn(m, width, dtype=dtype, device=device)
    a[:1, :1] = b[:1, :1].sum()  # A tie.
    grad = torch.randn(m, n, dtype=dtype, device=device).T
    leaf = a.clone().requires_grad_()
    expected = reference.pair_sums(leaf, b, chi2)
    tolerance = dict.fromkeys(["rtol", "atol"], 1e-4 if dtype == torch.float32 else 1e-10)
    assert_close(loops.pair_sums(a, b, chi2), expected.to(dtype), **tolerance)
    assert_close(loops.pair_sums_backward(grad, a, b, chi2), torch.autograd.grad(expected, leaf, grad)[0], **tolerance)


def check_nan_and_zeros(loops, chi2, device):
    a, b = torch.zeros(5, 40, device=device), torch.zeros(6, 40, device=device)
    assert loops.pair_sums_backward(torch.ones(5, 6, device=device), a, b, chi2).eq(0 if chi2 else 3).all()
    a[1, 7], b[4, 39] = torch.nan, torch.nan
    for x, y in [(a, b), (b, b)]:
        expected = x.sum(1)[:, None] + y.sum(1)
        assert_close(loops.pair_sums(x, y, chi2), expected, equal_nan=True)


@both_terms
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0), (1, 1, 1), (67, 130, 3), (5, 7, 2051)])
def test_matches_the_broadcast_form(shape, chi2, dtype, device):
    check_values_and_gradient(op, shape, chi2, dtype, device)


@both_terms
def test_a_set_against_itself(chi2, device):
    a = torch.rand(131, 9, dtype=torch.float64, device=device)
    assert_close(op.pair_sums(a, a, chi2), reference.pair_sums(a, a, chi2))


@both_terms
def test_nan_and_zeros(chi2, device):
    check_nan_and_zeros(op, chi2, device)


@both_terms
def test_opcheck(chi2, device):
    a, b = torch.rand(5, 3, device=device).T.requires_grad_(), torch.rand(2, 5, device=device, requires_grad=True)
    torch.library.opcheck(op.pair_sums_forward, (a, b, chi2))


@pytest.mark.triton
@both_terms
@pytest.mark.parametrize(("shape", "dtype"), [((18, 131, 3), torch.float32), ((2, 3, 130), torch.float64)])
def test_triton_matches_the_broadcast_form(shape, dtype, chi2, triton_device):
    loops = pytest.importorskip("ssnet_torch.kernels.intersection.cuda")
    check_values_and_gradient(loops, shape, chi2, dtype, triton_device)


@pytest.mark.triton
@both_terms
def test_triton_nan_and_zeros(chi2, triton_device):
    check_nan_and_zeros(pytest.importorskip("ssnet_torch.kernels.intersection.cuda"), chi2, triton_device)


@both_terms
@pytest.mark.parametrize("pointer", ["*fp32", "*fp64"])
def test_triton_compiles(pointer, chi2, compile_for_gpu):
    from ssnet_torch.kernels.intersection.cuda import backward_kernel, forward_kernel

    for kernel, pointers in [(forward_kernel, 3), (backward_kernel, 4)]:
        signature = {name: pointer if i < pointers else "i32" for i, name in enumerate(kernel.arg_names[:-1])}
        assert "st.global" in compile_for_gpu(kernel, signature, {"CHI2": chi2})
