import pytest
import torch
from torch.testing import assert_close

from ssnet_torch.functional.regions.pooling import pool_regions, region_sizes, regions_at
from tests.reference import gmp as reference

every_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "max"])


def sample(batch, device):
    x = torch.randn(batch, 3, 14, dtype=torch.float64, device=device).mT
    return x, torch.randint(-1, 4, (batch, 14), device=device), torch.randn_like(x[..., 0])


@every_reduction
@pytest.mark.parametrize("batch", [0, 1, 3])
def test_matches_a_loop_whatever_the_rows_left_out_hold(reduce, batch, device):
    x, region, weights = sample(batch, device)
    x[region < 0], weights[region < 0] = torch.nan, torch.nan
    for factors in (None, weights):
        expected = reference.pool_regions(x, region, 5, factors, reduce)
        assert_close(pool_regions(x, region, 5, factors, reduce).cpu(), expected)


@every_reduction
def test_gradients(reduce, device):
    x, region, weights = sample(2, device)
    x[region < 0], weights[region < 0] = torch.nan, torch.nan
    inputs = x.requires_grad_(), weights.requires_grad_()
    assert torch.autograd.gradcheck(lambda x, w: pool_regions(x, region, 5, w, reduce), inputs, nondet_tol=1e-12)


@every_reduction
def test_nan_reaches_its_own_region_only(reduce, device):
    x = torch.ones(2, 4, 1, device=device)
    x[0, 0] = torch.nan
    region = torch.tensor([0, 0, 1, 1], device=device).expand(2, 4)
    assert pool_regions(x, region, 2, reduce=reduce).isnan().flatten().tolist() == [True, False, False, False]


def test_half_precision_sums_do_not_overflow(device):
    x = torch.full((1, 1000, 1), 300.0, dtype=torch.float16, device=device)
    assert pool_regions(x, torch.zeros(1, 1000, dtype=torch.int64, device=device), 1).item() == 300_000


def test_a_label_past_the_end_does_not_reach_the_next_image():
    with pytest.raises(RuntimeError, match="out of bounds"):
        pool_regions(torch.ones(2, 1, 1), torch.tensor([[3], [0]]), 2)


def test_sums_are_the_same_at_every_call(device):
    x, region = torch.randn(2, 20_000, 3, device=device), torch.randint(3, (2, 20_000), device=device)
    assert all(pool_regions(x, region, 3).equal(pool_regions(x, region, 3)) for _ in range(5))


def test_sizes(device):
    assert region_sizes(torch.tensor([[1, 1, -1], [-1, -1, 0]], device=device), 2).tolist() == [[0, 2], [1, 0]]


def test_regions_at_reads_x_first(device):
    labels = torch.arange(6, device=device).view(1, 2, 3)
    xy = torch.tensor([[[0.0, 0.0], [0.9, 0.2], [0.5, 0.7], [1.0, 1.0], [torch.nan, torch.nan]]], device=device)
    assert regions_at(labels, xy, ~xy[..., 0].isnan()).tolist() == [[0, 2, 4, 5, -1]]


def test_bad_input_is_named():
    x, region, weights = sample(2, "cpu")
    with pytest.raises(ValueError, match="int64 regions"):
        pool_regions(x, region.float(), 5)
    with pytest.raises(ValueError, match="weights of shape"):
        pool_regions(x, region, 5, weights[:1])
    with pytest.raises(ValueError, match="reduce must be"):
        pool_regions(x, region, 5, reduce="median")
