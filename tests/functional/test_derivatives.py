"""Every function with a hand-written backward has a right second derivative or raises, and works in torch.func."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from ssnet_torch import functional as SF
from ssnet_torch import nn
from ssnet_torch.kernels.blocks.op import block_product

LAMBDAS = {"lambda1": 1.0, "lambda2": 0.1}


def in_regions(x, other):
    region = (torch.arange(x.shape[1], device=x.device) % 3 - 1).expand(x.shape[:2])
    return SF.gmp_weights(x, (x[..., :2] * other[0, :2]).sigmoid(), region, 2, **LAMBDAS)


def in_blocks(x, other):
    rows, columns = torch.tensor([[0, 2, 1, 2], [0, 0, 2, 2]], device=x.device)
    return block_product(x[0, :4], rows, columns, other[:3, :, None] * other[3], 3)


def of_pixels(x, other):
    labels = torch.arange(6, device=x.device).view(1, 2, 3)
    return SF.saliency(x[:1, :, :3].mT.unflatten(2, (2, 3)).sigmoid(), labels, 6)


# Each takes (B, 6, 4) rows and a (5, 4) matrix.
FUNCTIONS = {
    "power": lambda x, other: SF.l2_normalize(SF.power_normalize(x, 0.75)),
    "root": lambda x, other: SF.second_order_sqrt(x, iterations=4),
    "root_of_few_rows": lambda x, other: SF.second_order_sqrt(x[:, :3], iterations=3, unit=True),
    "matrix_root": lambda x, other: SF.matrix_sqrt(x.mT @ x, 5),
    "max": lambda x, other: SF.second_order_max(x, x[..., 0] > -1),
    "intersection": lambda x, other: SF.intersection_kernel(x.flatten(0, 1), other),
    "chi2": lambda x, other: SF.chi2_kernel(x.flatten(0, 1), other),
    "gmp": in_regions,
    "gmp_ridge": lambda x, other: SF.generalized_max_pool(x, ridge=0.5),
    "gmp_of_many_rows": lambda x, other: SF.gmp_ridge_weights(x.repeat(1, 17, 1), ridge=0.5),
    "lasso": lambda x, other: SF.sparse_code(x, other, 0.3),
    "fisher": lambda x, other: SF.fisher_vector(x, other, other.exp(), other[:, 0].softmax(0), x[..., 0] > -1),
    "vlad": lambda x, other: SF.vlad(x, other, sigma=1.0),
    "blocks": in_blocks,
    "saliency": of_pixels,
}
BY_EIGENVALUES = {
    "log": lambda x, other: SF.second_order_log(x, eps=0.1),
    "exact_root": lambda x, other: SF.second_order_sqrt(x[:, :3]),
}


def draw(device, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in [(2, 6, 4), (5, 4)]]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives_match_finite_differences(name, device):
    assert torch.autograd.gradgradcheck(FUNCTIONS[name], draw(device), fast_mode=True, nondet_tol=1e-10)


@pytest.mark.parametrize("name", BY_EIGENVALUES)
def test_a_second_derivative_through_eigenvalues_raises(name):
    x, other = draw("cpu")
    (gradient,) = torch.autograd.grad(BY_EIGENVALUES[name](x, other).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), x)


@pytest.mark.parametrize("name", FUNCTIONS | BY_EIGENVALUES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_per_sample_gradients_equal_autograds(name, dtype):
    def loss(rows, other):
        return (FUNCTIONS | BY_EIGENVALUES)[name](rows[None], other).sin().sum()

    x, other = draw("cpu", dtype)
    found = torch.func.vmap(torch.func.grad(loss, (0, 1)), (0, None))(x, other)
    for index, rows in enumerate(x):
        expected = torch.autograd.grad(loss(rows, other), (rows, other), materialize_grads=True)
        assert_close([part[index] for part in found], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nested_func_grad_equals_autograds_second_derivative(name):
    x, other = draw("cpu")
    slope = torch.func.grad(lambda x, other: FUNCTIONS[name](x, other).sin().sum())
    (gradient,) = torch.autograd.grad(FUNCTIONS[name](x, other).sin().sum(), x, create_graph=True)
    penalty = partial(lambda x, other: slope(x, other).square().sum(), other=other)
    assert_close(torch.func.grad(penalty)(x), torch.autograd.grad(gradient.square().sum(), x)[0])


def test_second_derivatives_are_finite_at_zero():
    x = torch.tensor([[[0.0, 0.0], [0.0, 0.0]], [[1e-30, 0.0], [1.0, 0.0]]], requires_grad=True)
    result = SF.l2_normalize(SF.power_normalize(SF.second_order_sqrt(x, iterations=4, unit=True)))
    (gradient,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("kind", [nn.FisherPool, nn.VLADPool])
def test_float32_gradients_of_a_codebook_pool_at_its_random_start(kind, device):
    pool, maps = kind(512).to(device), torch.randn(8, 512, 7, 7, device=device).relu()
    upstream = torch.randn(8, pool.out_features, device=device)

    def gradients(dtype):
        x = maps.to(dtype, copy=True).requires_grad_()
        return torch.autograd.grad(pool.to(dtype)(x), [x, *pool.parameters()], upstream.to(dtype))

    for found, expected in zip(gradients(torch.float32), gradients(torch.float64), strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm()
