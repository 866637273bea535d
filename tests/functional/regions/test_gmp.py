import functools

import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.regions.gmp import gmp_block_weights, gmp_weights
from ssnet_torch.functional.regions.gmp_ridge import generalized_max_pool, gmp_ridge_weights
from tests.reference import gmp as reference

SETTINGS = {"lambda1": 0.7, "lambda2": 0.3, "sigma": 0.6}


def uneven(batch, rows, channels, device, dtype=torch.float64):
    """Codes, positions and eight regions whose sizes fall steeply, with some rows left out."""
    codes = torch.randn(batch, channels, rows, dtype=dtype, device=device).mT / channels**0.5
    region = (torch.rand(batch, rows, device=device) ** 3 * 8).long()
    region[:, ::5] = -1
    return codes, torch.rand(batch, rows, 2, dtype=dtype, device=device), region


def in_regions(codes, xy, mask, **settings):
    return gmp_weights(codes, xy, mask.long() - 1, 1, **settings)


def in_blocks(codes, xy, mask, **settings):
    return gmp_block_weights(codes[:, None], xy[:, None], mask[:, None], **settings)[:, 0]


both_forms = pytest.mark.parametrize("weigh", [in_regions, in_blocks])


@pytest.mark.parametrize(
    "shape", [(0, 9, 3), (2, 0, 3), (1, 1, 1), (2, 9, 1), (3, 200, 130), (2, 150, 2048), (1, 520, 7)]
)
def test_weights_match_the_equation(shape, device):
    codes, xy, region = uneven(*shape, device)
    expected = reference.gmp_weights(codes, xy, region, 9, **SETTINGS)
    assert_close(gmp_weights(codes, xy, region, 9, **SETTINGS).cpu(), expected)


def test_off_the_cpu_a_maps_weights_read_no_values():
    """The meta device has none, so whatever would make the host wait for a GPU fails there."""
    codes, xy, region = (part.to("meta") for part in uneven(2, 196, 8, "cpu", torch.float32))
    weights = gmp_weights(codes.requires_grad_(), xy, region, 8, **SETTINGS)
    assert weights.shape == region.shape and torch.autograd.grad(weights.sum(), codes)[0].shape == codes.shape


def test_blocks_match_the_equation(device):
    codes, xy, region = uneven(2, 24, 5, device)
    region = torch.where(region < 0, -1, torch.arange(24, device=device) // 6)
    region[0, :6] = -1
    weights = gmp_block_weights(*(x.unflatten(1, (4, 6)) for x in (codes, xy, region >= 0)), **SETTINGS)
    assert_close(weights.flatten(1).cpu(), reference.gmp_weights(codes, xy, region, 4, **SETTINGS))


def test_gradients_match_finite_differences(device):
    codes, xy, region = uneven(2, 12, 3, device)
    inputs = codes.requires_grad_(), xy.requires_grad_()
    assert torch.autograd.gradcheck(lambda *x: gmp_weights(*x, region, 8, **SETTINGS), inputs, nondet_tol=1e-12)
    assert torch.autograd.gradcheck(lambda *x: in_blocks(*x, region >= 0, **SETTINGS), inputs)


def test_gradients_across_several_groups_and_blocks(device):
    codes, xy, region = uneven(3, 300, 600, device)
    inputs = codes.requires_grad_(), xy.requires_grad_()
    upstream = torch.randn_like(xy[..., 0])
    expected = sum(in_blocks(*inputs, region == r, **SETTINGS) for r in range(8))
    assert_close(
        torch.autograd.grad(gmp_weights(*inputs, region, 8, **SETTINGS), inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
    )


@both_forms
def test_masked_rows_have_no_effect_and_nan_stays_in_its_image(weigh, device):
    codes, xy, region = uneven(3, 11, 4, device, torch.float32)
    mask = region >= 0
    clean = weigh(codes, xy, mask, **SETTINGS)
    codes[~mask], xy[~mask], codes[1, 1, 0] = torch.nan, torch.nan, torch.nan
    weights = weigh(codes.requires_grad_(), xy, mask, **SETTINGS)
    assert_close(weights[::2], clean[::2])
    assert weights[1, mask[1]].isnan().all()
    weights.sum().backward()
    assert codes.grad[::2].isfinite().all()
    assert not codes.grad[~mask].any()


@both_forms
@pytest.mark.parametrize("value", [0.0, 0.5, 300.0])
def test_repeated_codes_without_the_spatial_term(weigh, value, device):
    codes = torch.full((1, 6, 4), value, device=device, requires_grad=True)
    mask = torch.ones(1, 6, dtype=torch.bool, device=device)
    weights = weigh(codes, torch.rand(1, 6, 2, device=device), mask, lambda1=1.0, lambda2=0.0)
    assert weights.sum().item() == pytest.approx(6 / (24 * value**2 + 1) if value else 0, rel=1e-5)
    weights.sum().backward()
    assert codes.grad.isfinite().all()


@both_forms
def test_half_precision_is_solved_in_full(weigh, device):
    codes, xy, region = uneven(2, 20, 32, device, torch.float32)
    codes = (100 * codes).half()
    with torch.autocast(device.type, torch.bfloat16):
        weights = weigh(codes, xy, region >= 0, **SETTINGS)
    expected = reference.gmp_weights(codes, xy, region.clamp(max=0), 1, **SETTINGS)
    assert_close(weights.cpu(), expected.float(), rtol=1e-4, atol=1e-9)


@both_forms
def test_compiles_with_its_gradient(weigh, device):
    codes, xy, region = uneven(2, 10, 4, device, torch.float32)
    eager = functools.partial(weigh, **SETTINGS)
    results = []
    for function in (eager, torch.compile(eager, fullgraph=True, backend="aot_eager")):
        weights = function(codes.requires_grad_(), xy, region >= 0)
        results.append((weights, torch.autograd.grad(weights.square().sum(), codes)))
    assert_close(*results)


@pytest.mark.parametrize("shape", [(2, 5, 9), (2, 12, 3)])
def test_ridge_forms_match_equation_18(shape, device):
    codes, _, region = uneven(*shape, device)
    mask = region >= 0
    expected = torch.stack([reference.generalized_max_pool(x[m], 0.4) for x, m in zip(codes, mask, strict=True)])
    weights = gmp_ridge_weights(codes, mask, ridge=0.4)
    assert_close((weights[..., None] * codes).sum(1).cpu(), expected)
    codes[~mask] = torch.nan
    assert_close(generalized_max_pool(codes, mask, ridge=0.4).cpu(), expected)
    assert torch.autograd.gradcheck(lambda x: generalized_max_pool(x, mask, ridge=0.4), codes.requires_grad_())


def test_bad_input_is_named():
    codes, xy, region = uneven(2, 30, 3, "cpu")
    with pytest.raises(ValueError, match="larger num_regions"):
        gmp_weights(codes, xy, region + 2, 2, **SETTINGS)
    with pytest.raises(ValueError, match="xy of shape"):
        gmp_weights(codes, xy[:1], region, 8, **SETTINGS)
    with pytest.raises(ValueError, match="at least one channel"):
        gmp_weights(codes[..., :0], xy, region, 8, **SETTINGS)
    with pytest.raises(ValueError, match="lambda1 >= 0"):
        gmp_weights(codes, xy, region, 8, lambda1=-1.0, lambda2=0.0)
    with pytest.raises(ValueError, match="bool mask"):
        generalized_max_pool(codes, region, ridge=1.0)
    with pytest.raises(ValueError, match="ridge must be positive"):
        generalized_max_pool(codes, ridge=0.0)
