from functools import partial

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ssnet_torch.functional.second_order.pooling import (
    second_order_average,
    second_order_log,
    second_order_max,
    second_order_sqrt,
)
from tests.reference import second_order as reference

POOLINGS = {
    "average": (second_order_average, reference.average),
    "max": (second_order_max, reference.maximum),
    "log": (partial(second_order_log, eps=0.01), partial(reference.log, eps=0.01)),
    "sqrt": (second_order_sqrt, reference.sqrt),
    "iterated": (partial(second_order_sqrt, iterations=12), reference.sqrt),
}
each_pooling = pytest.mark.parametrize("name", POOLINGS)
each_side = pytest.mark.parametrize("count", [4, 9], ids=["fewer_rows", "fewer_channels"])


def literal(function, x):
    return torch.tensor(np.stack([reference.upper(function(rows)) for rows in x.detach().cpu().double().numpy()]))


def error(value, exact):
    return ((value.detach().cpu() - exact.cpu()).norm() / exact.norm().cpu()).item()


def with_gradient(function, x, *args):
    x = x.detach().requires_grad_()
    pooled = function(x, *args)
    upstream = torch.randn(pooled.shape, generator=torch.Generator().manual_seed(1)).to(pooled)
    return pooled.detach(), torch.autograd.grad(pooled, x, upstream)[0]


@each_pooling
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 1), (2, 1, 3), (2, 3, 3), (2, 140, 130), (2, 11, 300)], ids=str)
def test_strided_input_matches_the_equations(name, shape, device):
    ours, theirs = POOLINGS[name]
    x = torch.randn(shape[::-1], dtype=torch.float64, device=device).permute(2, 1, 0)
    exact = literal(theirs, x)
    assert_close(ours(x).cpu(), exact, rtol=1e-8, atol=1e-8)
    assert error(ours(x.float()), exact) < 1e-5


@pytest.mark.parametrize("name", ["average", "max", "sqrt", "iterated", "log"])
def test_one_row_of_2048_channels(name, device):
    x = torch.randn(1, 1, 2048, device=device)
    outer, energy = x[0].double().T @ x[0].double(), x.double().square().sum()
    expected = {
        "sqrt": lambda: outer / energy.sqrt(),
        "iterated": lambda: outer / energy.sqrt(),
        "log": lambda: outer * (energy / 0.01).log1p() / energy + np.log(0.01) * torch.eye(2048, device=device),
    }.get(name, lambda: outer)()
    assert error(POOLINGS[name][0](x)[0], expected[torch.ones_like(outer, dtype=torch.bool).triu()]) < 1e-5


def test_log_and_root_match_scipy():
    x = torch.randn(1, 9, 5, dtype=torch.float64)
    assert_close(second_order_sqrt(x), literal(lambda rows: scipy.linalg.sqrtm(reference.average(rows)), x))
    expected = literal(lambda rows: scipy.linalg.logm(reference.average(rows) + 0.1 * np.eye(5)), x[:, :3])
    assert_close(second_order_log(x[:, :3], eps=0.1), expected)


@each_pooling
@each_side
def test_gradients_match_finite_differences(name, count, device):
    x = torch.randn(1, count, 5, dtype=torch.float64, device=device, requires_grad=True)
    mask = torch.arange(count, device=device)[None] != 0
    assert torch.autograd.gradcheck(lambda x: POOLINGS[name][0](x, mask), x)


@each_side
@pytest.mark.parametrize("iterations", [1, 2, 5])
def test_gradients_are_those_of_the_steps_taken(iterations, count, device):
    x = torch.randn(1, count, 5, dtype=torch.float64, device=device) * torch.logspace(0, -2, 5, device=device)
    assert torch.autograd.gradcheck(partial(second_order_sqrt, iterations=iterations), x.requires_grad_())


def test_gradients_of_a_product_formed_in_strips(device):
    x = torch.randn(2, 3, 530, dtype=torch.float64, device=device)
    direction = 1e-6 * torch.randn_like(x)
    upstream = torch.randn_like(second_order_sqrt(x))
    slope = ((second_order_sqrt(x + direction) - second_order_sqrt(x - direction)) * upstream).sum() / 2
    (gradient,) = torch.autograd.grad(second_order_sqrt(x.requires_grad_()), x, upstream)
    assert_close((gradient * direction).sum(), slope, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["log", "sqrt", "iterated"])
@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize("gap", [0, 1e-12])
def test_gradients_are_right_on_tied_eigenvalues(name, count, gap, device):
    x = torch.linalg.qr(torch.randn(5, 5, dtype=torch.float64))[0][None, :count]
    x = x * (1 + gap * torch.arange(count, dtype=torch.float64))[:, None]
    assert torch.autograd.gradcheck(POOLINGS[name][0], x.to(device).requires_grad_())


@pytest.mark.parametrize("name", ["log", "sqrt", "iterated"])
@pytest.mark.parametrize("count", [20, 100])
@pytest.mark.parametrize("scale", [1, 1e4, 1e8])
def test_rank_3_in_64_dimensions(name, count, scale, device):
    # Small whole numbers keep the rank exact in float32.
    x = (torch.randint(-3, 4, (2, count, 3)) @ torch.randint(-3, 4, (2, 3, 64))).double() * scale
    ours, theirs = POOLINGS[name]
    pooled, gradient = with_gradient(ours, x.float().to(device))
    assert error(pooled, literal(theirs, x)) < 1e-4
    assert gradient.isfinite().all()


@pytest.mark.parametrize("iterations", [1, 2, 3, 4, 5, 6, 8, 12, 20])
def test_steps_are_at_least_as_accurate_as_the_usual_ones(iterations):
    for count, width, decay in [(1, 6, 0), (2, 6, 0), (3, 3, 1), (12, 40, 0), (12, 40, 2), (60, 24, 0), (60, 24, 3)]:
        x = torch.randn(3, count, width, dtype=torch.float64) * torch.arange(1.0, width + 1) ** -decay
        exact = literal(reference.sqrt, x)
        usual = literal(lambda rows: reference.newton_schulz(reference.average(rows), iterations), x)
        assert error(second_order_sqrt(x, iterations=iterations), exact) <= error(usual, exact) + 1e-8


@pytest.mark.parametrize("iterations", [4, 6, 7, 100])
@pytest.mark.parametrize("shape", [(8, 9, 64), (8, 1000, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_number_of_steps_is_stable_on_a_constant_map(iterations, shape, dtype, device):
    row = torch.rand(shape[0], 1, shape[2], dtype=dtype, device=device)
    pooled, gradient = with_gradient(partial(second_order_sqrt, iterations=iterations), row.expand(shape))
    assert error(pooled, literal(reference.sqrt, row)) < 1e-2
    assert gradient.abs().max() < 10


@each_pooling
@each_side
def test_masked_rows_have_no_effect(name, count, device):
    ours = POOLINGS[name][0]
    x = torch.randn(1, count, 5, dtype=torch.float64, device=device)
    x[0, :, 0], x[0, :, 1] = x[0, :, 0].abs(), -x[0, :, 1].abs()
    mask = torch.arange(count, device=device)[None] >= count - 3
    pooled, gradient = with_gradient(ours, x.masked_fill(~mask[..., None], torch.nan), mask)
    assert_close((pooled, gradient[:, -3:]), with_gradient(ours, x[:, -3:]), rtol=1e-6, atol=1e-6)
    assert (gradient[:, :-3] == 0).all()


@each_pooling
@each_side
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_one_bad_image_leaves_the_others_alone(name, count, poison, device):
    x = torch.randn(4, count, 5, device=device)
    clean, clean_gradient = with_gradient(POOLINGS[name][0], x)
    x[2, 1, 3] = poison
    pooled, gradient = with_gradient(POOLINGS[name][0], x)
    assert pooled[2].isnan().all()
    assert_close((pooled[[0, 1, 3]], gradient[[0, 1, 3]]), (clean[[0, 1, 3]], clean_gradient[[0, 1, 3]]))


@each_pooling
@each_side
def test_no_images_and_no_rows(name, count, device):
    ours, theirs = POOLINGS[name]
    x = torch.randn(2, count, 5, device=device)
    assert with_gradient(ours, x[:0])[0].shape == (0, 15)
    nothing = literal(theirs, torch.zeros(2, 1, 5)).float().to(device)
    mask = torch.zeros(2, count, dtype=torch.bool, device=device)
    assert_close(with_gradient(ours, x, mask), (nothing, torch.zeros_like(x)))
    assert_close(ours(x[:, :0], mask[:, :0]), nothing)


def test_bad_arguments_are_named():
    x = torch.ones(2, 3, 4)
    with pytest.raises(ValueError, match=r"\(B, N, C\)"):
        second_order_max(x[0])
    with pytest.raises(ValueError, match="bool mask"):
        second_order_average(x, torch.ones(2, 3))
    with pytest.raises(ValueError, match="eps must be positive"):
        second_order_log(x, eps=0)
    with pytest.raises(ValueError, match="iterations must be at least 1"):
        second_order_sqrt(x, iterations=0)


@pytest.mark.parametrize(("iterations", "bound"), [(3, 0.1), (4, 0.01), (6, 1e-5)])
def test_the_error_of_a_few_steps_on_a_power_law_spectrum(iterations, bound, device):
    x = torch.randn(2, 256, 64) * torch.arange(1.0, 65) ** -0.6
    assert error(second_order_sqrt(x.to(device), iterations=iterations), literal(reference.sqrt, x)) < bound


def test_the_default_root_takes_few_operations_and_reads_no_values():
    operations = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.extend([] if operation.is_view or "unsafe_view" in str(operation) else [operation])
            return operation(*args, **(kwargs or {}))

    x = torch.empty(8, 256, 128, device="meta")
    with Count():
        second_order_sqrt(x, iterations=4, unit=True)
    assert 13 < len(operations) <= 42
