import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.nn.regions.gmp import GeneralizedMaxPool, SuperpixelPool
from tests.reference import gmp as reference


@pytest.mark.parametrize("shape", [(1, 20, 3, 4), (1, 3, 5, 4), (1, 64, 250, 100)])
def test_is_equation_18_with_a_relative_ridge(shape, device):
    maps = 30 * torch.rand(shape, device=device)
    rows = maps[0].flatten(1).T.double()
    expected = reference.generalized_max_pool(rows, 0.5 * rows.square().sum(1).mean().item())
    pooled = GeneralizedMaxPool(shape[1], ridge=0.5)(maps)[0]
    assert_close(pooled.cpu(), (expected / expected.norm()).float())


@pytest.mark.parametrize("ridge", [1.0, 1e-4], ids=["mild", "ill_conditioned"])
@pytest.mark.parametrize("channels", [64, 512])
def test_float32_maps_of_low_rank_lose_little(ridge, channels, device):
    maps, pool = (
        (torch.rand(1, channels, 4) @ torch.rand(1, 4, 256)).unflatten(2, (16, 16)),
        GeneralizedMaxPool(channels, ridge),
    )
    assert (pool(maps.to(device)).cpu() - pool(maps.double())).norm() < 3e-5


@pytest.mark.parametrize("value", [0.0, 300.0])
def test_constant_half_precision_maps(value, device):
    maps = torch.full((1, 4, 3, 3), value, dtype=torch.float16, device=device, requires_grad=True)
    pooled = GeneralizedMaxPool(4)(maps)
    assert_close(pooled, torch.full((1, 4), 0.5 if value else 0.0, device=device))
    pooled.sum().backward()
    assert maps.grad.isfinite().all()


@pytest.mark.parametrize("gmp", [True, False])
def test_matches_equation_26_and_exports(gmp, device):
    codes, xy = torch.randn(2, 30, 6, device=device), torch.rand(2, 30, 2, device=device)
    region = torch.randint(-1, 4, (2, 30), device=device)
    weights = reference.gmp_weights(codes, xy, region, 5, 2.0, 0.5, 0.7) if gmp else None
    expected = reference.pool_regions(codes, region, 5, weights, "sum" if gmp else "mean").float()
    pool = SuperpixelPool(gmp=gmp, lambda1=2.0, lambda2=0.5, sigma=0.7)
    for module in (pool, torch.export.export(pool, (codes, xy, region, 5)).module()):
        assert_close(module(codes, xy, region, 5).cpu(), expected)
