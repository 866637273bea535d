import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.nn.regions.gmp import SuperpixelPool
from tests.reference import gmp as reference


@pytest.mark.parametrize("gmp", [True, False])
def test_matches_equation_26_and_exports(gmp, device):
    codes, xy = torch.randn(2, 30, 6, device=device), torch.rand(2, 30, 2, device=device)
    region = torch.randint(-1, 4, (2, 30), device=device)
    weights = reference.gmp_weights(codes, xy, region, 5, 2.0, 0.5, 0.7) if gmp else None
    expected = reference.pool_regions(codes, region, 5, weights, "sum" if gmp else "mean").float()
    pool = SuperpixelPool(gmp=gmp, lambda1=2.0, lambda2=0.5, sigma=0.7)
    for module in (pool, torch.export.export(pool, (codes, xy, region, 5)).module()):
        assert_close(module(codes, xy, region, 5).cpu(), expected)
