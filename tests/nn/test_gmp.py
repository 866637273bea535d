import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.nn.gmp import GeneralizedMaxPool
from tests.reference import gmp as reference


@pytest.mark.parametrize("shape", [(1, 20, 3, 4), (1, 3, 5, 4), (1, 64, 250, 100)])
def test_is_equation_18_with_a_relative_ridge(shape, device):
    maps = 30 * torch.rand(shape, device=device)
    rows = maps[0].flatten(1).T.double()
    expected = reference.generalized_max_pool(rows, 0.5 * rows.square().sum(1).mean().item())
    pooled = GeneralizedMaxPool(shape[1], ridge=0.5)(maps)[0]
    assert_close(pooled.cpu(), (expected / expected.norm()).float())


def test_padded_equals_alone_and_nan_stays_in_its_image(device):
    pool, maps = GeneralizedMaxPool(16), torch.rand(3, 16, 5, 6, device=device)
    mask = torch.ones(3, 5, 6, dtype=torch.bool, device=device)
    mask[0, 3:], mask[2] = False, False
    maps[0, :, 3:], maps[1, 0, 0, 0] = torch.nan, torch.inf
    pooled = pool(maps.requires_grad_(), mask)
    assert_close(pooled[:1], pool(maps[:1, :, :3]))
    assert pooled[1].isnan().all()
    pooled.sum().backward()
    assert maps.grad[0].isfinite().all()
    assert not (pooled[2].any() or maps.grad[2].any())


@pytest.mark.parametrize("value", [0.0, 300.0])
def test_constant_half_precision_maps(value, device):
    maps = torch.full((1, 4, 3, 3), value, dtype=torch.float16, device=device, requires_grad=True)
    pooled = GeneralizedMaxPool(4)(maps)
    assert_close(pooled, torch.full((1, 4), 0.5 if value else 0.0, device=device))
    pooled.sum().backward()
    assert maps.grad.isfinite().all()


def test_gradcheck_export_and_an_empty_batch(device):
    pool, maps = GeneralizedMaxPool(3), torch.randn(2, 3, 2, 3, dtype=torch.float64, device=device)
    assert_close(torch.export.export(pool, (maps,)).module()(maps), pool(maps))
    assert torch.autograd.gradcheck(pool, maps.requires_grad_())
    assert pool(maps[:0]).shape == (0, pool.out_features)
